// Joining, repeating and reordering.
#include <algorithm>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

Exprs mapped(Exprs tensors, Expr (*change)(Expr)) {
  for (Expr& x : tensors) x = change(x);
  return tensors;
}

Exprs promoted(Exprs tensors) {
  DType dtype = tensors.at(0).dtype();
  for (Expr x : tensors) dtype = promote(dtype, x.dtype());
  for (Expr& x : tensors) x = cast(x, dtype);
  return tensors;
}

/// torch.cat, where an empty vector may stand among tensors of any rank.
Expr join(const Exprs& tensors, int64_t axis) {
  Exprs parts = promoted(tensors);
  if (std::all_of(parts.begin(), parts.end(), [](Expr x) { return x.shape() == Shape{Expr(0)}; })) {
    return parts.front();
  }
  if (std::any_of(parts.begin(), parts.end(), [](Expr x) { return x.rank() > 1; })) {
    std::erase_if(parts, [](Expr x) { return x.rank() == 1; });
  }
  return concat(parts, axis);
}

Expr atLeast2d(Expr x) { return x.rank() < 2 ? withRank(x, 2) : x; }
Expr atLeast3d(Expr x) { return x.rank() < 3 ? unsqueeze(atLeast2d(x), 2) : x; }
Expr asColumn(Expr x) { return x.rank() < 2 ? unsqueeze(atLeastVector(x), 1) : x; }

/// Repeats an axis as a whole, or else each element in its place.
Expr repeatAxis(Expr x, int64_t axis, Expr times, bool whole) {
  if (times == 1) return x;
  const int64_t copies = whole ? axis : axis + 1;
  x = unsqueeze(x, copies);
  return flatten(expand(x, withSize(x.shape(), copies, times)), axis, axis + 1);
}

Expr tile(Expr x, Shape times) {
  if (std::ssize(times) < x.rank()) times.insert(times.begin(), x.rank() - times.size(), Expr(1));
  x = withRank(x, std::ssize(times));
  // Axes of size 1 are left to one last expansion, which gather and scatter can see through.
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(x.size(axis) * times[axis]);
    if (x.size(axis) != 1) x = repeatAxis(x, axis, times[axis], true);
  }
  return expand(x, shape);
}

/// Each position i, counts[i] times over.
Expr repeatedPositions(Expr counts, Expr total) {
  counts = cast(counts, DType::Int64);
  total = asSize(total ? total : sum(counts, {0}));
  const Expr runsEnded = scatterAdd(fullLike(counts, 1), 0, cumsum(counts, 0), total + 1);
  return cumsum(slice(runsEnded, 0, 0, total), 0);
}

Expr repeatInterleave(const Call& c) {
  const Expr repeats = c["repeats"];
  if (!c.has("self")) return cast(repeatedPositions(repeats, c["output_size"]), repeats.dtype());
  const Expr x = c.has("dim") ? atLeastVector(c["self"]) : flatten(c["self"]);
  const int64_t axis = wrapAxis(c.integer("dim", 0), x.rank());
  if (numel(repeats.shape()) == 1) return repeatAxis(x, axis, asSize(repeats), false);
  return gather(x, axis, repeatedPositions(expand(repeats, {x.size(axis)}), c["output_size"]));
}

Expr rollAxis(Expr x, int64_t axis, Expr shift) {
  const Expr size = x.size(axis);
  const Expr moved = asSize(remainder(asSize(shift), largerSize(size, 1)));
  return concat({slice(x, axis, size - moved, moved), slice(x, axis, 0, size - moved)}, axis);
}

Expr roll(const Call& c) {
  Expr x = c["self"];
  const Exprs shifts = c.list("shifts");
  const Ints axes = c.integers("dims");
  if (axes.empty()) return reshape(rollAxis(flatten(x), 0, shifts.at(0)), x.shape());
  for (size_t i = 0; i < axes.size(); ++i) x = rollAxis(x, axes[i], shifts.at(i));
  return x;
}

Expr rollHalfway(const Call& c, bool back) {
  Expr x = c["self"];
  for (int64_t axis : c.has("dim") ? c.integers("dim") : allAxes(x)) {
    x = rollAxis(x, axis, divideSizes(x.size(axis) + (back ? 1 : 0), 2));
  }
  return x;
}

Expr rotate(const Call& c) {
  const Expr x = c["self"];
  const Ints axes = c.integers("dims");
  const int64_t a = axes.at(0), b = axes.at(1), turns = (c.integer("k") % 4 + 4) % 4;
  if (turns == 0) return x;
  if (turns == 2) return flip(flip(x, a), b);
  return transpose(flip(x, turns == 1 ? b : a), a, b);
}

Exprs grids(Exprs vectors) {
  Shape shape;
  for (Expr& x : vectors) {
    x = atLeastVector(x);
    shape.push_back(x.size(0));
  }
  for (int64_t axis = 0; axis < std::ssize(vectors); ++axis) {
    vectors[axis] = expand(alongAxis(vectors[axis], axis, std::ssize(vectors)), shape);
  }
  return vectors;
}

Expr combinations(const Call& c) {
  const Expr x = c["self"];
  const int64_t count = c.integer("r");
  if (count == 0) return slice(x, 0, 0, 0);
  const Exprs picks = grids(Exprs(count, iota(x.size(0))));
  const int64_t gap = c.flag("with_replacement") ? 0 : 1;
  Expr ascending = full(picks[0].shape(), true, DType::Bool);
  for (int64_t i = 1; i < count; ++i) ascending = ascending & (picks[i] >= picks[i - 1] + gap);
  return gather(x, 0, stack(unravel(nonzero(flatten(ascending)), ascending.shape()), 1));
}

Expr blockDiagonal(const Call& c) {
  if (c.list("tensors").empty()) return zeros({Expr(1), Expr(0)}, Builder::current().defaultFloat);
  Exprs blocks = promoted(mapped(c.list("tensors"), atLeast2d));
  Expr width = 0, start = 0;
  for (Expr block : blocks) width = width + block.size(1);
  for (Expr& block : blocks) {
    const Expr end = start + block.size(1);
    block = embedSlice(block, 1, width, start);
    start = end;
  }
  return concat(blocks, 0);
}

void addAtLeast(OpTable& ops, const char* name, Expr (*raise)(Expr)) {
  ops.add(name, [raise](const Call& c) {
    return mapped(c.list(c.has("self") ? "self" : "tensors"), raise);
  });
}

}  // namespace

void addJoining(OpTable& ops) {
  ops.add({"cat", "concat", "concatenate"},
          [](const Call& c) { return join(c.list("tensors"), c.integer("dim")); });
  ops.add({"stack", "_stack"},
          [](const Call& c) { return stack(promoted(c.list("tensors")), c.integer("dim")); });
  ops.add("hstack", [](const Call& c) {
    const Exprs parts = mapped(c.list("tensors"), atLeastVector);
    return join(parts, parts.at(0).rank() == 1 ? 0 : 1);
  });
  ops.add({"vstack", "row_stack"},
          [](const Call& c) { return join(mapped(c.list("tensors"), atLeast2d), 0); });
  ops.add("dstack", [](const Call& c) { return join(mapped(c.list("tensors"), atLeast3d), 2); });
  ops.add("column_stack",
          [](const Call& c) { return join(mapped(c.list("tensors"), asColumn), 1); });
  ops.add("block_diag", blockDiagonal);
  addAtLeast(ops, "atleast_1d", atLeastVector);
  addAtLeast(ops, "atleast_2d", atLeast2d);
  addAtLeast(ops, "atleast_3d", atLeast3d);

  ops.add("repeat", [](const Call& c) { return tile(c["self"], asSizes(c.list("repeats"))); });
  ops.add("tile", [](const Call& c) { return tile(c["self"], asSizes(c.list("dims"))); });
  ops.add("repeat_interleave", repeatInterleave);
  ops.add("meshgrid", [](const Call& c) {
    Exprs vectors = c.list("tensors");
    const bool swapped = c.text("indexing") == "xy" && vectors.size() > 1;
    if (swapped) std::swap(vectors[0], vectors[1]);
    vectors = grids(vectors);
    if (swapped) std::swap(vectors[0], vectors[1]);
    return vectors;
  });
  ops.add("cartesian_prod", [](const Call& c) {
    const Exprs vectors = c.list("tensors");
    return vectors.size() == 1 ? vectors[0] : flatten(stack(grids(vectors), -1), 0, -2);
  });
  ops.add("combinations", combinations);

  ops.add("roll", roll);
  ops.add("fft_fftshift", [](const Call& c) { return rollHalfway(c, false); });
  ops.add("fft_ifftshift", [](const Call& c) { return rollHalfway(c, true); });
  ops.add("flip", [](const Call& c) {
    Expr x = c["self"];
    if (x.rank() == 0) return x;
    for (int64_t axis : c.integers("dims")) x = flip(x, axis);
    return x;
  });
  ops.add("flipud", [](const Call& c) { return flip(c["self"], 0); });
  ops.add("fliplr", [](const Call& c) { return flip(c["self"], 1); });
  ops.add("rot90", rotate);
}

}  // namespace oge
