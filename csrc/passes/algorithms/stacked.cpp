#include "passes/algorithms/stacked.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "passes/algorithms/linear.h"
#include "passes/places.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Ints joined(const std::vector<Ints>& lists) {
  Ints all;
  for (const Ints& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// Makes room for a piece at `place`.
void insertPiece(Stacked& s, int64_t place, Piece piece) {
  s.pieces.insert(s.pieces.begin() + place, piece);
  for (Ints& axis : s.axes) {
    for (int64_t& each : axis) each += each >= place ? 1 : 0;
  }
}

}  // namespace

Stacked Stacked::of(Expr x) {
  Stacked s;
  for (const int64_t axis : allAxes(x)) {
    s.pieces.push_back({{}, x.size(axis)});
    s.axes.push_back({axis});
  }
  return s.with(x, s.pieces);
}

Stacked Stacked::exited(Expr level) const {
  Stacked s = *this;
  insertPiece(s, 0, {level, sampleCount(level)});
  s.axes.insert(s.axes.begin(), Ints{0});
  return s;
}

std::optional<Stacked> Stacked::reshaped(const Shape& shape) const {
  // Pieces that are neighbours both in memory and in the whole become one.
  Stacked s{sample, pieces, {joined(axes)}};
  for (size_t k = 1; k < s.axes[0].size(); ++k) {
    Piece &outer = s.pieces[s.axes[0][k - 1]], &inner = s.pieces[s.axes[0][k]];
    if (s.axes[0][k] != s.axes[0][k - 1] + 1 || outer.level != inner.level) continue;
    inner.size = inner.size * std::exchange(outer.size, 1);
  }
  s = s.with(sample, s.pieces);
  // The first list holds the pieces that no axis has taken yet.
  s.axes.resize(shape.size() + 1);
  for (size_t axis = shape.size(); axis > 0; --axis) {
    for (Expr needed = shape[axis - 1]; !isAll(needed, 1);) {
      if (s.axes[0].empty()) return std::nullopt;
      int64_t taken = s.axes[0].back();
      const Piece piece = s.pieces[taken];
      if (const Expr rest = exactQuotient(needed, piece.size)) {
        s.axes[0].pop_back();
        needed = rest;
      } else if (const Expr outer = exactQuotient(piece.size, needed)) {
        s.pieces[taken].size = outer;
        insertPiece(s, ++taken, {piece.level, std::exchange(needed, 1)});
      } else {
        return std::nullopt;
      }
      s.axes[axis].insert(s.axes[axis].begin(), taken);
    }
  }
  if (!s.axes[0].empty()) return std::nullopt;
  s.axes.erase(s.axes.begin());
  return s.with(sample, s.pieces);
}

Stacked Stacked::permuted(const Ints& order) const {
  Stacked s{sample, pieces, {}};
  for (const int64_t axis : order) s.axes.push_back(axes[axis]);
  return s;
}

Stacked Stacked::with(Expr newSample, const std::vector<Piece>& newPieces) const {
  Stacked s;
  Ints numbers;
  for (const Piece& piece : newPieces) {
    numbers.push_back(isAll(piece.size, 1) ? -1 : std::ssize(s.pieces));
    if (numbers.back() >= 0) s.pieces.push_back(piece);
  }
  for (Ints axis : axes) {
    for (int64_t& each : axis) each = numbers[each];
    std::erase(axis, -1);
    s.axes.push_back(axis);
  }
  s.sample = reshapedPlainly(newSample, s.sizesOf(s.piecesOf({})));
  return s;
}

Exprs Stacked::levels() const {
  Exprs all;
  for (const Piece& piece : pieces) {
    if (piece.level && (all.empty() || all.back() != piece.level)) all.push_back(piece.level);
  }
  return all;
}

Ints Stacked::piecesOf(Expr level) const {
  Ints found;
  for (int64_t k = 0; k < std::ssize(pieces); ++k) {
    if (pieces[k].level == level) found.push_back(k);
  }
  return found;
}

Shape Stacked::sizesOf(const Ints& which) const {
  Shape sizes;
  for (const int64_t k : which) sizes.push_back(pieces[k].size);
  return sizes;
}

int64_t Stacked::sampleAxis(int64_t piece) const {
  return piece - (std::ssize(pieces) - sample.rank());
}

Shape Stacked::shape() const {
  Shape sizes;
  for (const Ints& axis : axes) sizes.push_back(numel(sizesOf(axis)));
  return sizes;
}

Expr Stacked::whole() const {
  Expr x = sample;
  const Exprs all = levels();
  for (auto level = all.rbegin(); level != all.rend(); ++level) x = exitMap(x, *level);
  Ints stored(pieces.size());
  std::iota(stored.begin(), stored.end(), 0);
  return reshapedPlainly(permute(reshapedPlainly(x, sizesOf(stored)), joined(axes)), shape());
}

Expr Stacked::partnerIn(Expr x) const {
  if (x.rank() == 0) return x;
  const Shape full = shape();
  const int64_t added = std::ssize(full) - x.rank();
  if (added < 0) return {};
  Shape split;
  for (int64_t axis = 0; axis < std::ssize(full); ++axis) {
    const bool isBroadcast = axis < added || isAll(x.size(axis - added), 1);
    if (!isBroadcast && x.size(axis - added) != full[axis]) return {};
    for (const int64_t k : axes[axis]) split.push_back(isBroadcast ? 1 : pieces[k].size);
  }
  const Ints order = joined(axes);
  Ints inverse(order.size());
  for (int64_t k = 0; k < std::ssize(order); ++k) inverse[order[k]] = k;
  x = permute(reshapedPlainly(x, split), inverse);
  for (const Expr level : levels()) {
    Shape sizes = sizesOf(piecesOf(level));
    const auto end = x.shape().begin() + std::ssize(sizes);
    const Shape rest(end, x.shape().end());
    if (isAll(numel({x.shape().begin(), end}), 1)) {
      x = reshapedPlainly(x, rest);
      continue;
    }
    const int64_t last = std::ssize(sizes) - 1;
    sizes.insert(sizes.end(), rest.begin(), rest.end());
    x = sampleOf(flatten(expand(x, sizes), 0, last), level);
  }
  return x;
}

}  // namespace oge
