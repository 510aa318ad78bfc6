#include "backends/onnx/min_cut.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

namespace oge {
namespace {

TEST(MinCut, IsAsCheapAsTheBestOfAllCuts) {
  constexpr size_t kVertices = 9;
  struct Edge {
    size_t from, to;
    double capacity;
  };
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): a test is repeatable.
  for (int trial = 0; trial < 200; ++trial) {
    Network network(kVertices);
    std::vector<Edge> edges(24);
    for (Edge& edge : edges) {
      edge = {random() % kVertices, random() % kVertices, static_cast<double>(random() % 10)};
      network.connect(edge.from, edge.to, edge.capacity);
    }
    const auto cost = [&](const std::function<bool(size_t)>& withSink) {
      double total = 0;
      for (const Edge& edge : edges) {
        total += !withSink(edge.from) && withSink(edge.to) ? edge.capacity : 0;
      }
      return total;
    };
    double least = 1e9;
    for (size_t bits = 2; bits < (1U << kVertices); bits += 4) {
      least = std::min(least, cost([&](size_t vertex) { return ((bits >> vertex) & 1U) != 0; }));
    }
    const std::vector<bool> side = network.sinkSide();
    EXPECT_FALSE(side[Network::kSource]);
    EXPECT_EQ(cost([&](size_t vertex) { return side[vertex]; }), least);
  }
}

}  // namespace
}  // namespace oge
