// Packed sequences and recurrent layers.
#include "ops/dropout.h"
#include "ops/families.h"
#include "ops/positions.h"
#include "primitives/recurrent.h"

namespace oge {
namespace {

Exprs pack(const Call& c) {
  const Expr x = c.flag("batch_first") ? transpose(c["input"], 0, 1) : c["input"];
  Expr lengths = reshape(cast(c["lengths"], DType::Int64), {x.size(1)});
  const Expr bounds = slice(pad(lengths, 0, 1, 0, x.size(0)), 0, 0, x.size(1));
  lengths = checked(lengths, all((lengths > 0) & (lengths <= bounds), {0}),
                    "the lengths to pack must be positive, sorted, and within the padded length");
  const Expr batchSizes = conjugate(lengths);
  const Sequences sequences(batchSizes, x.size(1), asSize(sum(lengths, {0})));
  return {sequences.toTokens(slice(x, 0, 0, sequences.steps())), batchSizes};
}

Sequences packedSequences(const Call& c) {
  return {c["batch_sizes"], conjugate(c["batch_sizes"]).size(0), c["data"].size(0)};
}

Exprs unpack(const Call& c) {
  const Sequences sequences = packedSequences(c);
  const Expr fill = cast(c["padding_value"], c["data"].dtype()), total = asSize(c["total_length"]);
  Expr x = sequences.toSteps(c["data"]);
  if (fill.number() != 0.0) {
    const Expr live = sequences.live();
    Shape shape = live.shape();
    shape.resize(x.rank(), Expr(1));
    x = where(reshape(live, shape), x, fill);
  }
  if (total != sequences.steps() && !provablyAtLeast(0, total)) {
    x = checked(x, total >= sequences.steps(), "total_length is less than the longest length");
    x = pad(x, 0, 0, total - sequences.steps(), fill);
  }
  return {c.flag("batch_first") ? transpose(x, 0, 1) : x, sequences.lengths()};
}

Expr padSequence(const Call& c) {
  Exprs sequences = c.list("sequences");
  const DType dtype = sequences.at(0).dtype();
  const bool left = c.text("padding_side") == "left";
  Expr longest = 0;
  for (Expr x : sequences) longest = largerSize(x.size(0), longest);
  for (Expr& x : sequences) {
    const Expr missing = longest - x.size(0);
    x = pad(cast(x, dtype), 0, left ? missing : 0, left ? 0 : missing,
            cast(c["padding_value"], dtype));
  }
  return stack(sequences, c.flag("batch_first") ? 0 : 1);
}

CellWeights withBiases(Expr input, Expr hidden, Expr inputBias, Expr hiddenBias) {
  const Expr none = zeros({input.size(0)}, input.dtype());
  return {input, hidden, inputBias ? inputBias : none, hiddenBias ? hiddenBias : none, {}};
}

/// The flat list of parameters, for each direction of each layer in turn.
std::vector<CellWeights> groupWeights(const Exprs& flat, size_t groups, bool biases) {
  const size_t each = flat.size() / groups;
  std::vector<CellWeights> grouped;
  for (size_t i = 0; i < flat.size(); i += each) {
    grouped.push_back(withBiases(flat[i], flat[i + 1], biases ? flat[i + 2] : Expr(),
                                 biases ? flat[i + 3] : Expr()));
    if (each % 2 == 1) grouped.back().projection = flat[i + each - 1];
  }
  return grouped;
}

/// All layers, on tokens. Gives the outputs, then the last states of every layer.
Exprs runStack(const Call& c, Cell cell, Expr tokens, Expr timing, Expr batch) {
  const int64_t layers = c.integer("num_layers"), directions = c.flag("bidirectional") ? 2 : 1;
  const auto weights = groupWeights(c.list("params"), layers * directions, c.flag("has_biases"));
  const double rate = c.flag("train") ? c.number("dropout") : 0;
  const Exprs initial = c.list("hx");
  std::vector<Exprs> last(initial.size());
  for (int64_t i = 0; i < layers; ++i) {
    const auto first = weights.begin() + i * directions;
    if (i > 0 && rate > 0) tokens = randomlyDropped(c, tokens, rate);
    Layer layer{cell, tokens, timing, {}, {first, first + directions}};
    for (Expr state : initial) {
      const Shape shape = {Expr(directions), batch, state.size(2)};
      layer.states.push_back(state.number() == 0.0 && !state.active()
                                 ? zeros(shape, state.dtype())
                                 : reshape(slice(state, 0, i * directions, directions), shape));
    }
    const Exprs results = runLayer(layer);
    tokens = results[0];
    for (size_t j = 0; j < last.size(); ++j) last[j].push_back(results[1 + j]);
  }
  Exprs results = {tokens};
  for (const Exprs& states : last) results.push_back(concat(states, 0));
  return results;
}

void addRecurrent(OpTable& ops, const std::string& name, Cell cell) {
  ops.add(name + ".data", [cell](const Call& c) {
    return runStack(c, cell, c["data"], c["batch_sizes"], conjugate(c["batch_sizes"]).size(0));
  });
  ops.add(name + ".input", [cell](const Call& c) {
    const auto timeFirst = [&](Expr x) { return c.flag("batch_first") ? transpose(x, 0, 1) : x; };
    const Expr x = timeFirst(c["input"]);
    Exprs results = runStack(c, cell, flatten(x, 0, 1), x.size(0), x.size(1));
    results[0] = timeFirst(unflatten(results[0], 0, {x.size(0), x.size(1)}));
    return results;
  });
  ops.add(name + "_cell", [cell](const Call& c) {
    const CellWeights weights = withBiases(c["w_ih"], c["w_hh"], c["b_ih"], c["b_hh"]);
    return stepCell(cell, weights, weights.inputGates(c["input"]), c.list("hx"));
  });
}

}  // namespace

void addSequences(OpTable& ops) {
  ops.add("_pack_padded_sequence", pack);
  ops.add("_pad_packed_sequence", unpack);
  ops.add("pad_sequence", padSequence);
  addRecurrent(ops, "lstm", Cell::Lstm);
  addRecurrent(ops, "gru", Cell::Gru);
  addRecurrent(ops, "rnn_tanh", Cell::Tanh);
  addRecurrent(ops, "rnn_relu", Cell::Relu);
}

}  // namespace oge
