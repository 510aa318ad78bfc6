// The nodes that a graph starts from. Backends know these five by name; they carry no lowering.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/builder.h"

namespace oge {

namespace prim {
/// Attributes: "name"; "sizes", with -1 where dynamic; "axis0", "axis1", ... naming the dynamic
/// ones. State has Bytes: its first value, of "first_sizes".
extern const Primitive input;
/// A parameter or buffer. Attributes "name" and "sizes"; Bytes. Never folded: it is stored once.
extern const Primitive weight;
/// A scalar has the attribute "value" (int64, or double if floating). Others have "sizes" and
/// Bytes.
extern const Primitive constant;
/// A parameter of a block.
extern const Primitive parameter;
/// Stands for values that could not be built. An error only if an output needs them.
extern const Primitive poison;
}  // namespace prim

/// A leaf that is asked for in a complex dtype is real, with a last axis of 2. It is marked so.
inline bool holdsPairs(Expr leaf) { return leaf.node().has("pairs"); }

/// One axis of an input. With a name it is dynamic, and `size` is only an example.
struct Axis {
  int64_t size = 0;
  std::string name;
  /// An earlier size that this one is declared equal to.
  Expr sameAs;
};
Expr input(const std::string& name, DType dtype, const std::vector<Axis>& axes,
           std::shared_ptr<const Bytes> initial = nullptr);
Expr weight(const std::string& name, DType dtype, const Ints& sizes,
            std::shared_ptr<const Bytes> bytes);

/// Strong scalar constants. The value is rounded to the dtype.
Expr scalar(double value, DType dtype);
Expr integerScalar(int64_t value, DType dtype = DType::Int64);
Expr constant(DType dtype, const Ints& sizes, std::shared_ptr<const Bytes> bytes);
/// Constants of rank 1.
Expr integerVector(const Ints& values);
Expr floatVector(const std::vector<double>& values, DType dtype);
/// The elements of a `constant` node of any rank.
std::shared_ptr<const Bytes> bytesOf(const Node& constant);
/// The elements of an int64 `constant`.
std::optional<Ints> integersOf(Expr x);

/// Values of these types that raise `refusal` if used. A gradient through them to `operands` does
/// too.
Exprs poison(const Refusal& refusal, const Types& types, const Exprs& operands = {});
[[noreturn]] void raisePoison(const Node& poison);

}  // namespace oge
