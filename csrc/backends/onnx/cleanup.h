// Work on a finished ONNX graph.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "ir/onnx_model.h"

namespace oge {

void forEachSubgraph(OnnxNode& node, const std::function<void(OnnxGraph&)>& visit);
/// Visits the nodes of a graph and of all its subgraphs.
void forEachOnnxNode(OnnxGraph& graph, const std::function<void(OnnxNode&)>& visit);

/// Drops the nodes and initializers that no output needs.
void removeUnused(OnnxGraph& graph);

/// Where a ReduceSum only feeds a Squeeze of its axes, the ReduceSum does both.
void dropSummedAxes(OnnxGraph& graph);

/// Renames values where nodes produce and use them.
void renameValues(OnnxGraph& graph, const std::unordered_map<std::string, std::string>& names);

}  // namespace oge
