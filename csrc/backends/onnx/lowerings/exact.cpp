#include "backends/onnx/lowerings/exact.h"

#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"

namespace oge {
namespace {

// The most terms that are added in float32. Equal terms are the worst case, and these lengths keep
// their sum within about 3e-5. Along the last axes, each lane of a vector has a total of its own.
constexpr int64_t kLongestStridedSum = 2048, kLongestLastSum = 16384;
/// PyTorch keeps a running total in float64, so only a short one is close to it without.
constexpr int64_t kLongestRunningSum = 64;
/// With fewer running sums side by side, they are not worth transposing.
constexpr double kFewestRunningSums = 4;
/// Below this many elements a choice at run time takes longer than the work that it may save.
constexpr int64_t kLargeTensor = 1 << 14;

/// A float32 sum, computed in float64 if it has more than `most` terms.
Exprs withoutDrift(const Node& n, int64_t most, const Target& target) {
  const Expr x = n[0], count = countOver(x, n.integers("axes"));
  if (x.dtype() == DType::Double || n.has("rough") || provablyAtLeast(most, count)) return {};
  if (x.dtype() == DType::Half) return computedIn(n, x.dtype(), DType::Float);
  // Not every device has float64, so a file for those uses it only when it must.
  const bool mostlyShort =
      Estimate().elements(x) >= kLargeTensor && exampleOf(count).value_or(0) <= most;
  if (count.integer() || !supports(target, can::range) ||
      (!mostlyShort && supports(target, can::relyOnFloat64))) {
    return computedIn(n, x.dtype(), DType::Double);
  }
  // Where the sum is short, the one in float64 is over one row. That needs no If. tract can take
  // neither this length as a size, nor a Slice of it.
  const int64_t axis = n.integers("axes").front();
  const Expr size = cast(x.size(axis), DType::Double);
  const Expr length = where(count > most, size, minimum(size, 1));
  const Expr taken = gather(x, axis, iota(cast(length, DType::Int64)));
  const Expr wide = cast(sum(cast(taken, DType::Double), n.integers("axes"), true), x.dtype());
  return {where(count > most, wide, marked(n, "rough").front())};
}

/// A long sum along the last axis as two short ones, if its length has a fitting divisor.
Exprs inTwoSums(const Node& n) {
  const Expr x = n[0];
  const int64_t count = x.size(-1).integer().value_or(0);
  if (x.dtype() != DType::Float || n.has("rough") || count <= kLongestLastSum ||
      n.integers("axes") != Ints{x.rank() - 1}) {
    return {};
  }
  for (int64_t length = kLongestLastSum; length >= 64; --length) {
    if (count % length != 0) continue;
    return {sum(sum(unflatten(x, -1, {count / length, length}), {-1}), {-1}, true)};
  }
  return {};
}

Exprs integerSum(const Node& n, const Target& target) {
  Expr x = n[0];
  if (x.dtype() != DType::Int64) return computedIn(n, x.dtype(), DType::Int64);
  if (x.is(prim::cast) && byteSize(x.node()[0].dtype()) <= 2) return {};
  // CumSum and MatMul are exact.
  for (const int64_t axis : n.integers("axes")) {
    const Expr size = x.size(axis);
    if (supports(target, can::cumSum)) {
      x = slice(cumsum(pad(x, axis, 1, 0), axis), axis, size, 1);
    } else {
      const Expr ones = full({size + 1, 1}, 1, DType::Int64);
      x = moveAxis(matmul(pad(moveAxis(x, axis, -1), -1, 1, 0), ones), -1, axis);
    }
  }
  return {x};
}

/// Applies `step` until it says to stop, at most `most` times. More steps than are needed must do
/// no harm: a file that avoids branches takes them all.
Exprs repeated(int64_t most, Exprs values, const Target& target,
               const std::function<Step(const Exprs&)>& step) {
  if (supports(target, can::branchForSpeed) && supports(target, can::anySubgraph)) {
    return loop(most, values, [&](Expr, const Exprs& carried) { return step(carried); });
  }
  for (int64_t i = 0; i < most; ++i) values = step(values).carried;
  return values;
}

/// The products of neighbours along the first axis.
Expr pairwiseProducts(Expr x) {
  const Expr size = x.size(0), pairs = divideSizes(size + 1, 2);
  const Expr even = pad(x, 0, 0, 2 * pairs - size, 1);
  return slice(even, 0, 0, pairs, 2) * slice(even, 0, 1, pairs, 2);
}

}  // namespace

Exprs legaliseSum(const Node& n, const Target& target) {
  const Expr x = n[0];
  if (!isFloating(x.dtype())) return integerSum(n, target);
  const Ints& axes = n.integers("axes");
  const Expr count = countOver(x, axes);

  // Most axes that sumTo might have to sum turn out to have size 1, where ReduceSum takes ten times
  // as long as a copy. A large sum of that kind is skipped at run time.
  const auto isUncertain = [&](int64_t axis) { return x.size(axis).is(prim::where); };
  if (supports(target, can::branchForSpeed) && supports(target, can::anySubgraph) &&
      !n.has("needed") && std::ranges::all_of(axes, isUncertain) &&
      exampleOf(numel(n.result().shape())).value_or(0) >= kLargeTensor) {
    return branch(
        eq(count, 1), [&] { return Exprs{reshape(x, n.result().shape())}; },
        [&] { return marked(n, "needed"); });
  }

  Ints last, others = axes;
  for (int64_t axis = x.rank() - 1; !others.empty(); --axis) {
    if (others.back() != axis && !isAll(x.size(axis), 1)) break;
    if (others.back() != axis) continue;
    last.push_back(axis);
    others.pop_back();
  }
  if (Exprs form = inTwoSums(n); !form.empty()) return form;
  if (others.empty()) return withoutDrift(n, kLongestLastSum, target);
  const bool fine = x.dtype() != DType::Float || n.has("rough") || last.empty() ||
                    provablyAtLeast(kLongestStridedSum, count);
  if (fine) return withoutDrift(n, kLongestStridedSum, target);
  // Two short sums, as for the bias of a convolution.
  return {sum(sum(x, last, true), others, true)};
}

Exprs legaliseCumsum(const Node& n, const Target& target) {
  const DType dtype = n[0].dtype();
  if (!isFloating(dtype)) return widenIntegers(n, target);
  if (dtype == DType::Half) return computedIn(n, dtype, DType::Float);
  const Expr x = n[0];
  const int64_t axis = n.integer("axis");
  const bool isExact = dtype == DType::Double || provablyAtLeast(kLongestRunningSum, x.size(axis));
  // CumSum adds whole rows ten times as fast as single numbers.
  if (supports(target, can::tuneForCpu) && dtype == DType::Float && axis == x.rank() - 1 &&
      Estimate().size(numel({x.shape().begin(), x.shape().end() - 1})) >= kFewestRunningSums) {
    return {moveAxis(cumsum(moveAxis(x, -1, 0), 0, n.integer("reverse") != 0), 0, -1)};
  }
  return isExact ? Exprs{} : computedIn(n, dtype, DType::Double);
}

Exprs legaliseProd(const Node& n, const Target& target) {
  Expr x = n[0];
  if (isFloating(x.dtype())) return {};
  if (x.dtype() != DType::Int64) return computedIn(n, x.dtype(), DType::Int64);
  for (const int64_t axis : n.integers("axes")) {
    const Shape kept = withSize(x.shape(), axis, 1);
    const bool fixed = x.size(axis).integer().has_value();
    // The spare factor gives an empty product its value.
    x = pad(moveAxis(x, axis, 0), 0, 0, 1, 1);
    if (fixed) {
      while (!isAll(x.size(0), 1)) x = pairwiseProducts(x);
    } else {
      constexpr int64_t kMostHalvings = 32;
      x = repeated(kMostHalvings, {x}, target, [](const Exprs& in) {
            const Expr fewer = pairwiseProducts(in[0]);
            return Step{{fewer}, {}, fewer.size(0) > 1};
          }).front();
    }
    x = reshape(x, kept);
  }
  return {x};
}

Exprs integerPower(const Node& n, const Target& target) {
  // As vectors, since the builder would expand the powers of a scalar into a polynomial.
  const Shape& shape = n.result().shape();
  const auto flat = [&](Expr x) { return flatten(expand(cast(x, DType::Int64), shape)); };
  const Expr base = flat(n[0]), exponent = flat(n[1]);
  const auto bits = static_cast<int64_t>(8 * byteSize(n[1].dtype()));
  // A negative power is 0, unless the base is 1 or -1.
  const Expr negative = exponent < 0;
  const Expr start = cast(~negative | eq(base, 1) | eq(base, -1), DType::Int64);
  const Expr rest = where(negative, remainder(exponent, 2), exponent);
  const Exprs results = repeated(bits, {start, base, rest}, target, [](const Exprs& in) {
    const Expr half = truncDivide(in[2], 2);
    const Expr product = where(eq(in[2], half + half), in[0], in[0] * in[1]);
    return Step{{reshape(product, in[0].shape()), square(in[1]), half}, {}, any(half, {0})};
  });
  return {cast(reshape(results[0], shape), n[0].dtype())};
}

}  // namespace oge
