// Users' own operators.
#include "onnx_grad_ext/operators.h"

#include <torch/library.h>

#include <algorithm>

#include "helpers.h"

namespace oge::test {
namespace {

using onnx_grad_ext::Arguments;

Tensor cube(const Tensor& x, double scale) { return scale * x.pow(3); }

Tensor opaqueCube(const Tensor& x, double scale) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("own::cube", "")
      .typed<Tensor(const Tensor&, double)>()
      .call(x, scale);
}

template <Tensor (*Cube)(const Tensor&, double)>
Tensor slope(const Tensor& input) {
  const Tensor x = leafCopy(input);
  return gradientOfSum(Cube(x, 2).sin(), x);
}

/// Defines an operator that has no autograd formula.
class OwnOperator : public Seeded {
 protected:
  OwnOperator() {
    library_.def("cube(Tensor x, float scale) -> Tensor");
    library_.impl("cube", c10::DispatchKey::CPU,
                  [](const Tensor& x, double scale) { return cube(x.detach(), scale); });
  }
  ~OwnOperator() override {
    onnx_grad_ext::registerDecomposition("own::cube", nullptr);
    onnx_grad_ext::registerGradient("own::cube", nullptr);
  }

  static onnx_grad_ext::Inputs batch() { return {{"x", normal({2, 3}), {{0, "rows"}}}}; }

  static void expectSlopeOfCube(const torch::jit::Module& module) {
    const Tensor x = normal({5, 3});
    expectClose(infer(module, {x}), {slope<cube>(x)});
  }

  static void decompose() {
    onnx_grad_ext::registerDecomposition("own::cube", [](const Arguments& in) {
      return Tensors{cube(in[0].toTensor(), in[1].toDouble())};
    });
  }

 private:
  torch::Library library_{torch::Library::DEF, "own", std::nullopt, __FILE__, __LINE__};
};

TEST_F(OwnOperator, WithoutARuleCanBeTracedButNotLowered) {
  const auto function = [](const Tensor& x) { return opaqueCube(slope<cube>(x).detach(), 3); };
  const Tensor x = normal({5, 3});
  expectClose(infer(onnx_grad_ext::trace(function, batch()), {x}), {function(x)});
  EXPECT_THAT([&] { onnx_grad_ext::lower(function, batch()); }, isRefused("own::cube"));
}

TEST_F(OwnOperator, TakesADecomposition) {
  decompose();
  expectSlopeOfCube(onnx_grad_ext::trace(slope<opaqueCube>, batch()));
}

TEST_F(OwnOperator, TakesAGradient) {
  onnx_grad_ext::registerGradient(
      "own::cube", [](const Tensors& gradients, const Tensors& results, const Arguments& in) {
        return Tensors{3 * gradients[0] * results[0] / in[0].toTensor()};
      });
  expectSlopeOfCube(onnx_grad_ext::trace(slope<opaqueCube>, batch()));
}

TEST_F(OwnOperator, TakesADecompositionInAScript) {
  decompose();
  const torch::jit::Module module = scriptModule(R"(
def forward(self, x):
    y = torch.celu(x, 2.0).sin().sum()
    return torch.autograd.grad([y], [x])[0]
)");
  // Source that is compiled without Python can name only ATen's operators.
  auto nodes = module.get_method("forward").graph()->nodes();
  torch::jit::Node* placeholder = *std::find_if(
      nodes.begin(), nodes.end(), [](const auto* node) { return node->kind() == c10::aten::celu; });
  placeholder->replaceWithNewSymbol(c10::Symbol::fromQualString("own::cube"));
  placeholder->destroy();
  // libtorch cannot differentiate the operator, so there is nothing to check against.
  expectSlopeOfCube(onnx_grad_ext::rewrite(module, batch(), {.check = false}));
}

}  // namespace
}  // namespace oge::test
