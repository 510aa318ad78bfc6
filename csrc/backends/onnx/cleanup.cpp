#include "backends/onnx/cleanup.h"

#include <algorithm>
#include <unordered_set>

namespace oge {
namespace {

void keepNeeded(OnnxGraph& graph, std::unordered_set<std::string>& needed) {
  for (const OnnxValueInfo& output : graph.outputs) needed.insert(output.name);
  const auto isNeeded = [&](const std::string& name) { return needed.contains(name); };
  std::vector<OnnxNode> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::none_of(node->outputs.begin(), node->outputs.end(), isNeeded)) continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    forEachSubgraph(*node, [&](OnnxGraph& inner) { keepNeeded(inner, needed); });
    kept.push_back(std::move(*node));
  }
  std::reverse(kept.begin(), kept.end());
  graph.nodes = std::move(kept);
}

}  // namespace

void forEachSubgraph(OnnxNode& node, const std::function<void(OnnxGraph&)>& visit) {
  for (auto& entry : node.attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<OnnxGraph>>(&entry.second)) visit(**graph);
  }
}

void forEachOnnxNode(OnnxGraph& graph, const std::function<void(OnnxNode&)>& visit) {
  for (OnnxNode& node : graph.nodes) {
    visit(node);
    forEachSubgraph(node, [&](OnnxGraph& inner) { forEachOnnxNode(inner, visit); });
  }
}

void removeUnused(OnnxGraph& graph) {
  std::unordered_set<std::string> needed;
  keepNeeded(graph, needed);
  std::erase_if(graph.initializers, [&](const OnnxTensor& x) { return !needed.contains(x.name); });
}

void dropSummedAxes(OnnxGraph& graph) {
  std::unordered_map<std::string, int> uses;
  const auto countOutputs = [&](OnnxGraph& each) {
    for (const OnnxValueInfo& output : each.outputs) ++uses[output.name];
  };
  countOutputs(graph);
  forEachOnnxNode(graph, [&](OnnxNode& node) {
    for (const std::string& input : node.inputs) ++uses[input];
    forEachSubgraph(node, countOutputs);
  });
  const std::function<void(OnnxGraph&)> visit = [&](OnnxGraph& each) {
    std::unordered_map<std::string, const OnnxNode*> sums;
    for (OnnxNode& node : each.nodes) {
      forEachSubgraph(node, visit);
      if (!node.domain.empty() || node.inputs.size() != 2) continue;
      if (node.type == "ReduceSum" && node.attributes.empty() && uses[node.outputs[0]] == 1) {
        sums[node.outputs[0]] = &node;
      }
      const auto sum = node.type == "Squeeze" ? sums.find(node.inputs[0]) : sums.end();
      if (sum == sums.end() || sum->second->inputs[1] != node.inputs[1]) continue;
      node.type = "ReduceSum";
      node.inputs = sum->second->inputs;
      node.attributes["keepdims"] = int64_t{0};
    }
  };
  visit(graph);
  removeUnused(graph);
}

void renameValues(OnnxGraph& graph, const std::unordered_map<std::string, std::string>& names) {
  forEachOnnxNode(graph, [&](OnnxNode& node) {
    for (auto* list : {&node.inputs, &node.outputs}) {
      for (std::string& name : *list) {
        if (const auto found = names.find(name); found != names.end()) name = found->second;
      }
    }
  });
}

}  // namespace oge
