// What the rules of several primitives share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <string>

#include "ir/aten_emitter.h"
#include "ir/builder.h"
#include "ir/onnx_emitter.h"

namespace oge {

inline constexpr double kPlusInfinity = std::numeric_limits<double>::infinity();

/// A string under this key is no attribute: it goes into the ONNX node's name.
inline constexpr const char* kNodeLabel = "#label";

/// The first operand's type.
Types inferSame(const Node& node);
Shape broadcastOperands(const Exprs& operands);
/// The operands' broadcast shape, and the last one's dtype.
Types inferBroadcast(const Node& node);
/// The same shape, and bool.
Types inferPredicate(const Node& node);

/// A gradient that is zero.
Expr noGradient(const Node& node, size_t i, Expr g);

/// Whether every element of x is known to be this number.
inline bool isAll(Expr x, double value) { return x.number() == value; }
/// False for a constant far from 1, which may be there to keep a product in range.
bool isModerate(Expr factor);
/// The scalar that a constant with equal elements repeats, or nothing.
Expr repeatedScalar(Expr x);
/// Folds an element-wise node whose operands are such constants. A null function folds nothing.
Exprs foldUnary(const Node& node, double (*real)(double), int64_t (*whole)(int64_t) = nullptr);
Exprs foldBinary(const Node& node, double (*real)(double, double),
                 int64_t (*whole)(int64_t, int64_t) = nullptr);

/// The node, computed in `wide` wherever it has the dtype `narrow`.
Exprs computedIn(const Node& node, DType narrow, DType wide);
/// The same node with one more attribute, which tells a later look that its form has been chosen.
Exprs marked(const Node& node, const char* attribute);
/// Runtimes have few kernels for bool and for integers below 32 bits: computes those in int32.
Exprs widenIntegers(const Node& node, const Target& target);

/// The "dtype" attribute.
DType dtypeAttribute(const Node& node);

/// An ONNX operator whose axes are an attribute before opset `inputSince`, and then an input.
std::string nodeWithAxes(OnnxEmitter& out, const std::string& type, const OnnxOperand& x,
                         const Ints& axes, int64_t inputSince = 13);
std::string castNode(OnnxEmitter& out, const OnnxOperand& x, DType dtype);
/// A Sum of one floating tensor is a copy that no optimiser removes.
inline std::string copyNode(OnnxEmitter& out, const OnnxOperand& x) { return out.node("Sum", {x}); }
std::string isNanNode(OnnxEmitter& out, const OnnxOperand& x);

/// Whether a runtime can compute x once, when it loads the file.
inline bool isStored(Expr x) { return (x.value()->varies & ~kWithWeights) == 0; }
/// OpenVINO caches a weight by its address and shape, and so takes a square one and its transpose
/// for the same. This copy, which runtimes make when they load the file, keeps the two apart.
inline std::string secondCopy(OnnxEmitter& out, Expr x) {
  return out.node("Neg", {out.node("Neg", {x})});
}

/// A string as a template argument.
template <size_t N>
struct Spelling {
  constexpr Spelling(const char (&letters)[N]) {  // NOLINT(google-explicit-constructor)
    std::copy_n(letters, N, text);
  }
  char text[N] = {};
};

Names onnxOnOperands(const Node& node, OnnxEmitter& out, const char* type, int64_t since);
AtenValues atenOnOperands(const Node& node, AtenEmitter& out, const char* overload);

/// The rules of a primitive that is one operator, applied to its operands.
template <Spelling Type, int64_t Since = 1>
Names onnxAs(const Node& node, OnnxEmitter& out) {
  return onnxOnOperands(node, out, Type.text, Since);
}
template <Spelling Overload>
AtenValues atenAs(const Node& node, AtenEmitter& out) {
  return atenOnOperands(node, out, Overload.text);
}

}  // namespace oge
