// The API on C++ code.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include <future>

#include "helpers.h"
#include "ir/onnx_model.h"

namespace oge::test {
namespace {

using onnx_grad_ext::Function;
using onnx_grad_ext::trace;
using CppCode = Seeded;

onnx_grad_ext::Inputs rows() { return {{"x", normal({2, 3}), {{0, "rows"}}}}; }

/// Traces a function of a matrix, and compares the two at several sizes.
void expectTraced(const Function& function) {
  const torch::jit::Module traced = trace(function, rows());
  for (const int64_t count : {1, 2, 7}) {
    const Tensor x = normal({count, 3});
    expectClose(infer(traced, {x}), function({x.clone()}));
  }
}

Tensor curvature(const Tensor& input) {
  const Tensor x = leafCopy(input);
  return gradientOfSum(gradientOfSum(x.softmax(1) * x.sin(), x).square(), x);
}

struct PotentialImpl : torch::nn::Module {
  std::tuple<Tensor, Tensor> forward(const Tensor& positions) {
    const Tensor x = leafCopy(positions);
    const Tensor energy = layer(x).tanh().sum();
    return {energy, -gradientOfSum(energy, x)};
  }
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(3, 4));
};
TORCH_MODULE(Potential);

struct ReverseGradient : torch::autograd::Function<ReverseGradient> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x * 2;
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {-gradients[0] * context->get_saved_variables()[0]};
  }
};

TEST_F(CppCode, SecondDerivativeOfAPlainFunction) { expectTraced(curvature); }

/// One step of an optimizer on a layer.
Function stepOf(torch::nn::Linear& layer, torch::optim::Optimizer& optimizer) {
  return Function([&](const Tensor& x) {
           optimizer.zero_grad();
           const Tensor loss = layer(x).sin().sum();
           loss.backward();
           optimizer.step();
           return loss.detach();
         })
      .withWeightsOf(*layer);
}

TEST_F(CppCode, ATrainingStepKeepsItsUpdateUnlessItIsDropped) {
  torch::nn::Linear layer(3, 2);
  layer->to(at::kDouble);
  const Tensor before = layer->weight.detach().clone();
  torch::optim::SGD optimizer(layer->parameters(), 0.1);
  const Function step = stepOf(layer, optimizer);
  EXPECT_THAT(onnx_grad_ext::lower(step, rows()).state(),
              testing::ElementsAre("weight", "bias", "started"));
  EXPECT_TRUE(
      onnx_grad_ext::lower(step, rows(), {.state = onnx_grad_ext::State::Drop}).state().empty());
  EXPECT_TRUE(layer->weight.equal(before));
  EXPECT_FALSE(layer->weight.grad().defined());
}

TEST_F(CppCode, AnOptimizerThatCountsInCppIsRefused) {
  torch::nn::Linear layer(3, 2);
  layer->to(at::kDouble);
  torch::optim::Adam optimizer(layer->parameters(), 0.1);
  EXPECT_THROW(onnx_grad_ext::lower(stepOf(layer, optimizer), {{"x", normal({2, 3})}}),
               onnx_grad_ext::ExportError);
}

TEST_F(CppCode, AWriteThatNoOutputReadsIsStateOnlyOnRequest) {
  torch::nn::Module holder;
  const Tensor total = holder.register_buffer("total", normal({3}));
  const Function adds = Function([&](const Tensor& x) {
                          total.add_(x.sum(0));
                          return x.sin();
                        }).withWeightsOf(holder);
  EXPECT_TRUE(onnx_grad_ext::lower(adds, rows()).state().empty());
  EXPECT_THAT(onnx_grad_ext::lower(adds, rows(), {.state = onnx_grad_ext::State::Io}).state(),
              testing::ElementsAre("total", "started"));
}

TEST_F(CppCode, ComplexNumbersAndSpectra) {
  expectTraced([](const Tensor& input) {
    const Tensor x = leafCopy(input), spectrum = at::fft_fft(at::complex(x, x.sin()), {}, 0);
    return gradientOfSum(at::linalg_svdvals(spectrum * spectrum.exp().conj()).square(), x);
  });
}

TEST_F(CppCode, ModuleKeepsTheNamesOfItsWeights) {
  Potential potential;
  potential->to(at::kDouble);
  expectTraced(potential);
  std::vector<std::string> names;
  const onnx_grad_ext::Model model = onnx_grad_ext::lower(potential, rows());
  for (const OnnxTensor& tensor : model.data().graph.initializers) names.push_back(tensor.name);
  EXPECT_THAT(names, testing::IsSupersetOf({"layer.weight", "layer.bias"}));
}

TEST_F(CppCode, BackwardAccumulates) {
  expectTraced([](const Tensors& inputs) {
    const Tensor x = leafCopy(inputs[0]);
    x.sin().sum().backward();
    torch::autograd::backward({x.exp()}, {x.detach()}, {}, false, {x});
    return Tensors{x.grad()};
  });
}

TEST_F(CppCode, UnusedInputHasNoGradient) {
  expectTraced([](const Tensor& input) {
    const Tensor x = leafCopy(input);
    const Tensors found =
        torch::autograd::grad({x.cos().sum()}, {leafCopy(input), x}, {}, {}, false, true);
    EXPECT_FALSE(found[0].defined());
    return found[1];
  });
}

TEST_F(CppCode, HooksAndAutogradFunctionsAreFollowed) {
  expectTraced([](const Tensor& input) {
    const Tensor x = leafCopy(input);
    const Tensor h = x.tanh();
    h.register_hook([](const Tensor& g) { return g.clamp_min(0) + g * 0.5; });
    return torch::autograd::grad({ReverseGradient::apply(h)}, {x}, {input.cos()});
  });
}

TEST_F(CppCode, TrainingStepLeavesTheWeightsAsTheyWere) {
  torch::nn::Linear layer(3, 4);
  layer->to(at::kDouble);
  const Tensor before = layer->weight.detach().clone();
  Function step = [&](const Tensor& x) {
    layer(x).square().mean().backward();
    const at::NoGradGuard untracked;
    return layer->weight.sub_(layer->weight.grad(), 0.1);
  };
  const torch::jit::Module traced = trace(step.withWeightsOf(*layer), rows());
  EXPECT_TRUE(layer->weight.equal(before));
  EXPECT_FALSE(layer->weight.grad().defined());
  const Tensor x = normal({5, 3});
  const Tensors got = infer(traced, {x});
  expectClose(got, step({x}));
}

TEST_F(CppCode, DynamicSizeReadAsANumberIsRefused) {
  const std::vector<Function> functions = {
      [](const Tensor& x) { return x / x.size(0); },
      [](const Tensor& x) {
        return x.view({x.size(0), -1});
      },
      [](const Tensor& x) { return x[x.size(0) - 1]; },  // The same values on a repeated example.
      [](const Tensor& x) { return at::rand({x.size(0)}); },
      [](const Tensor& x) {
        Tensor total = x[0];
        for (int64_t i = 1; i < x.size(0); ++i) total = at::maximum(total, x[i]);
        return total;
      }};
  for (const Function& function : functions) {
    EXPECT_THAT([&] { trace(function, rows(), {.check = false}); }, isRefused("plain number"));
    EXPECT_NO_THROW(trace(function, {{"x", normal({2, 3})}}));
  }
}

TEST_F(CppCode, SizeOfStaysDynamic) {
  expectTraced([](const Tensor& x) {
    return x.view({-1, x.size(1)}) / onnx_grad_ext::sizeOf(x, 0);
  });
}

TEST_F(CppCode, SecondExampleReplacesTheRepeatedOne) {
  const Function limited = [](const Tensor& x) {
    TORCH_CHECK(x.size(0) <= 3, "too many rows");
    return curvature(x);
  };
  EXPECT_THAT([&] { trace(limited, rows()); }, isRefused("Options::secondExample"));
  EXPECT_THAT(
      [&] {
        trace(limited, rows(), {.secondExample = {normal({2, 3})}});
      },
      isRefused("differ in every dynamic size"));
  const Tensor x = normal({3, 3});
  expectClose(infer(trace(limited, rows(), {.secondExample = {x}}), {x}), {curvature(x)});
}

TEST_F(CppCode, ValueReadAsANumberIsRefused) {
  const auto scaled = [](const Tensor& x) { return x * x.max().item<double>(); };
  EXPECT_THAT([&] { trace(scaled, {{"x", normal({3})}}); }, isRefused("plain number"));
}

TEST_F(CppCode, FailureSpoilsNeitherAutogradNorTheNextExport) {
  const auto failing = [](const Tensor& x) -> Tensor {
    curvature(x);
    throw std::logic_error("the model's own");
  };
  EXPECT_THROW(trace(failing, rows()), std::logic_error);
  EXPECT_THAT([&] { trace(curvature, {}); }, isRefused("takes 1 tensors"));
  expectTraced(curvature);
}

TEST_F(CppCode, ThreadsRecordAtOnce) {
  std::vector<std::future<void>> threads;
  threads.reserve(3);
  for (int i = 0; i < 3; ++i) {
    threads.push_back(std::async(std::launch::async, [] { expectTraced(curvature); }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace
}  // namespace oge::test
