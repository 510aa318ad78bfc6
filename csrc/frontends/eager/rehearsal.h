// Finds the arguments of an operator that stand for numbers which only run time knows.
//
// A binding takes plain numbers, and may reorder, repeat or wrap them. So the call is rehearsed
// with a mark for each such number, and is stopped as it enters the dispatcher:
//
//   x.view(n, -1)      x.view(mark(0), -1)  ->  aten::view(x, [mark(0), -1])
//
// Item 0 of argument 1 is thus n. The real call follows, with the example's value.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace oge {

struct Places {
  struct Place {
    size_t argument = 0;
    /// Within a list.
    std::optional<size_t> item;
    at::Tensor number;
  };

  std::string op;
  std::vector<Place> places;
  /// For each number, whether the operator got it: in a place, or as the tensor that it is.
  std::vector<bool> arrived;
  /// For each, whether the binding read the tensor as a number.
  std::vector<bool> read;
};

/// A whole number that no program uses. A half may be added, to make it a float.
int64_t markFor(size_t index);

/// `call` is given the mark for some of these scalars, and the others as they are. It computes
/// nothing, and must not throw.
Places rehearse(const std::vector<at::Tensor>& numbers, const std::function<void()>& call);

/// While this is on, each ATen call of the thread throws. That ends a loop even in a script.
void haltCalls(bool on);

}  // namespace oge
