#include "api/bundled_checker.h"

#include <torch/csrc/jit/serialization/export.h>

namespace oge {

void checkWithBundledOnnx(const std::string& model) { torch::jit::check_onnx_proto(model); }

}  // namespace oge
