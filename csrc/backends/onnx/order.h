#pragma once

#include <functional>
#include <string>

#include "ir/onnx_model.h"

namespace oge {

struct GraphFacts {
  std::function<bool(const OnnxNode&)> isGradient;
  /// Whether a node of the gradient should run as soon as it can: see earlySlopes.
  std::function<bool(const OnnxNode&)> isEarly;
  /// An estimate for the value of this name.
  std::function<double(const std::string&)> bytes;
};

/// Puts the nodes in the best of a few orders, by how many bytes ONNX Runtime would hold at once.
/// Returns that number.
double orderForMemory(OnnxGraph& graph, const GraphFacts& facts);

}  // namespace oge
