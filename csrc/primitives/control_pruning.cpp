#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "primitives/control_nodes.h"

namespace oge {
namespace {

bool isControl(const Node& node) { return node.op == &prim::branch || node.op == &prim::loop; }

/// The values that the outputs need. A carried value is needed if its parameter is.
class Liveness {
 public:
  explicit Liveness(const Exprs& outputs) {
    for (Expr x : outputs) need(x);
    while (!pending_.empty()) {
      const Expr x = pending_.back();
      pending_.pop_back();
      follow(x);
    }
  }

  bool needs(Expr x) const { return needed_.contains(x); }
  bool anyControl() const { return anyControl_; }

 private:
  void need(Expr x) {
    if (needed_.insert(x).second) pending_.push_back(x);
  }

  void follow(Expr x) {
    const Node& node = x.node();
    const size_t index = x.value()->index;
    anyControl_ = anyControl_ || isControl(node);
    if (node.op == &prim::branch) {
      need(node[0]);
      for (const Block* side : node.blocks) need(side->results[index]);
    } else if (node.op == &prim::loop) {
      const LoopView loop(node);
      if (!sources_.contains(loop.body().parameters[0])) enter(loop);
      need(index < loop.carriedCount() ? loop.parameter(index) : loop.body().results[1 + index]);
    } else if (const auto sources = sources_.find(x); sources != sources_.end()) {
      for (Expr source : sources->second) need(source);
      for (Expr size : x.shape()) need(size);
    } else {
      for (Expr dependency : node.dependencies()) need(dependency);
    }
  }

  void enter(const LoopView& loop) {
    sources_[loop.body().parameters[0]];
    for (size_t i = 0; i < loop.carriedCount(); ++i) {
      sources_[loop.parameter(i)] = {loop.initial(i), loop.next(i)};
    }
    for (Expr x : {loop.count(), loop.proceed(), loop.body().results[0]}) need(x);
  }

  std::unordered_set<Expr> needed_;
  Exprs pending_;
  /// Where each parameter of a loop gets its values from.
  std::unordered_map<Expr, Exprs> sources_;
  bool anyControl_ = false;
};

class Pruner {
 public:
  explicit Pruner(const Liveness& live)
      : live_(live),
        rewriter_([this](const Node& old, const Exprs& inputs) { return rebuild(old, inputs); }) {}

  Program operator()(const Program& program) { return rewriter_(program); }

 private:
  /// What nothing needs keeps its old value, which nothing will look at.
  Exprs rebuild(const Node& old, const Exprs& inputs) {
    if (std::ranges::none_of(old.outputs, [&](Expr x) { return live_.needs(x); }))
      return old.outputs;
    if (!isControl(old)) return {};
    Exprs outputs = old.outputs;
    Node node;
    node.op = old.op;
    const std::vector<size_t> kept = old.op == &prim::branch
                                         ? pruneBranch(old, inputs, node, outputs)
                                         : pruneLoop(old, inputs, node, outputs);
    if (kept.empty()) return outputs;
    const Exprs made = Builder::current().add(std::move(node));
    for (size_t k = 0; k < kept.size(); ++k) outputs[kept[k]] = made[k];
    return outputs;
  }

  // These fill in the new node, and return the old outputs that it has. Outputs that need no node
  // are set at once.

  std::vector<size_t> pruneBranch(const Node& old, const Exprs& inputs, Node& node,
                                  Exprs& outputs) {
    std::vector<size_t> kept;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!live_.needs(outputs[i])) continue;
      if (old.blocks[0]->results[i] == old.blocks[1]->results[i]) {
        outputs[i] = rewriter_(old.blocks[0]->results[i]);
      } else {
        kept.push_back(i);
      }
    }
    node.inputs = inputs;
    for (const Block* side : old.blocks) {
      Exprs results;
      for (size_t i : kept) results.push_back(side->results[i]);
      node.blocks.push_back(
          Builder::current().makeBlock({}, [&](const Exprs&) { return rewriter_(results); }));
    }
    return kept;
  }

  std::vector<size_t> pruneLoop(const Node& old, const Exprs& inputs, Node& node, Exprs& outputs) {
    const LoopView loop(old);
    const Block& body = loop.body();
    const Types oldTypes = parameterTypes(body);
    std::vector<size_t> kept;
    Exprs parameters{body.parameters[0], body.parameters[1]};
    Types types{oldTypes[0], oldTypes[1]};
    Exprs results{body.results[0]};
    node.inputs = {inputs[0], inputs[1]};
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool carried = i < loop.carriedCount();
      if (!live_.needs(carried ? loop.parameter(i) : outputs[i])) continue;
      if (carried && loop.next(i) == loop.parameter(i)) {
        rewriter_.substitute(loop.parameter(i), outputs[i] = inputs[2 + i]);
        continue;
      }
      kept.push_back(i);
      results.push_back(body.results[1 + i]);
      if (!carried) continue;
      parameters.push_back(loop.parameter(i));
      node.inputs.push_back(inputs[2 + i]);
      types.push_back({oldTypes[2 + i].dtype, rewriter_(oldTypes[2 + i].shape)});
    }
    node.blocks = {Builder::current().makeBlock(types, [&](const Exprs& fresh) {
      for (size_t i = 0; i < fresh.size(); ++i) rewriter_.substitute(parameters[i], fresh[i]);
      return rewriter_(results);
    })};
    return kept;
  }

  const Liveness& live_;
  Rewriter rewriter_;
};

}  // namespace

Program pruneControl(const Program& program) {
  const Liveness live(program.outputs);
  return live.anyControl() ? Pruner(live)(program) : program;
}

}  // namespace oge
