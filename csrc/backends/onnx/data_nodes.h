#pragma once

#include <functional>

#include "ir/onnx_model.h"

namespace oge {

/// Visits the nodes, those of subgraphs too, that work on data rather than on sizes and constants,
/// with the dtype that they compute in.
void forEachDataNode(const OnnxGraph& graph,
                     const std::function<void(const OnnxNode&, DType)>& visit);

}  // namespace oge
