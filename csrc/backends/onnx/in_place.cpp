#include "backends/onnx/in_place.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "backends/onnx/cleanup.h"

namespace oge {
namespace {

using NodeSet = std::unordered_set<const OnnxNode*>;

bool isElementwise(const OnnxNode& node) {
  constexpr std::string_view kTypes = " Abs Add Div Max Min Mul Neg Sqrt Sub ";
  return node.domain.empty() && kTypes.find(" " + node.type + " ") != std::string_view::npos;
}

class Uses {
 public:
  explicit Uses(OnnxGraph& graph) {
    for (OnnxNode& node : graph.nodes) {
      const auto read = [&](const OnnxNode& inner) {
        for (const std::string& input : inner.inputs) readers_[input].push_back(&node);
      };
      read(node);
      forEachSubgraph(node, [&](OnnxGraph& inner) { forEachOnnxNode(inner, read); });
      for (const std::string& output : node.outputs) makers_[output] = &node;
    }
    for (const OnnxValueInfo& output : graph.outputs) outputs_.insert(output.name);
  }

  /// The input may be read in two ways: by element-wise nodes that lead only to its next value, as
  /// an optimizer's moment is, or by an If that this value waits for, as a weight is.
  bool isSafe(const std::string& input) {
    const auto maker = makers_.find(input + ".next");
    if (maker == makers_.end()) return false;
    const OnnxNode* writer = maker->second;
    NodeSet seen;
    for (std::vector<std::string> values = {input}; !values.empty();) {
      const std::string value = std::move(values.back());
      values.pop_back();
      if (outputs_.contains(value)) return false;
      for (const OnnxNode* reader : readers_[value]) {
        if (reader->type == "If" && reader != writer && followersOf(reader).contains(writer))
          continue;
        if (!isElementwise(*reader)) return false;
        if (reader != writer && seen.insert(reader).second) values.push_back(reader->outputs[0]);
      }
    }
    return true;
  }

 private:
  const NodeSet& followersOf(const OnnxNode* first) {
    const auto [entry, isNew] = followers_.try_emplace(first);
    for (std::vector<const OnnxNode*> nodes(isNew ? 1 : 0, first); !nodes.empty();) {
      const OnnxNode* node = nodes.back();
      nodes.pop_back();
      // A size that is known when the file is loaded does not wait for its tensor.
      if (node->type == "Shape") continue;
      for (const std::string& output : node->outputs) {
        for (const OnnxNode* reader : readers_[output]) {
          if (entry->second.insert(reader).second) nodes.push_back(reader);
        }
      }
    }
    return entry->second;
  }

  std::unordered_map<std::string, std::vector<const OnnxNode*>> readers_;
  std::unordered_map<std::string, const OnnxNode*> makers_;
  std::unordered_set<std::string> outputs_;
  std::unordered_map<const OnnxNode*, NodeSet> followers_;
};

}  // namespace

std::vector<std::string> stateUpdatableInPlace(OnnxGraph& graph,
                                               const std::vector<std::string>& state) {
  if (state.empty()) return {};
  const std::unordered_set<std::string> names(state.begin(), state.end());
  const auto isFixed = [](const OnnxSize& size) { return std::holds_alternative<int64_t>(size); };
  Uses uses(graph);
  std::vector<std::string> safe;
  for (const OnnxValueInfo& input : graph.inputs) {
    if (names.contains(input.name) && std::ranges::all_of(input.shape, isFixed) &&
        uses.isSafe(input.name)) {
      safe.push_back(input.name);
    }
  }
  return safe;
}

}  // namespace oge
