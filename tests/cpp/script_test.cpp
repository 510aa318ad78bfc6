// The API on TorchScript.
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/jit.h>

#include <sstream>

#include "helpers.h"
#include "ir/onnx_model.h"

namespace oge::test {
namespace {

using onnx_grad_ext::lower;
using onnx_grad_ext::needsRewriting;
using onnx_grad_ext::rewrite;
using Script = Seeded;

constexpr const char* kForces = R"(
def forward(self, x):
    energy = torch.tanh(x @ self.w).square().sum()
    slope = torch.autograd.grad([energy], [x])[0]
    assert slope is not None
    return energy, -slope
)";

onnx_grad_ext::Inputs batchOf(const Tensor& x) { return {{"x", x, {{0, "batch"}}}}; }

TEST_F(Script, RewrittenModuleRunsWithoutAutogradAtOtherSizes) {
  const auto module = scriptModule(kForces);
  const auto rewritten = rewrite(module, batchOf(normal({2, 3})));
  EXPECT_THAT(rewritten.get_method("forward").graph()->toString(),
              testing::Not(testing::HasSubstr("aten::grad")));
  EXPECT_TRUE(needsRewriting(*module.get_method("forward").graph()));
  for (const int64_t batch : {0, 1, 5}) {
    const Tensor x = normal({batch, 3});
    expectClose(infer(rewritten, {x}), forward(module, {leafCopy(x)}));
  }
}

TEST_F(Script, RewrittenModuleSurvivesSaving) {
  const auto module = scriptModule(kForces);
  std::stringstream file;
  rewrite(module, batchOf(normal({2, 3}))).save(file);
  const Tensor x = normal({4, 3});
  expectClose(infer(torch::jit::load(file), {x}), forward(module, {leafCopy(x)}));
}

TEST_F(Script, RewritesAGraphWithALoop) {
  const auto unit = torch::jit::compile(R"(
def f(x, steps: int):
    y = x
    for _ in range(steps):
        y = torch.sin(y) * x
    slope = torch.autograd.grad([y.sum()], [x])[0]
    assert slope is not None
    return slope
)");
  const auto graph = torch::jit::toGraphFunction(unit->get_function("f")).graph();
  const std::string before = graph->toString();
  const auto count = [](int64_t steps) { return at::scalar_tensor(steps, at::kLong); };
  torch::jit::GraphFunction rewritten(
      "rewritten", rewrite(graph, {{"x", normal({3})}, {"steps", count(2)}}), nullptr);
  EXPECT_EQ(graph->toString(), before);
  for (const int64_t steps : {0, 1, 4}) {
    const Tensor x = normal({3});
    const Tensor expected = unit->run_method("f", leafCopy(x), steps).toTensor();
    const c10::InferenceMode mode;
    expectClose({rewritten({x, count(steps)}).toTensor()}, {expected});
  }
}

TEST_F(Script, RewritesParsedIr) {
  const auto graph = std::make_shared<torch::jit::Graph>();
  torch::jit::parseIR(R"(
graph(%x : Tensor):
  %none : NoneType = prim::Constant()
  %no : bool = prim::Constant[value=0]()
  %y : Tensor = aten::sin(%x)
  %total : Tensor = aten::sum(%y, %none)
  %outputs : Tensor[] = prim::ListConstruct(%total)
  %inputs : Tensor[] = prim::ListConstruct(%x)
  %slopes : Tensor?[] = aten::grad(%outputs, %inputs, %none, %none, %no, %no)
  %slope : Tensor? = prim::ListUnpack(%slopes)
  %result : Tensor = prim::unchecked_unwrap_optional(%slope)
  return (%result)
)",
                      graph.get());
  const auto result = rewrite(graph, batchOf(normal({2, 3})));
  EXPECT_FALSE(needsRewriting(*result));
  torch::jit::GraphFunction rewritten("rewritten", result, nullptr);
  const Tensor x = normal({5, 3});
  const c10::InferenceMode mode;
  expectClose({rewritten({x}).toTensor()}, {x.cos()});
}

TEST_F(Script, LeavesAloneWhatNeedsNothing) {
  const auto module = scriptModule("def forward(self, x):\n    return x @ self.w\n");
  const auto graph = module.get_method("forward").graph();
  const std::string before = graph->toString();
  EXPECT_EQ(rewrite(module, batchOf(normal({2, 3})))._ivalue(), module._ivalue());
  EXPECT_EQ(rewrite(graph, batchOf(normal({2, 3}))), graph);
  EXPECT_EQ(graph->toString(), before);
}

TEST_F(Script, BackwardLeavesTheModuleAndTheExampleAsTheyWere) {
  const auto module = scriptModule(R"(
def forward(self, x):
    (x @ self.w).sin().sum().backward()
    return x.grad, self.w.grad
)");
  const Tensor x = normal({2, 3});
  const auto rewritten = rewrite(module, batchOf(x));
  EXPECT_FALSE(module.attr("w").toTensor().grad().defined());
  EXPECT_FALSE(x.requires_grad());
  expectClose(infer(rewritten, {x}), forward(module, {leafCopy(x)}));
}

TEST_F(Script, OneInputIsWrittenToAndAnotherDifferentiated) {
  const auto module = scriptModule(R"(
def forward(self, scale, x):
    scale.mul_(2)
    (x * scale).sin().sum().backward()
    return x.grad
)");
  const Tensor scale = normal({3});
  const Tensor x = normal({3});
  const auto rewritten = rewrite(module, {{"scale", scale}, {"x", x}});
  expectClose(infer(rewritten, {scale, x}), forward(module, {scale.clone(), leafCopy(x)}));
}

TEST_F(Script, NeedsNoGpuForAScriptThatNamesOne) {
  const auto module = scriptModule(R"(
def forward(self, x):
    offset = torch.ones([4], device=torch.device("cuda:0"))
    (x.cuda() @ self.w.to("cuda") + offset).sin().sum().backward()
    return x.grad.cpu()
)");
  const Tensor x = leafCopy(normal({2, 3}));
  expectClose(infer(rewrite(module, batchOf(x)), {x.detach()}),
              {gradientOfSum((x.matmul(module.attr("w").toTensor()) + 1).sin(), x)});
}

TEST_F(Script, WorksUnderInferenceMode) {
  const auto module = scriptModule(kForces);
  const Tensor x = normal({2, 3});
  const Tensors expected = forward(module, {leafCopy(x)});
  const c10::InferenceMode mode;
  expectClose(forward(rewrite(module, batchOf(x.clone())), {x}), expected);
}

TEST_F(Script, LowersWithNamesAndDynamicAxes) {
  const auto model = lower(scriptModule(kForces), batchOf(normal({2, 3})),
                           {.opset = 14, .outputNames = {"energy"}});
  const OnnxGraph& graph = model.data().graph;
  const std::vector<OnnxSize> shape = {"batch", int64_t{3}};
  EXPECT_EQ(model.data().opset, 14);
  EXPECT_EQ(graph.inputs.at(0).name, "x");
  EXPECT_EQ(graph.inputs.at(0).shape, shape);
  EXPECT_EQ(graph.outputs.at(0).name, "energy");
  EXPECT_EQ(graph.outputs.at(1).name, "output_1");
  EXPECT_EQ(graph.outputs.at(1).shape, shape);
}

TEST_F(Script, SaysWhatIsWrongWithTheRequest) {
  const auto module = scriptModule(kForces);
  const Tensor x = normal({2, 3});
  const auto lowering = [&](const onnx_grad_ext::Inputs& inputs,
                            const onnx_grad_ext::Options& options = {}) {
    return [=] { lower(module, inputs, options); };
  };
  EXPECT_THAT(lowering({}), isRefused("the inputs do not fit"));
  EXPECT_THAT(lowering({{"x", x}, {"y", x}}), isRefused("the inputs do not fit"));
  EXPECT_THAT(lowering({{"x", normal({2, 5})}}), isRefused("cannot be multiplied"));
  EXPECT_THAT(lowering({{"x", x}, {"x", x}}), isRefused("two inputs are named"));
  EXPECT_THAT(lowering({{"x", Tensor()}}), isRefused("has no example"));
  EXPECT_THAT(lowering({{"x", x, {{2, "n"}}}}), isRefused("there is no axis 2"));
  EXPECT_THAT(lowering({{"x", x, {{0, "n"}, {1, "n"}}}}), isRefused("both 2 and 3"));
  EXPECT_THAT(lowering({{"x", x}}, {.method = "other"}), isRefused("no method 'other'"));
  EXPECT_THAT(lowering({{"x", x}}, {.outputNames = {"x"}}), isRefused("used twice"));
  EXPECT_THAT(lowering({{"x", x}}, {.outputNames = {"a", "b", "c"}}), isRefused("returns 2"));
  EXPECT_THAT(lowering({{"x", x}}, {.opset = 8}), isRefused("opset 8"));
}

TEST_F(Script, NamesAnOperatorThatOnnxLacks) {
  const auto module = scriptModule(R"(
def forward(self, x):
    torch.linalg_eigvals(x @ x.t()).abs().sum().backward()
    return x.grad
)");
  EXPECT_THAT([&] { lower(module, {{"x", normal({9, 9})}}); }, isRefused("eigvals"));
}

}  // namespace
}  // namespace oge::test
