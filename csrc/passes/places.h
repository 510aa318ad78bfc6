// Follows an index, such as the row of a batch, through the nodes that do not mix its values.
//
//     x [rows, 16, 3]          the rows are axis 0
//     reshape(x, [16*rows, 3]) they are a part of axis 0, with 16 entries for each
//     x @ w                    they stay where they are
//     sum(x, 0)                they are mixed, and have no place
#pragma once

#include <optional>

#include "ir/builder.h"

namespace oge {

/// The index of the element at position p of `axis` is (p / inner) % extent.
struct Place {
  int64_t axis = 0;
  Expr inner, extent;

  static Place wholeAxis(Expr x, int64_t axis) { return {axis, 1, x.size(axis)}; }
  bool isWholeAxisOf(Expr x) const { return inner.integer() == 1 && extent == x.size(axis); }
  bool operator==(const Place&) const = default;
};

/// Given the place of an index in operand `i`, its place in the result, if each element of the
/// result reads only elements of that operand with its own index.
std::optional<Place> carried(const Node& node, size_t i, const Place& place);
std::optional<Place> placeAfterReshape(const Place& place, const Shape& from, const Shape& to);

/// The distance in memory between neighbours along the index.
Expr strideOf(const Place& place, const Shape& shape);
/// a / b, if b divides a at all sizes. Otherwise nothing.
Expr exactQuotient(Expr a, Expr b);

}  // namespace oge
