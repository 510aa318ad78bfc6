#include "passes/algorithms/body.h"

#include <algorithm>

#include "ir/walk.h"
#include "passes/algorithms/shortcut.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/convolution.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

// In element-wise operations on one number.
constexpr double kNodeWork = 2000, kProductWork = 1.0 / 16, kConvolutionWork = 1.0 / 8;
/// ONNX Runtime computes stored values when it loads the file, and ATen in each call.
constexpr double kShareOfStoredWork = 0.1;

Exprs liveOperands(const Node& node) {
  return node.op == &prim::shortcut ? Exprs{node[0]} : node.dependencies();
}

void addLiveNodes(const Exprs& results, const Block* block, std::unordered_set<const Node*>& all) {
  for (const Node* node : liveNodes(results, block)) {
    all.insert(node);
    for (const Block* nested : node->blocks) addLiveNodes(nested->results, nested, all);
  }
}

template <class Key>
const Nodes& entryOf(const std::unordered_map<Key, Nodes>& table, Key key) {
  static const Nodes kNone;
  const auto found = table.find(key);
  return found == table.end() ? kNone : found->second;
}

}  // namespace

Nodes liveNodes(const Exprs& results, const Block* block, int64_t firstId) {
  Nodes nodes = nodesBehind(
      results, [&](Expr x) { return x.node().block == block && x.node().id >= firstId; });
  std::unordered_set<const Node*> needed;
  for (const Expr x : results) needed.insert(&x.node());
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    if (!needed.contains(*it)) continue;
    for (const Expr x : liveOperands(**it)) needed.insert(&x.node());
  }
  std::erase_if(nodes, [&](const Node* node) { return !needed.contains(node); });
  return nodes;
}

std::unordered_set<const Node*> allLiveNodes(const Program& program) {
  std::unordered_set<const Node*> all;
  addLiveNodes(program.outputs, Builder::current().root(), all);
  return all;
}

Body::Body(const Exprs& results)
    : results_(results), nodes_(liveNodes(results, Builder::current().block())) {
  for (const Expr x : results) users_[x].push_back(nullptr);
  for (const Node* node : nodes_) {
    for (const Expr x : liveOperands(*node)) users_[x].push_back(node);
    if (node->op == &prim::map_level) levels_.push_back(node->result());
    for (const int64_t level : node->result().value()->levels) over_[level].push_back(node);
  }
}

const Nodes& Body::usersOf(Expr x) const { return entryOf(users_, x); }

const Nodes& Body::nodesOver(Expr level) const { return entryOf(over_, level.node().id); }

Exprs Body::resultsWith(Forms forms) const {
  if (forms.empty()) return results_;
  Rewriter rewriter([&](const Node& old, const Exprs&) {
    const auto hasForm = [&](Expr y) { return forms.contains(y); };
    if (std::ranges::none_of(old.outputs, hasForm)) return Exprs{};
    Exprs outputs = old.outputs;
    for (Expr& y : outputs) {
      // Within its own form, a value is copied.
      const auto entry = forms.extract(y);
      if (!entry) continue;
      y = rewriter(entry.mapped());
      rewriter.substitute(entry.key(), y);
    }
    return outputs;
  });
  return rebuilt(results_, rewriter);
}

Exprs rebuilt(const Exprs& values, Rewriter& rewriter) {
  Block part;
  part.depth = Builder::current().block()->depth;
  part.results = values;
  return rewriter.inlineBlock(part, {});
}

bool hasBlocks(const Program& program) {
  return std::ranges::any_of(schedule(program.outputs, Builder::current().root()),
                             [](const Node* node) { return !node->blocks.empty(); });
}

Expr plainForm(const Node& node, const Exprs& inputs) {
  const Expr x = emitLike(node, inputs).front();
  const Node& n = x.node();
  if (n.op == &prim::reshape) return reshapedPlainly(n[0], x.shape());
  if (n.op == &prim::expand && !x.number()) {
    Shape padded(x.rank() - n[0].rank(), Expr(1));
    padded.insert(padded.end(), n[0].shape().begin(), n[0].shape().end());
    if (padded == x.shape()) return reshapedPlainly(n[0], padded);
  }
  if (n.op != &prim::permute || !n[0].is(prim::permute)) return x;
  Ints order = n.integers("order");
  for (int64_t& axis : order) axis = n[0].node().integers("order")[axis];
  return permute(n[0].node()[0], order);
}

Expr reshapedPlainly(Expr x, const Shape& shape) { return reshape(unreshaped(x), shape); }

Expr unreshaped(Expr x) {
  // A reshape that may fail has to stay.
  while (x.is(prim::reshape) && numel(x.shape()) == numel(x.node()[0].shape())) x = x.node()[0];
  return x;
}

Work::Work(const Exprs& levels) {
  for (const Expr level : levels) samples_[level.node().id] = estimate_.size(sampleCount(level));
}

double Work::of(const Node& node) {
  const Expr y = node.result();
  if (node.op == &prim::map_level) samples_[node.id] = estimate_.size(node[0]);
  if (node.inputs.empty() ||
      isOneOf(node, {&prim::reshape, &prim::enter_map, &prim::map_level, &prim::size_of})) {
    return 0;
  }
  const auto copies = [&](Expr x) {
    double count = 1;
    for (const int64_t level : x.value()->levels) {
      if (const auto found = samples_.find(level); found != samples_.end()) count *= found->second;
    }
    return count;
  };
  const auto elements = [&](Expr x) { return estimate_.elements(x) * copies(x); };
  if (node.op == &prim::exit_map) return node.integer("sum") != 0 ? elements(node[0]) : 0;

  double work = elements(y);
  if (!isOneOf(node, {&prim::slice, &prim::gather, &prim::gather_elements})) {
    work = std::max(work, elements(node[0]));
  }
  if (node.op == &prim::matmul) {
    work += kProductWork * elements(y) * estimate_.size(node[0].size(-1)) + elements(node[1]);
  } else if (isOneOf(node, {&prim::conv, &prim::conv_input, &prim::conv_weight})) {
    const Expr kernel = node.op == &prim::conv_weight ? y : node[1];
    const Expr image = node.op == &prim::conv ? y : node[node.op == &prim::conv_input ? 0 : 1];
    work += kConvolutionWork * estimate_.elements(image) * copies(y) * estimate_.elements(kernel) /
            std::max(estimate_.size(kernel.size(0)), 1.0);
  }
  const double steps = node.op == &prim::loop ? estimate_.size(node[0]) : 1;
  for (const Block* block : node.blocks) work += steps * within(block->results, block, 0);
  return (work + kNodeWork) * (isStored(y) ? kShareOfStoredWork : 1);
}

double Work::behind(const Exprs& values, int64_t firstId) {
  return within(values, Builder::current().block(), firstId);
}

double Work::within(const Exprs& values, const Block* block, int64_t firstId) {
  double total = 0;
  for (const Node* node : liveNodes(values, block, firstId)) total += of(*node);
  return total;
}

}  // namespace oge
