// Keeps float64 exact in ONNX Runtime, which lacks some kernels and rounds in some fusions.
#pragma once

#include <string>

#include "ir/builder.h"
#include "ir/onnx_emitter.h"

namespace oge {

Expr cosineFromSine(Expr x);
Expr refinedArctangent(Expr x);
Expr integratedErf(Expr x);

// A constant factor next to a MatMul is fused into it, and rounded to float32 on the way. These two
// put a copy between them.

/// The ONNX node for a `multiply` or `divide`.
std::string scalingNode(OnnxEmitter& out, const char* type, const Node& node);
/// The name of an operand of a MatMul.
std::string matmulOperand(OnnxEmitter& out, Expr x);
/// An Add or Sub whose float64 constant is kept, however small.
std::string shiftingNode(OnnxEmitter& out, const char* type, const Node& node);

}  // namespace oge
