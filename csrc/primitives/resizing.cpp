#include "primitives/resizing.h"

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/pooling.h"

namespace oge {
namespace {

Expr weightedSum(Expr x, int64_t axis, const Taps& taps) {
  const int64_t count = taps.positions.size(1).integer().value_or(kMostSeparateTaps + 1);
  if (count > kMostSeparateTaps) {
    Shape shape = taps.weights.shape();
    shape.resize(static_cast<size_t>(x.rank() - axis + 1), 1);
    return sum(gather(x, axis, taps.positions) * reshape(taps.weights, shape), {axis + 1});
  }
  Expr total;
  for (int64_t tap = 0; tap < count; ++tap) {
    const Expr term = gather(x, axis, select(taps.positions, 1, tap)) *
                      alongAxis(select(taps.weights, 1, tap), axis, x.rank());
    total = total ? total + term : term;
  }
  return total;
}

Taps bilinearTaps(const Node& n, size_t a) {
  const DType dtype = n[0].dtype();
  const Rescaling axis{n[0].size(imageAxis(a)).asWeak(),
                       n[a + 1].asWeak(),
                       promote(dtype, DType::Float),
                       n.integer("align_corners") != 0,
                       {}};
  const Taps taps = axis.linearTaps();
  return {taps.positions, cast(taps.weights, dtype)};
}

Exprs adjointByScatter(const Node& n) {
  const int64_t axis = n.integer("axis");
  Shape shape = n[2].shape();
  shape.resize(static_cast<size_t>(n[0].rank() - axis + 1), 1);
  return {scatterAdd(unsqueeze(n[0], axis + 1) * reshape(n[2], shape), axis, n[1], n[3])};
}

}  // namespace

const Primitive prim::enlarge = {
    .name = "enlarge",
    .infer = [](const Node& n) -> Types {
      Shape sizes = spatialSizes(n[0]);
      for (size_t a = 0; a < sizes.size(); ++a) sizes[a] = sizes[a] * n.integers("factors")[a];
      return {{n[0].dtype(), imageShape(n[0].size(0), n[0].size(1), sizes)}};
    },
    .fold =
        [](const Node& n) {
          const Ints& factors = n.integers("factors");
          return factors == Ints(factors.size(), 1) ? Exprs{n[0]} : Exprs{};
        },
    .gradient =
        [](const Node& n, size_t /*i*/, Expr g) {
          Window window = Window::plain(n.integers("factors").size());
          window.stride = n.integers("factors");
          return avgPool(g, window.stride, window) * numel(toShape(window.stride));
        },
    .batch = batchImage,
    .expand = [](const Node& n) -> Exprs {
      Shape single{n[0].size(0), n[0].size(1)};
      Shape repeated = single;
      for (size_t a = 0; a < n.integers("factors").size(); ++a) {
        single.insert(single.end(), {n[0].size(imageAxis(a)), 1});
        repeated.insert(repeated.end(), {n[0].size(imageAxis(a)), n.integers("factors")[a]});
      }
      return {oge::reshape(oge::expand(oge::reshape(n[0], single), repeated), n.result().shape())};
    },
};

const Primitive prim::bilinear = {
    .name = "bilinear",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), imageShape(n[0].size(0), n[0].size(1), n.inputsFrom(1))}};
    },
    .gradient =
        [](const Node& n, size_t /*i*/, Expr g) {
          const Expr narrowed = resampleAdjoint(g, 3, bilinearTaps(n, 1), n[0].size(3));
          return resampleAdjoint(narrowed, 2, bilinearTaps(n, 0), n[0].size(2));
        },
    .batch = batchImage,
    .expand = [](const Node& n) -> Exprs {
      return {weightedSum(weightedSum(n[0], 3, bilinearTaps(n, 1)), 2, bilinearTaps(n, 0))};
    },
};

const Primitive prim::resample = {
    .name = "resample",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), withSize(n[0].shape(), n.integer("axis"), n[1].size(0))}};
    },
    .gradient =
        [](const Node& n, size_t i, Expr g) {
          const int64_t axis = n.integer("axis");
          return i == 0 ? resampleAdjoint(g, axis, {n[1], n[2]}, n[0].size(axis)) : Expr();
        },
    .batch = [](const Batch& b) { return b.onlyFirst() ? batchAlongAxes(b) : Exprs{}; },
    .expand = [](const Node& n) -> Exprs {
      return {weightedSum(n[0], n.integer("axis"), {n[1], n[2]})};
    },
};

const Primitive prim::resample_adjoint = {
    .name = "resample_adjoint",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), withSize(n[0].shape(), n.integer("axis"), n[3])}};
    },
    .gradient =
        [](const Node& n, size_t i, Expr g) {
          if (i != 0) return Expr();
          return oge::reshape(oge::resample(g, n.integer("axis"), {n[1], n[2]}), n[0].shape());
        },
    .batch = [](const Batch& b) { return b.onlyFirst() ? batchAlongAxes(b) : Exprs{}; },
    .expand = adjointByScatter,
};

Expr enlarge(Expr x, const Ints& factors) {
  return emit(prim::enlarge, {x}, {{"factors", factors}});
}

Expr bilinear(Expr x, const Shape& sizes, bool alignCorners) {
  return emit(prim::bilinear, {x, sizes[0], sizes[1]},
              {{"align_corners", static_cast<int64_t>(alignCorners)}});
}

Expr resample(Expr x, int64_t axis, const Taps& taps) {
  return emit(prim::resample, {x, taps.positions, cast(taps.weights, x.dtype())}, {{"axis", axis}});
}

Expr resampleAdjoint(Expr g, int64_t axis, const Taps& taps, Expr size) {
  const Expr weights = taps.weights ? taps.weights : full(taps.positions.shape(), 1, g.dtype());
  return emit(prim::resample_adjoint, {g, taps.positions, weights, size}, {{"axis", axis}});
}

Expr Rescaling::step() const {
  // A lone output is at 0, whatever the step.
  if (alignCorners) return cast(from - 1, dtype) / cast(largerSize(to - 1, 1), dtype);
  return factor ? cast(1 / cast(factor, DType::Double), dtype)
                : cast(from, dtype) / cast(to, dtype);
}

Expr Rescaling::coordinates() const {
  const Expr outputs = cast(iota(to), dtype);
  return alignCorners ? outputs * step() : (outputs + 0.5) * step() - 0.5;
}

Taps Rescaling::linearTaps() const {
  Expr place = relu(coordinates());
  // PyTorch copies an axis whose size stays, whatever the factor.
  if (factor) place = where(eq(from, to), cast(iota(to), dtype), place);
  const Expr last = cast(from - 1, dtype);
  const Expr left = minimum(floor(place), last);
  const Expr fraction = minimum(place - left, 1);
  return {cast(stack({left, minimum(left + 1, last)}, 1), DType::Int64),
          stack({1 - fraction, fraction}, 1)};
}

Expr cubicNear(Expr distance, double a) {
  return ((a + 2) * distance - (a + 3)) * square(distance) + 1;
}

Expr cubicFar(Expr distance, double a) { return a * (distance - 1) * square(distance - 2); }

Exprs cubicWeights(Expr fraction) {
  constexpr double kA = -0.75;
  return {cubicFar(fraction + 1, kA), cubicNear(fraction, kA), cubicNear(1 - fraction, kA),
          cubicFar(2 - fraction, kA)};
}

}  // namespace oge
