// The gradient of a recurrent layer. All slopes are computed at once, which leaves the loop one
// product and a few scalings. An LSTM keeps its gates for that. For the others, the outputs give
// the state before every step, from which the gates are computed again.
#include "primitives/all.h"
#include "primitives/recurrent.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// One direction of a layer, and what it computed.
struct Pass {
  Sequences sequences;
  bool reversed;
  CellWeights weights;
  Exprs initial;
  /// As tokens: the inputs, the outputs, and the outputs of the step before.
  Expr x, h, previous;

  /// The cotangents of the outputs (or undefined) and of the last states.
  Expr gOutput;
  Exprs gLast;
};

/// As tokens, the cotangents of the two products; and those of the initial states.
struct Cotangents {
  Expr inputGates, hiddenGates;
  Exprs initial;
};

/// As tokens, what a state was before each step, given what it was after each.
Expr before(const Pass& pass, Expr initial, Expr steps) {
  const Expr shifted = slice(concat({unsqueeze(initial, 0), steps}, 0), 0, 0, steps.size(0));
  return pass.sequences.toTokens(shifted, pass.reversed);
}

/// Gets one step of each factor, and the cotangents of the states after that step. Gives those of
/// the states before it, and the values to keep.
using BackwardStep = std::function<Step(const Exprs& factors, const Exprs& g)>;

/// Runs against the direction of the pass. The factors are zero past a sequence's end, so short
/// sequences need no mask. Returns the cotangents of the initial states, then what was kept.
Exprs runBackwards(const Pass& pass, const Exprs& factors, const BackwardStep& body) {
  const Sequences& sequences = pass.sequences;
  const bool reversed = !pass.reversed;
  Exprs laidOut;
  for (Expr factor : factors) laidOut.push_back(sequences.toSteps(factor, reversed));
  if (pass.gOutput) laidOut.push_back(sequences.toSteps(pass.gOutput, reversed));

  const size_t states = pass.gLast.size();
  const Exprs results = overRows(laidOut, pass.gLast, [&](const Exprs& present, Exprs g) {
    if (pass.gOutput) g[0] = g[0] + present.back();
    Step next = body(present, g);
    next.scanned.insert(next.scanned.begin(), next.carried.begin(), next.carried.end());
    return next;
  });

  Exprs found;
  for (size_t i = 0; i < states; ++i) {
    found.push_back(sequences.ragged() ? sequences.atEnd(results[states + i]) : results[i]);
  }
  for (size_t i = 2 * states; i < results.size(); ++i) {
    found.push_back(sequences.toTokens(results[i], reversed));
  }
  return found;
}

/// As steps: the cotangent of a last state where each sequence ends, and zeros elsewhere.
Expr atEnds(const Sequences& sequences, Expr g) {
  const Expr last =
      (sequences.ragged() ? unsqueeze(sequences.lengths(), 1) : sequences.steps()) - 1;
  return masked(g, eq(alongAxis(iota(sequences.steps()), 0, 3), last));
}

/// It keeps the layout of the forward pass. Past a sequence's end all cotangents are zero.
Cotangents throughLstm(const Pass& pass, const LstmSteps& s) {
  const Sequences& sequences = pass.sequences;
  const Expr written = s.in * s.fresh;
  // The slopes of c by the first three gates, and of h by the last.
  const Expr slopes = concat(
      {written * (1 - s.in), s.kept * (1 - s.forget), s.in - written * s.fresh, s.h * (1 - s.out)},
      2);
  Expr toH = pass.gOutput ? sequences.toSteps(pass.gOutput, pass.reversed) : zerosLike(s.h);
  if (!isAll(pass.gLast[0], 0)) toH = toH + atEnds(sequences, pass.gLast[0]);
  Exprs stacks{slopes, s.out - s.h * s.squashed, s.forget, toH};
  if (!isAll(pass.gLast[1], 0)) stacks.push_back(atEnds(sequences, pass.gLast[1]));

  const auto step = [&](const Exprs& at, const Exprs& g) {
    const Expr gOutput = g[0] + at[3],
               gCell = (at.size() > 4 ? g[1] + at[4] : g[1]) + gOutput * at[1];
    const Expr gGates = at[0] * concat({gCell, gCell, gCell, gOutput}, 1);
    return Step{{matmul(gGates, pass.weights.hidden), gCell * at[2]}, {gGates}, {}};
  };
  const Expr none = zerosLike(pass.initial[0]);
  const Exprs found = overRows(stacks, {none, none}, step, true);
  const Expr gGates = sequences.toTokens(flip(found[2], 0), pass.reversed);
  return {gGates, gGates, {found[0], found[1]}};
}

Cotangents throughGru(const Pass& pass) {
  const Expr input = pass.weights.inputGates(pass.x);
  const Expr hidden = pass.weights.hiddenGates(pass.previous);
  const Expr reset = sigmoid(gateOf(input, 0, 3) + gateOf(hidden, 0, 3));
  const Expr keep = sigmoid(gateOf(input, 1, 3) + gateOf(hidden, 1, 3));
  const Expr recalled = reset * gateOf(hidden, 2, 3), fresh = tanh(gateOf(input, 2, 3) + recalled);

  // The slopes of h by each gate. Only the last differs between the two products.
  const Expr byFresh = (1 - keep) * (1 - square(fresh));
  const Expr byReset = byFresh * recalled * (1 - reset);
  const Expr byKeep = (pass.previous - fresh) * keep * (1 - keep);
  const Expr inputSlopes = concat({byReset, byKeep, byFresh}, 1);
  const Expr hiddenSlopes = concat({byReset, byKeep, byFresh * reset}, 1);
  const auto thrice = [](Expr g) { return concat({g, g, g}, 1); };
  const Exprs found =
      runBackwards(pass, {hiddenSlopes, keep}, [&](const Exprs& at, const Exprs& g) {
        return Step{{g[0] * at[1] + matmul(at[0] * thrice(g[0]), pass.weights.hidden)}, g, {}};
      });
  return {inputSlopes * thrice(found[1]), hiddenSlopes * thrice(found[1]), {found[0]}};
}

Cotangents throughElman(const Pass& pass, Cell cell) {
  const Expr slope = cell == Cell::Tanh ? 1 - square(pass.h) : cast(~(pass.h <= 0), pass.h.dtype());
  const Exprs found = runBackwards(pass, {slope}, [&](const Exprs& at, const Exprs& g) {
    const Expr gGates = cell == Cell::Tanh ? at[0] * g[0] : masked(g[0], at[0] > 0);
    return Step{{matmul(gGates, pass.weights.hidden)}, {gGates}, {}};
  });
  return {found[1], found[1], {found[0]}};
}

Pass passOf(const Layer& layer, int64_t direction, Expr outputs, const Exprs& g) {
  const int64_t directions = std::ssize(layer.directions);
  Pass pass{.sequences = layer.sequences(),
            .reversed = direction == 1,
            .weights = layer.directions[direction],
            .initial = layer.statesOf(direction),
            .x = layer.tokens,
            .h = gateOf(outputs, direction, directions),
            .previous = {},
            .gOutput = g[0] ? gateOf(g[0], direction, directions) : Expr(),
            .gLast = {}};
  pass.previous = before(pass, pass.initial[0], pass.sequences.toSteps(pass.h, pass.reversed));
  for (size_t i = 0; i < pass.initial.size(); ++i) {
    pass.gLast.push_back(g[1 + i] ? select(g[1 + i], 0, direction) : zerosLike(pass.initial[i]));
  }
  return pass;
}

}  // namespace

Exprs pullBackRecurrent(const Node& node, const Exprs& g, const std::vector<bool>& wanted) {
  const Layer layer = Layer::of(node);
  Exprs gradients(2 + layer.states.size());
  std::vector<Exprs> gInitial(layer.states.size());
  for (int64_t direction = 0; direction < std::ssize(layer.directions); ++direction) {
    const Pass pass = passOf(layer, direction, node.outputs[0], g);
    const Cotangents found = layer.cell == Cell::Lstm
                                 ? throughLstm(pass, LstmSteps::of(node, direction))
                             : layer.cell == Cell::Gru ? throughGru(pass)
                                                       : throughElman(pass, layer.cell);
    const Expr gTokens = matmul(found.inputGates, pass.weights.input);
    gradients[0] = gradients[0] ? gradients[0] + gTokens : gTokens;
    for (size_t i = 0; i < gInitial.size(); ++i) gInitial[i].push_back(found.initial[i]);
    gradients.insert(gradients.end(), {matmul(transpose(found.inputGates), pass.x),
                                       matmul(transpose(found.hiddenGates), pass.previous),
                                       sum(found.inputGates, {0}), sum(found.hiddenGates, {0})});
  }
  for (size_t i = 0; i < gInitial.size(); ++i) gradients[2 + i] = stack(gInitial[i], 0);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!wanted[i]) gradients[i] = Expr();
  }
  return gradients;
}

}  // namespace oge
