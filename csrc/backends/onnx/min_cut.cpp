// Dinic's algorithm.
#include "backends/onnx/min_cut.h"

#include <algorithm>
#include <limits>

namespace oge {
namespace {

constexpr size_t kLongestPath = 64;
constexpr size_t kUnreached = std::numeric_limits<size_t>::max();

}  // namespace

void Network::connect(size_t from, size_t to, double capacity) {
  outgoing_[from].push_back(edges_.size());
  edges_.push_back({to, capacity});
  outgoing_[to].push_back(edges_.size());
  edges_.push_back({from, 0});
}

void Network::measureDistances() {
  distances_.assign(outgoing_.size(), kUnreached);
  distances_[kSink] = 0;
  std::vector<size_t> queue{kSink};
  for (size_t next = 0; next < queue.size() && distances_[queue[next]] < kLongestPath; ++next) {
    for (const size_t edge : outgoing_[queue[next]]) {
      const size_t before = edges_[edge].to;
      if (edges_[edge ^ 1U].room <= 0 || distances_[before] != kUnreached) continue;
      distances_[before] = distances_[queue[next]] + 1;
      queue.push_back(before);
    }
  }
}

double Network::push(size_t from, double most) {
  if (from == kSink) return most;
  for (size_t& next = untried_[from]; next < outgoing_[from].size(); ++next) {
    const size_t edge = outgoing_[from][next];
    if (edges_[edge].room <= 0 || distances_[edges_[edge].to] != distances_[from] - 1) continue;
    const double flow = push(edges_[edge].to, std::min(most, edges_[edge].room));
    if (flow <= 0) continue;
    edges_[edge].room -= flow;
    edges_[edge ^ 1U].room += flow;
    return flow;
  }
  return 0;
}

std::vector<bool> Network::sinkSide() {
  for (measureDistances(); distances_[kSource] != kUnreached; measureDistances()) {
    untried_.assign(outgoing_.size(), 0);
    while (push(kSource, std::numeric_limits<double>::infinity()) > 0) continue;
  }
  std::vector<bool> side;
  side.reserve(distances_.size());
  for (const size_t distance : distances_) side.push_back(distance != kUnreached);
  return side;
}

}  // namespace oge
