// C++ code that reads sizes or elements as plain numbers.
#include "helpers.h"

namespace oge::test {
namespace {

using onnx_grad_ext::Function;
using Probes = Seeded;

void traceWithRows(const Function& function) {
  onnx_grad_ext::trace(function, {{"x", normal({2, 3}), {{0, "rows"}}}});
}

TEST_F(Probes, ElementsThatAreReadDirectlyAreRefused) {
  const std::vector<Function> functions = {
      [](const Tensor& x) { return x * x.accessor<double, 2>()[0][1]; },
      [](const Tensor& x) { return *x.const_data_ptr<double>() > 0 ? x.sin() : x.cos(); },
      [](const Tensor& x) { return *x.const_data_ptr<double>() > 50 ? x.sin() : x.cos(); },
      [](const Tensor& x) {
        const Tensor low = x.sin(), high = x.cos();
        return *x.const_data_ptr<double>() > 0 ? low : high;
      },
      [](const Tensor& x) {
        return at::from_blob(x.data_ptr(), {1, 3}, at::kDouble).clone() + x;
      }};
  for (const Function& function : functions) {
    EXPECT_THROW(onnx_grad_ext::trace(function, {{"x", normal({2, 3})}}),
                 onnx_grad_ext::ExportError);
  }
  const auto byLabel = [](const Tensor& x, const Tensor& label) {
    return x[*label.const_data_ptr<int64_t>()];
  };
  const onnx_grad_ext::Inputs inputs{{"x", normal({3})}, {"label", at::zeros({}, at::kLong)}};
  EXPECT_THAT([&] { onnx_grad_ext::trace(byLabel, inputs); }, isRefused("accessor()"));
}

TEST_F(Probes, ReadingAWeightIsHarmless) {
  const Tensor table = normal({3});
  EXPECT_NO_THROW(
      traceWithRows([&](const Tensor& x) { return x * table.accessor<double, 1>()[1]; }));
}

TEST_F(Probes, ABranchOnASizeIsRefusedWhereverItsThresholdLies) {
  for (const int64_t threshold : {1, 64, 5000, 1'000'000}) {
    const auto branches = [=](const Tensor& x) {
      return x.size(0) > threshold ? x.sin() : x.cos();
    };
    EXPECT_THAT([&] { traceWithRows(branches); }, isRefused("plain number")) << threshold;
  }
  const auto choosesATensor = [](const Tensor& x) {
    const Tensor few = x.sin(), many = x.cos();
    return x.size(0) > 64 ? many : few;
  };
  const auto padsOddSizes = [](const Tensor& x) {
    return x.size(0) % 2 == 0 ? x : at::constant_pad_nd(x, {0, 0, 0, 1});
  };
  const auto hasNoRuleForMany = [](const Tensor& x) {
    return x.size(0) > 64 ? at::poisson(x.abs()) : x.abs();
  };
  for (const Function& function :
       std::vector<Function>{choosesATensor, padsOddSizes, hasNoRuleForMany}) {
    EXPECT_THAT([&] { traceWithRows(function); }, isRefused("plain number"));
  }
}

TEST_F(Probes, EachAxisIsProbedAlone) {
  const auto longerFirst = [](const Tensor& a, const Tensor& b) {
    return a.size(0) > 10 * b.size(0) ? a.sum() : b.sum();
  };
  const onnx_grad_ext::Inputs inputs{{"a", normal({2}), {{0, "m"}}},
                                     {"b", normal({2}), {{0, "n"}}}};
  EXPECT_THAT([&] { onnx_grad_ext::trace(longerFirst, inputs); }, isRefused("where m is 64"));
}

TEST_F(Probes, SizesThatTheFunctionRejectsArePassedOver) {
  EXPECT_NO_THROW(traceWithRows([](const Tensor& x) {
    TORCH_CHECK(x.size(0) < 100, "too many rows");
    return x.t().contiguous().view({-1, 2});
  }));
}

TEST_F(Probes, WorkThatGrowsFastIsNotRunAtAMillion) {
  int64_t most = 0;
  traceWithRows([&](const Tensor& x) {
    most = std::max(most, x.size(0));
    return x.matmul(x.t()).sum();
  });
  EXPECT_GE(most, 257);
  EXPECT_LE(most, 4097);
}

}  // namespace
}  // namespace oge::test
