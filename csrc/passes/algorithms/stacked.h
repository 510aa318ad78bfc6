// The result of a map, after reshapes and permutations, in terms of one sample. For the Jacobian of
// a batch,
//
//     J = reshape(exit_map(row [b, 8], level of 6*b), [b, 6, b, 8])
//
// is held as `row`, and four pieces: two that count the level's samples, and two axes of the row.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace oge {

struct Piece {
  /// Undefined for an axis of the sample.
  Expr level;
  Expr size;

  bool operator==(const Piece&) const = default;
};

struct Stacked {
  /// It has one axis for each piece without a level.
  Expr sample;
  /// In the order of memory after all exits: the outermost level's first, and the sample's last.
  std::vector<Piece> pieces;
  /// For each axis of the whole, the pieces that it is made of.
  std::vector<Ints> axes;

  /// A value that no map has stacked yet.
  static Stacked of(Expr x);
  Stacked exited(Expr level) const;
  std::optional<Stacked> reshaped(const Shape& shape) const;
  Stacked permuted(const Ints& order) const;
  /// With another sample and new sizes for some pieces. Those of size 1 go.
  Stacked with(Expr newSample, const std::vector<Piece>& newPieces) const;

  Exprs levels() const;
  Ints piecesOf(Expr level) const;
  Shape sizesOf(const Ints& which) const;
  /// The axis of the sample for a piece without a level.
  int64_t sampleAxis(int64_t piece) const;
  Shape shape() const;

  Expr whole() const;
  /// What the sample meets of x, in an element-wise operation on the whole. Nothing if x does not
  /// broadcast to the whole.
  Expr partnerIn(Expr x) const;
};

}  // namespace oge
