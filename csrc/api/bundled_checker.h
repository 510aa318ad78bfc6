#pragma once

#include <string>

#include "onnx_grad_ext/macros.h"

namespace oge {

/// Checks a serialised model with libtorch's own copy of onnx, which knows newer opsets than the
/// system's may. Throws if it is invalid.
ONNX_GRAD_EXT_API void checkWithBundledOnnx(const std::string& model);

}  // namespace oge
