#include "pipeline/summaries.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "backends/aten/evaluate.h"
#include "backends/aten/tensors.h"
#include "ir/estimate.h"
#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/foreign.h"
#include "primitives/movement.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// How many more bytes than their sources the summaries may take. Beyond that they are overlapping
/// parts of something that the model reads whole.
constexpr double kMostGrowth = 1 << 20;

/// The stored tensors that a value is computed from.
struct Sources {
  /// In elements.
  double largest = 0;
  /// The value has fewer elements than the largest of them.
  bool summarises = false;
};

bool keepsAllElements(const Node& node) {
  return isOneOf(node, {&prim::reshape, &prim::permute, &prim::expand, &prim::flip, &prim::cast});
}

/// Every value that can be computed now.
std::unordered_map<Expr, Sources> constantValues(const std::vector<const Node*>& nodes,
                                                 Estimate& estimate) {
  std::unordered_map<Expr, Sources> values;
  for (const Node* node : nodes) {
    const auto known = [&](Expr x) { return values.contains(x); };
    if (node->result().value()->varies != 0 || !node->blocks.empty() ||
        node->op == &prim::foreign || !std::ranges::all_of(node->inputs, known)) {
      continue;
    }
    for (const Expr y : node->outputs) {
      Sources sources{node->op == &prim::constant && node->payload ? estimate.elements(y) : 0};
      for (const Expr x : node->inputs) {
        sources.largest = std::max(sources.largest, values.at(x).largest);
      }
      sources.summarises = estimate.elements(y) < sources.largest && !keepsAllElements(*node);
      values.emplace(y, sources);
    }
  }
  return values;
}

}  // namespace

Program storeSummaries(const Program& program) {
  Estimate estimate;
  const auto constants = constantValues(reachableNodes(program.outputs), estimate);

  // From the outputs, the first summary on each path.
  Exprs summaries, waiting = program.outputs;
  for (std::unordered_set<Expr> seen; !waiting.empty();) {
    const Expr x = waiting.back();
    waiting.pop_back();
    if (!seen.insert(x).second) continue;
    const auto found = constants.find(x);
    if (found != constants.end() && found->second.summarises) {
      summaries.push_back(x);
      continue;
    }
    waiting.insert(waiting.end(), x.node().inputs.begin(), x.node().inputs.end());
    for (const Block* block : x.node().blocks) {
      waiting.insert(waiting.end(), block->results.begin(), block->results.end());
    }
  }
  double growth = 0;
  for (const Expr x : summaries) growth += estimate.bytes(x);
  for (const Node* node : reachableNodes(summaries)) {
    if (node->op == &prim::constant) growth -= estimate.bytes(node->result());
  }
  if (summaries.empty() || growth > kMostGrowth) return program;

  std::unordered_map<Expr, Expr> stored;
  const auto store = [&](const Exprs& values) {
    try {
      const auto tensors = evaluate({{}, Rewriter()(values), {}}, {});
      for (size_t i = 0; i < values.size(); ++i) stored[values[i]] = toConstant(tensors[i]);
      return true;
    } catch (const c10::Error&) {
      return false;  // It fails at run time too, but perhaps in a branch that is never taken.
    }
  };
  if (!store(summaries)) {
    for (const Expr x : summaries) store({x});
  }
  Rewriter rewriter;
  for (const auto& [x, value] : stored) rewriter.substitute(x, value);
  return rewriter(program);
}

}  // namespace oge
