#include "primitives/recurrent.h"

#include <cmath>

#include "ir/aten_emitter.h"
#include "ir/onnx_emitter.h"
#include "primitives/all.h"
#include "primitives/branching.h"
#include "primitives/guards.h"

namespace oge {
namespace {

Cell cellOf(const Node& node) { return static_cast<Cell>(node.integer("cell")); }
size_t stateCount(Cell cell) { return cell == Cell::Lstm ? 2 : 1; }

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

/// One weight of all directions, with the gates in ONNX's order.
Expr onnxWeights(const Layer& layer, Expr CellWeights::*which) {
  const Ints order = layer.cell == Cell::Lstm  ? Ints{0, 3, 1, 2}
                     : layer.cell == Cell::Gru ? Ints{1, 0, 2}
                                               : Ints{0};
  const Expr width = layer.states[0].size(2);
  Exprs directions;
  for (const CellWeights& weights : layer.directions) {
    Exprs gates;
    for (int64_t gate : order) gates.push_back(slice(weights.*which, 0, gate * width, width));
    directions.push_back(concat(gates, 0));
  }
  return stack(directions, 0);
}

/// `steps` is [steps, batch, features], and `input` the layer's input weights in ONNX's order.
Exprs emitLayer(const Layer& layer, Expr steps, Expr input, Expr lengths = {}) {
  Exprs operands = {steps, input, onnxWeights(layer, &CellWeights::hidden),
                    concat({onnxWeights(layer, &CellWeights::inputBias),
                            onnxWeights(layer, &CellWeights::hiddenBias)},
                           1)};
  operands.insert(operands.end(), layer.states.begin(), layer.states.end());
  if (lengths) operands.push_back(lengths);
  return emitAll(prim::fused_recurrent, operands, {{"cell", static_cast<int64_t>(layer.cell)}});
}

Exprs runEquallyLong(Layer layer) {
  const Sequences sequences = layer.sequences();
  // ONNX Runtime ends the process on an empty batch, so such a one gets a sequence of zeros.
  const Expr batch = layer.states[0].size(1), spare = largerSize(1 - batch, 0);
  for (Expr& state : layer.states) state = pad(state, 1, 0, spare);
  Exprs results = emitLayer(layer, pad(sequences.toSteps(layer.tokens), 1, 0, spare),
                            onnxWeights(layer, &CellWeights::input));
  for (Expr& result : results) result = slice(result, -2, 0, batch);
  results[0] = sequences.toTokens(flatten(transpose(results[0], 1, 2), 2, 3));
  return results;
}

/// Some runtimes ignore the operators' `sequence_lens`. So a direction runs forwards, on sequences
/// that all start at step 0, and its last h is read from its outputs.
Exprs runRagged(Layer layer, int64_t direction, bool withLengths) {
  const Sequences sequences = layer.sequences();
  layer.directions = {CellWeights(layer.directions[direction])};
  for (Expr& state : layer.states) state = slice(state, 0, direction, 1);
  Expr steps = sequences.toSteps(layer.tokens, direction == 1);
  Expr input = onnxWeights(layer, &CellWeights::input);
  Expr lengths;
  if (withLengths) {
    lengths = cast(sum(sequences.live(), {0}), DType::Int32);
  } else if (layer.cell == Cell::Lstm) {
    // One more feature is 1 past a sequence's end. It shuts the input gate and opens the forget
    // gate, so that c stays as it is.
    constexpr double kDecisive = 1e4;
    const Expr width = layer.states[0].size(2);
    const Expr push = reshape(floatVector({-kDecisive, 0, kDecisive, 0}, DType::Float), {4, 1});
    steps = concat({steps, cast(unsqueeze(~sequences.live(), 2), steps.dtype())}, 2);
    input = concat(
        {input, cast(reshape(expand(push, {4, width}), {1, 4 * width, 1}), input.dtype())}, 2);
  }
  Exprs results = emitLayer(layer, steps, input, lengths);
  const Expr outputs = squeeze(results[0], 1);
  results[0] = sequences.toTokens(outputs, direction == 1);
  results[1] = unsqueeze(sequences.atEnd(outputs), 0);
  return results;
}

Exprs runFused(const Layer& layer, bool withLengths) {
  if (!layer.sequences().ragged()) return runEquallyLong(layer);
  Exprs results = runRagged(layer, 0, withLengths);
  if (layer.directions.size() == 1) return results;
  const Exprs backwards = runRagged(layer, 1, withLengths);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = concat({results[i], backwards[i]}, i == 0 ? 1 : 0);
  }
  return results;
}

/// The fused results, with NaN from where a sequence or its first state has one.
Exprs withNanPassedOn(const Layer& layer, Exprs results) {
  const Sequences sequences = layer.sequences();
  const auto nanOfRows = [](Expr x) { return sum(masked(x, isNan(x)), {-1}, true); };
  Exprs outputs, last;
  for (int64_t direction = 0; direction < std::ssize(layer.directions); ++direction) {
    const Expr own = sequences.toSteps(nanOfRows(layer.tokens), direction == 1);
    // The first step with a NaN, or else the number of steps.
    const Expr first = argmax(pad(cast(isNan(own), DType::Float), 0, 0, 1, 1), 0, true);
    const Expr after = alongAxis(iota(own.size(0)), 0, own.rank()) >= first;
    Expr steps = masked(scalar(std::nan(""), own.dtype()), after);
    for (const Expr state : layer.statesOf(direction)) steps = steps + nanOfRows(state);
    const Expr tokens = sequences.toTokens(steps, direction == 1);
    outputs.push_back(expand(tokens, {tokens.size(0), layer.states[0].size(2)}));
    last.push_back(sequences.atEnd(steps));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Expr spoilt = i == 0 ? concat(outputs, 1) : stack(last, 0);
    results[i] = reshape(results[i] + spoilt, results[i].shape());
  }
  return results;
}

Exprs legaliseRecurrent(const Node& node, const Target& target) {
  const Layer layer = Layer::of(node);
  const DType dtype = layer.tokens.dtype();
  // Runtimes have the fused operators for these dtypes only.
  if ((dtype != DType::Float && dtype != DType::Half) || !layer.states[0].size(2).integer()) {
    return runAsLoops(layer);
  }
  // Those clip their gates, which makes a number of NaN.
  // A quantiser would scale all weights to the large ones that stand in for `sequence_lens`.
  Exprs fused = runFused(layer, node.has(kFusedAlone) && !target.portable), tested = node.inputs;
  tested.erase(tested.begin() + 1);
  const auto otherwise = [&] {
    if (!avoidsBranches(target) && !node.has(kFusedAlone)) return runAsLoops(layer);
    Exprs results = withNanPassedOn(layer, fused);
    if (avoidsBranches(target)) return results;
    Expr holds = ~any(isInf(layer.tokens), allAxes(layer.tokens));
    for (const Expr state : layer.states) holds = holds & ~any(isInf(state), allAxes(state));
    for (Expr& x : results) x = checked(x, holds, "an LSTM gets an infinite input or state");
    return results;
  };
  return whileFinite(
      target, tested, node.outputs, [&] { return fused; }, otherwise);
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

Types inferFused(const Node& node) {
  const Expr h = node[4];
  Types types = {{h.dtype(), {node[0].size(0), h.size(0), h.size(1), h.size(2)}}};
  types.insert(types.end(), stateCount(cellOf(node)), typeOf(h));
  return types;
}

Names emitFused(const Node& node, OnnxEmitter& onnx) {
  const Cell cell = cellOf(node);
  const size_t states = stateCount(cell);
  const int64_t directions = fixedSize(node[4].size(0), "the number of directions");
  OnnxAttributes attributes = {
      {"hidden_size", fixedSize(node[4].size(2), "the hidden size")},
      {"direction", std::string(directions == 2 ? "bidirectional" : "forward")}};
  if (cell == Cell::Gru) attributes["linear_before_reset"] = int64_t{1};
  if (cell == Cell::Tanh || cell == Cell::Relu) {
    attributes["activations"] = Names(directions, cell == Cell::Tanh ? "Tanh" : "Relu");
  }
  std::vector<OnnxOperand> inputs = {node[0], node[1], node[2], node[3], Expr()};
  if (node.inputs.size() > 4 + states) inputs.back() = node.inputs.back();
  for (size_t i = 0; i < states; ++i) inputs.emplace_back(node[4 + i]);
  const char* type = cell == Cell::Lstm ? "LSTM" : cell == Cell::Gru ? "GRU" : "RNN";
  return onnx.nodeWithOutputs(type, inputs, std::move(attributes), 1 + states, "");
}

}  // namespace

namespace prim {

const Primitive recurrent{.name = "recurrent",
                          .infer = inferRecurrent,
                          .pullback = pullBackRecurrent,
                          .expand = [](const Node& node) { return runAsLoops(Layer::of(node)); },
                          .legalise = legaliseRecurrent,
                          .aten = emitAten};

const Primitive fused_recurrent{.name = "fused_recurrent", .infer = inferFused, .onnx = emitFused};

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
  const auto gate = [&](int64_t i) { return gateOf(gates, i, 4); };
  const Expr c = sigmoid(gate(1)) * states.at(1) + sigmoid(gate(0)) * tanh(gate(2));
  const Expr output = sigmoid(gate(3)) * tanh(c);
  return {weights.projection ? matmul(output, transpose(weights.projection)) : output, c};
}

}  // namespace oge
