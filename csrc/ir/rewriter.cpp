#include "ir/rewriter.h"

#include <algorithm>
#include <utility>

#include "ir/leaves.h"
#include "ir/sizes.h"
#include "ir/walk.h"

namespace oge {
namespace {

bool isLeaf(const Node& node) {
  return node.op == &prim::input || node.op == &prim::weight || node.op == &prim::constant ||
         node.op == &prim::parameter;
}

void copyExample(Expr from, Expr to) {
  if (!to.value()->example) to.value()->example = from.value()->example;
}

void copyExamples(Expr from, Expr to) {
  if (isSizeLike(to) && !to.integer()) copyExample(from, to);
  if (from.rank() != to.rank()) return;
  for (int64_t axis = 0; axis < to.rank(); ++axis) {
    if (to.size(axis).is(prim::size_of)) copyExample(from.size(axis), to.size(axis));
  }
}

}  // namespace

bool Rewriter::pending(Expr old) const {
  return old && old.node().block->depth >= keepBelow_ && !mapped_.contains(old);
}

Expr Rewriter::lookUp(Expr old) const {
  const auto found = mapped_.find(old);
  return found == mapped_.end() ? old : found->second.asWeak(old.weak());
}

Expr Rewriter::operator()(Expr old) { return (*this)(Exprs{old}).front(); }

Exprs Rewriter::operator()(const Exprs& old) {
  const auto needed = [&](Expr x) { return pending(x); };
  for (const Node* node : nodesBehind(old, needed)) {
    // A rule may have asked for it already.
    if (std::any_of(node->outputs.begin(), node->outputs.end(), needed)) rebuild(*node);
  }

  Exprs fresh;
  fresh.reserve(old.size());
  for (const Expr x : old) fresh.push_back(lookUp(x));
  return fresh;
}

Program Rewriter::operator()(const Program& old) {
  return {old.inputs, resultsOf(*Builder::current().root(), old.outputs), old.outputNames};
}

Exprs Rewriter::resultsOf(const Block& block, const Exprs& old) {
  return finish_ != nullptr ? finish_(block, old, *this) : (*this)(old);
}

void Rewriter::rebuild(const Node& old) {
  const OriginScope origin(old);
  Exprs inputs;
  inputs.reserve(old.inputs.size());
  for (const Expr x : old.inputs) inputs.push_back(lookUp(x));

  Exprs outputs = rule_ ? rule_(old, inputs) : Exprs{};
  if (outputs.empty() && isLeaf(old)) outputs = old.outputs;
  if (outputs.empty()) {
    Node node;
    node.op = old.op;
    node.inputs = std::move(inputs);
    node.attributes = old.attributes;
    node.payload = old.payload;
    for (const Block* block : old.blocks) node.blocks.push_back(rebuildBlock(*block));
    outputs = Builder::current().add(std::move(node));
  }
  expect(outputs.size() == old.outputs.size(), "a rewrite keeps the number of outputs");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!mapped_.emplace(old.outputs[i], outputs[i]).second) continue;
    journal_.push_back(old.outputs[i]);
    if (outputs[i]) copyExamples(old.outputs[i], outputs[i]);
  }
}

const Block* Rewriter::rebuildBlock(const Block& old) {
  Types types;
  for (const Expr parameter : old.parameters) {
    Type& type = types.emplace_back(typeOf(parameter));
    for (Expr& size : type.shape) size = size.node().block == &old ? Expr() : (*this)(size);
  }
  return Builder::current().makeBlock(types, [&](const Exprs& parameters) {
    const size_t before = journal_.size();
    for (size_t i = 0; i < parameters.size(); ++i) {
      mapped_[old.parameters[i]] = parameters[i];
      journal_.push_back(old.parameters[i]);
    }
    Exprs results = resultsOf(old, old.results);
    // What was built here cannot be used after the block.
    for (; journal_.size() > before; journal_.pop_back()) mapped_.erase(journal_.back());
    return results;
  });
}

Exprs Rewriter::inlineBlock(const Block& block, const Exprs& arguments) {
  expect(arguments.size() == block.parameters.size(), "a block gets one argument a parameter");
  for (size_t i = 0; i < arguments.size(); ++i) substitute(block.parameters[i], arguments[i]);
  // From here on this rewriter keeps outer values, also when it is asked for more of the block.
  keepBelow_ = block.depth;
  return (*this)(block.results);
}

}  // namespace oge
