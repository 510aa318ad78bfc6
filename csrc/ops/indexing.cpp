// Indexing by tensors and masks, as in x[i, :, j] and x[mask] = y, and its relatives.
#include <algorithm>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

bool isMask(Expr index) { return index.dtype() == DType::Bool || index.dtype() == DType::UInt8; }

/// Advanced indexing, brought down to one index along one axis of a rearranged tensor.
class Selection {
 public:
  /// `indices` has an undefined entry for each axis that is taken whole.
  Selection(Expr x, const Exprs& indices) : shape_(x.shape()) {
    Ints axes;
    Exprs positions;
    std::vector<bool> mayBeNegative;
    for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
      const Expr index = indices[axis];
      if (!index) continue;
      // The axes that a mask covers are merged, so that each entry stands for one axis.
      if (isMask(index)) {
        x = index.rank() == 0 ? unsqueeze(x, axis) : flatten(x, axis, axis + index.rank() - 1);
      }
      axes.push_back(axis);
      positions.push_back(isMask(index) ? nonzero(flatten(index))
                                        : within(index, x.size(axis), Negative::Wraps));
      mayBeNegative.push_back(!isMask(index));
    }
    expect(!axes.empty(), "indexing needs at least one index");
    for (size_t i = 0; i < axes.size(); ++i) {
      const Expr size = x.size(axes[i]);
      const bool wrap = mayBeNegative[i] && axes.size() > 1;
      const Expr position = wrap ? wrapPosition(positions[i], size) : positions[i];
      index_ = index_ ? index_ * size + position : position;
    }

    // Indexed axes that are not neighbours go first, as in NumPy.
    order_ = allAxes(x);
    if (axes.back() - axes.front() + 1 == std::ssize(axes)) {
      axis_ = axes.front();
    } else {
      std::stable_partition(order_.begin(), order_.end(), [&](int64_t axis) {
        return std::binary_search(axes.begin(), axes.end(), axis);
      });
    }
    permuted_ = permute(x, order_);
    rows_ = flatten(permuted_, axis_, axis_ + std::ssize(axes) - 1);
  }

  Expr read() const { return gather(rows_, axis_, index_); }

  Expr write(Expr values, bool accumulate) const {
    const Expr old = read();
    values = expand(withRank(cast(values, old.dtype()), old.rank()), old.shape());
    if (!accumulate) return restored(scatter(rows_, axis_, index_, values));
    const DType dtype = old.dtype() == DType::Bool ? DType::Int64 : old.dtype();
    const Expr added = scatterAdd(cast(values, dtype), axis_, index_, rows_.size(axis_));
    return restored(cast(rows_ + added, old.dtype()));
  }

 private:
  Expr restored(Expr rows) const {
    Ints inverse(order_.size());
    for (int64_t axis = 0; axis < std::ssize(order_); ++axis) inverse[order_[axis]] = axis;
    return reshape(permute(reshape(rows, permuted_.shape()), inverse), shape_);
  }

  Shape shape_;
  Ints order_;
  int64_t axis_ = 0;
  Expr permuted_, rows_, index_;
};

/// x[..., mask] = values, where all selected places get the same: then no positions are needed.
Expr putWhereMasked(Expr x, const Exprs& indices, Expr values) {
  const auto given = [](Expr index) { return static_cast<bool>(index); };
  if (std::count_if(indices.begin(), indices.end(), given) != 1) return {};
  const auto found = std::find_if(indices.begin(), indices.end(), given);
  if (!isMask(*found)) return {};
  const int64_t trailing = x.rank() - (found - indices.begin()) - found->rank();
  if (numel(values.shape()) == 1) values = withRank(values, 0);
  if (values.rank() > trailing) return {};
  Shape shape = found->shape();
  shape.insert(shape.end(), trailing, Expr(1));
  const Expr mask = reshape(cast(*found, DType::Bool), shape);
  return reshape(where(mask, cast(values, x.dtype()), x), x.shape());
}

Expr indexPut(const Call& c) {
  const Expr x = c["self"];
  const Exprs indices = c.list("indices");
  if (!c.flag("accumulate")) {
    if (const Expr direct = putWhereMasked(x, indices, c["values"])) return direct;
  }
  return Selection(x, indices).write(c["values"], c.flag("accumulate"));
}

/// Indices that are brought within their axes, for the masked forms, which allow any.
Exprs clampedIndices(const Call& c) {
  Exprs indices = c.list("indices");
  for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
    const Expr size = c["self"].size(axis);
    if (indices[axis]) indices[axis] = clamp(indices[axis], -size, size - 1);
  }
  return indices;
}

/// `self` and `mask` broadcast together: the shape, and the flat positions that are selected.
std::pair<Expr, Expr> maskedPositions(const Call& c) {
  const Shape shape = broadcastShapes(c["self"].shape(), c["mask"].shape());
  return {expand(c["self"], shape), nonzero(flatten(expand(c["mask"], shape)))};
}

Expr coordinateRows(Expr positions, const Shape& shape) {
  if (shape.empty()) return zeros({positions.size(0), Expr(0)}, DType::Int64);
  return stack(unravel(positions, shape), 1);
}

Exprs nonzeroCoordinates(const Call& c) {
  const Expr x = atLeastVector(c.at(0));
  return unravel(nonzero(flatten(x)), x.shape());
}

/// A rule for index_add and its kin, which gets vectors in the place of scalars.
Rule alongIndex(Negative negative, Expr (*write)(const Call&, Expr x, int64_t axis, Expr index)) {
  return [=](const Call& c) {
    const Expr x = atLeastVector(c["self"]);
    const int64_t axis = axisOf(c, "dim", x);
    const Expr index = within(flatten(c["index"]), x.size(axis), negative);
    return reshape(write(c, x, axis, index), c["self"].shape());
  };
}

}  // namespace

void addIndexing(OpTable& ops) {
  ops.add({"index", "_unsafe_index"},
          [](const Call& c) { return Selection(c["self"], c.list("indices")).read(); });
  ops.add({"index_put", "_index_put_impl", "_unsafe_index_put"}, indexPut);
  ops.add("_unsafe_masked_index", [](const Call& c) {
    const Expr x = c["self"], fill = cast(c["fill"], x.dtype());
    return where(c["mask"], Selection(x, clampedIndices(c)).read(), fill);
  });
  ops.add("_unsafe_masked_index_put_accumulate", [](const Call& c) {
    return Selection(c["self"], clampedIndices(c)).write(masked(c["values"], c["mask"]), true);
  });

  ops.add("index_select", [](const Call& c) {
    const Expr x = c["self"];
    if (x.rank() == 0) return x;
    const int64_t axis = axisOf(c, "dim", x);
    return gather(x, axis, within(flatten(c["index"]), x.size(axis), Negative::Fails));
  });
  ops.add("index_add",
          alongIndex(Negative::Fails, [](const Call& c, Expr x, int64_t axis, Expr index) {
            const DType dtype = x.dtype() == DType::Bool ? DType::Int64 : x.dtype();
            const Expr source = cast(atLeastVector(c["source"]) * c["alpha"], dtype);
            return cast(x + scatterAdd(source, axis, index, x.size(axis)), x.dtype());
          }));
  ops.add("index_copy",
          alongIndex(Negative::Fails, [](const Call& c, Expr x, int64_t axis, Expr index) {
            return scatter(x, axis, index, atLeastVector(c["source"]));
          }));
  ops.add("index_fill",
          alongIndex(Negative::Wraps, [](const Call& c, Expr x, int64_t axis, Expr index) {
            const Expr hits =
                scatterAdd(full(index.shape(), 1, DType::Int64), 0, index, x.size(axis));
            return where(alongAxis(hits > 0, axis, x.rank()), cast(c["value"], x.dtype()), x);
          }));

  ops.add("take", [](const Call& c) { return Selection(flatten(c["self"]), {c["index"]}).read(); });
  ops.add("put", [](const Call& c) {
    const Selection places(flatten(c["self"]), {flatten(c["index"])});
    return reshape(places.write(flatten(c["source"]), c.flag("accumulate")), c["self"].shape());
  });
  ops.add("masked_select", [](const Call& c) {
    const auto [x, positions] = maskedPositions(c);
    return gather(flatten(x), 0, positions);
  });
  ops.add("masked_scatter", [](const Call& c) {
    const auto [x, positions] = maskedPositions(c);
    const Expr source = flatten(c["source"]), count = positions.size(0);
    const Expr enough = checked(source, count <= source.size(0),
                                "a mask selects more elements than there are values");
    const Expr values = slice(enough, 0, 0, count);
    return reshape(scatter(flatten(x), 0, positions, values), x.shape());
  });

  ops.add({"nonzero", "argwhere"}, [](const Call& c) {
    return coordinateRows(nonzero(flatten(c["self"])), c["self"].shape());
  });
  ops.add("nonzero_numpy", nonzeroCoordinates);
  ops.add("nonzero_static", [](const Call& c) {
    const Expr size = asSize(c["size"]);
    const Expr rows = coordinateRows(nonzero(flatten(c["self"])), c["self"].shape());
    return slice(pad(rows, 0, 0, size, c["fill_value"]), 0, 0, size);
  });

  ops.add("slice_scatter", [](const Call& c) {
    const Expr x = c["self"];
    const int64_t axis = axisOf(c, "dim", x), step = c.integer("step");
    const Expr start = pythonRange(x.size(axis), c["start"], c["end"], step).start;
    return replaceSlice(x, cast(c["src"], x.dtype()), axis, start, step);
  });
  ops.add("select_scatter", [](const Call& c) {
    const Expr x = c["self"];
    const int64_t axis = axisOf(c, "dim", x);
    const Expr position = onePosition(c["index"], x.size(axis));
    return replaceSlice(x, unsqueeze(cast(c["src"], x.dtype()), axis), axis, position);
  });
}

}  // namespace oge
