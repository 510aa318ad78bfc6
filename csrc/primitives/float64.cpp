#include "primitives/float64.h"

#include <cmath>
#include <numbers>

#include "primitives/all.h"

namespace oge {
Expr cosineFromSine(Expr x) { return 1 - 2 * square(sin(x * 0.5)); }

Expr refinedArctangent(Expr x) {
  // The float32 result is off by an angle so small that it equals its own tangent.
  x = clamp(x, -1e30, 1e30);
  const Expr guess = cast(atan(cast(x, DType::Float)), DType::Double);
  const Expr sine = sin(guess), cosine = cos(guess);
  return guess + (x * cosine - sine) / (cosine + x * sine);
}

Expr integratedErf(Expr x) {
  // From the nearest point of a table, integrate the density by three-point Gauss-Legendre.
  constexpr int kPointsPerUnit = 32, kEnd = 6;
  std::vector<double> table;
  for (int k = -kEnd * kPointsPerUnit; k <= kEnd * kPointsPerUnit; ++k) {
    table.push_back(std::erf(static_cast<double>(k) / kPointsPerUnit));
  }
  x = clamp(x, -kEnd, kEnd);
  const Expr point = floor(where(isNan(x), 0, x) * kPointsPerUnit + 0.5);
  const Expr index = cast(point, DType::Int64) + kEnd * kPointsPerUnit;
  const Expr radius = (x - point / kPointsPerUnit) * 0.5;
  const Expr middle = x - radius, offset = radius * std::sqrt(0.6);
  const auto density = [](Expr t) { return exp(-square(t)); };
  const Expr weighted =
      8 * density(middle) + 5 * (density(middle - offset) + density(middle + offset));
  return gather(floatVector(table, DType::Double), 0, index) +
         radius * weighted * (2 * std::numbers::inv_sqrtpi / 9);
}

}  // namespace oge
