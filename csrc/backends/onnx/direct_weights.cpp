#include "backends/onnx/direct_weights.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "backends/onnx/lowerings/recurrent.h"
#include "ir/estimate.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/guards.h"
#include "primitives/nodes.h"
#include "primitives/recurrent.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Smaller weights keep their names and layouts.
constexpr double kLeastBytes = 16 << 10;

bool isLarge(Expr x) { return Estimate().bytes(x) >= kLeastBytes; }

/// The weights whose elements x is made of, or none if it is more than a rearrangement.
Exprs sourcesOf(Expr x) {
  if (!isStored(x) || x.is(prim::weight) || !isFloating(x.dtype()) || !isLarge(x)) return {};
  Exprs sources;
  const auto hasWeights = [](Expr each) { return each.value()->varies != 0; };
  for (const Node* node : nodesBehind({x}, hasWeights)) {
    if (node->op == &prim::weight) {
      sources.push_back(node->result());
    } else if (node->op == &prim::concat
                   ? !std::ranges::all_of(node->inputs, hasWeights)
                   : !isOneOf(*node, {&prim::permute, &prim::reshape, &prim::slice})) {
      return {};
    }
  }
  return staticSizes(x.shape()) ? sources : Exprs{};
}

/// The weights that the program also reads in another way than through these values.
Exprs weightsReadBeside(const Program& program, const std::unordered_map<Expr, Exprs>& values) {
  std::unordered_set<const Node*> read;
  const auto note = [&](const Exprs& operands) {
    for (const Expr x : operands) {
      if (!values.contains(x)) read.insert(&x.node());
    }
  };
  note(program.outputs);
  Exprs weights;
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    const Node& node = **it;
    if (!read.contains(&node)) continue;
    if (node.op == &prim::weight) weights.push_back(node.result());
    note(node.inputs);
    for (const Block* block : node.blocks) note(block->results);
  }
  return weights;
}

}  // namespace

bool hasGradients(const Program& program) {
  return std::ranges::any_of(reachableNodes(program.outputs),
                             [](const Node* node) { return node->origin->gradient; });
}

Program markLargeLstms(const Program& optimised) {
  std::unordered_set<const Node*> large;
  for (const Node* node : reachableNodes(optimised.outputs)) {
    if (node->op != &prim::recurrent) continue;
    const Layer layer = Layer::of(*node);
    const CellWeights& first = layer.directions.front();
    if (layer.cell == Cell::Lstm && (isLarge(first.input) || isLarge(first.hidden)) &&
        std::ranges::all_of(node->inputsFrom(2 + layer.states.size()), isStoredAndFinite)) {
      large.insert(node);
    }
  }
  if (large.empty()) return optimised;
  return Rewriter([&](const Node& old, const Exprs& inputs) -> Exprs {
    if (!large.contains(&old)) return {};
    Attributes attributes = old.attributes;
    attributes[kFusedAlone] = int64_t{1};
    return emitAll(prim::recurrent, inputs, attributes);
  })(optimised);
}

Program storeWeightsAsUsed(const Program& legalised, const EvaluateStored& evaluate) {
  std::unordered_map<Expr, Exprs> candidates;
  Exprs inOrder;
  for (const Node* node : reachableNodes(legalised.outputs)) {
    if (!isOneOf(*node, {&prim::matmul, &prim::fused_recurrent})) continue;
    for (const Expr x : node->inputs) {
      const Exprs sources = sourcesOf(x);
      if (!sources.empty() && candidates.emplace(x, sources).second) inOrder.push_back(x);
    }
  }
  // How many bytes of each weight the file would hold. None may be stored twice.
  Estimate estimate;
  std::unordered_map<Expr, double> held;
  for (const auto& [x, sources] : candidates) {
    for (const Expr w : sources) held[w] += std::min(estimate.bytes(x), estimate.bytes(w));
  }
  for (const Expr w : weightsReadBeside(legalised, candidates)) held[w] = kPlusInfinity;
  Rewriter rewriter;
  bool isChanged = false;
  for (const Expr x : inOrder) {
    const Exprs& sources = candidates.at(x);
    if (std::ranges::any_of(sources, [&](Expr w) { return held[w] > estimate.bytes(w); })) continue;
    rewriter.substitute(x, weight(sources.front().node().text("name") + ".rearranged", x.dtype(),
                                  staticSizes(x.shape()).value_or(Ints{}), evaluate(x)));
    isChanged = true;
  }
  return isChanged ? rewriter(legalised) : legalised;
}

}  // namespace oge
