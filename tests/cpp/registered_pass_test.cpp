// What loading the library does to libtorch's own executor.
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "helpers.h"

namespace oge::test {
namespace {

using testing::HasSubstr;

constexpr const char* kOperator = "onnx_grad_ext::_call";
constexpr const char* kForcesOfACopy = R"(
def forward(self, x):
    x = x.detach().requires_grad_()
    energy = torch.tanh(x @ self.w).square().sum()
    slope = torch.autograd.grad([energy], [x])[0]
    assert slope is not None
    return energy, -slope
)";

std::string lastGraph() { return torch::jit::lastExecutedOptimizedGraph()->toString(); }

Tensors forcesOf(const torch::jit::Module& module, const Tensor& input) {
  const Tensor x = leafCopy(input);
  const Tensor energy = x.matmul(module.attr("w").toTensor()).tanh().square().sum();
  return {energy, -gradientOfSum(energy, x)};
}

/// With the executor that runs registered passes before the first call.
class RegisteredPass : public Seeded {
 protected:
  RegisteredPass() { torch::jit::getExecutorMode() = false; }
  ~RegisteredPass() override { torch::jit::getExecutorMode() = before_; }

 private:
  bool before_ = torch::jit::getExecutorMode();
};

TEST_F(RegisteredPass, ModuleRunsUnderInferenceModeAtAnySize) {
  const auto module = scriptModule(kForcesOfACopy);
  for (const int64_t batch : {2, 2, 5, 1, 0, 2}) {
    const Tensor x = normal({batch, 3});
    expectClose(infer(module, {x}), forcesOf(module, x));
  }
  EXPECT_THAT(module.get_method("forward").graph()->toString(), HasSubstr("aten::grad"));
}

TEST_F(RegisteredPass, FollowsWeightsAndAttributes) {
  torch::jit::Module inner("Inner"), module("Outer");
  inner.register_parameter("w", leafCopy(normal({3})), false);
  module.register_module("inner", inner);
  module.register_attribute("power", c10::IntType::get(), 2);
  module.define(R"(
def forward(self, x, scale: float):
    w = self.inner.w
    slope = torch.autograd.grad([(x * self.inner.w * scale).pow(self.power).sum()], [w])[0]
    assert slope is not None
    return slope
)");
  const auto compare = [&](const Tensor& x, double scale) {
    const Tensor w = inner.attr("w").toTensor();
    const Tensor expected = gradientOfSum((x * w * scale).pow(module.attr("power").toInt()), w);
    const c10::InferenceMode mode;
    expectClose({module.forward({x, scale}).toTensor()}, {expected});
  };
  const Tensor x = normal({3});
  compare(x, 0.5);
  compare(x, 1.5);
  inner.attr("w").toTensor().data().mul_(2);
  compare(x, 1.5);
  inner.setattr("w", leafCopy(normal({3})));
  module.setattr("power", 3);
  compare(x, 1.5);
  compare(inner.attr("w").toTensor(), 1.5);  // One tensor in two roles.
}

TEST_F(RegisteredPass, TakesListsOfTensors) {
  auto module = scriptModule(R"(
def forward(self, factors: List[Tensor]):
    slope = torch.autograd.grad([torch.stack(factors).prod(0).mm(self.w).sum()], [self.w])[0]
    assert slope is not None
    return slope
)");
  for (const Tensors& factors :
       {Tensors{normal({2, 3})}, Tensors{normal({2, 3}), normal({2, 3})}}) {
    const Tensor w = module.attr("w").toTensor();
    const Tensor expected = gradientOfSum(at::stack(factors).prod(0).mm(w), w);
    const c10::InferenceMode mode;
    expectClose({module.forward({factors}).toTensor()}, {expected});
  }
}

TEST_F(RegisteredPass, LaterCallsWithAutogradStillHaveIt) {
  const auto module = scriptModule(kForcesOfACopy);
  const Tensor x = normal({2, 3}), w = module.attr("w").toTensor();
  infer(module, {x});
  expectClose(forward(module, {x}), forcesOf(module, x));
  EXPECT_TRUE(forward(module, {x}).front().requires_grad());
}

TEST_F(RegisteredPass, ChangesNoGraphThatDoesNotNeedIt) {
  const Tensor x = normal({2, 3});
  const auto plain = scriptModule("def forward(self, x):\n    return x @ self.w\n");
  const auto withAutograd = scriptModule(kForcesOfACopy), without = scriptModule(kForcesOfACopy);
  infer(plain, {x});
  EXPECT_THAT(lastGraph(), testing::Not(HasSubstr(kOperator)));
  forward(withAutograd, {x});
  EXPECT_THAT(lastGraph(), testing::Not(HasSubstr(kOperator)));
  infer(without, {x});
  EXPECT_THAT(lastGraph(), HasSubstr(kOperator));
}

TEST_F(RegisteredPass, NeverDropsAWrite) {
  auto module = scriptModule(R"(
def forward(self, x, counter, wanted: bool):
    counter.add_(1)
    if wanted:
        x = x.detach().requires_grad_()
        x.sin().sum().backward()
        return x.grad
    return x
)");
  const c10::InferenceMode mode;
  const Tensor x = normal({3}), counter = at::zeros({}, at::kLong);
  expectClose({module.forward({x, counter, false}).toTensor()}, {x});
  EXPECT_EQ(counter.item<int64_t>(), 1);
  EXPECT_THAT(
      [&] {
        module.forward({x, counter, true});
      },
      testing::ThrowsMessage<std::exception>(HasSubstr("does not require grad")));
}

TEST_F(RegisteredPass, NeverDropsAChangeToAList) {
  torch::jit::Module module("Model");
  module.register_attribute("seen", c10::ListType::ofInts(), c10::List<int64_t>());
  module.define(R"(
def forward(self, x):
    self.seen.append(x.size(0))
    x = x.detach().requires_grad_()
    x.sin().sum().backward()
    return x.grad
)");
  EXPECT_ANY_THROW(infer(module, {normal({3})}));
  EXPECT_THAT(module.attr("seen").toIntVector(), testing::ElementsAre(3));
}

TEST_F(RegisteredPass, KeepsAScriptsOwnWayForInference) {
  const auto module = scriptModule(R"(
def forward(self, x):
    if not torch.is_grad_enabled():
        return x
    x = x.detach().requires_grad_()
    x.sin().sum().backward()
    return x.grad
)");
  const Tensor x = normal({3});
  expectClose(infer(module, {x}), {x});
}

TEST_F(RegisteredPass, LeavesHistoryToAutograd) {
  const auto module = scriptModule(R"(
def forward(self, y, x):
    slope = torch.autograd.grad([y], [x], allow_unused=True)[0]
    return torch.zeros_like(x) if slope is None else slope
)");
  const Tensor x = leafCopy(normal({3}));
  expectClose(infer(module, {x.sin().sum(), x}), {x.cos()});
}

// The reason why docs/cpp.md asks for the other executor.
TEST(ProfilingExecutor, FailsBeforeItRunsAnyPass) {
  const auto module = scriptModule(kForcesOfACopy);
  const Tensor x = normal({2, 3});
  for (int call = 0; call < 3; ++call) EXPECT_ANY_THROW(infer(module, {x}));
  for (int call = 0; call < 3; ++call) expectClose(forward(module, {x}), forcesOf(module, x));
  EXPECT_ANY_THROW(infer(module, {x}));
}

}  // namespace
}  // namespace oge::test
