// The primitives that change a tensor's shape, and keep or repeat all of its elements.

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Exprs withSizes(Expr x, const Shape& shape) {
  Exprs inputs{x};
  for (const Expr size : shape) inputs.push_back(cast(size, DType::Int64));
  return inputs;
}

Types inferGivenShape(const Node& n) { return {{n[0].dtype(), n.inputsFrom(1)}}; }

Exprs foldGivenShape(const Node& n) {
  const Shape shape = n.inputsFrom(1);
  if (shape == n[0].shape()) return {n[0]};
  const Expr value = repeatedScalar(n[0]);
  return value && value != n[0] ? Exprs{expand(value, shape)} : Exprs{};
}

Exprs foldReshape(const Node& n) {
  if (n[0].rank() == 0 && n[0].number()) return {expand(n[0], n.inputsFrom(1))};
  // A size that went into a vector of one element, and comes out again, is still that size.
  if (n.inputs.size() == 1 && n[0].is(prim::reshape) && isSizeLike(n[0].node()[0])) {
    return {n[0].node()[0]};
  }
  return foldGivenShape(n);
}

Shape permuted(const Node& n) {
  Shape shape;
  for (const int64_t axis : n.integers("order")) shape.push_back(n[0].size(axis));
  return shape;
}

Exprs foldPermute(const Node& n) {
  const Ints& order = n.integers("order");
  if (std::is_sorted(order.begin(), order.end())) return {n[0]};
  const Expr value = repeatedScalar(n[0]);
  return value ? Exprs{expand(value, permuted(n))} : Exprs{};
}

Expr permuteGradient(const Node& n, size_t, Expr g) {
  const Ints& order = n.integers("order");
  Ints inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return permute(g, inverse);
}

Exprs batchPermute(const Batch& b) {
  Ints order{0};
  for (const int64_t axis : b.node.integers("order")) order.push_back(axis + 1);
  return {permute(b[0], order)};
}

Exprs batchExpand(const Batch& b) {
  const Shape shape = b.all(b.sharedFrom(1));
  return {expand(b.aligned(0, b.node.result().rank()), shape)};
}

}  // namespace

const Primitive prim::reshape = {
    .name = "reshape",
    .infer = inferGivenShape,
    .fold = foldReshape,
    .gradient = [](const Node& n, size_t, Expr g) { return oge::reshape(g, n[0].shape()); },
    .batch = [](const Batch& b) -> Exprs { return {oge::reshape(b[0], b.all(b.sharedFrom(1)))}; },
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::reshape", {n[0], n.inputsFrom(1)});
        },
    .takesComplex = true,
};

const Primitive prim::expand = {
    .name = "expand",
    .repeats = true,
    .infer = inferGivenShape,
    .fold = foldGivenShape,
    .gradient = [](const Node& n, size_t, Expr g) { return sumTo(g, n[0].shape()); },
    .batch = batchExpand,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::expand", {n[0], n.inputsFrom(1)});
        },
    .takesComplex = true,
};

const Primitive prim::permute = {
    .name = "permute",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), permuted(n)}};
    },
    .fold = foldPermute,
    .gradient = permuteGradient,
    .batch = batchPermute,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::permute", {n[0], n.integers("order")});
        },
    .takesComplex = true,
};

Expr reshape(Expr x, const Shape& shape) {
  if (shape == x.shape()) return x.asWeak(false);
  return emit(prim::reshape, withSizes(x, shape)).asWeak(false);
}

Expr expand(Expr x, const Shape& shape) {
  if (shape == x.shape()) return x.asWeak(false);
  expect(x.shape().size() <= shape.size(), "a tensor cannot be expanded to a lower rank");
  return emit(prim::expand, withSizes(x, shape)).asWeak(false);
}

Expr permute(Expr x, const Ints& order) {
  expect(order.size() == x.shape().size(), "a permutation must name every axis");
  Ints axes = order;
  for (int64_t& axis : axes) axis = wrapAxis(axis, x.rank());
  return emit(prim::permute, {x}, {{"order", axes}});
}

Expr transpose(Expr x, int64_t a, int64_t b) {
  if (x.rank() == 0) return x;
  Ints order = allAxes(x);
  std::swap(order[wrapAxis(a, x.rank())], order[wrapAxis(b, x.rank())]);
  return permute(x, order);
}

Expr moveAxis(Expr x, int64_t from, int64_t to) {
  if (x.rank() == 0) return x;
  Ints order = allAxes(x);
  from = wrapAxis(from, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + wrapAxis(to, x.rank()), from);
  return permute(x, order);
}

Expr unsqueeze(Expr x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + wrapAxis(axis, x.rank() + 1), Expr(1));
  return reshape(x, shape);
}

Expr squeeze(Expr x, int64_t axis) { return x.rank() == 0 ? x : unflatten(x, axis, {}); }

Expr flatten(Expr x, int64_t first, int64_t last) {
  if (x.rank() == 0) return unsqueeze(x, 0);
  const Shape& old = x.shape();
  const auto begin = old.begin() + wrapAxis(first, x.rank());
  const auto end = old.begin() + wrapAxis(last, x.rank()) + 1;
  expect(begin < end, "the axes to flatten are out of order");
  Shape shape(old.begin(), begin);
  shape.push_back(numel(Shape(begin, end)));
  shape.insert(shape.end(), end, old.end());
  return reshape(x, shape);
}

Expr unflatten(Expr x, int64_t axis, const Shape& sizes) {
  if (x.rank() == 0) return reshape(x, sizes);
  Shape shape = x.shape();
  const auto place = shape.erase(shape.begin() + wrapAxis(axis, x.rank()));
  shape.insert(place, sizes.begin(), sizes.end());
  return reshape(x, shape);
}

Expr alongAxis(Expr vector, int64_t axis, int64_t rank) {
  if (rank == 0) return reshape(vector, {});
  return reshape(vector, withSize(Shape(rank, Expr(1)), axis, vector.size(0)));
}

Expr full(const Shape& shape, Expr value, DType dtype) { return expand(cast(value, dtype), shape); }

Shape withSize(Shape shape, int64_t axis, Expr size) {
  shape.at(wrapAxis(axis, static_cast<int64_t>(shape.size()))) = size;
  return shape;
}

}  // namespace oge
