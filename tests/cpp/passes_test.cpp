// Each pass on graphs that are built by hand, against libtorch's own autograd.
#include "backends/aten/evaluate.h"
#include "backends/onnx/legalise.h"
#include "backends/onnx/lower.h"
#include "helpers.h"
#include "pipeline/pipeline.h"
#include "primitives/all.h"
#include "primitives/differentiate.h"
#include "primitives/map.h"
#include "staging/functionalise.h"

namespace oge::test {
namespace {

/// One function of a matrix with 3 columns, in both vocabularies.
struct Formula {
  const char* name;
  Expr (*graph)(Expr);
  Tensor (*eager)(const Tensor&);
};
void PrintTo(const Formula& formula, std::ostream* out) { *out << formula.name; }

const Formula kFormulas[] = {
    {"arithmetic", [](Expr x) { return (x * x - 3 * x) / (2 + exp(-x)); },
     [](const Tensor& x) { return (x * x - 3 * x) / (2 + (-x).exp()); }},
    {"functions", [](Expr x) { return tanh(x) * erf(x) + atan(x) * sigmoid(x) + log1p(square(x)); },
     [](const Tensor& x) { return x.tanh() * x.erf() + x.atan() * x.sigmoid() + (x * x).log1p(); }},
    {"activations", [](Expr x) { return softplus(x) + gelu(x) * relu(x); },
     [](const Tensor& x) { return at::softplus(x) + at::gelu(x) * x.relu(); }},
    {"selection", [](Expr x) { return where(x > 0, cos(x), maximum(x, -x * x)); },
     [](const Tensor& x) { return at::where(x > 0, x.cos(), at::maximum(x, -x * x)); }},
    {"broadcasting", [](Expr x) { return sum(x, {0}) * amax(x, {1}, true) + prod(x, {1}, true); },
     [](const Tensor& x) { return x.sum(0) * x.amax(1, true) + x.prod(1, true); }},
    {"attention", [](Expr x) { return matmul(softmax(matmul(x, transpose(x)), 1), x); },
     [](const Tensor& x) { return x.matmul(x.t()).softmax(1).matmul(x); }},
    {"movement",
     [](Expr x) {
       return cumsum(concat({flatten(flip(x, 0)), select(x, 1, 2)}, 0), 0);
     },
     [](const Tensor& x) {
       return at::cat({x.flip(0).flatten(), x.select(1, 2)}).cumsum(0);
     }},
    {"loop",
     [](Expr x) {
       const auto body = [x](Expr, const Exprs& y) { return Step{{sin(y[0]) * x}, {}, {}}; };
       return loop(x.size(0), {x}, body).front();
     },
     [](const Tensor& x) {
       Tensor y = x;
       for (int64_t i = 0; i < x.size(0); ++i) y = y.sin() * x;
       return y;
     }},
    {"branch",
     [](Expr x) {
       return branch(
                  x.size(0) > 2, [x] { return Exprs{exp(x)}; }, [x] { return Exprs{x * x}; })
           .front();
     },
     [](const Tensor& x) { return x.size(0) > 2 ? x.exp() : x * x; }},
};

Expr slopeOf(Expr y, Expr x) { return differentiate({y}, {fullLike(y, 1)}, {x}).front(); }

class Passes : public WithBuilder {
 protected:
  Program programOf(const Exprs& outputs) const {
    return {{given}, outputs, std::vector<std::string>(outputs.size(), "y")};
  }
  static void expectLike(const Program& optimised, const std::function<Tensors(Tensor)>& eager) {
    for (const int64_t count : {1, 2, 5}) {
      const Tensor example = normal({count, 3});
      expectClose(evaluate(optimised, {example}), eager(leafCopy(example)));
    }
  }

  const Expr given = input("x", DType::Double, {{2, "n", {}}, {3, "", {}}});
  const Expr x = leaf(given);
};

class OnFormula : public Passes, public testing::WithParamInterface<Formula> {
 protected:
  /// The value and its derivatives. The sine keeps each order from being trivial.
  Program derivatives(int order) const {
    Exprs values = {GetParam().graph(x)};
    for (int i = 0; i < order; ++i) values.push_back(slopeOf(sin(values.back() / 8), x));
    return optimise(programOf(values));
  }
  static void expectDerivatives(const Program& program) {
    expectLike(program, [&](const Tensor& input) {
      Tensors values = {GetParam().eager(input)};
      while (values.size() < program.outputs.size()) {
        values.push_back(gradientOfSum((values.back() / 8).sin(), input));
      }
      return values;
    });
  }
};

TEST_P(OnFormula, DifferentiateToTheThirdOrder) { expectDerivatives(derivatives(3)); }

TEST_P(OnFormula, LegaliseKeepsTheValues) {
  const Program program = derivatives(1);
  for (const int64_t opset : {13, 20}) {
    expectDerivatives(optimise(legalise(program, {opset, false})));
  }
}

TEST_P(OnFormula, BatchGivesTheGradientOfEachSample) {
  const Expr level = mapLevel(given.size(0));
  const Expr sample = leaf(enterMap(stack({given, given * given}, 1), level));
  const Expr slopes = exitMap(slopeOf(sin(GetParam().graph(sample)), sample), level);
  expectLike(optimise(programOf({slopes})), [](const Tensor& input) {
    Tensors each;
    for (const Tensor& one : at::stack({input, input * input}, 1).unbind(0)) {
      each.push_back(gradientOfSum(GetParam().eager(one).sin(), one));
    }
    return Tensors{at::stack(each)};
  });
}

INSTANTIATE_TEST_SUITE_P(All, OnFormula, testing::ValuesIn(kFormulas),
                         testing::PrintToStringParamName());

TEST_F(Passes, DifferentiateGivesNothingWhereNoPathLeads) {
  EXPECT_FALSE(slopeOf(sin(leaf(given)) + stopGradient(x), x));
}

TEST_F(Passes, FunctionaliseFollowsAWriteThroughAView) {
  for (const bool tracked : {true, false}) {
    Functionaliser tensors;
    Variable* base = tensors.create(x + 1);
    Variable* whole = tensors.createView(
        base, [](Expr h) { return transpose(h); }, false);
    Variable* column = tensors.createView(
        base, [](Expr h) { return select(h, 1, 2); }, false);
    tensors.write(column, sin(select(x, 1, 0)), tracked);
    const Expr y = square(tensors.read(whole));
    expectLike(optimise(programOf({y, slopeOf(y, x)})), [&](const Tensor& input) {
      const Tensor h = input + 1;
      const Tensor transposed = h.t();
      (tracked ? h : h.detach())
          .select(1, 2)
          .copy_((tracked ? input : input.detach()).select(1, 0).sin());
      return Tensors{transposed.square(), gradientOfSum(transposed.square(), input)};
    });
  }
}

TEST_F(Passes, SimplifySharesWhatTwoGradientsHaveInCommon) {
  const auto again = [&] {
    const Expr own = leaf(given);
    return slopeOf(exp(sin(own)), own);
  };
  const Program program = optimise(programOf({again(), again()}));
  EXPECT_TRUE(program.outputs[0] == program.outputs[1]);
  expectLike(program, [](const Tensor& input) {
    return Tensors(2, gradientOfSum(input.sin().exp(), input));
  });
}

TEST_F(Passes, ChainOf50000OperatorsTakesNoStack) {
  constexpr int kLength = 50000;
  Expr y = x;
  for (int i = 0; i < kLength; ++i) y = sin(y);
  const Program program = optimise(programOf({slopeOf(y, x)}));
  EXPECT_GT(lowerToOnnx(program, {}).graph.nodes.size(), size_t{kLength});

  const Tensor example = normal({2, 3});
  Tensor value = example;
  Tensor slope = at::ones_like(example);
  for (int i = 0; i < kLength; ++i) {
    slope *= value.cos();
    value = value.sin();
  }
  expectClose(evaluate(program, {example}), {slope});
}

}  // namespace
}  // namespace oge::test
