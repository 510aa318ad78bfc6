// The primitives that cut, join and reverse along one axis.

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Shape sliced(const Node& n) { return withSize(n[0].shape(), n.integer("axis"), n[2]); }

Exprs foldSlice(const Node& n) {
  if (sliced(n) == n[0].shape() && isAll(n[1], 0)) return {n[0]};
  if (const Expr value = repeatedScalar(n[0])) return {expand(value, sliced(n))};
  return {};
}

Types inferConcat(const Node& n) {
  const int64_t axis = n.integer("axis");
  Shape shape = n[0].shape();
  Expr total = 0;
  for (const Expr part : n.inputs) {
    expect(part.shape().size() == shape.size(), "the tensors to join must have one rank");
    total = total + part.size(axis);
    for (size_t i = 0; i < shape.size(); ++i) {
      if (part.shape()[i].integer()) shape[i] = part.shape()[i];
    }
  }
  return {{n[0].dtype(), withSize(shape, axis, total)}};
}

Exprs foldConcat(const Node& n) {
  if (n.inputs.size() == 1) return {n[0]};
  const int64_t axis = n.integer("axis");
  const Shape shape = inferConcat(n).front().shape;
  Exprs kept;
  for (const Expr part : n.inputs) {
    if (part.active() || !isAll(part.size(axis), 0)) kept.push_back(part);
  }
  if (kept.empty()) return {zeros(shape, n[0].dtype())};
  if (kept.size() < n.inputs.size()) return {reshape(concat(kept, axis), shape)};
  const Expr value = repeatedScalar(n[0]);
  const auto repeatsIt = [&](Expr part) { return repeatedScalar(part) == value; };
  if (value && std::all_of(kept.begin(), kept.end(), repeatsIt)) return {expand(value, shape)};
  return {};
}

Exprs concatPullback(const Node& n, const Exprs& g, const std::vector<bool>& wanted) {
  const int64_t axis = n.integer("axis");
  Exprs parts(n.inputs.size());
  Expr start = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (wanted[i]) parts[i] = reshape(slice(g[0], axis, start, n[i].size(axis)), n[i].shape());
    start = start + n[i].size(axis);
  }
  return parts;
}

Shape padded(const Node& n) {
  const int64_t axis = n.integer("axis");
  return withSize(n[0].shape(), axis, n[1] + n[0].size(axis) + n[2]);
}

Exprs foldPad(const Node& n) {
  if (isAll(n[1], 0) && isAll(n[2], 0) && !n[3].active()) return {n[0]};
  if (repeatedScalar(n[0]) == n[3]) return {expand(n[3], padded(n))};
  return {};
}

Expr padGradient(const Node& n, size_t i, Expr g) {
  const int64_t axis = n.integer("axis");
  const Expr length = n[0].size(axis);
  if (i == 0) return slice(g, axis, n[1], length);
  return sum(slice(g, axis, 0, n[1]), allAxes(g)) +
         sum(slice(g, axis, n[1] + length, n[2]), allAxes(g));
}

Exprs padByJoining(const Node& n) {
  const int64_t axis = n.integer("axis");
  const auto margin = [&](Expr size) { return expand(n[3], withSize(n[0].shape(), axis, size)); };
  return {concat({margin(n[1]), n[0], margin(n[2])}, axis)};
}

/// x: (samples, ...); positions: (samples, length).
Expr readEach(Expr x, int64_t axis, Expr positions) {
  Shape shape(x.shape().size(), Expr(1));
  shape[0] = positions.size(0);
  shape[axis] = positions.size(1);
  return gatherElements(x, axis,
                        expand(reshape(positions, shape), withSize(x.shape(), axis, shape[axis])));
}

Exprs batchSlice(const Batch& b) {
  if (b.onlyFirst()) return batchAlongAxes(b);
  const Expr offsets = iota(b.shared(2)) * b.node.integer("step");
  const Expr positions = b.aligned(1, 1) + offsets;
  if (b.mapped[0]) return {readEach(b[0], b.axis(), positions)};
  return {moveAxis(gather(b[0], b.axis() - 1, positions), b.axis() - 1, 0)};
}

Exprs batchPad(const Batch& b) {
  if (b.onlyFirst()) return batchAlongAxes(b);
  const Expr x = b.whole(0);
  const Expr length = x.size(b.axis());
  const Expr fill = expand(b.aligned(3, x.rank() - 1), withSize(x.shape(), b.axis(), 1));
  const Expr from = iota(b.resultSize(b.axis() - 1)) - unsqueeze(b.whole(1), 1);
  const Expr positions = where((from >= 0) & (from < length), from, length);
  return {readEach(concat({x, fill}, b.axis()), b.axis(), positions)};
}

}  // namespace

const Primitive prim::slice = {
    .name = "slice",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), sliced(n)}};
    },
    .fold = foldSlice,
    .gradient =
        [](const Node& n, size_t, Expr g) {
          const int64_t axis = n.integer("axis");
          return embedSlice(g, axis, n[0].size(axis), n[1], n.integer("step"));
        },
    .batch = batchSlice,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::slice.Tensor",
                          {n[0], n.integer("axis"), n[1], endOf(n), n.integer("step")});
        },
    .takesComplex = true,
};

const Primitive prim::flip = {
    .name = "flip",
    .infer = inferSame,
    .fold = [](const Node& n) -> Exprs {
      const bool same = n[0].number() || provablyAtLeast(1, n[0].size(n.integer("axis")));
      return same ? Exprs{n[0]} : Exprs{};
    },
    .gradient = [](const Node& n, size_t, Expr g) { return oge::flip(g, n.integer("axis")); },
    .batch = batchAlongAxes,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::flip", {n[0], Ints{n.integer("axis")}});
        },
    .takesComplex = true,
};

const Primitive prim::concat = {
    .name = "concat",
    .infer = inferConcat,
    .fold = foldConcat,
    .pullback = concatPullback,
    .batch = batchAllOperands,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::cat", {n.inputs, n.integer("axis")});
        },
    .takesComplex = true,
};

const Primitive prim::pad = {
    .name = "pad",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), padded(n)}};
    },
    .fold = foldPad,
    .gradient = padGradient,
    .batch = batchPad,
    .expand = padByJoining,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          // ATen counts the axes from the last.
          Exprs amounts(2 * (n[0].rank() - 1 - n.integer("axis")), Expr(0));
          amounts.insert(amounts.end(), {n[1], n[2]});
          return out.call("aten::constant_pad_nd", {n[0], amounts, n[3]});
        },
    .takesComplex = true,
};

const Primitive prim::iota = {
    .name = "iota",
    .infer = [](const Node& n) -> Types {
      return {{DType::Int64, {n[0]}}};
    },
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::arange", {n[0], DType::Int64});
        },
};

Expr endOf(const Node& slice) {
  const Expr end = slice[1] + slice[2] * slice.integer("step");
  return end == slice[0].size(slice.integer("axis")) ? Expr(kToTheEnd) : end;
}

Expr slice(Expr x, int64_t axis, Expr start, Expr length, int64_t step) {
  expect(step > 0, "the step of a slice must be positive");
  return emit(prim::slice, {x, cast(start, DType::Int64), cast(length, DType::Int64)},
              {{"axis", wrapAxis(axis, x.rank())}, {"step", isAll(length, 1) ? 1 : step}});
}

Expr flip(Expr x, int64_t axis) {
  return x.rank() == 0 ? x : emit(prim::flip, {x}, {{"axis", wrapAxis(axis, x.rank())}});
}

Expr concat(const Exprs& parts, int64_t axis) {
  expect(!parts.empty(), "there must be a tensor to join");
  const DType dtype = resultType(parts);
  Exprs inputs = parts;
  for (Expr& part : inputs) part = cast(part, dtype);
  return emit(prim::concat, std::move(inputs), {{"axis", wrapAxis(axis, parts[0].rank())}});
}

Expr pad(Expr x, int64_t axis, Expr before, Expr after, Expr fill) {
  return emit(prim::pad,
              {x, cast(before, DType::Int64), cast(after, DType::Int64), cast(fill, x.dtype())},
              {{"axis", wrapAxis(axis, x.rank())}});
}

Expr iota(Expr count) { return emit(prim::iota, {cast(count, DType::Int64)}); }

Expr select(Expr x, int64_t axis, Expr position) {
  return squeeze(slice(x, axis, position, 1), axis);
}

Expr stack(const Exprs& parts, int64_t axis) {
  Exprs raised = parts;
  for (Expr& part : raised) part = unsqueeze(part, axis);
  return concat(raised, axis);
}

Expr replaceSlice(Expr x, Expr part, int64_t axis, Expr start, int64_t step) {
  const Expr length = part.size(axis);
  part = expand(cast(part, x.dtype()), withSize(x.shape(), axis, length));
  // Under vmap, the pieces around a part would have another length in each sample.
  const bool mapped = !start.value()->levels.empty();
  if (mapped || (step > 1 && !isAll(length, 1)))
    return scatter(x, axis, start + iota(length) * step, part);
  const Expr end = start + length;
  return concat({slice(x, axis, 0, start), part, slice(x, axis, end, x.size(axis) - end)}, axis);
}

Expr embedSlice(Expr part, int64_t axis, Expr size, Expr start, int64_t step) {
  axis = wrapAxis(axis, part.rank());
  if (step == 1) return pad(part, axis, start, size - start - part.size(axis));
  // Zeros follow each element. Those after the last may reach beyond the end.
  const Expr spaced =
      flatten(pad(unsqueeze(part, axis + 1), axis + 1, 0, step - 1), axis, axis + 1);
  return slice(pad(spaced, axis, start, maximum(size - start - spaced.size(axis), 0)), axis, 0,
               size);
}

}  // namespace oge
