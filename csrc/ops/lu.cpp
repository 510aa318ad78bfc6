#include "ops/lu.h"

#include "ir/aten_emitter.h"
#include "ops/blocked.h"
#include "ops/formulas.h"
#include "ops/matrices.h"
#include "ops/steps.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"

namespace oge::matrices {
namespace {

using namespace formulas;

/// What LAPACK chooses a pivot by.
Expr pivotSize(Expr x) { return isComplex(x.dtype()) ? abs(real(x)) + abs(imag(x)) : abs(x); }

/// The shape of one vector for each of the matrices.
Shape vectorsFor(Expr a, Expr length) {
  return withSize(Shape(a.shape().begin(), a.shape().end() - 1), -1, length);
}

/// For each row, its place in this order.
Expr placesIn(Expr order) {
  return scatterElements(order, -1, order, expand(iota(order.size(-1)), order.shape()),
                         Combine::Replace);
}

/// Each step factors one column of blocks, and goes on with the smaller matrix that is left. Later
/// steps reorder the rows of that column, which is done for all columns at once in the end.
Exprs factorByBlocks(Expr a) {
  const Expr size = a.size(-1), count = blocksFor(size), total = count * kBlock;
  const Expr one = identity(kBlock, kBlock, partOf(a.dtype()));
  const Exprs initial{paddedTo(a, total, total), expand(iota(total), vectorsFor(a, total))};
  const Exprs found = loop(count, initial, [&](Expr k, const Exprs& carried) {
    const Expr done = k * kBlock, left = total - done - kBlock;
    const Expr m = reshape(carried[0], withMatrices(a, total - done, total - done));
    const LuFactors panel = factorLu(columnsOf(m, 0, kBlock));
    const Expr order = reshape(panel.order, vectorsFor(a, total - done));
    const Expr packed = reshape(panel.packed, withMatrices(a, total - done, kBlock));
    const Expr right = columnsOf(m, kBlock, left);
    const Expr upper = solveLowerBlock(lowerPart(rowsOf(packed, 0, kBlock), -1) + one,
                                       rowsInOrder(right, slice(order, -1, 0, kBlock)));
    const Expr rest = rowsInOrder(right, slice(order, -1, kBlock, left)) -
                      matmul(rowsOf(packed, kBlock, left), upper);
    const Expr rows = reshape(
        concat({slice(carried[1], -1, 0, done), gatherElements(carried[1], -1, order + done)}, -1),
        initial[1].shape());
    return Step{{rest, rows},
                {reshape(pad(packed, -2, done, 0), withMatrices(a, total, kBlock)),
                 reshape(pad(upper, -1, done + kBlock, 0), withMatrices(a, kBlock, total)),
                 reshape(panel.pivots + done, vectorsFor(a, kBlock)), rows},
                {}};
  });
  const Expr order = reshape(found[1], initial[1].shape()), earlier = found[5];
  const Expr panels =
      rowsInOrder(found[2], gatherElements(placesIn(earlier), -1, expand(order, earlier.shape())));
  const auto cut = [&](Expr x) {
    return reshape(columnsOf(rowsOf(x, 0, size), 0, size), a.shape());
  };
  return {cut(flatten(moveAxis(panels, 0, -2), -2, -1)) +
              cut(flatten(moveAxis(found[3], 0, -3), -3, -2)),
          slice(flatten(moveAxis(found[4], 0, -2), -2, -1), -1, 0, size),
          slice(order, -1, 0, size)};
}

Types inferFactors(const Node& n) {
  const Type vectors{DType::Int64, vectorsFor(n[0], n[0].size(-1))};
  return {typeOf(n[0]), vectors, vectors};
}

Exprs expandFactors(const Node& n) {
  const Types types = inferFactors(n);
  const auto shaped = [&](Exprs values) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = reshape(values[i], types[i].shape);
    return values;
  };
  const auto byRows = [&] {
    const LuFactors lu = factorLu(n[0]);
    return shaped({lu.packed, lu.pivots, lu.order});
  };
  return shaped(branch(
      n[0].size(-1) > kBlock, [&] { return shaped(factorByBlocks(n[0])); }, byRows));
}

AtenValues factorsInAten(const Node& n, AtenEmitter& out) {
  const AtenValues found = out.call("aten::linalg_lu_factor_ex", {n[0]});
  const AtenValue swaps = out.call("aten::to.dtype", {found[1], DType::Int64})[0];
  // Column k of the permutation has its 1 in the row that ends up as row k.
  const AtenValue ones = out.call("aten::lu_unpack", {found[0], found[1], false, true})[0];
  const AtenValue rows = out.call(
      "aten::mul.Tensor",
      {out.call("aten::to.dtype", {ones, DType::Int64})[0], unsqueeze(iota(n[0].size(-1)), 1)})[0];
  return {found[0], out.call("aten::sub.Scalar", {swaps, int64_t{1}})[0],
          out.call("aten::sum.dim_IntList", {rows, Ints{-2}})[0]};
}

/// (a). As one node, it is shared by a solve, its gradient and a determinant of the same matrix.
const Primitive kLuFactors = {
    .name = "lu_factors",
    .infer = inferFactors,
    .batch = [](const Batch& b) { return emitLike(b.node, b.inputs); },
    .expand = expandFactors,
    .aten = factorsInAten,
    .takesComplex = true,
    .composite = true,
};

/// The x with a x = b or, if `adjoined`, with a^H x = b.
Expr solveEither(Expr a, Expr b, bool adjoined) {
  const LuFactors lu = factorSquare(a);
  const Expr value =
      solveWithLu(adjoined ? conj(lu.packed) : lu.packed, lu.order, stopGradient(b), adjoined);
  return withGradient(value, {a, b}, [adjoined](const Exprs& in, Expr x, Expr g) {
    const Expr toB = solveEither(in[0], g, !adjoined);
    return Exprs{adjoined ? matmul(-x, adjoint(toB)) : matmul(-toB, adjoint(x)), toB};
  });
}

}  // namespace

// Rows are never moved. `order` says where each would be after the swaps so far.
LuFactors factorLu(Expr a) {
  const Expr height = a.size(-2), width = a.size(-1), count = smallerSize(height, width);
  const Layout at(a);
  // Each column of a is a row here, and so lies in one piece.
  const Expr turned = at.in(transpose(a)), places = at.positions(turned);
  const int64_t along = at.columns();
  const Exprs initial{turned, expand(places, withSize(turned.shape(), at.rows(), 1))};
  const Exprs found = at.steps(count, initial, [&](Expr k, const Exprs& carried) {
    const Expr m = carried[0], order = carried[1], column = at.row(m, k);
    const Expr ordered = gatherElements(column, along, order);
    // A NaN spreads from any row, so it need not win.
    const Expr pivot = emit(prim::argmax, {where(places < k, -1, pivotSize(ordered))},
                            {{"axis", along}, {"rough", 1}});
    const Expr source = gatherElements(order, along, pivot),
               head = gatherElements(ordered, along, pivot);
    const Expr row = gatherElements(m, along, expand(source, withSize(m.shape(), along, 1)));
    // Under a pivot of 0 there are only zeros, which stay.
    const Expr factors = column / where(eq(head, 0), 1, head);
    return Step{{m - row * factors,
                 scatterElements(order, along, pivot, at.column(order, k), Combine::Replace)},
                {at.turned(row), factors, pivot, source},
                {}};
  });
  const Expr order =
      reshape(concat({squeeze(at.out(found[5]), -1),
                      slice(squeeze(at.out(found[1]), -2), -1, count, height - count)},
                     -1),
              vectorsFor(a, height));
  const Expr lower = rowsInOrder(transpose(at.out(found[3])), order);
  const Expr packed =
      where(iota(width) < unsqueeze(iota(height), 1), paddedTo(lower, height, width),
            paddedTo(at.out(found[2]), height, width));
  return {packed, squeeze(at.out(found[4]), -1), order};
}

LuFactors factorSquare(Expr a) {
  const Exprs found = emitAll(kLuFactors, {asSquare(stopGradient(a))});
  return {found[0], found[1], found[2]};
}

LuFactors factorWithGradient(Expr a) {
  LuFactors lu = factorSquare(a);
  // For a = P L U it is P L^-H (tril(L^H gL, -1) + triu(gU U^H)) U^-H.
  lu.packed = withGradient(lu.packed, {a, lu.order}, [](const Exprs& in, Expr packed, Expr g) {
    const Expr toL = lowerPart(g, -1);
    const Expr middle = toL + lowerPart(matmul(adjoint(lowerPart(packed, -1)), toL), -1) +
                        upperPart(matmul(upperPart(g), adjoint(upperPart(packed))));
    const Expr half = adjoint(solveTriangular(packed, adjoint(middle), Triangle::Upper));
    const Expr moved = solveTriangular(adjoint(packed), half, Triangle::Upper, true);
    return Exprs{rowsInOrder(moved, placesIn(in[1])), Expr()};
  });
  return lu;
}

Expr orderAfterSwaps(Expr pivots, Expr rows) {
  const Expr places = iota(rows), initial = expand(places, withSize(pivots.shape(), -1, rows));
  return iterate(pivots.size(-1), {initial}, [&](Expr k, const Exprs& order) {
    const Expr other = slice(pivots, -1, k, 1);
    const Expr swap = where(eq(places, k), other, where(eq(places, other), k, places));
    return Exprs{gatherElements(order[0], -1, swap)};
  })[0];
}

Expr solveWithLu(Expr packed, Expr order, Expr b, bool transposed) {
  if (!transposed) {
    const Expr halfway = solveTriangular(packed, rowsInOrder(b, order), Triangle::Lower, true);
    return solveTriangular(packed, halfway, Triangle::Upper);
  }
  const Expr halfway = solveTriangular(transpose(packed), b, Triangle::Lower);
  return rowsInOrder(solveTriangular(transpose(packed), halfway, Triangle::Upper, true),
                     placesIn(order));
}

Expr solve(Expr a, Expr b) { return solveEither(a, b, false); }

Expr inverse(Expr a) {
  const Expr value = solve(stopGradient(a), identity(a.size(-1), a.size(-1), a.dtype()));
  return withGradient(value, {a}, [](const Exprs&, Expr y, Expr g) {
    return Exprs{-matmul(adjoint(y), matmul(g, adjoint(y)))};
  });
}

}  // namespace oge::matrices
