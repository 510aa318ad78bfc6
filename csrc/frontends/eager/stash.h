// PyTorch's Python argument parser accepts a scalar tensor for a number. While a trace is on, it
// also notes which tensor that was. That note is all that the recorder uses the tracer for.
#pragma once

#include <torch/csrc/jit/frontend/tracer.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "frontends/eager/storage.h"

namespace oge {

class Stash {
 public:
  Stash();
  ~Stash();
  Stash(const Stash&) = delete;
  Stash& operator=(const Stash&) = delete;

  /// Whether PyTorch believes that it is tracing. Its kernels that would build a graph stay off.
  void setTracing(bool on);
  /// Takes the tensor that was given for a number, or an undefined one.
  at::Tensor takeNumber(const std::string& argument);
  /// The same for each place of a list of integers.
  std::vector<at::Tensor> takeList(const std::string& argument, size_t length);
  /// Drops notes that no call took, which would otherwise be taken for a later call's.
  void clear();

  /// An autograd Function shows its inputs to the tracer, which rejects any that require a gradient
  /// unless it knows them.
  void introduce(const at::Tensor& tensor);
  /// Whether the tracer itself made this tensor, for a size that was asked for past our hooks.
  bool isTracedSize(const at::Tensor& tensor) const;

 private:
  at::Tensor tensorBehind(const torch::jit::Value* number) const;

  std::unordered_map<const torch::jit::Value*, WeakTensor> scalars_;
  std::shared_ptr<torch::jit::tracer::TracingState> state_;
  std::shared_ptr<torch::jit::tracer::TracingState> outer_;
};

}  // namespace oge
