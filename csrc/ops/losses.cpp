// Loss functions.
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/positions.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

using namespace formulas;

enum Reduction : uint8_t { kNone, kMean, kSum };

/// `count` is what a mean divides by, if not the number of losses.
Expr reduced(Expr losses, const Call& c, Expr count = {}) {
  const int64_t reduction = c.integer("reduction");
  if (reduction == kNone) return losses;
  if (reduction == kMean && !count) return mean(losses, allAxes(losses));
  // A total in half precision overflows long before the mean does.
  const Expr total = sum(widened(losses), allAxes(losses));
  return cast(reduction == kMean ? total / count : total, losses.dtype());
}

/// A rule for a loss whose elements come from the first two arguments: the input and the target.
Rule loss(Expr (*elements)(Expr x, Expr target, const Call& c)) {
  return [elements](const Call& c) { return reduced(elements(c.at(0), c.at(1), c), c); };
}

Expr weighted(Expr x, Expr weight) { return weight ? cast(x * weight, x.dtype()) : x; }
Expr hinge(Expr x) { return clampAsTorch(x, 0, {}); }

/// Quadratic within `delta` of 0, and linear beyond.
Expr huber(Expr difference, Expr delta) {
  const Expr bound = cast(delta, difference.dtype()), inner = clamp(difference, -bound, bound);
  return withGradient(inner * (difference - 0.5 * inner), {difference, bound},
                      [](const Exprs& in, Expr, Expr g) {
                        const Expr d = in[0], bound = in[1];
                        return Exprs{g * where(abs(d) < bound, d, sign(d) * bound), Expr()};
                      });
}

int64_t classAxis(Expr x) { return x.rank() == 1 ? 0 : 1; }

Expr validClasses(Expr classes, Expr count) {
  return within(classes, count, Negative::Fails, "a class is out of range");
}

/// The value of x at each target's class.
Expr atClass(Expr x, Expr classes) {
  const int64_t axis = classAxis(x);
  const Expr index = reshape(classes, withSize(x.shape(), axis, 1));
  return squeeze(gatherElements(x, axis, index), axis);
}

Expr weightedByClass(Expr x, Expr weight) {
  return weight ? x * alongAxis(weight, classAxis(x), x.rank()) : x;
}

Expr negativeLogLikelihood(Expr logProbabilities, const Call& c) {
  const Expr x = logProbabilities, weight = c["weight"];
  const int64_t axis = classAxis(x);
  const Expr given = cast(c["target"], DType::Int64);
  const Expr target = x.rank() == 1 ? reshape(given, {}) : given;
  const Expr counted = ne(target, c["ignore_index"]);
  const Expr classes = validClasses(masked(target, counted), x.size(axis));
  const Expr weights = weight ? gather(weight, 0, classes) : Expr();
  Expr likelihood = weighted(atClass(x, classes), weights);
  if (const Expr smoothing = c["label_smoothing"]; smoothing && smoothing.number() != 0) {
    likelihood =
        (1 - smoothing) * likelihood + smoothing * mean(weightedByClass(x, weight), {axis});
  }
  const Expr shares = weights ? masked(widened(weights), counted) : counted;
  return reduced(masked(-likelihood, counted), c, sum(shares, allAxes(shares)));
}

Expr crossEntropy(const Call& c) {
  const int64_t axis = classAxis(c["self"]);
  const Expr x = logSoftmax(c["self"], axis), smoothing = c["label_smoothing"];
  Expr target = c["target"];
  if (!isFloating(target.dtype())) return negativeLogLikelihood(x, c);
  if (smoothing.number() != 0) target = target * (1 - smoothing) + smoothing / x.size(axis);
  const Expr losses = -sum(weightedByClass(x * target, c["weight"]), {axis});
  // Without classes, PyTorch's mean is NaN.
  return reduced(
      losses, c,
      cast(numel(losses.shape()) * minimum(x.size(axis), 1), computeType(losses.dtype())));
}

Expr binaryCrossEntropy(Expr x, Expr target, const Call& c) {
  // PyTorch bounds the logarithms, and separately the gradient's denominator.
  constexpr double kLowestLog = -100;
  constexpr float kLeastVariance = 1e-12F;
  const auto allAreProbabilities = [](Expr p) {
    return ~any(reshape((p < 0) | (p > 1), {numel(p.shape())}), Ints{0});
  };
  const Expr wide = checked(widened(x), allAreProbabilities(x) & allAreProbabilities(target),
                            "the input and the target must lie between 0 and 1");
  const Expr value = (target - 1) * clamp(log1p(-wide), kLowestLog, {}) -
                     target * clamp(log(wide), kLowestLog, {});
  const Expr losses = withGradient(value, {wide, target}, [](const Exprs& in, Expr, Expr g) {
    const Expr p = in[0];
    return Exprs{g * (p - in[1]) / clamp(p * (1 - p), kLeastVariance, {}), g * log((1 - p) / p)};
  });
  return weighted(cast(losses, x.dtype()), c["weight"]);
}

Expr binaryCrossEntropyOfLogits(Expr x, Expr target, const Call& c) {
  const Expr positive = c["pos_weight"];
  const Expr surprise = positive ? (1 + (positive - 1) * target) * softplus(-x) : softplus(-x);
  // The result has the target's dtype.
  return weighted(cast((1 - target) * x + surprise, floatingType({target})), c["weight"]);
}

Expr poisson(Expr x, Expr target, const Call& c) {
  const Expr losses = c.flag("log_input") ? exp(x) - target * x : x - target * log(x + c["eps"]);
  if (!c.flag("full")) return losses;
  const Expr stirling = target * log(target) - target + 0.5 * log(2 * std::numbers::pi * target);
  return losses + masked(stirling, ~(target <= 1));
}

Expr cosineEmbedding(Expr a, Expr b, const Call& c) {
  constexpr float kEpsilon = 1e-12F;
  const Expr target = c["target"];
  const Ints axes{target.rank()};
  const Expr lengths = (sum(square(a), axes) + kEpsilon) * (sum(square(b), axes) + kEpsilon);
  const Expr cosine = sum(a * b, axes) / sqrt(lengths);
  return masked(1 - cosine, eq(target, 1)) + masked(hinge(cosine - c["margin"]), eq(target, -1));
}

Expr triplet(Expr anchor, Expr positive, const Call& c) {
  const auto distance = [&](Expr a, Expr b) {
    return vectorNorm(a - b + c["eps"], c.number("p"), a.rank() == 0 ? Ints{} : Ints{-1}, false);
  };
  Expr apart = distance(anchor, c["negative"]);
  if (c.flag("swap")) apart = minimum(apart, distance(positive, c["negative"]));
  return hinge(c["margin"] + distance(anchor, positive) - apart);
}

/// One row for each sample: a vector or a scalar is a single one.
Expr asRows(Expr x) { return x.rank() == 2 ? x : unsqueeze(flatten(x), 0); }

Expr multiMargin(Expr given, Expr target, const Call& c) {
  const Expr x = asRows(given), classes = validClasses(flatten(target), x.size(1));
  const Expr margins = relu(c["margin"] - unsqueeze(atClass(x, classes), 1) + x);
  const Expr others = ne(iota(x.size(1)), unsqueeze(classes, 1));
  const Expr losses = mean(masked(c.integer("p") == 1 ? margins : square(margins), others), {1});
  const Expr weights = c.has("weight") ? gather(flatten(c["weight"]), 0, classes) : Expr();
  return reshape(weighted(losses, weights), target.shape());
}

Expr multiLabelMargin(Expr given, Expr target, const Call&) {
  // A sample's labels end at the first negative one. Axis 1 runs over them, and 2 over the classes.
  const Expr x = asRows(given), labels = validClasses(asRows(target) + 1, x.size(1) + 1) - 1;
  const Expr listed = eq(cumsum(cast(labels < 0, DType::Int64), 1), 0);
  const Expr classes = masked(labels, listed);
  const Expr isLabel =
      any(eq(unsqueeze(classes, 2), iota(x.size(1))) & unsqueeze(listed, 2), {1}, true);
  const Expr margins = relu(1 - unsqueeze(gatherElements(x, 1, classes), 2) + unsqueeze(x, 1));
  const Expr losses = sum(masked(margins, unsqueeze(listed, 2) & ~isLabel), {1, 2}) / x.size(1);
  return given.rank() == 2 ? losses : squeeze(losses, 0);
}

/// A list of lengths, or a tensor of them, as a vector.
Expr lengthsOf(const Call& c, const char* key) {
  return cast(c.argument(key).isList ? stack(c.list(key), 0) : flatten(c[key]), DType::Int64);
}

/// The labels of each sample, [N, L], with blanks beyond its length.
Expr paddedLabels(Expr targets, Expr lengths, Expr blank) {
  if (targets.rank() == 2) {
    return where(iota(targets.size(1)) < unsqueeze(lengths, 1), targets, blank);
  }
  const Expr offsets = iota(amax(lengths, {-1}).asWeak()), starts = cumsum(lengths, 0) - lengths;
  const Expr inside = offsets < unsqueeze(lengths, 1);
  return where(inside, gather(targets, 0, masked(unsqueeze(starts, 1) + offsets, inside)), blank);
}

/// Stands for log(0), whose gradients would be NaN.
constexpr double kImpossible = -1e30;

/// [T, S, N]: the log-probability of arriving in each state at each frame, before that frame emits.
/// `states` is [S, N], and all paths begin just before the states `first`.
Expr arrivals(Expr emitted, Expr states, Expr first) {
  const Expr numbers = iota(states.size(0));
  const auto unless = [&](Expr allowed) {
    return where(allowed, scalar(0, emitted.dtype()), kImpossible);
  };
  // A path stays, takes the next state, or skips a blank between two different labels.
  const Expr moves = unsqueeze(integerVector({0, 1, 2}), 1), sources = maximum(numbers - moves, 0);
  const Expr penalty = unless(unsqueeze(numbers >= moves, 2) &
                              (unsqueeze(moves < 2, 2) | ne(states, gather(states, 0, sources))));
  const Expr start = expand(unless(eq(unsqueeze(numbers, 1), first)), states.shape());
  return overRows({emitted}, {start}, [&](const Exprs& frame, const Exprs& before) {
    const Expr ways = gather(before[0], 0, sources) + penalty;
    // The difference passes a NaN on, so the maximum need not.
    const Expr largest = emit(prim::amax, {stopGradient(ways)}, {{"axes", Ints{0}}, {"rough", 1}});
    const Expr arrived = squeeze(log(sum(exp(ways - largest), {0}, true)) + largest, 0);
    return Step{{arrived + frame[0]}, {arrived}, {}};
  })[1];
}

/// Connectionist temporal classification, over the states [blank, label, ..., blank]. The backward
/// recursion is the forward one with frames and states reversed, so one loop runs both.
Expr temporalClassification(const Call& c) {
  const bool batched = c["log_probs"].rank() == 3;
  const Expr x = batched ? c["log_probs"] : unsqueeze(c["log_probs"], 1);  // [T, N, C]
  const auto lengthsUpTo = [&](const char* key, Expr most) {
    return within(lengthsOf(c, key), most + 1, Negative::Fails, "a length is out of range");
  };
  const Expr frames = lengthsUpTo("input_lengths", x.size(0));
  const Expr lengths = lengthsUpTo("target_lengths", c["targets"].size(-1));
  const Expr blank = c["blank"], batch = x.size(1);
  const Expr labels =
      validClasses(paddedLabels(cast(c["targets"], DType::Int64), lengths, blank), x.size(2));
  const Expr paired = flatten(pad(unsqueeze(labels, 2), 2, 1, 0, blank), 1, 2);
  const Expr states = reshape(pad(paired, 1, 0, 1, blank), {batch, paired.size(1) + 1});
  const Expr count = states.size(1), ends = reshape(2 * lengths, {batch});
  const Expr index = expand(states, {x.size(0), batch, count});

  // Beyond its frames, a sample stays in its last blank.
  const Expr spoken = unsqueeze(iota(x.size(0)), 1) < frames;
  const Expr fromEnd = unsqueeze(ends, 1) - iota(count);
  const Expr silence = where(eq(fromEnd, 0), scalar(0, x.dtype()), kImpossible);
  const Expr heard = clamp(gatherElements(x, 2, index), kImpossible, {});
  const Expr emitted =
      transpose(reshape(where(unsqueeze(spoken, 2), heard, silence), index.shape()));
  const auto reversed = [](Expr y) { return flip(flip(y, 0), 1); };
  const Expr both = arrivals(concat({emitted, reversed(emitted)}, 2),
                             concat({transpose(states), flip(transpose(states), 0)}, 1),
                             concat({zerosLike(ends), count - 1 - ends}, 0));
  const Expr reached = slice(both, 2, 0, batch) + emitted;
  const Expr last = transpose(select(reached, 0, x.size(0) - 1));
  const Expr total =
      logSumExp(where((fromEnd >= 0) & (fromEnd < 2), last, kImpossible), {1}, false);
  const Expr shares = exp(reached + reversed(slice(both, 2, batch, batch)) -
                          masked(total, ~(total < kImpossible / 2)));
  const Expr byClass = scatterElements(zerosLike(x), 2, index, transpose(shares), Combine::Add);
  const Expr exact = withGradient(-total, {x, byClass, spoken}, [](const Exprs& in, Expr, Expr g) {
    return Exprs{masked(in[1] * -unsqueeze(g, 1), unsqueeze(in[2], 2)), Expr(), Expr()};
  });
  // PyTorch's gradient assumes a log_softmax before it, and has exp(x) added, which that removes.
  const Expr mass = sum(masked(sum(exp(x), {2}), spoken), Ints(1, 0));
  const Expr possible = exact < -kImpossible / 2;
  const bool zeroed = c.flag("zero_infinity");
  const Expr losses =
      withGradient(where(possible, exact, zeroed ? 0 : kInfinity), {exact, mass, possible},
                   [zeroed](const Exprs& in, Expr, Expr g) {
                     return Exprs{masked(g, in[2]), where(in[2], g, zeroed ? 0 : kNan), Expr()};
                   });
  if (c.integer("reduction") == kMean) return reduced(losses / maximum(lengths, 1), c);
  return reduced(batched ? losses : squeeze(losses, 0), c);
}

void addRegressionLosses(OpTable& ops) {
  ops.add("mse_loss", loss([](Expr x, Expr target, const Call&) { return square(x - target); }));
  ops.add("l1_loss", loss([](Expr x, Expr target, const Call&) { return abs(x - target); }));
  ops.add("huber_loss",
          loss([](Expr x, Expr target, const Call& c) { return huber(x - target, c["delta"]); }));
  ops.add("smooth_l1_loss", loss([](Expr x, Expr target, const Call& c) {
            const double beta = c.number("beta");
            return beta == 0 ? abs(x - target) : huber(x - target, beta) / beta;
          }));
  ops.add("poisson_nll_loss", loss(poisson));
}

void addLikelihoods(OpTable& ops) {
  ops.add({"nll_loss", "nll_loss2d", "nll_loss_nd"},
          [](const Call& c) { return negativeLogLikelihood(c["self"], c); });
  ops.add("cross_entropy_loss", crossEntropy);
  ops.add("binary_cross_entropy", loss(binaryCrossEntropy));
  ops.add("binary_cross_entropy_with_logits", loss(binaryCrossEntropyOfLogits));
  ops.add("kl_div", loss([](Expr x, Expr target, const Call& c) {
            return c.flag("log_target") ? exp(target) * (target - x)
                                        : xLogY(target, target) - target * x;
          }));
  ops.add("ctc_loss", temporalClassification);
}

void addMarginLosses(OpTable& ops) {
  ops.add("soft_margin_loss", loss([](Expr x, Expr target, const Call&) {
            return softplus(-cast(target, x.dtype()) * x);
          }));
  ops.add("margin_ranking_loss", loss([](Expr a, Expr b, const Call& c) {
            return hinge(c["margin"] - c["target"] * (a - b));
          }));
  ops.add("hinge_embedding_loss", loss([](Expr x, Expr target, const Call& c) {
            return masked(hinge(c["margin"] - x), ne(target, 1)) + masked(x, ne(target, -1));
          }));
  ops.add("cosine_embedding_loss", loss(cosineEmbedding));
  ops.add("triplet_margin_loss", loss(triplet));
  ops.add("multi_margin_loss", loss(multiMargin));
  ops.add("multilabel_margin_loss", [](const Call& c) {
    // Unlike that of other losses, the mean over an empty batch is 0.
    const Expr losses = multiLabelMargin(c.at(0), c.at(1), c);
    return reduced(losses, c, maximum(numel(losses.shape()), 1));
  });
}

}  // namespace

void addLosses(OpTable& ops) {
  addRegressionLosses(ops);
  addLikelihoods(ops);
  addMarginLosses(ops);
}

}  // namespace oge
