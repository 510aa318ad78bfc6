// One layer of an LSTM, a GRU or an Elman network, in one direction or both.
#pragma once

#include <vector>

#include "primitives/packing.h"

namespace oge {

namespace prim {
/// (tokens, timing, states..., weights...), "cell": the operands of a Layer, with the four weights
/// of each direction in turn. The outputs are those of runLayer.
extern const Primitive recurrent;
/// The same operands, "cell", "direction": all that an LSTM computes in one direction, which its
/// gradient reads. The outputs are those of LstmSteps.
extern const Primitive lstm_steps;
}  // namespace prim

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };
inline Cell cellOf(const Node& node) { return static_cast<Cell>(node.integer("cell")); }
inline size_t stateCount(Cell cell) { return cell == Cell::Lstm ? 2 : 1; }

/// The weights of one direction, with the gates in PyTorch's order.
struct CellWeights {
  Expr input, hidden, inputBias, hiddenBias;
  /// Undefined, unless an LSTM projects its output.
  Expr projection;

  Expr inputGates(Expr x) const;
  Expr hiddenGates(Expr h) const;
};

struct Layer {
  Cell cell = Cell::Lstm;
  /// [tokens, features], laid out as `timing` says: see Sequences.
  Expr tokens, timing;
  /// h, and for an LSTM c: [directions, batch, width].
  Exprs states;
  /// The second direction runs backwards.
  std::vector<CellWeights> directions;

  static Layer of(const Node& recurrent);
  Sequences sequences() const { return {timing, states.at(0).size(1), tokens.size(0)}; }
  Exprs statesOf(int64_t direction) const;
};

/// The outputs, [tokens, directions * width], and then the last states.
Exprs runLayer(const Layer& layer);

/// The states after one step.
Exprs stepCell(Cell cell, const CellWeights& weights, Expr inputGates, const Exprs& states);
/// One of `count` equal parts of the last axis.
Expr gateOf(Expr gates, int64_t which, int64_t count);

/// Each is [steps, batch, width], laid out by Sequences::toSteps. `kept` is the forget gate times
/// the c of the step before, and `squashed` is tanh(c).
struct LstmSteps {
  Expr h, c, in, forget, fresh, out, kept, squashed;

  /// One step, from the sums at its gates and the c of the step before.
  static LstmSteps after(Expr gates, Expr before);
  /// For the operands of a `recurrent` node.
  static LstmSteps of(const Node& recurrent, int64_t direction);
};

/// Where the gradient of an LSTM needs its steps, the layer's outputs are read from those too.
Program shareLstmSteps(const Program& program);

/// The pullback of prim::recurrent.
Exprs pullBackRecurrent(const Node& node, const Exprs& g, const std::vector<bool>& wanted);

}  // namespace oge
