#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "onnx_grad_ext/error.h"

namespace onnx_grad_ext {

using Tensors = std::vector<at::Tensor>;

namespace detail {
template <class T>
concept ModuleHolder = requires(T module) {
  module->named_parameters();
};
template <class T>
concept PlainCallable = !ModuleHolder<T> && requires(T callable) {
  std::function(callable);
};
}  // namespace detail

/// C++ code to record: a function, a lambda or the forward of a torch::nn module. It takes tensors,
/// or one vector of them. It returns a tensor, or tuples and vectors of them.
class Function {
 public:
  using Weights = std::vector<std::pair<std::string, at::Tensor>>;

  template <detail::PlainCallable Callable>
  Function(Callable callable)  // NOLINT(google-explicit-constructor)
      : body_(flattened(std::function(std::move(callable)))) {}

  /// A module's holder, such as torch::nn::Linear, or a shared_ptr to a module.
  template <detail::ModuleHolder Holder>
  Function(Holder module)  // NOLINT(google-explicit-constructor)
      : body_(forwardOf(module, &std::remove_reference_t<decltype(*module)>::forward)) {
    withWeightsOf(*module);
  }

  /// Names the parameters and buffers of a torch::nn module that the code uses. Other tensors that
  /// it holds become constants.
  template <class Module>
  Function& withWeightsOf(const Module& module) {
    for (const auto& item : module.named_parameters()) addWeight(item.key(), item.value());
    for (const auto& item : module.named_buffers()) addWeight(item.key(), item.value());
    return *this;
  }

  Tensors operator()(const Tensors& inputs) const { return body_(inputs); }
  const Weights& weights() const { return weights_; }

 private:
  using Body = std::function<Tensors(const Tensors&)>;

  void addWeight(const std::string& name, const at::Tensor& tensor) {
    if (tensor.defined()) weights_.emplace_back(name, tensor);
  }

  template <class Result>
  static void append(const Result& result, Tensors& outputs) {
    if constexpr (std::is_convertible_v<Result, at::Tensor>) {
      outputs.push_back(result);
    } else if constexpr (requires { result.begin(); }) {
      for (const auto& item : result) append(item, outputs);
    } else {
      std::apply([&](const auto&... items) { (append(items, outputs), ...); }, result);
    }
  }

  template <class Callable, size_t... I>
  static auto spread(const Callable& callable, Tensors inputs, std::index_sequence<I...>) {
    if (inputs.size() != sizeof...(I)) {
      throw ExportError("the function takes " + std::to_string(sizeof...(I)) + " tensors, but " +
                        std::to_string(inputs.size()) + " inputs were given.");
    }
    return callable(inputs[I]...);
  }

  template <class Result, class... Arguments>
  static Body flattened(std::function<Result(Arguments...)> callable) {
    return [callable = std::move(callable)](const Tensors& inputs) {
      Tensors outputs;
      if constexpr (sizeof...(Arguments) == 1 &&
                    (std::is_same_v<std::decay_t<Arguments>, Tensors> && ...)) {
        append(callable(inputs), outputs);
      } else {
        append(spread(callable, inputs, std::index_sequence_for<Arguments...>()), outputs);
      }
      return outputs;
    };
  }

  template <class Holder, class Forward>
  static Body forwardOf(Holder module, Forward forward) {
    return flattened(decltype(signatureOf(forward))(
        [module, forward](auto&&... inputs) mutable { return ((*module).*forward)(inputs...); }));
  }
  template <class Module, class Result, class... Arguments>
  static std::function<Result(Arguments...)> signatureOf(Result (Module::*)(Arguments...));
  template <class Module, class Result, class... Arguments>
  static std::function<Result(Arguments...)> signatureOf(Result (Module::*)(Arguments...) const);

  Body body_;
  Weights weights_;
};

}  // namespace onnx_grad_ext
