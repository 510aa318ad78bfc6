// torch.gather and the scatter family, whose index gives a position for every element.
#include <algorithm>
#include <limits>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

/// x, cut down to the given sizes on all axes from `first` up to `last`.
Expr cropped(Expr x, const Shape& shape, int64_t first, int64_t last) {
  for (int64_t axis = first; axis < last; ++axis) {
    if (x.size(axis) != shape[axis]) x = slice(x, axis, 0, shape[axis]);
  }
  return x;
}

/// The places that an index picks along one axis of a tensor of a given shape.
///
/// An index is often an expansion, so that it picks whole rows. Moving those is many times faster.
class Places {
 public:
  Places(Shape shape, int64_t axis, Expr index)
      : shape_(std::move(shape)), axis_(axis), first_(axis), last_(axis), index_(index) {
    const Expr source = stripped(index);
    if (!source.is(prim::expand) && index.rank() > 1) return;
    const Expr compact = withRank(source.is(prim::expand) ? source.node()[0] : source, rank());
    for (int64_t other = 0; other < rank(); ++other) {
      if (compact.size(other) == 1) continue;
      first_ = std::min(first_, other);
      last_ = std::max(last_, other);
    }
    if (first_ < last_ && last_ == rank() - 1) return;

    const int64_t varying = last_ - first_ + 1;
    const Expr picked = reshape(compact, sizesOf(compact, first_, last_ + 1));
    for (int64_t other = first_; other <= last_; ++other) {
      const Expr position = other == axis_
                                ? cast(picked, DType::Int64)
                                : alongAxis(iota(index.size(other)), other - first_, varying);
      rows_ = rows_ ? rows_ * shape_[other] + position : position;
    }
    rows_ = expand(rows_, sizesOf(index, first_, last_ + 1));
  }

  Expr read(Expr x) const {
    if (!rows_) return gatherElements(x, axis_, index_);
    x = cropped(cropped(x, index_.shape(), 0, first_), index_.shape(), last_ + 1, rank());
    return gather(flatten(x, first_, last_), first_, rows_);
  }

  Expr add(Expr x, Expr updates) const {
    if (!rows_) return scatterElements(x, axis_, index_, updates, Combine::Add);
    Expr total = addedRows(updates);
    for (int64_t axis = 0; axis < rank(); ++axis) {
      if (total.size(axis) != shape_[axis]) total = embedSlice(total, axis, shape_[axis], 0);
    }
    return x + total;
  }

  Expr replace(Expr x, Expr updates) const {
    if (!wholeRows()) return scatterElements(x, axis_, index_, updates, Combine::Replace);
    return reshape(scatter(flatten(x, first_, last_), first_, rows_, updates), shape_);
  }

  /// How often each place is picked. It broadcasts to the shape.
  Expr counts(DType dtype) const {
    if (!wholeRows()) return add(zeros(shape_, dtype), full(index_.shape(), 1, dtype));
    Shape thin(shape_.size(), Expr(1));
    std::copy(rows_.shape().begin(), rows_.shape().end(), thin.begin() + first_);
    return addedRows(full(thin, 1, dtype));
  }
  Expr picked() const { return counts(DType::Float) > 0; }

 private:
  int64_t rank() const { return std::ssize(shape_); }

  bool wholeRows() const {
    for (int64_t axis = 0; axis < rank(); ++axis) {
      if ((axis < first_ || axis > last_) && index_.size(axis) != shape_[axis]) return false;
    }
    return static_cast<bool>(rows_);
  }

  Expr addedRows(Expr updates) const {
    const Shape merged(shape_.begin() + first_, shape_.begin() + last_ + 1);
    return unflatten(scatterAdd(updates, first_, rows_, numel(merged)), first_, merged);
  }

  Shape shape_;
  int64_t axis_;
  /// The axes along which the index varies. `rows_` has positions in them, flattened.
  int64_t first_, last_;
  Expr index_, rows_;
};

/// The gradient of each factor is the product of the others, which a zero must not spoil.
Expr scatterProduct(Expr x, int64_t axis, Expr index, Expr updates) {
  const Expr product = scatterElements(x, axis, index, updates, Combine::Multiply);
  return withGradient(product, {x, index, updates}, [axis](const Exprs& in, Expr result, Expr g) {
    const Expr self = in[0], at = in[1], factors = in[2];
    const Places places(self.shape(), axis, at);
    const Expr zero = eq(factors, 0);
    const Expr zeroCounts = places.add(zerosLike(self), cast(zero, self.dtype()));
    const Expr onlyZero = zero & eq(places.read(zeroCounts), 1);
    const Expr withoutIt = scatterProduct(self, axis, at, where(onlyZero, 1, factors));
    return Exprs{g * scatterProduct(fullLike(self, 1), axis, at, factors), Expr(),
                 where(onlyZero, places.read(g * withoutIt),
                       places.read(g * result) / where(zero, 1, factors))};
  });
}

/// What no value of this dtype lies below, or above.
Expr extreme(DType dtype, bool lowest) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (isFloating(dtype)) return scalar(lowest ? -kInfinity : kInfinity, dtype);
  if (dtype == DType::UInt8) return integerScalar(lowest ? 0 : 255, dtype);
  const int64_t highest = std::numeric_limits<int64_t>::max() >> (64 - 8 * byteSize(dtype));
  return integerScalar(lowest ? -highest - 1 : highest, dtype);
}

/// Ties share the gradient. PyTorch counts x among them even where it is not included.
Expr scatterExtreme(Expr x, int64_t axis, Expr index, Expr updates, bool largest, bool withSelf) {
  const Expr start =
      withSelf ? x : where(Places(x.shape(), axis, index).picked(), extreme(x.dtype(), largest), x);
  const Expr best =
      scatterElements(start, axis, index, updates, largest ? Combine::Max : Combine::Min);
  if (!isFloating(x.dtype())) return best;
  return withGradient(best, {x, index, updates}, [=](const Exprs& in, Expr result, Expr g) {
    const Places places(result.shape(), axis, in[1]);
    const Expr selfWins = cast(eq(in[0], result), g.dtype());
    const Expr updateWins = cast(eq(in[2], places.read(result)), g.dtype());
    const Expr share = g / places.add(selfWins, updateWins);
    const Expr toSelf = selfWins * share;
    return Exprs{withSelf ? toSelf : masked(toSelf, ~places.picked()), Expr(),
                 updateWins * places.read(share)};
  });
}

/// `updates` has the shape of the index. An empty `reduce` replaces.
Expr scatterReduce(Expr x, int64_t axis, Expr index, Expr updates, const std::string& reduce,
                   bool withSelf) {
  const Places places(x.shape(), axis, index);
  if (reduce.empty()) return places.replace(x, updates);
  if (isComplex(x.dtype()) && reduce != "sum" && reduce != "add") refuseComplex();
  if (x.dtype() == DType::Bool) {
    const auto wide = [](Expr y) { return cast(y, DType::Int64); };
    return ne(scatterReduce(wide(x), axis, index, wide(updates), reduce, withSelf), 0);
  }
  if (reduce == "amax" || reduce == "max" || reduce == "amin" || reduce == "min") {
    return scatterExtreme(x, axis, index, updates, reduce.ends_with("max"), withSelf);
  }
  if (reduce == "prod" || reduce == "multiply") {
    return scatterProduct(withSelf ? x : where(places.picked(), 1, x), axis, index, updates);
  }
  const bool keepsSelf = withSelf || x.number() == 0.0;
  const Expr total = places.add(keepsSelf ? x : masked(x, ~places.picked()), updates);
  if (reduce == "sum" || reduce == "add") return total;
  if (reduce != "mean") refuse("there is no reduction '" + reduce + "'");
  const Expr counts = places.counts(x.dtype());
  const Expr divisor = withSelf ? counts + 1 : maximum(counts, 1);
  return isFloating(x.dtype()) ? total / divisor : floorDivide(total, divisor);
}

Expr scatterRule(const Call& c, const std::string& reduce) {
  const Expr x = atLeastVector(c["self"]), index = atLeastVector(c["index"]);
  // An empty index may have any rank.
  if (numel(index.shape()) == 0) return c["self"];
  const Expr updates = c.has("value")
                           ? full(index.shape(), c["value"], x.dtype())
                           : cropped(atLeastVector(c["src"]), index.shape(), 0, index.rank());
  const bool withSelf = c.integer("include_self", 1) != 0;
  const int64_t axis = axisOf(c, "dim", x);
  return reshape(scatterReduce(x, axis, within(index, x.size(axis), Negative::Fails), updates,
                               reduce, withSelf),
                 c["self"].shape());
}

Expr takeAlong(const Call& c) {
  if (!c.has("dim")) {
    const Expr x = flatten(c["self"]);
    return gather(x, 0, within(flatten(c["indices"]), x.size(0), Negative::Fails));
  }
  const Expr x = c["self"], index = c["indices"];
  const int64_t axis = axisOf(c, "dim", x);
  const Shape others =
      broadcastShapes(withSize(x.shape(), axis, 1), withSize(index.shape(), axis, 1));
  const Expr whole = expand(x, withSize(others, axis, x.size(axis)));
  const Expr positions =
      expand(wrapPosition(within(index, x.size(axis), Negative::Wraps), x.size(axis)),
             withSize(others, axis, index.size(axis)));
  return Places(whole.shape(), axis, positions).read(whole);
}

}  // namespace

void addScatter(OpTable& ops) {
  ops.add("gather", [](const Call& c) {
    const Expr x = atLeastVector(c["self"]), index = atLeastVector(c["index"]);
    if (x.rank() != index.rank()) return reshape(slice(flatten(x), 0, 0, 0), index.shape());
    const int64_t axis = axisOf(c, "dim", x);
    const Places places(x.shape(), axis, within(index, x.size(axis), Negative::Fails));
    return reshape(places.read(x), c["index"].shape());
  });
  ops.add("take_along_dim", takeAlong);
  ops.add({"scatter", "scatter_reduce"},
          [](const Call& c) { return scatterRule(c, c.text("reduce")); });
  ops.add("scatter_add", [](const Call& c) { return scatterRule(c, "sum"); });
  ops.add("index_reduce", [](const Call& c) {
    const Expr x = atLeastVector(c["self"]), source = atLeastVector(c["source"]);
    const int64_t axis = axisOf(c, "dim", x);
    const Expr rows = within(flatten(c["index"]), x.size(axis), Negative::Fails);
    const Expr index = expand(alongAxis(rows, axis, x.rank()), source.shape());
    return reshape(scatterReduce(x, axis, index, source, c.text("reduce"), c.flag("include_self")),
                   c["self"].shape());
  });
}

}  // namespace oge
