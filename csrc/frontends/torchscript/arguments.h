// Deals a flat list of inputs to the arguments of a script, by their types.
//
//   forward(x: Tensor, rest: List[Tensor], mask: Optional[Tensor], steps: int)
//   with five inputs:  x = 0, rest = [1, 2, 3], mask = None, steps = 4
//
// A Tensor takes one input, and so does a number, which needs a scalar. A tuple takes those of its
// items, and a list all that the later arguments leave. If none is left, an optional argument is
// None, and one with a default value has that.
#pragma once

#include <ATen/core/function_schema.h>

#include <optional>
#include <vector>

#include "ir/dtype.h"

namespace oge {

struct GivenInput {
  DType dtype = DType::Float;
  int64_t rank = 0;
};

/// One argument, or a part of one.
struct Dealt {
  enum class Kind : uint8_t { Fixed, Tensor, Number, List, Tuple };
  Kind kind = Kind::Fixed;
  c10::TypePtr type;
  /// For Fixed: None, or a default value.
  c10::IValue value;
  /// For a tensor or a number: its place among the inputs. For a number: the dtype that holds it.
  size_t input = 0;
  DType dtype = DType::Int64;
  std::vector<Dealt> items;
};

/// Throws an ExportError unless every input finds an argument that it can stand for.
std::vector<Dealt> dealInputs(c10::ArrayRef<c10::Argument> formals,
                              const std::vector<GivenInput>& inputs);

}  // namespace oge
