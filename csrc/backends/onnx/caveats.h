// What a runtime that the target names gets wrong, lacks or leaves to the CPU, as sentences.
#pragma once

#include "backends/onnx/target.h"
#include "ir/onnx_model.h"
#include "ir/primitive.h"

namespace oge {

/// `model` is the lowered form of `optimised`.
std::vector<std::string> caveatsOf(const Program& optimised, const OnnxModel& model,
                                   const Target& target);

}  // namespace oge
