#include "ir/sizes.h"

#include <random>

#include "backends/aten/evaluate.h"
#include "helpers.h"
#include "pipeline/pipeline.h"
#include "primitives/all.h"

namespace oge::test {
namespace {

class Sizes : public WithBuilder {
 protected:
  const Expr x = input("x", DType::Double, {{4, "n", {}}, {4, "m", {}}, {3, "", {}}});
  const Expr n = x.size(0);
  const Expr m = x.size(1);
};

TEST_F(Sizes, EqualPolynomialsAreOneValue) {
  EXPECT_TRUE((n + m) * (n - m) == n * n - m * m);
  EXPECT_TRUE(divideSizes(6 * n * m, 3 * m) == 2 * n);
  EXPECT_TRUE(numel(x.shape()) == 3 * m * n);
  EXPECT_EQ((n + 2 - n).integer(), 2);
}

TEST_F(Sizes, TheExampleProvesNothing) {
  EXPECT_FALSE(n == m);
  EXPECT_FALSE(n.integer().has_value());
  EXPECT_FALSE(provablyAtLeast(n, 1));
  EXPECT_FALSE(provablyDifferent(n, 5));
  EXPECT_EQ(exampleOf(n * m + 1), 17);
  EXPECT_THAT([&] { fixedSize(n, "the size"); }, isRefused("the size"));
}

TEST_F(Sizes, AreNeverNegative) {
  EXPECT_TRUE(provablyAtLeast(n * m + n, n));
  EXPECT_TRUE(provablyDifferent(n + 1, n));
  EXPECT_TRUE(largerSize(n + m, n) == n + m);
}

TEST_F(Sizes, Broadcast) {
  EXPECT_TRUE(broadcastSizes(n, 1) == n);
  EXPECT_TRUE(broadcastSizes(n, m) == broadcastSizes(m, n));
  EXPECT_EQ(broadcastSizes(n, 3).integer(), 3);
}

// The same arithmetic is done on sizes, which the builder rearranges, and on numbers.
TEST_F(Sizes, CanonicalFormKeepsTheValue) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    Ints values = {below(7), below(7), 1, 3};
    const Tensor example = normal({values[0], values[1], 3});
    Exprs sizes = {n, m, 1, 3};
    for (int step = 0; step < 8; ++step) {
      const int64_t i = below(4 + step);
      const int64_t k = below(4 + step);
      const int64_t divisor = 2 + below(3);
      const int64_t a = values[i];
      const int64_t b = values[k];
      const std::vector<std::pair<Expr, int64_t>> choices = {
          {addSizes(sizes[i], sizes[k]), a + b},
          {subtractSizes(sizes[i], sizes[k]), a - b},
          {multiplySizes(sizes[i], sizes[k % 4]), a * values[k % 4]},
          {divideSizes(sizes[i], divisor), (a - (a % divisor + divisor) % divisor) / divisor},
          {largerSize(sizes[i], sizes[k]), std::max(a, b)},
          {smallerSize(sizes[i], sizes[k]), std::min(a, b)}};
      const auto& chosen = choices[below(6)];
      sizes.push_back(chosen.first);
      values.push_back(chosen.second);
    }
    const Tensor got = evaluate(optimise({{x}, {stack(sizes, 0)}, {"sizes"}}), {example}).front();
    EXPECT_TRUE(got.equal(at::tensor(values, at::kLong))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace oge::test
