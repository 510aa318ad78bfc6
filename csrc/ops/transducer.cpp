// torchaudio's RNN-T loss. An alignment is a path through a lattice of frames t and labels u, where
// a blank leads to (t + 1, u) and the next label to (t, u + 1). The nodes of one diagonal t + u do
// not depend on each other, so a loop takes a diagonal at each step: [diagonals, batch, labels].
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/positions.h"

namespace oge {
namespace {

using namespace formulas;

/// Stands for log(0), whose differences would be NaN.
constexpr double kImpossible = -1e30;

Expr fromPreviousLabel(Expr x) { return slice(pad(x, -1, 1, 0, kImpossible), -1, 0, x.size(-1)); }
Expr fromNextLabel(Expr x) { return slice(pad(x, -1, 0, 1, kImpossible), -1, 1, x.size(-1)); }

Expr either(Expr a, Expr b) { return maximum(a, b) + softplus(-abs(a - b)); }

/// For a blank and for a label from each node: the share of the likelihood that takes that step.
/// Then the log-likelihood. `isEnd(d)` marks the nodes of diagonal d where the paths end.
Exprs forwardBackward(Expr blanks, Expr labels, const std::function<Expr(Expr d)>& isEnd) {
  const Expr count = blanks.size(0);
  const Shape nodes = sizesOf(blanks, 1, 3);
  const auto certainAt = [&](Expr marked, Expr others) {
    return expand(where(marked, scalar(0, blanks.dtype()), others), nodes);
  };
  const Exprs first{certainAt(eq(iota(nodes[1]), 0), kImpossible),
                    certainAt(isEnd(count), kImpossible)};
  const Exprs scores = collect(count, first, [&](Expr step, const Exprs& in) {
    const Expr d = count - 1 - step, before = reshape(in[0], nodes), after = reshape(in[1], nodes);
    const Expr reached = either(before + select(blanks, 0, step),
                                fromPreviousLabel(before + select(labels, 0, step)));
    const Expr left =
        either(select(blanks, 0, d) + after, select(labels, 0, d) + fromNextLabel(after));
    return Step{{reached, certainAt(isEnd(d), left)}, {before, after}, {}};
  });
  const Expr before = reshape(scores[0], blanks.shape());
  const Expr after = flip(reshape(scores[1], blanks.shape()), 0);
  const Expr byBlank = before + blanks + after, byLabel = before + labels + fromNextLabel(after);
  const auto atStart = [](Expr x) { return slice(select(x, 0, 0), 1, 0, 1); };
  const Expr total = either(atStart(byBlank), atStart(byLabel));
  return {exp(byBlank - total), exp(byLabel - total), squeeze(total, 1)};
}

/// The losses, and their gradients, which torchaudio's own backward scales.
Exprs transducerLoss(const Call& c) {
  const Expr logits = widened(stopGradient(c["logits"]));  // [batch, frames, labels + 1, classes]
  const Expr batch = logits.size(0), frames = logits.size(1), width = logits.size(2);
  const auto lengths = [&](const char* key, Expr bound) {
    return reshape(within(c[key], bound, Negative::Fails, "a length is out of range"), {batch, 1});
  };
  const Expr ownFrames = lengths("logit_lengths", frames + 1);
  const Expr ownLabels = lengths("target_lengths", width), u = iota(width);
  const Expr targets = reshape(pad(c["targets"], 1, 0, 1), {batch, width});
  const Expr classes = within(
      stack({full({batch, width}, c["blank"], targets.dtype()), masked(targets, u < ownLabels)}, 2),
      logits.size(3), Negative::Fails, "a class is out of range");
  const Expr choices = expand(unsqueeze(classes, 1), {batch, frames, width, 2});
  const bool isFused = c.flag("fused_log_softmax");
  const Expr logProbs = isFused ? logSoftmax(logits, 3) : logits;
  const Expr chosen = moveAxis(gatherElements(logProbs, 3, choices), 1, 0);

  const Expr t = alongAxis(iota(frames + width - 1), 0, 3) - u;
  const auto onDiagonals = [&](int64_t choice, Expr allowed) {
    const Expr index = expand(clamp(t, 0, frames - 1), {t.size(0), batch, width});
    const Expr scores = maximum(gatherElements(select(chosen, 3, choice), 0, index), kImpossible);
    return where((t >= 0) & (t < ownFrames) & allowed, scores, kImpossible);
  };
  const Exprs found =
      forwardBackward(onDiagonals(0, u <= ownLabels), onDiagonals(1, u < ownLabels),
                      [&](Expr d) { return eq(u, ownLabels) & eq(d, ownFrames + ownLabels); });

  const Expr frame = alongAxis(iota(frames), 0, 3), d = expand(frame + u, {frames, batch, width});
  const Expr shares =
      moveAxis(stack({gatherElements(found[0], 0, d), gatherElements(found[1], 0, d)}, 3), 0, 1);
  const Expr isNode = unsqueeze(moveAxis((frame < ownFrames) & (u <= ownLabels), 0, 1), 3);
  const Expr spread =
      isFused ? masked(exp(logProbs) * sum(shares, {3}, true), isNode) : zerosLike(logits);
  Expr gradient = scatterElements(spread, 3, choices, -shares, Combine::Add);
  if (const double limit = c.number("clamp"); limit > 0) gradient = clamp(gradient, -limit, limit);
  return {cast(-found[2], c["logits"].dtype()), cast(gradient, c["logits"].dtype())};
}

}  // namespace

void addTransducer(OpTable& ops) { ops.add("torchaudio::rnnt_loss_forward", transducerLoss); }

}  // namespace oge
