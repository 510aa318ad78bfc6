// torchaudio's recursive filter, which is behind lfilter, filtfilt and the biquads.
#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;

/// Each sample of the output is the input's, less the weighted sum of the outputs before it. The
/// output is [batch, channels, past + samples], and starts with the `past` earlier values.
Expr recursiveFilter(const Call& c) {
  const Expr signal = c.at(0), weights = c.at(1), output = c.at(2);
  const Expr samples = signal.size(2), past = weights.size(1) - 1;
  const Expr feedback = slice(weights, 1, 0, past), start = slice(output, 2, 0, past);
  // The last weight meets what the output held before.
  const Expr driven = signal - slice(weights, 1, past, 1) * slice(output, 2, past, samples);
  const Expr rows = moveAxis(driven, 2, 0);
  const Exprs made = collect(samples, {start}, [&](Expr step, const Exprs& in) {
    const Expr window = reshape(in[0], start.shape());
    const Expr next = select(rows, 0, step) - sum(window * feedback, {2}, false);
    return Step{{slice(concat({window, unsqueeze(next, 2)}, 2), 2, 1, past)}, {next}, {}};
  });
  return concat({start, moveAxis(reshape(made[0], rows.shape()), 0, 2)}, 2);
}

}  // namespace

void addFilters(OpTable& ops) { ops.add("torchaudio::_lfilter_core_loop", recursiveFilter); }

}  // namespace oge
