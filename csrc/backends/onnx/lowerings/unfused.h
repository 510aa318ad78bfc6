// Arithmetic, spelled so that the optimisers of runtimes and tools leave its values alone.
#pragma once

#include <string>

#include "backends/onnx/emitter.h"

namespace oge {

/// An Add or Sub whose constant is kept, however small.
std::string shiftingNode(OnnxEmitter& out, const char* type, const Node& node);
/// A Mul or Div whose constant is kept, however close to 1. In float64 it is not fused into a
/// MatMul, which would round it to float32.
std::string scalingNode(OnnxEmitter& out, const char* type, const Node& node);
/// The name of an operand of a MatMul.
std::string matmulOperand(OnnxEmitter& out, Expr x);

}  // namespace oge
