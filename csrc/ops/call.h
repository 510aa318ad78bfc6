#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ir/graph.h"

namespace oge {

class Variable;

/// An argument of an ATen call. With no field set it is None.
struct Argument {
  /// A tensor, or a number (weak; a dtype is the number of its c10::ScalarType).
  Expr value;
  /// For a tensor, where it lives. Only staging/functionalise looks at this.
  Variable* variable = nullptr;
  /// A string, or a device.
  std::optional<std::string> text;
  std::vector<Argument> items;
  bool isList = false;
  /// The schema marks it Tensor(a!), or Tensor(a); it is a keyword-only output, as `out` is.
  bool written = false;
  bool aliased = false;
  bool isOut = false;

  bool isNone() const { return !value && variable == nullptr && !text && !isList; }
};

/// One call of an ATen operator. Arguments go by the schema's names, with defaults filled in.
/// A name that this overload lacks reads as None, so one rule can serve several overloads.
struct Call {
  std::string name;      ///< "aten::sum"
  std::string overload;  ///< "dim_IntList"
  std::vector<std::pair<std::string, Argument>> arguments;
  /// How many tensors the call gave in the example, if there is one: for split, unbind and the
  /// like.
  std::optional<size_t> exampleResults;
  /// Arguments that the rule changed beside its results, by write().
  mutable std::vector<std::pair<std::string, Expr>> writes;

  /// What a rule leaves for a recorder. Null in a script.
  struct Notes {
    std::vector<std::pair<Expr, std::string>> assumed;
    /// The masks of its dropouts, in order.
    Exprs masks;
    Exprs results;
  };
  std::shared_ptr<Notes> notes;

  const Argument& argument(const char* key) const;
  bool has(const char* key) const { return !argument(key).isNone(); }
  /// A tensor or a number, which may be dynamic. Undefined for None.
  Expr operator[](const char* key) const { return argument(key).value; }
  /// The argument in this position, for operators whose schemas name it differently.
  Expr at(size_t position) const { return arguments.at(position).second.value; }
  /// A list of tensors or of sizes. None gives an empty list, and a lone number a list of one.
  Exprs list(const char* key) const;

  // These refuse an argument that is only known at run time.
  int64_t integer(const char* key) const;
  int64_t integer(const char* key, int64_t ifNone) const {
    return has(key) ? integer(key) : ifNone;
  }
  Ints integers(const char* key) const;
  double number(const char* key) const;
  double number(const char* key, double ifNone) const { return has(key) ? number(key) : ifNone; }
  /// None is false.
  bool flag(const char* key) const { return integer(key, 0) != 0; }
  /// None is "".
  std::string text(const char* key) const { return argument(key).text.value_or(""); }
  DType dtype(const char* key, DType ifNone) const;

  /// x, for a rule that is right only while `holds`, since the number or the rank of its results
  /// depends on that. `reason` is a clause that is then true.
  Expr assuming(Expr x, Expr holds, const std::string& reason) const;

  /// Changes a tensor argument, as batch_norm does its running statistics.
  void write(const char* key, Expr value) const { writes.emplace_back(key, value); }
};

}  // namespace oge
