// The values in the graph that stand for what the model drew at random.
//
// A *sample* is the result of torch.randn and its like, or the mask of a dropout. The graph draws
// in its own way, so it cannot repeat PyTorch's numbers. But its samples can be replaced by them:
// for good where the model has seeded the generator, and otherwise to compare it with a run.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <vector>

#include "frontends/eager/assumptions.h"
#include "frontends/eager/observer.h"

namespace oge {

/// The draw's numbers if it is seeded and the sample's sizes are fixed, or else the sample.
Expr fixedIfSeeded(Expr sample, const Draw& draw);

class Samples {
 public:
  /// One call has made these samples, and the draws from `first` on. `parameters` says what its
  /// arguments vary with.
  void note(const Exprs& samples, const std::vector<Draw>& draws, size_t first, unsigned parameters,
            Assumptions& assumptions);
  /// A sample for a generator that is not PyTorch's, and its values in a run of the example.
  void noteOutside(Expr sample, const at::Tensor& values);

  /// With constants for what is seeded, and one sample for what is drawn twice from one state.
  Program settle(const Program& program, const std::vector<Draw>& draws);

  /// Whether `pinned` could replace anything.
  bool any() const { return !free_.empty() || !outside_.empty(); }
  /// With constants for the samples that are known from the draws of another run.
  Program pinned(const Program& program, const std::vector<Draw>& draws, bool atExample) const;

 private:
  /// Each with the number of its draw.
  std::vector<std::pair<Expr, size_t>> free_;
  std::vector<std::pair<Expr, at::Tensor>> outside_;
  std::unordered_map<Expr, Expr> replaced_;
  /// By the generator's state, the place in `free_`.
  std::unordered_map<size_t, size_t> states_;
  size_t seeded_ = 0;
  size_t drawCount_ = 0;
};

}  // namespace oge
