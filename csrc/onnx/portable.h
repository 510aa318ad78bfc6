#pragma once

#include "onnx/model.h"

namespace oge {

/// Refuses a node unless TensorRT, OpenVINO and ONNX Runtime Web all have its operator.
void requirePortable(const OnnxNode& node);

}  // namespace oge
