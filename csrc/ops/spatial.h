// The arguments that the operators on images have in common.
#pragma once

#include <functional>

#include "ops/table.h"
#include "primitives/all.h"
#include "primitives/window.h"

namespace oge {

/// One value for each spatial axis. A lone value serves all, as `ifEmpty` does if there is none.
inline Exprs sizesPerAxis(const Call& c, const char* key, size_t axes, Expr ifEmpty = {}) {
  Exprs values = c.list(key);
  if (values.empty() && ifEmpty) values.push_back(ifEmpty);
  if (values.size() == 1) return Exprs(axes, values.front());
  expect(values.size() == axes, "a list of sizes has one for each spatial axis");
  return values;
}

/// The same, for values that must be constants.
inline Ints fixedPerAxis(const Call& c, const char* key, size_t axes, Expr ifEmpty = {}) {
  Ints values;
  for (const Expr value : sizesPerAxis(c, key, axes, ifEmpty)) {
    values.push_back(fixedSize(value, key));
  }
  return values;
}

/// From the arguments stride, dilation and padding.
inline Window windowOf(const Call& c, size_t axes) {
  const Ints padding = fixedPerAxis(c, "padding", axes, 0);
  return {fixedPerAxis(c, "stride", axes, 1), fixedPerAxis(c, "dilation", axes, 1), padding,
          padding};
}

/// Applies a rule for a batch of images to x, which may be a single image.
inline Results onBatch(Expr x, size_t axes, const std::function<Results(Expr)>& rule) {
  if (x.rank() == imageAxis(axes)) return rule(x);
  Results results = rule(unsqueeze(x, 0));
  for (Expr& value : results.values) value = squeeze(value, 0);
  return results;
}

/// x in the dtype that PyTorch computes it in: float, if it has less precision. x may be undefined.
inline Expr inWorkingPrecision(Expr x) {
  return x && isReducedFloat(x.dtype()) ? cast(x, DType::Float) : x;
}

}  // namespace oge
