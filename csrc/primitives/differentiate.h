#pragma once

#include <memory>

#include "ir/builder.h"

namespace oge {

/// One reverse-mode pass, built on demand, so that user code can step in where the real engine
/// would call it. It covers the current block and those around it; a nested block is its node's
/// job.
class Backward {
 public:
  /// `seeds` are the cotangents of `outputs`. Only what leads to one of `targets` is
  /// differentiated.
  Backward(const Exprs& outputs, const Exprs& seeds, const Exprs& targets);
  ~Backward();
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;

  /// Whether a path leads from the outputs to x, and on to a target.
  bool reaches(Expr x) const;
  /// The whole cotangent of x. Undefined means zero.
  Expr gradientOf(Expr x);
  Exprs gradientsOf(Exprs values);
  /// From here on, the cotangent of x is g, as a hook has decided.
  void replace(Expr x, Expr g);
  /// Adds to the cotangent of x what a user's backward has computed.
  void add(Expr x, Expr g);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Gives a cotangent the type of its value: a rule may leave it broadcast, or not broadcast enough.
Expr fitCotangent(Expr g, Expr x);

/// The cotangents of `targets`: undefined where no path leads to one, as PyTorch gives None.
/// They can be differentiated again.
Exprs differentiate(const Exprs& outputs, const Exprs& seeds, const Exprs& targets);

/// The taps that `outputs` reach and that pass no gradient on: the leaves, in order of id.
Exprs leavesOf(const Exprs& outputs);

}  // namespace oge
