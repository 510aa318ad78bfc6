// How a primitive says which ATen calls compute it. No libtorch header is needed for that.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"

namespace oge {

/// The result of an emitted call.
struct AtenValue {
  int64_t id = -1;
};
using AtenValues = std::vector<AtenValue>;

/// An argument. The schema decides its form: an Expr becomes a Tensor, an int, a float, a bool or
/// a Scalar, and Exprs a list of tensors or of ints. An undefined Expr is None.
using AtenArgument = std::variant<Expr, Exprs, AtenValue, AtenValues, bool, int64_t, double, Ints,
                                  std::vector<double>, DType, std::string>;

class AtenEmitter {
 public:
  virtual ~AtenEmitter() = default;

  /// Calls an overload, such as "aten::sum.dim_IntList". Arguments are in the schema's order,
  /// keyword-only ones too; those left off take their defaults. A factory gets the graph's device.
  virtual AtenValues call(const std::string& overload, const std::vector<AtenArgument>& args) = 0;
  /// The tensor that holds x.
  virtual AtenValue tensor(Expr x) = 0;

  /// Control flow, with the blocks laid out as primitives/control.cpp describes.
  virtual AtenValues branch(const Node& node) = 0;
  virtual AtenValues loop(const Node& node) = 0;
};

}  // namespace oge
