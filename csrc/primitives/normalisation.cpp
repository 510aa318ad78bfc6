#include "primitives/normalisation.h"

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

Exprs standardisePullback(const Node& n, const Exprs& g, const std::vector<bool>& /*wanted*/) {
  const Ints& axes = n.integers("axes");
  const Expr y = n.outputs[0];
  const Expr rstd = n.outputs[1];
  const Expr throughRstd = g[1] ? g[1] * rstd / countOver(y, axes) : Expr{};
  if (!g[0]) return {y * -(throughRstd * rstd)};
  const Expr alongY = mean(g[0] * y, axes, true);
  return {(g[0] - mean(g[0], axes, true) - y * (g[1] ? alongY + throughRstd : alongY)) * rstd};
}

}  // namespace

const Primitive prim::standardise = {
    .name = "standardise",
    .infer = [](const Node& n) -> Types {
      Shape kept = n[0].shape();
      for (const int64_t axis : n.integers("axes")) kept = withSize(kept, axis, 1);
      return {typeOf(n[0]), {n[0].dtype(), kept}};
    },
    .pullback = standardisePullback,
    .batch = batchAlongAxes,
    .expand = [](const Node& n) -> Exprs {
      const Ints& axes = n.integers("axes");
      const Expr rstd = 1 / oge::sqrt(varianceOver(n[0], axes) + n.number("eps"));
      return {(n[0] - mean(n[0], axes, true)) * rstd, rstd};
    },
};

Standardised standardise(Expr x, const Ints& axes, double eps) {
  const Exprs outputs = emitAll(prim::standardise, {x}, {{"axes", axes}, {"eps", eps}});
  return {outputs[0], outputs[1]};
}

Expr varianceOver(Expr x, const Ints& axes) {
  return mean(square(x - mean(x, axes, true)), axes, true);
}

}  // namespace oge
