// Arithmetic, movement, reductions and products, on all samples at once.
#include "passes/batch_rules.h"
#include "primitives/all.h"
#include "primitives/map.h"

namespace oge {
namespace {

Ints shifted(Ints axes) {
  for (int64_t& axis : axes) ++axis;
  return axes;
}

/// For a primitive that works along its "axis" or "axes", and leaves other axes alone.
Exprs emitShifted(const Batch& b, Exprs inputs) {
  Attributes attributes = b.node.attributes;
  if (b.node.has("axis")) attributes["axis"] = b.axis();
  if (b.node.has("axes")) attributes["axes"] = shifted(b.node.integers("axes"));
  return emitAll(*b.node.op, std::move(inputs), std::move(attributes), b.node.payload);
}

Exprs batchAlongAxes(const Batch& b) {
  Exprs inputs = b.sharedFrom(1);
  inputs.insert(inputs.begin(), b[0]);
  return emitShifted(b, inputs);
}

Exprs batchAllOperands(const Batch& b) {
  Exprs inputs;
  for (size_t i = 0; i < b.inputs.size(); ++i) inputs.push_back(b.whole(i));
  return emitShifted(b, inputs);
}

Exprs batchPermute(const Batch& b) {
  Ints order = shifted(b.node.integers("order"));
  order.insert(order.begin(), 0);
  return {permute(b[0], order)};
}

Exprs batchExpand(const Batch& b) {
  const Shape shape = b.all(b.sharedFrom(1));
  return {expand(b.aligned(0, b.node.result().rank()), shape)};
}

/// x: (samples, ...); positions: (samples, length).
Expr readEach(Expr x, int64_t axis, Expr positions) {
  Shape shape(x.shape().size(), Expr(1));
  shape[0] = positions.size(0);
  shape[axis] = positions.size(1);
  return gatherElements(x, axis,
                        expand(reshape(positions, shape), withSize(x.shape(), axis, shape[axis])));
}

Exprs batchSlice(const Batch& b) {
  if (b.onlyFirst()) return batchAlongAxes(b);
  const Expr offsets = iota(b.shared(2)) * b.node.integer("step");
  const Expr positions = b.aligned(1, 1) + offsets;
  if (b.mapped[0]) return {readEach(b[0], b.axis(), positions)};
  return {moveAxis(gather(b[0], b.axis() - 1, positions), b.axis() - 1, 0)};
}

Exprs batchPad(const Batch& b) {
  if (b.onlyFirst()) return batchAlongAxes(b);
  const Expr x = b.whole(0);
  const Expr length = x.size(b.axis());
  const Expr fill = expand(b.aligned(3, x.rank() - 1), withSize(x.shape(), b.axis(), 1));
  const Expr from = iota(b.resultSize(b.axis() - 1)) - unsqueeze(b.whole(1), 1);
  const Expr positions = where((from >= 0) & (from < length), from, length);
  return {readEach(concat({x, fill}, b.axis()), b.axis(), positions)};
}

Exprs batchMatmul(const Batch& b) {
  const int64_t rank = b.node.result().rank();
  // Against one matrix, the samples are just more rows.
  const auto timesMatrix = [](Expr x, Expr matrix) {
    return reshape(matmul(flatten(x, 0, -2), matrix), withSize(x.shape(), -1, matrix.size(1)));
  };
  if (!b.mapped[1] && b[1].rank() == 2) return {timesMatrix(b[0], b[1])};
  if (!b.mapped[0] && b[0].rank() == 2) {
    return {transpose(timesMatrix(transpose(b[1]), transpose(b[0])))};
  }
  const Expr left = b.aligned(0, rank);
  const Expr right = b.aligned(1, rank);
  // Many outer products are faster without a call of the matrix kernel for each.
  return {left.size(-1).integer() == 1 ? left * right : matmul(left, right)};
}

Exprs batchPolynomial(const Batch& b) {
  Expr total = 0;
  for (const Term& term : termsOf(b.node)) {
    Expr product = term.coefficient;
    for (const Expr factor : term.factors) product = product * b.renewed(factor);
    total = total + product;
  }
  return {total.asWeak(false)};
}

// Another map takes or gives the axis after ours.
Exprs batchEnter(const Batch& b) { return {enterMap(transpose(b[0], 0, 1), b[1])}; }

Exprs batchExit(const Batch& b) {
  const Expr y = emitLike(b.node, b.inputs).front();
  return {b.node.integer("sum") != 0 ? y : transpose(y, 0, 1)};
}

Exprs batchCheck(const Batch& b) {
  return emitLike(b.node, {b.whole(0), b.mapped[1] ? all(b[1], Ints{0}) : b[1]});
}

}  // namespace

Exprs batchElementwise(const Batch& b) {
  Exprs inputs;
  for (size_t i = 0; i < b.inputs.size(); ++i)
    inputs.push_back(b.aligned(i, b.node.result().rank()));
  return emitLike(b.node, inputs);
}

Expr sumMatrixProducts(const Batch& b) {
  if (!b.mapped[0]) return matmul(b[0], sum(b[1], Ints{0}));
  if (!b.mapped[1]) return matmul(sum(b[0], Ints{0}), b[1]);
  // The samples join the axis that is summed over.
  return matmul(flatten(moveAxis(b[0], 0, -2), -2, -1), flatten(moveAxis(b[1], 0, -3), -3, -2));
}

void addTensorBatchRules(BatchRules& rules) {
  for (const char* name : {"flip", "sum", "prod", "amax", "amin", "argmax", "argmin", "softmax",
                           "log_softmax", "cumsum", "standardise", "top_indices"}) {
    rules[name] = batchAlongAxes;
  }
  rules["concat"] = batchAllOperands;
  rules["scatter_elements"] = batchAllOperands;
  rules["gather_elements"] = [](const Batch& b) -> Exprs {
    if (b.mapped[0]) return batchAllOperands(b);
    // All samples read one tensor, so their indices are laid end to end.
    const int64_t axis = b.axis() - 1;
    const Expr read = gatherElements(b[0], axis, flatten(moveAxis(b[1], 0, axis), axis, axis + 1));
    return {moveAxis(unflatten(read, axis, {b.count, b[1].size(axis + 1)}), axis, 0)};
  };
  rules["reshape"] = [](const Batch& b) { return Exprs{reshape(b[0], b.all(b.sharedFrom(1)))}; };
  rules["expand"] = batchExpand;
  rules["permute"] = batchPermute;
  rules["slice"] = batchSlice;
  rules["pad"] = batchPad;
  rules["matmul"] = batchMatmul;
  rules["enter_map"] = batchEnter;
  rules["exit_map"] = batchExit;
  rules["check"] = batchCheck;
  // An int64 scalar is a size to the builder, even if it is a label or a position.
  rules["polynomial"] = batchPolynomial;
  rules["size_quotient"] = [](const Batch& b) { return Exprs{floorDivide(b[0], b[1])}; };
  rules["size_relu"] = [](const Batch& b) { return Exprs{maximum(b[0], 0)}; };
}

}  // namespace oge
