// Views. A write through one is undone by walking reshape, permute and slice, so they come first.
#include <algorithm>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

/// The sizes, with a -1 replaced by what is left of `total`.
Shape completed(Shape sizes, Expr total) {
  const auto open = std::find(sizes.begin(), sizes.end(), Expr(-1));
  if (open == sizes.end()) return sizes;
  *open = 1;
  *open = divideSizes(total, numel(sizes));
  return sizes;
}

Expr reshapeCompleting(Expr x, const Exprs& sizes) {
  return reshape(x, completed(asSizes(sizes), numel(x.shape())));
}

/// The rank is fixed, so a dynamic size must stay 1, or stay other than 1, or the graph fails.
Expr squeezeAxes(const Call& c) {
  Expr x = c["self"];
  Ints axes = c.has("dim") ? c.integers("dim") : allAxes(x);
  for (int64_t& axis : axes) axis = wrapAxis(axis, x.rank());

  Shape kept;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Expr size = x.size(axis);
    if (std::find(axes.begin(), axes.end(), axis) == axes.end() || provablyDifferent(size, 1)) {
      kept.push_back(size);
    } else if (exampleOf(size) == 1) {
      x = c.assuming(x, eq(size, 1), "squeeze() drops that axis");
    } else {
      x = c.assuming(x, ne(size, 1), "squeeze() keeps that axis");
      kept.push_back(size);
    }
  }
  return reshape(x, kept);
}

Expr expandKeeping(Expr x, const Exprs& sizes) {
  Shape shape = asSizes(sizes);
  const auto rank = static_cast<int64_t>(shape.size());
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] == -1) shape[axis] = x.size(axis - rank);
  }
  return expand(x, shape);
}

Expr swapAxes(Expr x, int64_t a, int64_t b) { return x.rank() < 2 ? x : transpose(x, a, b); }

Expr moveAxes(const Call& c) {
  const Expr x = c["self"];
  if (x.rank() == 0) return x;
  const Ints from = c.integers("source"), to = c.integers("destination");
  Ints order(x.rank(), -1), rest = allAxes(x);
  for (size_t i = 0; i < from.size(); ++i) {
    const int64_t source = wrapAxis(from[i], x.rank());
    order[wrapAxis(to.at(i), x.rank())] = source;
    std::erase(rest, source);
  }
  auto next = rest.begin();
  for (int64_t& source : order) {
    if (source < 0) source = *next++;
  }
  return permute(x, order);
}

Expr pythonSlice(Expr x, int64_t axis, Expr start, Expr end, int64_t step = 1) {
  const Range range = pythonRange(x.size(axis), start, end, step);
  return slice(x, axis, range.start, range.length, step);
}

Expr unfold(const Call& c) {
  const Expr size = asSize(c["size"]), step = asSize(c["step"]);
  if (c["self"].rank() == 0) return slice(atLeastVector(c["self"]), 0, 0, size);
  const Expr x = c["self"];
  const int64_t axis = axisOf(c, "dimension", x);
  const Expr count = divideSizes(x.size(axis) - size, step) + 1;
  const Expr windows = size == step
                           ? unflatten(slice(x, axis, 0, count * size), axis, {count, size})
                           : gather(x, axis, unsqueeze(iota(count) * step, 1) + iota(size));
  return moveAxis(windows, axis + 1, -1);
}

/// The flat positions that as_strided looks at. The graph has no memory, so this needs the word of
/// whoever saw the tensor, in the extra argument `in_order`, that it lies there in order from 0.
Expr stridedPositions(const Call& c) {
  const Shape sizes = asSizes(c.list("size")), strides = asSizes(c.list("stride"));
  if (!c.flag("in_order")) {
    refuse("strides can only be followed in a contiguous tensor", "Call contiguous() first.");
  }
  Expr last = c.has("storage_offset") ? asSize(c["storage_offset"]) : 0;
  Expr positions = last.asWeak(false);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    positions = unsqueeze(positions, -1) + iota(sizes[axis]) * strides.at(axis);
    last = last + (sizes[axis] - 1) * strides.at(axis);
  }
  const Expr inside = (last < numel(c["self"].shape())) | eq(numel(sizes), 0);
  return checked(positions, inside, "as_strided reaches memory outside its tensor");
}

/// The first elements stay, and new ones are zeros. A tensor that shares its memory is not `alone`,
/// and goes on sharing it, so its number of elements must stay.
Expr resized(const Call& c, const Shape& shape) {
  if (!c.flag("in_order") || c.has("memory_format")) {
    refuse("only a contiguous tensor can be resized in the graph", "Call contiguous() first.");
  }
  const Expr x = flatten(c["self"]), count = numel(shape);
  if (!c.flag("alone")) {
    if (exampleOf(count) != exampleOf(x.size(0))) {
      refuse("it changes the size of a tensor whose memory another one shares",
             "Make a new tensor of that size instead.");
    }
    const Expr stays = eq(count, x.size(0));
    return reshape(c.assuming(x, stays, "a tensor that shares its memory keeps its size"), shape);
  }
  const Expr kept = smallerSize(count, x.size(0));
  return reshape(pad(slice(x, 0, 0, kept), 0, 0, count - kept), shape);
}

Exprs splitInto(Expr x, int64_t axis, const Shape& lengths) {
  Exprs parts;
  Expr start = 0;
  for (Expr length : lengths) {
    parts.push_back(slice(x, axis, start, length));
    start = start + length;
  }
  return parts;
}

[[noreturn]] void refuseVaryingCount() {
  refuse("the number of results depends on a dynamic size",
         "Work on the whole axis at once, loop over range() of its size, or keep that axis fixed.");
}

/// `count` parts of this length, of which the last takes what is left.
Exprs splitWithRest(Expr x, int64_t axis, Expr length, int64_t count) {
  Shape lengths(count, length);
  lengths.back() = x.size(axis) - length * (count - 1);
  return splitInto(x, axis, lengths);
}

/// Parts of this length. Unless their number is provable, the graph checks that it is `usual`.
Exprs splitEvery(const Call& c, int64_t axis, Expr length, std::optional<size_t> usual) {
  const Expr x = c["self"];
  const Expr size = x.size(axis);
  if (size == 0) return {x};
  const Expr whole = divideSizes(size, length);
  const Expr count = whole * length == size ? whole : divideSizes(size + length - 1, length);
  if (const auto fixed = count.integer()) return splitWithRest(x, axis, length, *fixed);
  if (!usual || (length.integer() && !c.notes)) refuseVaryingCount();
  const auto parts = static_cast<int64_t>(*usual);
  const Expr holds = (size <= length * parts) & ((size > length * (parts - 1)) | eq(size, 0));
  const std::string reason = "a split gives " + std::to_string(parts) + " parts";
  return splitWithRest(c.assuming(x, holds, reason), axis, length, parts);
}

Exprs chunk(const Call& c) {
  const Expr x = c["self"];
  const int64_t axis = axisOf(c, "dim", x), chunks = c.integer("chunks");
  const Expr size = x.size(axis), even = divideSizes(size, chunks);
  if (even * chunks == size) return splitWithRest(x, axis, even, chunks);
  const Expr length = divideSizes(size + (chunks - 1), chunks);
  return splitEvery(c, axis, length, c.exampleResults.value_or(static_cast<size_t>(chunks)));
}

/// numpy.array_split: by a number of sections, or at a list of positions.
Exprs splitAt(const Call& c, int64_t axis) {
  Expr x = c["self"];
  const Argument& how = c.arguments.at(1).second;
  Exprs cuts;
  if (how.isList) {
    for (const Argument& item : how.items) cuts.push_back(item.value);
  } else if (how.value.rank() == 1) {
    const int64_t count = fixedSize(how.value.size(0), "the number of positions to split at");
    for (int64_t i = 0; i < count; ++i) cuts.push_back(select(how.value, 0, i));
  } else {
    const Expr asked = asSize(how.value);
    if (!asked.integer() && !c.exampleResults) refuseVaryingCount();
    const int64_t sections =
        asked.integer().value_or(static_cast<int64_t>(c.exampleResults.value_or(0)));
    x = c.assuming(x, eq(asked, sections), "a split gives " + std::to_string(sections) + " parts");
    Shape lengths;
    for (int64_t i = sections; i-- > 0;) lengths.push_back(divideSizes(x.size(axis) + i, sections));
    return splitInto(x, axis, lengths);
  }
  cuts.emplace_back();
  Exprs parts;
  Expr start;
  for (Expr end : cuts) {
    parts.push_back(pythonSlice(x, axis, start, end));
    start = end;
  }
  return parts;
}

void addSplits(OpTable& ops) {
  ops.add({"split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"},
          [](const Call& c) {
            const Expr x = c["self"];
            const char* key = c.has("split_size") ? "split_size" : "split_sizes";
            if (c.argument(key).isList) return splitInto(x, c.integer("dim"), asSizes(c.list(key)));
            return splitEvery(c, c.integer("dim"), asSize(c[key]), c.exampleResults);
          });
  ops.add({"chunk", "unsafe_chunk"}, chunk);
  ops.add("unbind", [](const Call& c) {
    Expr x = c["self"];
    const int64_t axis = axisOf(c, "dim", x);
    auto count = x.size(axis).integer();
    if (!count && c.exampleResults) count = static_cast<int64_t>(*c.exampleResults);
    if (!count) refuseVaryingCount();
    x = c.assuming(x, eq(x.size(axis), *count), "there are " + std::to_string(*count) + " slices");
    Exprs parts;
    for (int64_t i = 0; i < *count; ++i) parts.push_back(select(x, axis, i));
    return parts;
  });

  ops.add("tensor_split", [](const Call& c) { return splitAt(c, c.integer("dim")); });
  ops.add("vsplit", [](const Call& c) { return splitAt(c, 0); });
  ops.add("hsplit", [](const Call& c) { return splitAt(c, c["self"].rank() == 1 ? 0 : 1); });
  ops.add("dsplit", [](const Call& c) { return splitAt(c, 2); });
}

void addShuffles(OpTable& ops) {
  // Each regroups the last three axes: split them, put them in this order, and merge them.
  static constexpr auto kRegroup = [](Expr x, const Shape& split, const Ints& order, Shape merged) {
    const Shape batch = sizesOf(x, 0, x.rank() - 3);
    Shape parts = split;
    parts.insert(parts.begin(), numel(batch));
    merged.insert(merged.begin(), batch.begin(), batch.end());
    return reshape(permute(reshape(x, parts), order), merged);
  };
  ops.add("pixel_shuffle", [](const Call& c) {
    const Expr x = c["self"], r = asSize(c["upscale_factor"]);
    const Expr channels = divideSizes(x.size(-3), r * r), h = x.size(-2), w = x.size(-1);
    return kRegroup(x, {channels, r, r, h, w}, {0, 1, 4, 2, 5, 3}, {channels, h * r, w * r});
  });
  ops.add("pixel_unshuffle", [](const Call& c) {
    const Expr x = c["self"], r = asSize(c["downscale_factor"]);
    const Expr h = divideSizes(x.size(-2), r), w = divideSizes(x.size(-1), r);
    return kRegroup(x, {x.size(-3), h, r, w, r}, {0, 1, 3, 5, 2, 4}, {x.size(-3) * r * r, h, w});
  });
  ops.add({"channel_shuffle", "native_channel_shuffle"}, [](const Call& c) {
    const Expr x = c["self"], groups = asSize(c["groups"]);
    const Expr grouped = unflatten(x, 1, {groups, divideSizes(x.size(1), groups)});
    return reshape(transpose(grouped, 1, 2), x.shape());
  });
}

}  // namespace

void addViews(OpTable& ops) {
  ops.add({"view", "_unsafe_view", "_reshape_alias"},
          [](const Call& c) { return reshapeCompleting(c["self"], c.list("size")); });
  ops.add("view.dtype", [](const Call& c) {
    const Expr x = c["self"];
    const DType dtype = c.dtype("dtype", x.dtype());
    if (dtype == x.dtype()) return x;
    if (partOf(dtype) != partOf(x.dtype())) refuse("it reads the bits of another dtype");
    // As in PyTorch, no gradient passes.
    if (!isComplex(dtype)) return flatten(asPairs(stopGradient(x)), -2, -1);
    return fromPairs(unflatten(stopGradient(x), -1, {divideSizes(x.size(-1), 2), 2}));
  });
  ops.add("reshape", [](const Call& c) { return reshapeCompleting(c["self"], c.list("shape")); });
  ops.add({"view_as", "reshape_as"},
          [](const Call& c) { return reshape(c["self"], c["other"].shape()); });
  ops.add({"flatten", "ravel"}, [](const Call& c) {
    return flatten(c["self"], c.integer("start_dim", 0), c.integer("end_dim", -1));
  });
  ops.add("unflatten", [](const Call& c) {
    const Expr x = c["self"];
    const int64_t axis = axisOf(c, "dim", x);
    return unflatten(x, axis, completed(asSizes(c.list("sizes")), x.size(axis)));
  });
  ops.add("squeeze", squeezeAxes);
  ops.add("unsqueeze", [](const Call& c) { return unsqueeze(c["self"], c.integer("dim")); });

  ops.add("permute", [](const Call& c) {
    Ints order = c.integers("dims");
    for (int64_t& axis : order) axis = wrapAxis(axis, c["self"].rank());
    return permute(c["self"], order);
  });
  ops.add({"transpose", "swapdims"},
          [](const Call& c) { return swapAxes(c["self"], c.integer("dim0"), c.integer("dim1")); });
  ops.add("swapaxes", [](const Call& c) {
    return swapAxes(c["self"], c.integer("axis0"), c.integer("axis1"));
  });
  ops.add({"t", "mT"}, [](const Call& c) { return swapAxes(c["self"], -2, -1); });
  ops.add({"mH", "matrix_H", "adjoint"},
          [](const Call& c) { return conj(swapAxes(c["self"], -2, -1)); });
  ops.add("numpy_T", [](const Call& c) {
    const Ints axes = allAxes(c["self"]);
    return permute(c["self"], Ints(axes.rbegin(), axes.rend()));
  });
  ops.add({"movedim", "moveaxis"}, moveAxes);

  ops.add({"expand", "broadcast_to"},
          [](const Call& c) { return expandKeeping(c["self"], c.list("size")); });
  ops.add("expand_as", [](const Call& c) { return expand(c["self"], c["other"].shape()); });
  ops.add("broadcast_tensors", [](const Call& c) {
    Exprs tensors = c.list("tensors");
    Shape shape;
    for (Expr x : tensors) shape = broadcastShapes(shape, x.shape());
    for (Expr& x : tensors) x = expand(x, shape);
    return tensors;
  });

  ops.add("slice", [](const Call& c) {
    const int64_t axis = c.integer("dim");
    const Expr step = asSize(c["step"]);
    const Expr x = pythonSlice(c["self"], axis, c["start"], c["end"], step.integer().value_or(1));
    if (step.integer()) return x;
    const Expr valid = checked(step, step > 0, "the step of a slice is not positive");
    return gather(x, axis, iota(divideSizes(x.size(axis) + valid - 1, valid)) * valid);
  });
  ops.add("select", [](const Call& c) {
    const Expr x = c["self"];
    const int64_t axis = axisOf(c, "dim", x);
    return select(x, axis, onePosition(c["index"], x.size(axis)));
  });
  ops.add("narrow", [](const Call& c) {
    const Expr x = c["self"];
    const int64_t axis = axisOf(c, "dim", x);
    const Expr size = x.size(axis), length = asSize(c["length"]);
    const Expr start = wrapPosition(asSize(c["start"]), size);
    const Expr holds = (start >= 0) & (length >= 0) & (start + length <= size);
    return slice(x, axis, checked(start, holds, "narrow() reaches past the end"), length);
  });
  ops.add("unfold", unfold);
  ops.add("resize_", [](const Call& c) { return resized(c, asSizes(c.list("size"))); });
  ops.add("resize_as_", [](const Call& c) { return resized(c, c["the_template"].shape()); });
  ops.add("as_strided",
          [](const Call& c) { return gather(flatten(c["self"]), 0, stridedPositions(c)); });
  ops.add("as_strided_scatter", [](const Call& c) {
    const Expr x = c["self"];
    return reshape(scatter(flatten(x), 0, stridedPositions(c), c["src"]), x.shape());
  });

  addSplits(ops);
  addShuffles(ops);
}

}  // namespace oge
