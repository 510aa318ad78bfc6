#pragma once

#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace oge {

/// Runs a graph that takes gradients: rewritten under InferenceMode, and as it is otherwise.
///
/// The graph gets the module's attributes as inputs, after its own `arguments`, so that no weight
/// is ever stale. It returns tensors.
class InferenceCall {
 public:
  InferenceCall(std::shared_ptr<torch::jit::Graph> body, size_t arguments);
  void operator()(torch::jit::Stack& stack);

 private:
  struct Signature;
  struct Plan {
    /// For each tensor. A size that has differed between calls is -1, and dynamic from then on.
    std::vector<std::vector<int64_t>> sizes;
    /// Nothing, if libtorch has to run the graph as it is.
    std::optional<torch::jit::Code> code;
  };

  std::optional<Signature> signatureOf(c10::ArrayRef<c10::IValue> values) const;
  std::optional<torch::jit::Code> codeFor(const Signature& signature);
  std::shared_ptr<torch::jit::Graph> specialised(const Signature& signature) const;

  std::shared_ptr<torch::jit::Graph> body_;
  size_t arguments_;
  torch::jit::Code original_;
  std::mutex mutex_;
  std::map<std::string, Plan> plans_;
};

}  // namespace oge
