#include "ops/qr.h"

#include "ir/aten_emitter.h"
#include "ops/blocked.h"
#include "ops/formulas.h"
#include "ops/matrices.h"
#include "ops/steps.h"
#include "primitives/batching.h"

namespace oge::matrices {
namespace {

using namespace formulas;

/// Each step reflects the whole matrix. The scales come as a column.
Exprs factorByColumns(Expr a) {
  const Expr height = a.size(-2), width = a.size(-1), count = smallerSize(height, width);
  const Layout at(a);
  // Each column of a is a row here, and so lies in one piece.
  const Expr turned = at.in(transpose(a)), places = at.positions(turned);
  const Exprs found = at.steps(count, {turned}, [&](Expr k, const Exprs& carried) {
    const Expr m = carried[0], column = at.row(m, k), head = at.column(column, k);
    const Expr tail = masked(column, places > k);
    const Expr rest = at.products(tail, conj(tail)),
               length = sqrt(squaredMagnitude(head) + real(rest));
    // A column with nothing below a real head is not reflected: its image is its head.
    const Expr needed = isComplex(a.dtype()) ? (real(rest) > 0) | ne(imag(head), 0) : rest > 0;
    const Expr image = where(needed, where(real(head) < 0, length, -length), 1), gap = image - head;
    const Expr scale = masked(gap / image, needed);
    const Expr v = where(eq(places, k), 1, tail / where(needed, -gap, 1));
    return Step{{m - at.products(m, conj(v)) * (conj(scale) * v)}, {v, scale}, {}};
  });
  const Expr vectors = paddedTo(transpose(at.out(found[1])), height, width);
  return {where(iota(width) < unsqueeze(iota(height), 1), vectors, transpose(at.out(found[0]))),
          at.out(found[2])};
}

/// Each step factors one column of blocks, and reflects the rest by products.
Exprs factorByBlocks(Expr a) {
  const Expr steps = smallerSize(a.size(-2), a.size(-1)), count = blocksFor(steps),
             total = count * kBlock;
  const Expr height = largerSize(a.size(-2), total), width = largerSize(a.size(-1), total);
  const Exprs found = loop(count, {paddedTo(a, height, width)}, [&](Expr k, const Exprs& carried) {
    const Expr done = k * kBlock, below = height - done - kBlock;
    const Expr m = reshape(carried[0], withMatrices(a, height - done, width - done));
    const Exprs panel = factorByColumns(columnsOf(m, 0, kBlock));
    const Expr scales = reshape(panel[1], withMatrices(a, kBlock, 1));
    const Expr v = lowerPart(panel[0], -1) + identity(height - done, kBlock, partOf(a.dtype()));
    const Expr right = columnsOf(m, kBlock, width - done - kBlock),
               weights = conj(scales) * adjoint(v);
    const Expr coupling =
        lowerPart(matmul(weights, v), -1) + identity(kBlock, kBlock, partOf(a.dtype()));
    const Expr reflected = right - matmul(v, solveLowerBlock(coupling, matmul(weights, right)));
    return Step{{rowsOf(reflected, kBlock, below)},
                {reshape(pad(panel[0], -2, done, 0), withMatrices(a, height, kBlock)),
                 reshape(pad(rowsOf(reflected, 0, kBlock), -1, done + kBlock, 0),
                         withMatrices(a, kBlock, width)),
                 scales},
                {}};
  });
  const auto downwards = [](Expr x) { return flatten(moveAxis(x, 0, -3), -3, -2); };
  const Expr packed = paddedTo(flatten(moveAxis(found[1], 0, -2), -2, -1), height, width) +
                      paddedTo(downwards(found[2]), height, width);
  return {columnsOf(rowsOf(packed, 0, a.size(-2)), 0, a.size(-1)),
          rowsOf(downwards(found[3]), 0, steps)};
}

Types inferReducedQr(const Node& n) {
  const Expr a = n[0], count = smallerSize(a.size(-2), a.size(-1));
  return {{a.dtype(), withSize(a.shape(), -1, count)}, {a.dtype(), withSize(a.shape(), -2, count)}};
}

/// The leading square of R turns a change of a's leading columns into one of Q.
Exprs pullBackReducedQr(const Node& n, const Exprs& g, const std::vector<bool>& /*wanted*/) {
  const Expr q = n.outputs[0], r = n.outputs[1], count = r.size(-2), toQ = g[0];
  const Expr toR = g[1] ? upperPart(g[1]) : Expr(), inside = toQ ? matmul(adjoint(q), toQ) : Expr();
  const Expr b = (toQ ? inside : Expr(0)) - (toR ? matmul(toR, adjoint(r)) : Expr(0));
  const Expr turn =
      lowerPart(b - adjoint(b)) * (1 - 0.5 * identity(count, count, partOf(q.dtype())));
  const Expr moved = toQ ? toQ + matmul(q, turn - inside) : matmul(q, turn);
  const Expr leading =
      adjoint(solveTriangular(columnsOf(r, 0, count), adjoint(moved), Triangle::Upper));
  const Expr whole = reshape(pad(leading, -1, 0, r.size(-1) - count), n[0].shape());
  return {toR ? whole + matmul(q, toR) : whole};
}

const Primitive kReducedQr = {
    .name = "reduced_qr",
    .infer = inferReducedQr,
    .pullback = pullBackReducedQr,
    .batch = [](const Batch& b) { return emitLike(b.node, b.inputs); },
    .expand = [](const Node& n) -> Exprs {
      const Reflectors q = factorQr(n[0]);
      const Expr count = q.scales.size(-1);
      return {columnsOfQ(q, 0, count), upperPart(rowsOf(q.packed, 0, count))};
    },
    .aten = [](const Node& n, AtenEmitter& out) { return out.call("aten::linalg_qr", {n[0]}); },
    .takesComplex = true,
    .composite = true,
};

}  // namespace

Reflectors factorQr(Expr a) {
  const Expr count = smallerSize(a.size(-2), a.size(-1));
  const auto shaped = [&](const Exprs& found) {
    return Exprs{reshape(found[0], a.shape()), reshape(found[1], withMatrices(a, count, 1))};
  };
  const Exprs found = shaped(branch(
      count > kBlock, [&] { return shaped(factorByBlocks(a)); },
      [&] { return shaped(factorByColumns(a)); }));
  return {found[0], squeeze(found[1], -1)};
}

// Reflector k takes c[k] v[k] from b, where c[k] is its scale times the product of v[k] with what
// the reflectors before it have left. That is a triangular system for all of c.
Expr applyReflectors(const Reflectors& q, Expr b, bool transposed) {
  const Expr count = q.scales.size(-1);
  const Expr v = lowerPart(columnsOf(q.packed, 0, count), -1) +
                 identity(q.packed.size(-2), count, partOf(b.dtype()));
  const Expr weights = unsqueeze(transposed ? conj(q.scales) : q.scales, -1) * adjoint(v);
  return b - matmul(v, solveTriangular(matmul(weights, v), matmul(weights, b),
                                       transposed ? Triangle::Lower : Triangle::Upper, true));
}

Expr columnsOfQ(const Reflectors& q, Expr first, Expr count) {
  const Expr chosen = eq(unsqueeze(iota(q.packed.size(-2)), 1), iota(count) + first);
  return applyReflectors(q, cast(chosen, q.packed.dtype()), false);
}

Exprs reducedQr(Expr a) { return emitAll(kReducedQr, {a}); }

}  // namespace oge::matrices
