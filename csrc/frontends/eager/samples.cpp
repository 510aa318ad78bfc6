#include "frontends/eager/samples.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "backends/aten/tensors.h"
#include "ir/rewriter.h"
#include "primitives/all.h"

namespace oge {
namespace {

constexpr const char* kAdvice =
    "Draw these numbers once, outside forward, and keep them in a buffer. Or do not set a seed.";

/// Equal to the values, and of the sample's type.
Expr constantFor(Expr sample, const at::Tensor& values) {
  return reshape(toConstant(values.to(toScalarType(sample.dtype()))), sample.shape());
}

bool canHold(Expr sample, const at::Tensor& values) {
  if (!values.defined() || values.dim() != sample.rank() || !sample.value()->levels.empty()) {
    return false;
  }
  for (int64_t axis = 0; axis < sample.rank(); ++axis) {
    if (sample.size(axis).integer().value_or(values.size(axis)) != values.size(axis)) return false;
  }
  return true;
}

Program replacing(const Program& program, const std::unordered_map<Expr, Expr>& replaced) {
  if (replaced.empty()) return program;
  // What does not change keeps its nodes, so that a replacement can refer to those.
  return Rewriter([&](const Node& old, const Exprs& inputs) -> Exprs {
    if (const auto found = replaced.find(old.result()); found != replaced.end()) {
      return {found->second};
    }
    const bool same = old.block == Builder::current().root() && old.blocks.empty();
    return same && inputs == old.inputs ? old.outputs : Exprs{};
  })(program);
}

}  // namespace

Expr fixedIfSeeded(Expr sample, const Draw& draw) {
  const bool isFixed = draw.seeded && staticSizes(sample.shape()) && canHold(sample, draw.values);
  return isFixed ? constantFor(sample, draw.values) : sample;
}

void Samples::note(const Exprs& samples, const std::vector<Draw>& draws, size_t first,
                   unsigned parameters, Assumptions& assumptions) {
  for (size_t i = first; i < draws.size(); ++i) {
    const Draw& draw = draws[i];
    const Expr sample = samples.size() == draws.size() - first ? samples[i - first] : Expr();
    const bool known = sample && canHold(sample, draw.values);
    if (draw.seeded) {
      if (!known || (parameters & (kWithData | kAtRandom)) != 0) {
        refuse("the model has set the generator's seed, and the file cannot repeat its numbers",
               kAdvice);
      }
      for (int64_t axis = 0; axis < sample.rank(); ++axis) {
        assumptions.add(eq(sample.size(axis), draw.values.size(axis)), "the seeded numbers fit");
      }
      replaced_[sample] = constantFor(sample, draw.values);
      ++seeded_;
    } else if (const auto earlier = states_.find(draw.state); earlier != states_.end()) {
      const auto& [original, number] = free_[earlier->second];
      if (!known || original.shape() != sample.shape() || original.dtype() != sample.dtype() ||
          !draws[number].values.equal(draw.values)) {
        refuse("the model has set the generator back, and now draws something else from it",
               "Keep the first numbers, and use those.");
      }
      replaced_[sample] = original;
    } else if (known) {
      states_[draw.state] = free_.size();
      free_.emplace_back(sample, i);
    }
  }
}

void Samples::noteOutside(Expr sample, const at::Tensor& values) {
  outside_.emplace_back(sample, values);
}

Program Samples::settle(const Program& program, const std::vector<Draw>& draws) {
  drawCount_ = draws.size();
  Program settled = replacing(program, replaced_);
  const auto isRandom = [](Expr x) { return (x.value()->varies & kAtRandom) != 0; };
  const auto seeded = static_cast<size_t>(std::ranges::count_if(draws, &Draw::seeded));
  if (seeded > seeded_ && std::ranges::any_of(settled.outputs, isRandom)) {
    throw Refusal({}, "it sets a seed, and then draws in a branch, a loop, a script or a transform",
                  kAdvice);
  }
  return settled;
}

Program Samples::pinned(const Program& program, const std::vector<Draw>& draws,
                        bool atExample) const {
  std::unordered_map<Expr, Expr> replaced;
  for (const auto& [sample, number] : free_) {
    if (draws.size() == drawCount_ && canHold(sample, draws[number].values)) {
      replaced[sample] = constantFor(sample, draws[number].values);
    }
  }
  // At other sizes, one draw moves the numbers of all that follow it.
  for (const auto& [sample, values] : outside_) {
    if (!atExample && !staticSizes(sample.shape())) break;
    if (canHold(sample, values)) replaced[sample] = constantFor(sample, values);
  }
  for (const auto& [sample, other] : replaced_) {
    const auto found = replaced.find(other);
    replaced[sample] = found == replaced.end() ? other : found->second;
  }
  return replacing(program, replaced);
}

}  // namespace oge
