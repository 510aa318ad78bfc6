#include "primitives/recurrent.h"

#include "ir/aten_emitter.h"
#include "primitives/all.h"

namespace oge {
namespace {

/// The layer as one loop for each direction.
Exprs runAsLoops(const Layer& layer) {
  const Sequences sequences = layer.sequences();
  Exprs outputs;
  std::vector<Exprs> last(layer.states.size());
  for (int64_t direction = 0; direction < std::ssize(layer.directions); ++direction) {
    const CellWeights& weights = layer.directions[direction];
    const bool reversed = direction == 1;
    const Expr gates = sequences.toSteps(weights.inputGates(layer.tokens), reversed);
    const Exprs results =
        loop(sequences.steps(), layer.statesOf(direction), [&](Expr step, const Exprs& states) {
          const Exprs next = stepCell(layer.cell, weights, gather(gates, 0, step), states);
          return Step{next, next, {}};
        });
    outputs.push_back(sequences.toTokens(results[last.size()], reversed));
    for (size_t i = 0; i < last.size(); ++i) {
      last[i].push_back(sequences.ragged() ? sequences.atEnd(results[last.size() + i])
                                           : results[i]);
    }
  }
  Exprs results = {concat(outputs, 1)};
  for (const Exprs& states : last) results.push_back(stack(states, 0));
  return results;
}

Types inferRecurrent(const Node& node) {
  const Layer layer = Layer::of(node);
  const Expr h = layer.states[0];
  Types types = {{h.dtype(), {layer.tokens.size(0), h.size(0) * h.size(2)}}};
  for (Expr state : layer.states) types.push_back(typeOf(state));
  return types;
}

AtenValues emitAten(const Node& node, AtenEmitter& aten) {
  static const char* const kNames[] = {"aten::lstm", "aten::gru", "aten::rnn_tanh",
                                       "aten::rnn_relu"};
  const Layer layer = Layer::of(node);
  const Sequences sequences = layer.sequences();
  const std::string name = kNames[static_cast<size_t>(layer.cell)];
  const AtenArgument states =
      layer.cell == Cell::Lstm ? AtenArgument(layer.states) : AtenArgument(layer.states[0]);
  const Exprs weights = node.inputsFrom(2 + layer.states.size());
  const bool both = layer.directions.size() == 2;
  if (sequences.ragged()) {
    return aten.call(name + ".data", {layer.tokens, layer.timing, states, weights, true, int64_t{1},
                                      0.0, false, both});
  }
  AtenValues results = aten.call(name + ".input", {sequences.toSteps(layer.tokens), states, weights,
                                                   true, int64_t{1}, 0.0, false, both, false});
  results[0] = aten.call("aten::flatten.using_ints", {results[0], int64_t{0}, int64_t{1}}).front();
  return results;
}

}  // namespace

namespace prim {

const Primitive recurrent{.name = "recurrent",
                          .infer = inferRecurrent,
                          .pullback = pullBackRecurrent,
                          .expand = [](const Node& node) { return runAsLoops(Layer::of(node)); },
                          .aten = emitAten};

}  // namespace prim

Expr CellWeights::inputGates(Expr x) const { return matmul(x, transpose(input)) + inputBias; }
Expr CellWeights::hiddenGates(Expr h) const { return matmul(h, transpose(hidden)) + hiddenBias; }

Layer Layer::of(const Node& recurrent) {
  Layer layer{cellOf(recurrent), recurrent[0], recurrent[1], {}, {}};
  size_t next = 2;
  while (layer.states.size() < stateCount(layer.cell)) layer.states.push_back(recurrent[next++]);
  for (; next < recurrent.inputs.size(); next += 4) {
    layer.directions.push_back(
        {recurrent[next], recurrent[next + 1], recurrent[next + 2], recurrent[next + 3], {}});
  }
  return layer;
}

Exprs Layer::statesOf(int64_t direction) const {
  Exprs selected;
  for (Expr state : states) selected.push_back(select(state, 0, direction));
  return selected;
}

Exprs runLayer(const Layer& layer) {
  if (layer.directions.at(0).projection) return runAsLoops(layer);
  Exprs operands = {layer.tokens, layer.timing};
  operands.insert(operands.end(), layer.states.begin(), layer.states.end());
  for (const CellWeights& w : layer.directions) {
    operands.insert(operands.end(), {w.input, w.hidden, w.inputBias, w.hiddenBias});
  }
  return emitAll(prim::recurrent, operands, {{"cell", static_cast<int64_t>(layer.cell)}});
}

Expr gateOf(Expr gates, int64_t which, int64_t count) {
  const Expr width = divideSizes(gates.size(-1), count);
  return slice(gates, -1, which * width, width);
}

Exprs stepCell(Cell cell, const CellWeights& weights, Expr inputGates, const Exprs& states) {
  const Expr h = states.at(0), hiddenGates = weights.hiddenGates(h);
  if (cell == Cell::Gru) {
    const auto both = [&](int64_t i) {
      return gateOf(inputGates, i, 3) + gateOf(hiddenGates, i, 3);
    };
    const Expr fresh =
        tanh(gateOf(inputGates, 2, 3) + sigmoid(both(0)) * gateOf(hiddenGates, 2, 3));
    return {fresh + sigmoid(both(1)) * (h - fresh)};
  }
  const Expr gates = inputGates + hiddenGates;
  if (cell != Cell::Lstm) return {cell == Cell::Tanh ? tanh(gates) : relu(gates)};
  const LstmSteps next = LstmSteps::after(gates, states.at(1));
  return {weights.projection ? matmul(next.h, transpose(weights.projection)) : next.h, next.c};
}

}  // namespace oge
