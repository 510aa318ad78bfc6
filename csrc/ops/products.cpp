// Products of vectors, matrices and tensors.
#include <algorithm>
#include <numeric>

#include "ops/einsum.h"
#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;

Expr outer(Expr a, Expr b) { return unsqueeze(a, 1) * b; }

/// The product of the two arguments from this position on, in `out_dtype` if there is one.
Expr productAt(const Call& c, size_t first) {
  const DType dtype = c.dtype("out_dtype", c.at(first).dtype());
  return matmul(cast(c.at(first), dtype), cast(c.at(first + 1), dtype));
}

/// beta * self + alpha * product. With a beta of 0, even NaNs in self are ignored.
Expr accumulate(const Call& c, Expr product) {
  const DType dtype = c.dtype("out_dtype", resultType({c["self"], product}));
  const Expr term = scaled(cast(product, dtype), c["alpha"]);
  if (c["beta"].number() == 0) return term;
  return term + scaled(cast(c["self"], dtype), c["beta"]);
}

Ints labelsFrom(int64_t first, int64_t count) {
  Ints labels(count);
  std::iota(labels.begin(), labels.end(), first);
  return labels;
}

Expr tensorDot(Expr a, Expr b, const Ints& axesOfA, const Ints& axesOfB) {
  const Labelled first{a, labelsFrom(0, a.rank())};
  Labelled second{b, labelsFrom(a.rank(), b.rank())};
  Ints result = labelsFrom(0, a.rank() + b.rank());
  for (size_t k = 0; k < axesOfA.size(); ++k) {
    const int64_t i = wrapAxis(axesOfA[k], a.rank()), j = wrapAxis(axesOfB.at(k), b.rank());
    second.labels.at(j) = i;
    std::erase(result, i);
    std::erase(result, a.rank() + j);
  }
  return contract({first, second}, result);
}

Expr chainProduct(const Call& c) {
  const Exprs matrices = c.list(c.has("tensors") ? "tensors" : "matrices");
  const auto count = std::ssize(matrices);
  std::vector<Labelled> factors;
  Ints result;
  for (int64_t i = 0; i < count; ++i) {
    // The first may be a row vector, and the last a column vector.
    const Expr matrix = matrices[i];
    factors.push_back({matrix, matrix.rank() == 2 ? Ints{i, i + 1} : Ints{i == 0 ? 1 : i}});
  }
  if (matrices.front().rank() == 2) result.push_back(0);
  if (matrices.back().rank() == 2) result.push_back(count);
  return contract(std::move(factors), result);
}

Expr kronecker(Expr a, Expr b) {
  const int64_t rank = std::max(a.rank(), b.rank());
  Shape left, right, merged;
  for (int64_t axis = -rank; axis < 0; ++axis) {
    const Expr m = -axis <= a.rank() ? a.size(axis) : Expr(1);
    const Expr n = -axis <= b.rank() ? b.size(axis) : Expr(1);
    left.insert(left.end(), {m, 1});
    right.insert(right.end(), {1, n});
    merged.push_back(m * n);
  }
  const DType dtype = promote(a.dtype(), b.dtype());
  return reshape(reshape(cast(a, dtype), left) * reshape(cast(b, dtype), right), merged);
}

Expr crossAlong(Expr a, Expr b, int64_t axis) {
  const auto next = [axis](Expr x) {
    const Expr first = smallerSize(x.size(axis), 1);
    return concat({slice(x, axis, first, x.size(axis) - first), slice(x, axis, 0, first)}, axis);
  };
  return next(a * next(b) - next(a) * b);
}

/// torch.cross without `dim` takes the first axis of size 3, which a dynamic size can change.
Expr crossAlongFirstTriple(Expr a, Expr b, int64_t axis) {
  const Expr isTriple = eq(a.size(axis), 3);
  if (isTriple.integer() == 1 || axis + 1 == a.rank()) return crossAlong(a, b, axis);
  const Expr later = crossAlongFirstTriple(a, b, axis + 1);
  return isTriple.integer() == 0 ? later : where(isTriple, crossAlong(a, b, axis), later);
}

Expr withBias(Expr x, Expr bias) { return bias ? x + bias : x; }

}  // namespace

void addProducts(OpTable& ops) {
  ops.add({"matmul", "linalg_matmul", "mm", "bmm", "mv", "dot"},
          [](const Call& c) { return productAt(c, 0); });
  ops.add("vdot", [](const Call& c) { return matmul(conj(c.at(0)), c.at(1)); });
  ops.add({"addmm", "addmv", "baddbmm"},
          [](const Call& c) { return accumulate(c, productAt(c, 1)); });
  ops.add("addbmm", [](const Call& c) {
    return accumulate(c, einsum("bik,bkj->ij", {c.at(1), c.at(2)}));
  });
  ops.add("addr", [](const Call& c) { return accumulate(c, outer(c["vec1"], c["vec2"])); });
  ops.add({"outer", "ger"}, [](const Call& c) { return outer(c.at(0), c.at(1)); });
  ops.add("linear", [](const Call& c) {
    const Expr weight = c["weight"];
    return withBias(matmul(c["input"], weight.rank() < 2 ? weight : transpose(weight)), c["bias"]);
  });
  ops.add("bilinear", [](const Call& c) {
    return withBias(einsum("...i,oij,...j->...o", {c["input1"], c["weight"], c["input2"]}),
                    c["bias"]);
  });

  ops.add("einsum", [](const Call& c) { return einsum(c.text("equation"), c.list("tensors")); });
  ops.add("tensordot", [](const Call& c) {
    return tensorDot(c["self"], c["other"], c.integers("dims_self"), c.integers("dims_other"));
  });
  ops.add("inner", [](const Call& c) {
    const Expr a = c["self"], b = c["other"];
    return a.rank() == 0 || b.rank() == 0 ? a * b : tensorDot(a, b, {-1}, {-1});
  });
  ops.add("linalg_vecdot", [](const Call& c) {
    const Expr product = conj(c["x"]) * c["y"];
    return sum(product, reducedAxes(c, product));
  });
  ops.add({"linalg_multi_dot", "chain_matmul"}, chainProduct);
  ops.add("kron", [](const Call& c) { return kronecker(c["self"], c["other"]); });
  ops.add({"cross", "linalg_cross"}, [](const Call& c) {
    const Expr a = c["self"], b = c["other"];
    return c.has("dim") ? crossAlong(a, b, c.integer("dim")) : crossAlongFirstTriple(a, b, 0);
  });
}

}  // namespace oge
