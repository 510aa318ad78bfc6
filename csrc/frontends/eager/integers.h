// What the graph shows of Python's integers, which have no limit, where the graph's have 64 bits.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace oge {

enum class IntegerKind : uint8_t {
  /// A size, a position, a count of elements, or the number of a loop's iteration.
  Size,
  /// It was held in 32 bits or fewer.
  Narrow,
  /// A loop's variable, or state.
  Carried,
  Any,
};
IntegerKind integerKind(Expr scalar);

/// The lines of the checks with this message whose integer is multiplied in each iteration of a
/// loop, or in each run of a model with state, as a factorial is. Valid inputs will fail those.
std::vector<std::string> growingIntegers(const Program& program, const std::string& message);

}  // namespace oge
