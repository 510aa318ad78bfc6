// ONNX Runtime gives each random node a multiplicative generator, seeded with the session's seed
// plus the node's index. The numbers x, y and z of three neighbouring nodes thus always make
// x - 2y + z whole, and their first numbers are nearly equal.
//
// So each draw goes through a permutation of its own. Its 24 bits are cut into two halves, and
// three rounds of a Feistel network each add a function of one half to the other, modulo 1:
//
//   high += (a1 * low + b1)^2;   low += (a2 * high + b2)^2;   high += (a3 * low + b3)^2
//
// The keys a and b put each square between 2^11 and 2^12, where float32 has just 12 bits after the
// point. Every step is then exact, and a uniform number stays uniform.
#include "backends/onnx/draws.h"

#include <algorithm>
#include <numbers>
#include <random>

#include "backends/onnx/workarounds.h"
#include "ir/estimate.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

constexpr double kHalfSteps = 1 << 12;

Expr fraction(Expr x) { return x - floor(x); }

/// A zero that no optimiser sees through. It ties a draw to an input.
Expr zeroFromData(const Exprs& inputs) {
  if (inputs.empty()) return scalar(0, DType::Float);
  Estimate estimate;
  const Expr x = flatten(
      *std::ranges::min_element(inputs, {}, [&](Expr each) { return estimate.bytes(each); }));
  const Expr first = roughSum(cast(slice(x, 0, 0, smallerSize(x.size(0), 1)), DType::Float), {0});
  return cast(first < first, DType::Float);
}

class Draws {
 public:
  Draws(const Exprs& inputs, const Target& target)
      : permutes_(avoids(target, fault::correlatedDraws)),
        halfSteps_(zeroFromData(avoids(target, fault::constantDraw) ? inputs : Exprs{}) +
                   kHalfSteps) {}

  Expr uniform(const Shape& shape, DType dtype) {
    if (!permutes_) return randomUniform(shape, dtype);
    if (dtype == DType::Float) return permuted(randomUniform(shape, dtype));
    const auto part = [&] { return cast(uniform(shape, DType::Float), dtype); };
    const Expr high = part();
    return high + part() / (kHalfSteps * kHalfSteps);
  }

  /// By the method of Box and Muller. The runtime's own normal numbers have the same fault.
  Expr normal(const Shape& shape, DType dtype) {
    const Expr radius = sqrt(-2 * log(1 - uniform(shape, dtype)));
    return radius * sin(2 * std::numbers::pi * uniform(shape, dtype));
  }

 private:
  /// The standard fixes this engine's numbers, so equal models give equal files.
  double key(double low, double high) {
    return low + (high - low) * 0x1p-32 * static_cast<double>(keys_());
  }

  Expr added(Expr x, Expr other) {
    const double slope = key(15, 17), offset = key(45.3, 46.9);
    return fraction(x + square(other * slope + offset));
  }

  Expr permuted(Expr u) {
    const Expr scaled = u * halfSteps_, whole = floor(scaled);
    const Expr firstLow = floor((scaled - whole) * kHalfSteps) * (1 / kHalfSteps);
    const Expr high = added(whole * (1 / kHalfSteps), firstLow);
    const Expr low = added(firstLow, high);
    return added(high, low) + low * (1 / kHalfSteps);
  }

  bool permutes_;
  Expr halfSteps_;
  std::mt19937 keys_;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

bool draws(const Node* node) {
  return isOneOf(*node, {&prim::random_uniform, &prim::random_normal});
}

}  // namespace

Program separateDraws(const Program& program, const Target& target) {
  if (std::ranges::none_of(reachableNodes(program.outputs), draws)) return program;
  Draws source(program.inputs, target);
  return Rewriter([&](const Node& old, const Exprs& shape) -> Exprs {
    if (!draws(&old)) return {};
    const DType dtype = old.result().dtype();
    return {old.op == &prim::random_uniform ? source.uniform(shape, dtype)
                                            : source.normal(shape, dtype)};
  })(program);
}

}  // namespace oge
