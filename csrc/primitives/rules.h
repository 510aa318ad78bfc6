// What the rules of several primitives share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <string>

#include "ir/aten_emitter.h"
#include "ir/builder.h"

namespace oge {

inline constexpr double kPlusInfinity = std::numeric_limits<double>::infinity();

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
/// The value whose elements x has, in the same order.
Expr beforeReshapes(Expr x);
/// Folds an element-wise node whose operands are such constants. A null function folds nothing.
Exprs foldUnary(const Node& node, double (*real)(double), int64_t (*whole)(int64_t) = nullptr);
Exprs foldBinary(const Node& node, double (*real)(double, double),
                 int64_t (*whole)(int64_t, int64_t) = nullptr);

/// The node, computed in `wide` wherever it has the dtype `narrow`.
Exprs computedIn(const Node& node, DType narrow, DType wide);
/// x to a power that is not negative, by products.
Expr powerBySquaring(Expr x, int64_t exponent);
/// Turns C's remainder into Python's.
Expr withSignOfDivisor(Expr rest, Expr b);
/// The same node with one more attribute, which tells a later look that its form has been chosen.
Exprs marked(const Node& node, const char* attribute);

/// The sizes before those of a matrix.
inline Shape batchOf(Expr x) { return {x.shape().begin(), x.shape().end() - 2}; }

/// The "axes" attribute, or else "axis".
inline Ints axesOf(const Node& n) {
  return n.has("axes") ? n.integers("axes") : Ints{n.integer("axis")};
}

inline constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();
/// Where a slice ends, as ONNX and ATen take it: both cut an end that lies beyond the axis.
Expr endOf(const Node& slice);

/// The "dtype" attribute.
DType dtypeAttribute(const Node& node);

/// Whether a runtime can compute x once, when it loads the file.
inline bool isStored(Expr x) { return (x.value()->varies & ~kWithWeights) == 0; }

/// A string as a template argument.
template <size_t N>
struct Spelling {
  constexpr Spelling(const char (&letters)[N]) {  // NOLINT(google-explicit-constructor)
    std::copy_n(letters, N, text);
  }
  char text[N] = {};
};

AtenValues atenOnOperands(const Node& node, AtenEmitter& out, const char* overload);

/// The ATen rule of a primitive that is one operator, applied to its operands.
template <Spelling Overload>
AtenValues atenAs(const Node& node, AtenEmitter& out) {
  return atenOnOperands(node, out, Overload.text);
}

}  // namespace oge
