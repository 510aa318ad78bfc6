// The two operators behind torch.amp.GradScaler.
#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;

Results unscale(const Call& c) {
  Exprs unscaled;
  Expr overflows = false;
  for (const Expr g : c.list("self")) {
    overflows = overflows | any(~isFinite(g), allAxes(g));
    unscaled.push_back(g * reshape(c["inv_scale"], {}));
  }
  c.write("found_inf", where(overflows, 1, c["found_inf"]));
  return unscaled;
}

/// The scale shrinks at an overflow, and grows after so many steps without one, if it stays finite.
Results updateScale(const Call& c) {
  const Expr scale = c["self"], overflows = ne(reshape(c["found_inf"], {}), 0);
  const Expr streak = c["growth_tracker"] + 1, isDue = eq(streak, c["growth_interval"]);
  const auto times = [&](const char* factor) {
    return cast(cast(scale, DType::Double) * c[factor], scale.dtype());
  };
  const Expr grown = times("scale_growth_factor");
  c.write("growth_tracker", where(overflows | isDue, 0, streak));
  return where(overflows, times("scale_backoff_factor"),
               where(isDue & isFinite(grown), grown, scale));
}

}  // namespace

void addLossScaling(OpTable& ops) {
  ops.add("_amp_foreach_non_finite_check_and_unscale_", unscale);
  ops.add("_amp_update_scale_", updateScale);
}

}  // namespace oge
