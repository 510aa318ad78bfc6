#include "backends/onnx/slopes.h"

#include <algorithm>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/estimate.h"
#include "primitives/rules.h"

namespace oge {

std::unordered_set<const Node*> earlySlopes(const Program& program) {
  const std::vector<const Node*> nodes = schedule(program.outputs, Builder::current().root());
  // Slopes that read each other form a group, which is known by its leader.
  std::unordered_map<const Node*, const Node*> leaders;
  const auto leaderOf = [&](const Node* node) -> const Node* {
    if (!leaders.contains(node)) return nullptr;
    while (leaders[node] != node) node = leaders[node] = leaders[leaders[node]];
    return node;
  };
  const auto isForward = [&](Expr x) {
    return (isStored(x) && x.rank() == 0) || (!isStored(x) && !x.node().origin->gradient) ||
           leaders.contains(&x.node());
  };
  for (const Node* node : nodes) {
    if (!node->origin->gradient || !node->op->elementwise || isStored(node->result()) ||
        !std::ranges::all_of(node->inputs, isForward)) {
      continue;
    }
    leaders[node] = node;
    for (const Expr x : node->inputs) {
      if (const Node* other = leaderOf(&x.node())) leaders[other] = node;
    }
  }

  // For each value that the backward pass reads: the one group that does, or null.
  std::unordered_map<Expr, const Node*> readers;
  for (const Expr x : program.outputs) readers[x] = nullptr;
  for (const Expr x : program.inputs) readers[x] = nullptr;
  for (const Node* node : nodes) {
    if (!node->origin->gradient) continue;
    for (const Expr x : node->dependencies()) {
      const auto [found, isNew] = readers.emplace(x, leaderOf(node));
      if (found->second != leaderOf(node)) found->second = nullptr;
    }
  }
  Estimate estimate;
  std::unordered_map<const Node*, double> freed;
  for (const auto& [x, reader] : readers) {
    const Node* maker = leaderOf(&x.node());
    if (maker != nullptr && reader == nullptr) freed[maker] -= estimate.bytes(x);
    if (maker == nullptr && reader != nullptr && !isStored(x)) freed[reader] += estimate.bytes(x);
  }
  std::unordered_set<const Node*> early;
  for (const Node* node : nodes) {
    if (leaders.contains(node) && freed[leaderOf(node)] > 0) early.insert(node);
  }
  return early;
}

}  // namespace oge
