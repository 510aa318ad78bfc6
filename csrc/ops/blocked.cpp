#include "ops/blocked.h"

#include "ir/aten_emitter.h"
#include "ops/formulas.h"
#include "ops/matrices.h"
#include "ops/positions.h"
#include "ops/steps.h"
#include "primitives/batching.h"

namespace oge::matrices {
namespace {

using namespace formulas;

Expr blockCount(Expr a) { return blocksFor(a.size(-1)); }

/// With zeros up to a whole number of blocks.
Expr inWholeBlocks(Expr a) {
  return paddedTo(asSquare(a), blockCount(a) * kBlock, blockCount(a) * kBlock);
}

/// The inverses of lower or upper triangular blocks. Given the inverses X of the pieces on the
/// diagonal, X - X C X has those of pieces twice as large, where C holds what joins each pair.
Expr inverseOfBlocks(Expr blocks, bool lower) {
  const Expr across = iota(kBlock), down = unsqueeze(across, 1);
  const Expr one = identity(kBlock, kBlock, partOf(blocks.dtype()));
  Expr x = one / unsqueeze(diagonalOf(blocks), -1);
  for (int64_t size = 1; size < kBlock; size *= 2) {
    const Expr later = floorDivide(lower ? down : across, size);
    const Expr joins =
        eq(remainder(later, 2), 1) & eq(floorDivide(lower ? across : down, size), later - 1);
    x = x - matmul(x, matmul(blocks * cast(joins, one.dtype()), x));
  }
  return x;
}

/// One step of refinement makes a product with the inverse as accurate as substitution.
Expr solveBlock(Expr block, Expr inverse, Expr b) {
  const Expr x = matmul(inverse, b);
  return x + matmul(inverse, b - matmul(block, x));
}

Expr substituteByRows(Expr a, Expr b, bool lower, bool unit) {
  const Layout at(withRank(a, b.rank()));
  const Expr size = a.size(-1), m = at.in(withRank(a, b.rank()));
  const Expr x = at.steps(size, {at.in(b)}, [&](Expr step, const Exprs& carried) {
    const Expr k = lower ? step : size - 1 - step, column = at.column(m, k);
    // BLAS multiplies by the pivot's reciprocal too, so this rounds as eager PyTorch does.
    const Expr row = at.row(carried[0], k), solved = unit ? row : row * (1 / at.row(column, k));
    return Step{{carried[0] - column * solved}, {solved}, {}};
  })[1];
  return reshape(at.out(lower ? x : flip(x, at.rows())), b.shape());
}

/// [..., blocks, kBlock, kBlock]: the triangles on the diagonal of `whole`, with ones after `size`.
Expr diagonalBlocks(Expr whole, Expr count, Expr size, bool lower, bool unit) {
  const Expr rows = iota(count * kBlock);
  const Expr strips = reshape(whole, withMatrices(whole, count * count * kBlock, kBlock));
  const Expr blocks =
      unflatten(gather(strips, -2, rows * count + floorDivide(rows, kBlock)), -2, {count, kBlock});
  const Expr one = identity(kBlock, kBlock, partOf(whole.dtype()));
  const Expr triangles = lower ? lowerPart(blocks, unit ? -1 : 0) : upperPart(blocks, unit ? 1 : 0);
  if (unit) return triangles + one;
  return triangles + one * cast(reshape(rows >= size, {count, kBlock, 1}), one.dtype());
}

/// The solution grows by a block in each step, downwards for a lower triangle and else upwards.
Expr substituteByBlocks(Expr a, Expr b, bool lower, bool unit) {
  const Expr size = a.size(-1), count = blockCount(a), whole = inWholeBlocks(a);
  const Expr given = pad(b, -2, 0, count * kBlock - size);
  const Expr blocks = diagonalBlocks(whole, count, size, lower, unit);
  const Expr inverses = inverseOfBlocks(blocks, lower);
  const auto solved = [&](Expr k, Expr known) {
    const Expr rest = rowsOf(given, k * kBlock, kBlock);
    return solveBlock(gather(blocks, -3, k), gather(inverses, -3, k), known ? rest - known : rest);
  };
  const Expr first = solved(lower ? Expr(0) : count - 1, {});
  const Expr all = loop(count - 1, {first}, [&](Expr step, const Exprs& carried) {
    const Expr k = lower ? step + 1 : count - 2 - step, done = (step + 1) * kBlock;
    const Expr x = reshape(carried[0], withSize(b.shape(), -2, done));
    const Expr strip =
        columnsOf(rowsOf(whole, k * kBlock, kBlock), lower ? 0 : (k + 1) * kBlock, done);
    const Expr next = solved(k, matmul(strip, x));
    return Step{{concat(lower ? Exprs{x, next} : Exprs{next, x}, -2)}, {}, {}};
  })[0];
  return reshape(rowsOf(all, 0, size), b.shape());
}

/// Each step takes a column's product with itself from the whole matrix.
Expr choleskyByColumns(Expr a) {
  const Layout at(a);
  const Expr columns =
      at.steps(a.size(-1), {at.in(transpose(a))}, [&](Expr k, const Exprs& carried) {
        const Expr column = at.row(carried[0], k), l = column / sqrt(real(at.column(column, k)));
        return Step{{carried[0] - conj(at.turned(l)) * l}, {l}, {}};
      })[1];
  return reshape(transpose(at.out(columns)), a.shape());
}

/// Each step factors one column of blocks, and goes on with the smaller matrix that is left.
Expr choleskyByBlocks(Expr a) {
  const Expr size = a.size(-1), count = blockCount(a), total = count * kBlock;
  const Expr one = identity(kBlock, kBlock, partOf(a.dtype()));
  const Expr panels = loop(count, {inWholeBlocks(a)}, [&](Expr k, const Exprs& carried) {
    const Expr done = k * kBlock, left = total - done - kBlock;
    const Expr m = reshape(carried[0], withMatrices(a, total - done, total - done));
    const Expr corner = columnsOf(rowsOf(m, 0, kBlock), 0, kBlock);
    const Expr l =
        lowerPart(choleskyByColumns(corner + one * cast(iota(kBlock) + done >= size, one.dtype())));
    const Expr below = columnsOf(rowsOf(m, kBlock, left), 0, kBlock);
    const Expr turned = solveLowerBlock(l, adjoint(below));
    const Expr rest =
        columnsOf(rowsOf(m, kBlock, left), kBlock, left) - matmul(adjoint(turned), turned);
    const Expr panel = pad(concat({l, adjoint(turned)}, -2), -2, done, 0);
    return Step{{rest}, {reshape(panel, withMatrices(a, total, kBlock))}, {}};
  })[1];
  const Expr whole = flatten(moveAxis(panels, 0, -2), -2, -1);
  return reshape(columnsOf(rowsOf(whole, 0, size), 0, size), a.shape());
}

Exprs expandSubstitution(const Node& n) {
  const Expr a = n[0], b = n[1];
  const bool lower = n.integer("lower") != 0, unit = n.integer("unit") != 0;
  // Blocks would spread an infinity or a NaN to rows that it does not reach.
  const Exprs tried = branch(
      a.size(-1) > kBlock,
      [&] {
        const Expr x = substituteByBlocks(a, b, lower, unit);
        return Exprs{x, isFinite(roughSum(real(x) + imag(x), allAxes(x)))};
      },
      [&] {
        return Exprs{b, Expr(false)};
      });
  const Expr x = branch(
      tried[1], [&] { return Exprs{tried[0]}; },
      [&] { return Exprs{substituteByRows(a, b, lower, unit)}; })[0];
  return {reshape(x, b.shape())};
}

/// (a, b), "lower", "unit". Its branch goes by the data, and so must wait for the batch of a vmap.
const Primitive substitution = {
    .name = "substitution",
    .infer = [](const Node& n) -> Types { return {typeOf(n[1])}; },
    .batch =
        [](const Batch& b) {
          return emitLike(b.node, {b.aligned(0, b.node[1].rank()), b.whole(1)});
        },
    .expand = expandSubstitution,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::linalg_solve_triangular",
                          {n[0], n[1], n.integer("lower") == 0, true, n.integer("unit") != 0});
        },
    .takesComplex = true,
    .composite = true,
};

Exprs expandCholesky(const Node& n) {
  const Expr a = n[0];
  const Expr l = branch(
      a.size(-1) > kBlock, [&] { return Exprs{choleskyByBlocks(a)}; },
      [&] { return Exprs{choleskyByColumns(a)}; })[0];
  return {reshape(l, a.shape())};
}

/// From the column at which it fails, the factor is NaN.
AtenValues choleskyInAten(const Node& n, AtenEmitter& out) {
  const AtenValues found = out.call("aten::linalg_cholesky_ex", {n[0]});
  const AtenValue failed = out.call("aten::reshape", {found[1], withMatrices(n[0], 1, 1)})[0];
  const AtenValue isLost = out.call(
      "aten::logical_and", {out.call("aten::gt.Scalar", {failed, int64_t{0}})[0],
                            out.call("aten::le.Tensor", {failed, iota(n[0].size(-1)) + 1})[0]})[0];
  return out.call("aten::masked_fill.Scalar", {found[0], isLost, kNan});
}

const Primitive kCholesky = {
    .name = "cholesky",
    .infer = [](const Node& n) -> Types { return {typeOf(n[0])}; },
    .batch = [](const Batch& b) { return emitLike(b.node, b.inputs); },
    .expand = expandCholesky,
    .aten = choleskyInAten,
    .takesComplex = true,
    .composite = true,
};

}  // namespace

Expr solveLowerBlock(Expr block, Expr b) {
  return solveBlock(block, inverseOfBlocks(block, true), b);
}

Expr substitute(Expr a, Expr b, bool lower, bool unit) {
  return emit(substitution, {a, b}, {{"lower", lower ? 1 : 0}, {"unit", unit ? 1 : 0}});
}

Expr choleskyTriangle(Expr a) { return emit(kCholesky, {a}); }

}  // namespace oge::matrices
