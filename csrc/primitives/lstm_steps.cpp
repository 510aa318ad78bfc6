#include <algorithm>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/autograd.h"
#include "primitives/differentiate.h"
#include "primitives/recurrent.h"

namespace oge {
namespace {

constexpr size_t kValues = 8;

Types inferSteps(const Node& node) {
  const Layer layer = Layer::of(node);
  const Expr h = layer.states[0];
  return Types(kValues, {h.dtype(), {layer.sequences().steps(), h.size(1), h.size(2)}});
}

Exprs expandSteps(const Node& node) {
  const Layer layer = Layer::of(node);
  const Sequences sequences = layer.sequences();
  const int64_t direction = node.integer("direction");
  const CellWeights& w = layer.directions[direction];
  const Expr given = matmul(layer.tokens, transpose(w.input)) + (w.inputBias + w.hiddenBias);
  const auto step = [&](const Exprs& rows, const Exprs& states) {
    const auto s = LstmSteps::after(matmul(states[0], transpose(w.hidden)) + rows[0], states[1]);
    return Step{{s.h, s.c}, {s.h, s.c, s.in, s.forget, s.fresh, s.out, s.kept, s.squashed}, {}};
  };
  const Exprs results =
      overRows({sequences.toSteps(given, direction == 1)}, layer.statesOf(direction), step);
  return {results.begin() + 2, results.end()};
}

/// Only a second derivative comes here.
Exprs pullBackSteps(const Node& node, const Exprs& g, const std::vector<bool>& wanted) {
  Node copy = node;
  Exprs targets, outputs, seeds;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) targets.push_back(copy.inputs[i] = tap(node[i]));
  }
  const Exprs values = expandSteps(copy);
  for (size_t i = 0; i < g.size(); ++i) {
    if (!g[i]) continue;
    outputs.push_back(values[i]);
    seeds.push_back(g[i]);
  }
  const Exprs found = differentiate(outputs, seeds, targets);
  Exprs gradients(wanted.size());
  for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
    if (wanted[i]) gradients[i] = found[next++];
  }
  return gradients;
}

Exprs outputsFromSteps(const Node& recurrent) {
  const Layer layer = Layer::of(recurrent);
  const Sequences sequences = layer.sequences();
  Exprs outputs, h, c;
  for (int64_t direction = 0; direction < std::ssize(layer.directions); ++direction) {
    const LstmSteps steps = LstmSteps::of(recurrent, direction);
    outputs.push_back(sequences.toTokens(steps.h, direction == 1));
    h.push_back(sequences.atEnd(steps.h));
    c.push_back(sequences.atEnd(steps.c));
  }
  return {concat(outputs, 1), stack(h, 0), stack(c, 0)};
}

}  // namespace

const Primitive prim::lstm_steps{
    .name = "lstm_steps", .infer = inferSteps, .pullback = pullBackSteps, .expand = expandSteps};

LstmSteps LstmSteps::after(Expr gates, Expr before) {
  const Expr in = sigmoid(gateOf(gates, 0, 4)), forget = sigmoid(gateOf(gates, 1, 4));
  const Expr fresh = tanh(gateOf(gates, 2, 4)), out = sigmoid(gateOf(gates, 3, 4));
  const Expr kept = forget * before, c = kept + in * fresh;
  return {out * tanh(c), c, in, forget, fresh, out, kept, tanh(c)};
}

LstmSteps LstmSteps::of(const Node& recurrent, int64_t direction) {
  const Exprs x = emitAll(prim::lstm_steps, recurrent.inputs,
                          {{"cell", recurrent.integer("cell")}, {"direction", direction}});
  return {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
}

Program shareLstmSteps(const Program& program) {
  std::unordered_multimap<Expr, const Node*> byTokens;
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::lstm_steps) byTokens.emplace((*node)[0], node);
  }
  if (byTokens.empty()) return program;
  return Rewriter([&](const Node& old, const Exprs& inputs) -> Exprs {
    if (old.op != &prim::recurrent) return {};
    const auto [first, last] = byTokens.equal_range(old[0]);
    const auto isOwn = [&](const auto& entry) {
      return entry.second->inputs == old.inputs && entry.second->block == old.block;
    };
    if (std::none_of(first, last, isOwn)) return {};
    Node node = old;
    node.inputs = inputs;
    return outputsFromSteps(node);
  })(program);
}

}  // namespace oge
