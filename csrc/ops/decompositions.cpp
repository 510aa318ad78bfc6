#include "ops/decompositions.h"

#include "ops/formulas.h"
#include "ops/jacobi.h"
#include "ops/matrices.h"
#include "ops/qr.h"
#include "primitives/batching.h"
#include "primitives/rules.h"

namespace oge::matrices {
namespace {

using namespace formulas;

Expr asRow(Expr vector) { return unsqueeze(vector, -2); }
Expr asColumn(Expr vector) { return unsqueeze(vector, -1); }
Expr eyeFor(Expr values) { return identity(values.size(-1), values.size(-1), values.dtype()); }
Expr skew(Expr a) { return a - adjoint(a); }

Shape vectorShape(Expr a, Expr size) {
  return withSize(Shape(a.shape().begin(), a.shape().end() - 1), -1, size);
}

/// z / |z|, and 1 for 0.
Expr phaseOf(Expr z) { return sign(z) + cast(eq(z, 0), partOf(z.dtype())); }

/// [..., 1, columns]: the factors that bring columns to the convention.
Expr conventionFor(Expr vectors) {
  // A spare row, for matrices that have none.
  const Expr rows = pad(vectors, -2, 0, 1), sizes = abs(rows);
  const Expr leading = argmax(sizes >= kLeadingShare * amax(sizes, {-2}, true), -2, true);
  return conj(phaseOf(gatherElements(rows, -2, leading)));
}

Exprs expandEigensystem(const Node& n) {
  if (!n.has("any_signs")) {
    const Exprs found = marked(n, "any_signs");
    return {found[0], found[1] * conventionFor(found[1])};
  }
  const Expr a = withRealDiagonal(lowerPart(n[0])) + adjoint(lowerPart(n[0], -1));
  const auto [values, rotation] = diagonalise(a);
  const Expr order = topIndices(values, -1, values.size(-1), false);
  return {gatherElements(values, -1, order), adjoint(rowsInOrder(rotation, order))};
}

/// Orthonormal columns along these rows, which are orthogonal and have descending lengths.
Expr directionsOf(Expr rows, Expr lengths) {
  const Expr units = rows / asColumn(lengths);
  const Expr overlaps = lowerPart(matmul(units, adjoint(units)), -1),
             sizes = squaredMagnitude(overlaps);
  const Shape shape = adjoint(rows).shape();
  // A short row keeps the rounding errors of the long ones. One step of Gram and Schmidt mends a
  // little.
  const auto nearly = [&] {
    return Exprs{reshape(adjoint(units - matmul(overlaps, units)), shape)};
  };
  // Q is orthonormal where a length is zero too.
  const auto byQr = [&] {
    const Reflectors q = factorQr(adjoint(rows));
    const Expr phases = phaseOf(diagonalOf(q.packed)) + 0 * lengths;  // With their NaNs.
    return Exprs{reshape(columnsOfQ(q, 0, rows.size(-2)) * asRow(phases), shape)};
  };
  const Expr isNear = (roughSum(sizes, allAxes(sizes)) < epsilonOf(rows.dtype())) &
                      all(lengths > epsilonOf(rows.dtype()), allAxes(lengths));
  return reshape(branch(isNear, nearly, byQr)[0], shape);
}

/// For a with no more columns than rows.
Exprs ofTallMatrix(Expr a) {
  const auto [rows, rotation, scale] = orthogonalise(adjoint(a));
  const Expr lengths = sqrt(sum(squaredMagnitude(rows), {-1}));
  const Expr order = topIndices(lengths, -1, lengths.size(-1), true);
  const Expr values = gatherElements(lengths, -1, order);
  return {directionsOf(rowsInOrder(rows, order), values), values * scale,
          adjoint(rowsInOrder(rotation, order))};
}

Types inferSingularSystem(const Node& n) {
  const Expr a = n[0], count = smallerSize(a.size(-2), a.size(-1));
  const Shape left = withSize(a.shape(), -1, count);
  return {{a.dtype(), left},
          {partOf(a.dtype()), vectorShape(a, count)},
          {a.dtype(), withSize(left, -2, a.size(-1))}};
}

Exprs expandSingularSystem(const Node& n) {
  if (!n.has("any_signs")) {
    const Exprs found = marked(n, "any_signs");
    const Expr phases = conventionFor(found[2]);
    return {found[0] * phases, found[1], found[2] * phases};
  }
  const Types types = inferSingularSystem(n);
  const auto side = [&](bool isTall) {
    return [&, isTall] {
      Exprs found = ofTallMatrix(isTall ? n[0] : adjoint(n[0]));
      if (!isTall) std::swap(found[0], found[2]);
      for (size_t i = 0; i < found.size(); ++i) found[i] = reshape(found[i], types[i].shape);
      return found;
    };
  };
  return branch(n[0].size(-2) >= n[0].size(-1), side(true), side(false));
}

/// 1 for each vector on which, and on whose value, nothing depends. Two such may have one value:
/// eager PyTorch's then differ by rounding, and its gradient is finite.
Expr unusedAmong(Expr values, Expr toValues, const Exprs& toVectors) {
  Expr used = toValues ? ne(toValues, 0) : Expr(false);
  for (const Expr g : toVectors) used = g ? used | any(ne(g, 0), {-2}) : used;
  return cast(~used, values.dtype());
}

/// [i, j] is values[j] - values[i], and 1 on the diagonal and for an equal pair that is unused.
Expr gaps(Expr values, Expr unused) {
  const Expr gap = asRow(values) - asColumn(values);
  return gap +
         maximum(eyeFor(values), asRow(unused) * asColumn(unused) * cast(eq(gap, 0), gap.dtype()));
}

Exprs pullBackEigensystem(const Node& n, const Exprs& g, const std::vector<bool>& /*wanted*/) {
  const Expr values = n.outputs[0], v = n.outputs[1];
  if (!g[1]) return {matmul(v * asRow(g[0]), adjoint(v))};
  Expr middle = skew(matmul(adjoint(v), g[1])) * (0.5 * (1 - eyeFor(values))) /
                gaps(values, unusedAmong(values, g[0], {g[1]}));
  if (g[0]) middle = middle + eyeFor(values) * asRow(g[0]);
  return {matmul(v, matmul(middle, adjoint(v)))};
}

Exprs pullBackSingularSystem(const Node& n, const Exprs& g, const std::vector<bool>& /*wanted*/) {
  const Expr u = n.outputs[0], s = n.outputs[1], v = n.outputs[2], toU = g[0], toV = g[2];
  if (!toU && !toV) return {matmul(u * asRow(g[1]), adjoint(v))};
  const Expr eye = eyeFor(s), unused = unusedAmong(s, g[1], {toU, toV});
  const Expr divisor = asRow(s + unused * cast(eq(s, 0), s.dtype()));
  const Expr turnOfU = toU ? skew(matmul(adjoint(u), toU)) : Expr(0);
  const Expr turnOfV = toV ? skew(matmul(adjoint(v), toV)) : Expr(0);
  Expr middle = (turnOfU * asRow(s) + asColumn(s) * turnOfV) * (1 - eye) / gaps(square(s), unused);
  if (g[1]) middle = middle + eye * asRow(g[1]);
  // A pair of complex vectors may also turn against each other.
  if (toU && toV && isComplex(u.dtype())) middle = middle + eye * turnOfU / (2 * divisor);

  // The longer vectors may also leave the space that they span.
  const auto outward = [&](Expr vectors, Expr toVectors) {
    const Expr hasRoom = vectors.size(-2) > vectors.size(-1);
    if (!toVectors || isAll(hasRoom, 0)) return Expr();
    const Expr scaled = toVectors / where(hasRoom, divisor, kInfinity);
    return scaled - matmul(vectors, matmul(adjoint(vectors), scaled));
  };
  const Expr ofU = outward(u, toU), ofV = outward(v, toV);
  const Expr most = matmul(ofU ? matmul(u, middle) + ofU : matmul(u, middle), adjoint(v));
  return {ofV ? most + matmul(u, adjoint(ofV)) : most};
}

// libtorch's vectors have signs of their own, so it serves only where those are left open.

AtenValues eigensystemInAten(const Node& n, AtenEmitter& out) {
  return n.has("any_signs") ? out.call("aten::linalg_eigh", {n[0]}) : AtenValues{};
}

AtenValues singularSystemInAten(const Node& n, AtenEmitter& out) {
  if (!n.has("any_signs")) return {};
  AtenValues found = out.call("aten::linalg_svd", {n[0], false});
  found[2] = out.call("aten::transpose.int", {found[2], int64_t{-2}, int64_t{-1}})[0];
  return found;
}

Exprs batchMatrices(const Batch& b) { return emitLike(b.node, b.inputs); }

const Primitive kEigensystem = {
    .name = "eigensystem",
    .infer = [](const Node& n) -> Types {
      return {{partOf(n[0].dtype()), vectorShape(n[0], n[0].size(-1))}, typeOf(n[0])};
    },
    .pullback = pullBackEigensystem,
    .batch = batchMatrices,
    .expand = expandEigensystem,
    .aten = eigensystemInAten,
    .takesComplex = true,
    .composite = true,
};

const Primitive kSingularSystem = {
    .name = "singular_system",
    .infer = inferSingularSystem,
    .pullback = pullBackSingularSystem,
    .batch = batchMatrices,
    .expand = expandSingularSystem,
    .aten = singularSystemInAten,
    .takesComplex = true,
    .composite = true,
};

}  // namespace

Eigensystem eigensystem(Expr a) {
  const Exprs found = emitAll(kEigensystem, {asSquare(a)});
  return {found[0], found[1]};
}

Expr eigenvalues(Expr a) { return emitAll(kEigensystem, {asSquare(a)}, {{"any_signs", 1}})[0]; }

SingularSystem singularSystem(Expr a) {
  const Exprs found = emitAll(kSingularSystem, {a});
  return {found[0], found[1], found[2]};
}

Expr singularValues(Expr a) { return emitAll(kSingularSystem, {a}, {{"any_signs", 1}})[1]; }

Expr completedBasis(Expr columns) {
  const Expr size = columns.size(-2), count = columns.size(-1);
  if (size == count) return columns;
  const Expr more = columnsOfQ(factorQr(stopGradient(columns)), count, size - count);
  return concat({columns, reshape(more, withSize(columns.shape(), -1, size - count))}, -1);
}

}  // namespace oge::matrices
