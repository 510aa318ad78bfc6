// What the lowerings of several families share.
#pragma once

#include <functional>

#include "backends/onnx/capabilities.h"
#include "backends/onnx/lowering.h"
#include "backends/onnx/workarounds.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"
#include "primitives/window.h"

namespace oge {

/// A string under this key is no attribute: it goes into the ONNX node's name.
inline constexpr const char* kNodeLabel = "#label";

/// Runtimes have few kernels for bool and for integers below 32 bits: computes those in int32.
Exprs widenIntegers(const Node& node, const Target& target);

/// An ONNX operator whose axes are an attribute before opset `inputSince`, and then an input.
std::string nodeWithAxes(OnnxEmitter& out, const std::string& type, const OnnxOperand& x,
                         const Ints& axes, int64_t inputSince = 13);

std::string castNode(OnnxEmitter& out, const OnnxOperand& x, DType dtype);

/// A Reshape that changes and copies nothing. Optimisers move no Transpose past it, and fuse
/// nothing across it.
std::string barrierNode(OnnxEmitter& out, const OnnxOperand& x, int64_t rank);

/// An attribute of a permutation: the runtime must not move it behind the nodes that follow.
inline constexpr const char* kStaysInPlace = "stays_in_place";

/// A Sum of one floating tensor is a copy that no optimiser removes.
inline std::string copyNode(OnnxEmitter& out, const OnnxOperand& x) { return out.node("Sum", {x}); }

std::string isNanNode(OnnxEmitter& out, const OnnxOperand& x);

/// A square weight that is also used transposed. Runtimes make this copy when they load the file.
std::string secondCopy(OnnxEmitter& out, Expr x);

Names onnxOnOperands(const Node& node, OnnxEmitter& out, const char* type, int64_t since);

/// The rule of a primitive that is one operator, applied to its operands.
template <Spelling Type, int64_t Since = 1>
Names onnxAs(const Node& node, OnnxEmitter& out) {
  return onnxOnOperands(node, out, Type.text, Since);
}

/// "strides" and "pads", and "dilations" unless they are all 1.
OnnxAttributes windowAttributes(const Window& window);

/// If(condition) { first() } else { second() }, in the shapes of `like`.
Exprs eitherOf(Expr condition, const Exprs& like, const std::function<Exprs()>& first,
               const std::function<Exprs()>& second);

/// A bool scalar: whether all elements of these are finite.
Expr areFinite(const Exprs& tested);

/// If(all of `tested` are finite) { fast() } else { exact() }, in the shapes of `like`. A file that
/// avoids branches has just the exact form.
Exprs whileFinite(const Target& target, const Exprs& tested, const Exprs& like,
                  const std::function<Exprs()>& fast, const std::function<Exprs()>& exact);

}  // namespace oge
