// Dropout is a product with a random mask, so its gradient uses the same draw.
#include "ops/dropout.h"

#include "ops/families.h"
#include "primitives/all.h"

namespace oge {
namespace {

/// The limit of SELU at minus infinity, negated: scale times alpha.
constexpr double kSeluSaturation = 1.7580993408473766;

Expr drawKept(const Call& c, const Shape& shape, Expr p) {
  const Expr kept = randomUniform(shape, DType::Float) >= p;
  if (c.notes) c.notes->masks.push_back(kept);
  return kept;
}

/// With p = 1 nothing is kept, and any finite scale will do.
Expr keptShare(Expr p) { return where(p < 1, 1 - p, 1.0).asWeak(); }

Expr scaleKept(Expr x, Expr kept, Expr p) { return x * (cast(kept, x.dtype()) / keptShare(p)); }

/// Dropped elements saturate, and an affine map restores a mean of 0 and a variance of 1.
Expr saturateDropped(Expr x, Expr kept, Expr p) {
  const Expr scale = 1 / sqrt((kSeluSaturation * kSeluSaturation * p + 1) * keptShare(p));
  const Expr mask = cast(kept, x.dtype());
  return x * (mask * scale) + (mask - (1 - p)) * (kSeluSaturation * scale);
}

Rule dropoutRule(Expr (*apply)(Expr x, Expr kept, Expr p), bool wholeChannels) {
  return [=](const Call& c) {
    const Expr x = c.at(0);
    if (!c.flag("train") || c["p"].number() == 0.0) return x;
    Shape shape = x.shape();
    for (size_t axis = 2; wholeChannels && axis < shape.size(); ++axis) shape[axis] = 1;
    return apply(x, drawKept(c, shape, c["p"]), c["p"]);
  };
}

}  // namespace

Expr randomlyDropped(const Call& c, Expr x, Expr p) {
  return p.number() == 0.0 ? x : scaleKept(x, drawKept(c, x.shape(), p), p);
}

void addDropout(OpTable& ops) {
  ops.add("dropout", dropoutRule(scaleKept, false));
  ops.add("feature_dropout", dropoutRule(scaleKept, true));
  ops.add("alpha_dropout", dropoutRule(saturateDropped, false));
  ops.add("feature_alpha_dropout", dropoutRule(saturateDropped, true));

  ops.add("native_dropout", [](const Call& c) -> Exprs {
    const Expr x = c["input"];
    if (c.integer("train", 1) == 0 || c["p"].number() == 0.0) {
      return {x, full(x.shape(), true, DType::Bool)};
    }
    const Expr kept = drawKept(c, x.shape(), c["p"]);
    return {scaleKept(x, kept, c["p"]), kept};
  });
}

}  // namespace oge
