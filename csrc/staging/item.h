// The abstract values that a script is interpreted on.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "staging/functionalise.h"

namespace oge::script {

struct Container;

struct Item {
  enum class Kind : uint8_t {
    None,
    Tensor,
    Number,     ///< An int, a float or a bool: a weak int64, float64 or bool scalar.
    Constant,   ///< A string, a device, or something else that only libtorch looks into.
    Container,  ///< A list, a tuple, a dict or an object.
    Steps,      ///< In a list: as many items as only run time knows, stacked in `tensor`.
    Unset,      ///< prim::Uninitialized: it is never used.
    Unknown,    ///< It could not be followed. That is an error only if it is needed.
  };
  Kind kind = Kind::None;
  Variable* tensor = nullptr;
  Expr number;
  c10::IValue constant;
  Container* container = nullptr;
  /// For Steps: the items are numbers.
  bool ofNumbers = false;
  /// If defined, the item is None wherever this bool scalar is false.
  Expr present;
  /// Why it is Unknown; or why this None must not be left out of the outputs.
  std::shared_ptr<const Refusal> refusal;

  bool is(Kind other) const { return kind == other; }

  static Item ofTensor(Variable* tensor) { return {.kind = Kind::Tensor, .tensor = tensor}; }
  static Item ofNumber(Expr number) { return {.kind = Kind::Number, .number = number.asWeak()}; }
  static Item ofConstant(c10::IValue value) {
    return {.kind = Kind::Constant, .constant = std::move(value)};
  }
  static Item unknown(const Refusal& why) {
    return {.kind = Kind::Unknown, .refusal = std::make_shared<Refusal>(why)};
  }
};
using Items = std::vector<Item>;

struct Container {
  enum class Kind : uint8_t { List, Tuple, Dict, Object };
  /// All that changes over time.
  struct Contents {
    Items items;
    std::vector<c10::IValue> keys;
    /// Set once a change could not be followed.
    std::shared_ptr<const Refusal> lost;
  };

  Kind kind = Kind::List;
  Contents contents;
  c10::TypePtr type;
  /// For a module, the attributes that lead to it.
  std::string path;
  size_t serial = 0;
  /// How often it has been looked into. A list that a loop only appends to becomes a scan.
  size_t reads = 0;
  /// Only run time knows whether it is the same object as another, so it must not be changed.
  bool maybeShared = false;

  /// Whether the number of items is known only at run time.
  bool hasSteps() const;
};

/// The same tensor, container, number or constant.
bool identical(const Item& a, const Item& b);
/// The value of an item that holds no tensor, and nothing that only run time knows.
std::optional<c10::IValue> knownValue(const Item& item);
/// A weak constant.
Expr toNumber(const c10::IValue& number);

/// An element of a list, or with `isRun` several of them along a first axis.
struct Piece {
  Expr value;
  bool isRun = false;
};
/// Whether the elements might have one shape.
bool canStack(const std::vector<Piece>& pieces);
/// All the elements along a first axis. There is at least one piece.
Expr stackPieces(const std::vector<Piece>& pieces);

}  // namespace oge::script
