#include <array>

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// ATen takes no negative index here.
AtenValue wrappedInAten(AtenEmitter& out, Expr index, Expr size) {
  const AtenValue negative = out.call("aten::lt.Scalar", {index, int64_t{0}})[0];
  const AtenValue shifted = out.call("aten::add.Scalar", {index, size})[0];
  return out.call("aten::where.self", {negative, shifted, index})[0];
}

Shape gatheredShape(Expr x, int64_t axis, Expr index) {
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), index.shape().begin(), index.shape().end());
  return shape;
}

/// The updates with one axis in the place of those of the index.
Expr alongFlatIndex(Expr updates, int64_t axis, Expr index) {
  if (index.rank() == 0) return unsqueeze(updates, axis);
  return flatten(updates, axis, axis + index.rank() - 1);
}

AtenValues gatherInAten(const Node& n, AtenEmitter& out) {
  const int64_t axis = n.integer("axis");
  const AtenValue index = wrappedInAten(out, n[1], n[0].size(axis));
  const AtenValue flat = out.call("aten::flatten.using_ints", {index})[0];
  const AtenValue rows = out.call("aten::index_select", {n[0], axis, flat})[0];
  return out.call("aten::reshape", {rows, n.result().shape()});
}

Expr scatterElementsGradient(const Node& n, size_t i, Expr g) {
  const int64_t axis = n.integer("axis");
  expect(combineOf(n) <= Combine::Add, "this kind of scatter needs a gradient of its own");
  if (i == 2) return reshape(gatherElements(g, axis, n[1]), n[2].shape());
  if (combineOf(n) == Combine::Add) return g;
  return scatterElements(g, axis, n[1], zerosLike(n[2]), Combine::Replace);
}

AtenValues scatterElementsInAten(const Node& n, AtenEmitter& out) {
  const int64_t axis = n.integer("axis");
  const AtenValue index = wrappedInAten(out, n[1], n[0].size(axis));
  if (combineOf(n) == Combine::Replace)
    return out.call("aten::scatter.src", {n[0], axis, index, n[2]});
  constexpr std::array kNames{"", "sum", "prod", "amax", "amin"};
  const std::string reduction = kNames.at(static_cast<size_t>(combineOf(n)));
  return out.call("aten::scatter_reduce.two", {n[0], axis, index, n[2], reduction});
}

// Where each sample of a vmap has both rows and indices of its own, the rows of all samples are
// laid end to end, and each index is moved into its sample's stretch.

/// index: (samples, ...), each within an axis of this size.
Expr intoOwnStretch(Expr index, Expr size) {
  const Expr start = alongAxis(iota(index.size(0)) * size, 0, index.rank());
  return where(index < 0, index + size, index) + start;
}

/// Merges the samples into one of their axes.
Expr endToEnd(Expr x, int64_t axis) { return flatten(moveAxis(x, 0, axis), axis, axis + 1); }

Exprs batchGather(const Batch& b) {
  if (b.onlyFirst()) return {gather(b[0], b.axis(), b[1])};
  const int64_t axis = b.axis() - 1;
  const Expr rows =
      b.mapped[0] ? gather(endToEnd(b[0], axis), axis, intoOwnStretch(b[1], b[0].size(axis + 1)))
                  : gather(b[0], axis, b[1]);
  return {moveAxis(rows, axis, 0)};
}

Exprs batchScatterAdd(const Batch& b) {
  const Expr size = b.shared(2);
  if (b.onlyFirst()) return {scatterAdd(b[0], b.axis(), b[1], size)};
  const int64_t axis = b.axis() - 1;
  const Expr rows = scatterAdd(endToEnd(b.whole(0), axis), axis,
                               flatten(intoOwnStretch(b[1], size)), b.count * size);
  return {moveAxis(unflatten(rows, axis, {b.count, size}), axis, 0)};
}

Exprs batchGatherElements(const Batch& b) {
  if (b.mapped[0]) return batchAllOperands(b);
  const int64_t axis = b.axis() - 1;
  const Expr read = gatherElements(b[0], axis, endToEnd(b[1], axis));
  return {moveAxis(unflatten(read, axis, {b.count, b[1].size(axis + 1)}), axis, 0)};
}

}  // namespace

const Primitive prim::gather = {
    .name = "gather",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), gatheredShape(n[0], n.integer("axis"), n[1])}};
    },
    .gradient =
        [](const Node& n, size_t, Expr g) {
          return scatterAdd(g, n.integer("axis"), n[1], n[0].size(n.integer("axis")));
        },
    .batch = batchGather,
    .aten = gatherInAten,
    .takesComplex = true,
};

const Primitive prim::scatter_add = {
    .name = "scatter_add",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), withSize(n[0].shape(), n.integer("axis"), n[2])}};
    },
    .gradient =
        [](const Node& n, size_t, Expr g) {
          return oge::reshape(oge::gather(g, n.integer("axis"), n[1]), n[0].shape());
        },
    .batch = batchScatterAdd,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          const AtenValue none = out.call("aten::new_zeros", {n[0], n.result().shape()})[0];
          return out.call("aten::index_add",
                          {none, n.integer("axis"), wrappedInAten(out, n[1], n[2]), n[0]});
        },
    .takesComplex = true,
};

const Primitive prim::gather_elements = {
    .name = "gather_elements",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), n[1].shape()}};
    },
    .gradient =
        [](const Node& n, size_t, Expr g) {
          return scatterElements(zerosLike(n[0]), n.integer("axis"), n[1], g, Combine::Add);
        },
    .batch = batchGatherElements,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          const int64_t axis = n.integer("axis");
          return out.call("aten::gather", {n[0], axis, wrappedInAten(out, n[1], n[0].size(axis))});
        },
    .takesComplex = true,
};

const Primitive prim::scatter_elements = {
    .name = "scatter_elements",
    .infer = inferSame,
    .gradient = scatterElementsGradient,
    .batch = batchAllOperands,
    .aten = scatterElementsInAten,
    .takesComplex = true,
};

const Primitive prim::nonzero = {
    .name = "nonzero",
    .infer = [](const Node&) -> Types {
      return {{DType::Int64, {Expr{}}}};
    },
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::flatten.using_ints", {out.call("aten::nonzero", {n[0]})[0]});
        },
};

const Primitive prim::top_indices = {
    .name = "top_indices",
    .infer = [](const Node& n) -> Types {
      return {{DType::Int64, withSize(n[0].shape(), n.integer("axis"), n[1])}};
    },
    .batch = batchAlongAxes,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          const int64_t axis = n.integer("axis");
          const AtenValue order =
              out.call("aten::sort.stable", {n[0], true, axis, n.integer("largest") != 0})[1];
          return out.call("aten::narrow", {order, axis, int64_t{0}, n[1]});
        },
};

Expr gather(Expr x, int64_t axis, Expr index) {
  if (x.rank() == 0) x = unsqueeze(x, 0);
  return emit(prim::gather, {x, cast(index, DType::Int64)}, {{"axis", wrapAxis(axis, x.rank())}});
}

Expr scatterAdd(Expr updates, int64_t axis, Expr index, Expr size) {
  axis = wrapAxis(axis, updates.rank() - index.rank() + 1);
  updates = alongFlatIndex(updates, axis, index);
  index = flatten(cast(index, DType::Int64));
  return emit(prim::scatter_add,
              {reshape(updates, withSize(updates.shape(), axis, index.size(0))), index, size},
              {{"axis", axis}});
}

Expr scatter(Expr x, int64_t axis, Expr index, Expr updates) {
  if (x.rank() == 0) return squeeze(scatter(unsqueeze(x, 0), 0, index, updates), 0);
  axis = wrapAxis(axis, x.rank());
  updates = expand(cast(updates, x.dtype()), gatheredShape(x, axis, index));
  updates = alongFlatIndex(updates, axis, index);
  index = flatten(cast(index, DType::Int64));
  // Only the numbers of the rows are scattered: Gather copies whole rows, and cannot race.
  const Expr size = x.size(axis);
  const Expr source =
      scatterElements(iota(size), 0, index, size + iota(index.size(0)), Combine::Replace);
  const Expr result = gather(concat({x, updates}, axis), axis, source);
  return withGradient(result, {x, index, updates}, [axis](const Exprs& in, Expr, Expr g) -> Exprs {
    return {scatter(g, axis, in[1], 0), {}, gather(g, axis, in[1])};
  });
}

Expr gatherElements(Expr x, int64_t axis, Expr index) {
  if (x.rank() == 0 || index.rank() == 0) {
    return reshape(gatherElements(flatten(x), 0, flatten(index)), index.shape());
  }
  return emit(prim::gather_elements, {x, cast(index, DType::Int64)},
              {{"axis", wrapAxis(axis, x.rank())}});
}

Expr scatterElements(Expr x, int64_t axis, Expr index, Expr updates, Combine combine) {
  if (x.rank() == 0 || index.rank() == 0) {
    return reshape(scatterElements(flatten(x), 0, flatten(index), flatten(updates), combine),
                   x.shape());
  }
  if (isComplex(x.dtype()) && combine > Combine::Add) refuseComplex();
  updates = cast(updates, x.dtype());
  if (updates.rank() == 0) updates = expand(updates, index.shape());
  return emit(prim::scatter_elements, {x, cast(index, DType::Int64), updates},
              {{"axis", wrapAxis(axis, x.rank())}, {"combine", static_cast<int64_t>(combine)}});
}

Expr nonzero(Expr vector) { return emit(prim::nonzero, {flatten(cast(vector, DType::Bool))}); }

Expr topIndices(Expr x, int64_t axis, Expr count, bool largest) {
  if (x.rank() == 0) return integerScalar(0);
  return emit(prim::top_indices, {x, cast(count, DType::Int64)},
              {{"axis", wrapAxis(axis, x.rank())}, {"largest", static_cast<int64_t>(largest)}});
}

}  // namespace oge
