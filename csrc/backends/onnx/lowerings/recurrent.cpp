#include "backends/onnx/lowerings/recurrent.h"

#include <cmath>

#include "backends/onnx/lowerings/common.h"
#include "primitives/recurrent.h"

namespace oge {
namespace {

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

Exprs runEquallyLong(Layer layer, const Target& target) {
  const Sequences sequences = layer.sequences();
  // An empty batch gets a sequence of zeros.
  const Expr batch = layer.states[0].size(1);
  const Expr spare = avoids(target, fault::emptyRecurrentBatch) ? largerSize(1 - batch, 0) : 0;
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

Exprs runFused(const Layer& layer, bool withLengths, const Target& target) {
  if (!layer.sequences().ragged()) return runEquallyLong(layer, target);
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
    return node.op->expand(node);
  }
  // Those clip their gates, which makes a number of NaN.
  // A quantiser would scale all weights to the large ones that stand in for `sequence_lens`.
  Exprs fused =
      runFused(layer, node.has(kFusedAlone) && supports(target, can::sequenceLengths), target);
  Exprs tested = node.inputs;
  tested.erase(tested.begin() + 1);
  const auto otherwise = [&] {
    if (supports(target, can::branchForSpeed) && !node.has(kFusedAlone))
      return node.op->expand(node);
    Exprs results = withNanPassedOn(layer, fused);
    if (!supports(target, can::branchForSpeed)) return results;
    Expr holds = ~any(isInf(layer.tokens), allAxes(layer.tokens));
    for (const Expr state : layer.states) holds = holds & ~any(isInf(state), allAxes(state));
    for (Expr& x : results) x = checked(x, holds, "an LSTM gets an infinite input or state");
    return results;
  };
  return whileFinite(
      target, tested, node.outputs, [&] { return fused; }, otherwise);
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

const Primitive prim::fused_recurrent{.name = "fused_recurrent", .infer = inferFused};

void lowerRecurrent(Lowerings& table) {
  table[&prim::recurrent] = {.legalise = legaliseRecurrent};
  table[&prim::fused_recurrent] = {.onnx = emitFused};
}

}  // namespace oge
