#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include <string>
#include <vector>

#include "ir/leaves.h"
#include "onnx_grad_ext/onnx_grad_ext.h"

namespace oge::test {

using at::Tensor;
using onnx_grad_ext::Tensors;

class Seeded : public testing::Test {
 protected:
  Seeded() { at::manual_seed(0); }
};

/// For tests that build graphs themselves.
class WithBuilder : public Seeded {
 private:
  Builder builder_;
  Builder::Use use_{builder_};
};

/// Tests compute in float64, so that only a fault can exceed the tolerance.
inline Tensor normal(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

inline Tensor leafCopy(const Tensor& x) { return x.detach().clone().requires_grad_(); }

/// The real engine's gradient of y.sum(), which can be differentiated again.
inline Tensor gradientOfSum(const Tensor& y, const Tensor& x) {
  return torch::autograd::grad({y.sum()}, {x}, {}, true, true).front();
}

inline void expectClose(const Tensors& got, const Tensors& expected) {
  ASSERT_EQ(got.size(), expected.size());
  for (size_t i = 0; i < got.size(); ++i) {
    ASSERT_EQ(got[i].sizes(), expected[i].sizes()) << "output " << i;
    ASSERT_EQ(got[i].scalar_type(), expected[i].scalar_type()) << "output " << i;
    EXPECT_TRUE(at::allclose(got[i], expected[i], 1e-9, 1e-11))
        << "output " << i << " is off by " << (got[i] - expected[i]).abs().max().item<double>();
  }
}

inline Tensors tensorsIn(const c10::IValue& result) {
  if (result.isTensor()) return {result.toTensor()};
  Tensors tensors;
  for (const c10::IValue& item : result.toTupleRef().elements()) tensors.push_back(item.toTensor());
  return tensors;
}

inline Tensors forward(torch::jit::Module module, const Tensors& inputs) {
  return tensorsIn(module.forward({inputs.begin(), inputs.end()}));
}

/// Where autograd is out of reach.
inline Tensors infer(const torch::jit::Module& module, const Tensors& inputs) {
  const c10::InferenceMode mode;
  return forward(module, inputs);
}

/// A module with a parameter `w` of 3 x 4, and these methods.
inline torch::jit::Module scriptModule(const std::string& source) {
  torch::jit::Module module("Model");
  module.register_parameter("w", leafCopy(normal({3, 4})), false);
  module.define(source);
  return module;
}

/// Matches a callable that throws an ExportError with this text in it.
inline auto isRefused(const std::string& text) {
  return testing::ThrowsMessage<onnx_grad_ext::ExportError>(testing::HasSubstr(text));
}

}  // namespace oge::test
