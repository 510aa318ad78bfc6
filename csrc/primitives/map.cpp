#include "primitives/map.h"

#include <algorithm>

#include "primitives/all.h"
#include "primitives/batching.h"

namespace oge {
namespace {

thread_local Exprs levelsWithSeparateDraws;

Shape prefixed(Expr size, Shape shape) {
  shape.insert(shape.begin(), size);
  return shape;
}

// Another map takes or gives the axis after ours.
Exprs batchEnter(const Batch& b) { return {enterMap(transpose(b[0], 0, 1), b[1])}; }

Exprs batchExit(const Batch& b) {
  const Expr y = emitLike(b.node, b.inputs).front();
  return {b.node.integer("sum") != 0 ? y : transpose(y, 0, 1)};
}

}  // namespace

const Primitive prim::map_level{
    .name = "map_level",
    .unique = true,
    .infer =
        [](const Node&) {
          return Types{{DType::Int64, {}}};
        },
};

const Primitive prim::enter_map{
    .name = "enter_map",
    .infer =
        [](const Node& n) {
          const Shape& shape = n[0].shape();
          expect(!shape.empty(), "a mapped tensor has an axis to map");
          return Types{{n[0].dtype(), Shape(shape.begin() + 1, shape.end())}};
        },
    .gradient = [](const Node& n, size_t, Expr g) { return exitMap(g, n[1]); },
    .levels = [](const Node& n, Ints& levels) { levels.push_back(n[1].node().id); },
    .batch = batchEnter,
    .takesComplex = true,
};

const Primitive prim::exit_map{
    .name = "exit_map",
    .infer =
        [](const Node& n) {
          if (n.integer("sum") != 0) return Types{typeOf(n[0])};
          return Types{{n[0].dtype(), prefixed(sampleCount(n[1]), n[0].shape())}};
        },
    .gradient =
        [](const Node& n, size_t, Expr g) {
          if (n.integer("sum") != 0) g = oge::expand(g, prefixed(sampleCount(n[1]), g.shape()));
          return enterMap(g, n[1]);
        },
    .levels = [](const Node& n, Ints& levels) { std::erase(levels, n[1].node().id); },
    .batch = batchExit,
    .takesComplex = true,
};

Expr mapLevel(Expr size) { return emit(prim::map_level, {size}); }

Expr sampleCount(Expr level) { return level.node()[0]; }

Expr enterMap(Expr x, Expr level) { return emit(prim::enter_map, {x, level}); }

Expr exitMap(Expr x, Expr level) { return emit(prim::exit_map, {x, level}, {{"sum", int64_t{0}}}); }

Expr sumOverMap(Expr x, Expr level) {
  return emit(prim::exit_map, {x, level}, {{"sum", int64_t{1}}});
}

bool variesOver(Expr x, Expr level) {
  return std::ranges::binary_search(x.value()->levels, level.node().id);
}

SeparateDraws::SeparateDraws(Expr level) : level_(level) {
  levelsWithSeparateDraws.push_back(level);
}

SeparateDraws::~SeparateDraws() { std::erase(levelsWithSeparateDraws, level_); }

Expr SeparateDraws::forSample(const Shape& shape, const std::function<Expr(const Shape&)>& draw) {
  Shape whole;
  for (Expr level : levelsWithSeparateDraws) whole.push_back(sampleCount(level));
  whole.insert(whole.end(), shape.begin(), shape.end());
  Expr numbers = draw(whole);
  for (Expr level : levelsWithSeparateDraws) numbers = enterMap(numbers, level);
  return numbers;
}

}  // namespace oge
