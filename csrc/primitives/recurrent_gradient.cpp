// The gradient of a recurrent layer. Its outputs give the state before every step, so all gates are
// recomputed at once, for real tokens only. That leaves the loop one product and a few scalings.
#include "primitives/all.h"
#include "primitives/recurrent.h"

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
  const Expr shifted = concat({unsqueeze(initial, 0), slice(steps, 0, 0, steps.size(0) - 1)}, 0);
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
  const Expr gOutput = pass.gOutput ? sequences.toSteps(pass.gOutput, reversed) : Expr();

  const size_t states = pass.gLast.size();
  const Exprs results = loop(sequences.steps(), pass.gLast, [&](Expr step, Exprs g) {
    Exprs present;
    for (Expr factor : laidOut) present.push_back(gather(factor, 0, step));
    if (gOutput) g[0] = g[0] + gather(gOutput, 0, step);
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

/// The cell state after every step, which the layer does not give.
Expr cellSteps(const Pass& pass, Expr forget, Expr written) {
  const Expr kept = pass.sequences.toSteps(forget, pass.reversed);
  const Expr added = pass.sequences.toSteps(written, pass.reversed);
  return loop(pass.sequences.steps(), {pass.initial[1]}, [&](Expr step, const Exprs& c) {
    const Expr next = gather(kept, 0, step) * c[0] + gather(added, 0, step);
    return Step{{next}, {next}, {}};
  })[1];
}

Cotangents throughLstm(const Pass& pass) {
  const Expr gates = pass.weights.inputGates(pass.x) + pass.weights.hiddenGates(pass.previous);
  const Expr in = sigmoid(gateOf(gates, 0, 4)), forget = sigmoid(gateOf(gates, 1, 4));
  const Expr fresh = tanh(gateOf(gates, 2, 4)), out = sigmoid(gateOf(gates, 3, 4));
  const Expr written = in * fresh, cells = cellSteps(pass, forget, written);
  const Expr kept = forget * before(pass, pass.initial[1], cells);
  const Expr squashed = tanh(pass.sequences.toTokens(cells, pass.reversed)), h = out * squashed;

  // The slopes of c by the first three gates, and of h by the last.
  const Expr slopes =
      concat({written * (1 - in), kept * (1 - forget), in - written * fresh, h * (1 - out)}, 1);
  const Exprs found = runBackwards(
      pass, {slopes, out - h * squashed, forget}, [&](const Exprs& at, const Exprs& g) {
        const Expr gCell = g[1] + g[0] * at[1];
        const Expr gGates = at[0] * concat({gCell, gCell, gCell, g[0]}, 1);
        return Step{{matmul(gGates, pass.weights.hidden), gCell * at[2]}, {gGates}, {}};
      });
  return {found[2], found[2], {found[0], found[1]}};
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
    const Cotangents found = layer.cell == Cell::Lstm  ? throughLstm(pass)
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
