#pragma once

#include "ir/onnx_model.h"

namespace oge {

/// Refuses a node unless TensorRT, OpenVINO and ONNX Runtime Web all have its operator.
void requirePortable(const OnnxNode& node);

}  // namespace oge
