#include "primitives/control.h"

#include <algorithm>

#include "ir/aten_emitter.h"
#include "ir/rewriter.h"
#include "primitives/all.h"
#include "primitives/control_gradients.h"

namespace oge {
namespace {

Types inferBranch(const Node& node) {
  const Block& first = *node.blocks[0];
  const Block& second = *node.blocks[1];
  expect(first.results.size() == second.results.size(), "both branches give as many values");
  Types types;
  for (size_t i = 0; i < first.results.size(); ++i) {
    const Expr other = second.results[i];
    Type& type = types.emplace_back(outerType(first.results[i], first));
    expect(type.dtype == other.dtype() && type.shape.size() == other.shape().size(),
           "both branches give the same dtypes and ranks");
    for (size_t axis = 0; axis < type.shape.size(); ++axis) {
      if (type.shape[axis] != other.shape()[axis]) type.shape[axis] = Expr();
    }
  }
  return types;
}

Exprs foldBranch(const Node& node) {
  const std::optional<int64_t> known = node[0].integer();
  return known ? Rewriter().inlineBlock(*node.blocks[*known != 0 ? 0 : 1], {}) : Exprs{};
}

/// One side of a branch. Its random numbers are drawn outside, where its gradient can see them.
const Block* makeSide(const std::function<Exprs()>& side) {
  Builder& builder = Builder::current();
  const Block* block = builder.makeBlock({}, [&](const Exprs& /*none*/) { return side(); });
  const auto safeOutside = [&](Expr x) {
    return builder.visible(x) && (!isSizeLike(x) || provablyAtLeast(x, 0));
  };
  Rewriter rewriter;
  bool moved = false;
  for (Expr draw : drawsOf(block->results, *block)) {
    if (!std::ranges::all_of(draw.node().inputs, safeOutside)) continue;
    rewriter.substitute(draw, emitLike(draw.node(), draw.node().inputs).front());
    moved = true;
  }
  if (!moved) return block;
  return builder.makeBlock({},
                           [&](const Exprs& none) { return rewriter.inlineBlock(*block, none); });
}

Types inferLoop(const Node& node) {
  const LoopView view(node);
  Types types;
  for (size_t i = 0; i < view.carriedCount(); ++i) {
    types.push_back(outerType(view.parameter(i), view.body()));
  }
  const Expr steps = view.mayStopEarly() ? Expr() : largerSize(view.count(), 0);
  for (size_t i = 0; i < view.scannedCount(); ++i) {
    Shape& shape = types.emplace_back(outerType(view.scanned(i), view.body())).shape;
    shape.insert(shape.begin(), steps);
  }
  return types;
}

/// Forgets the sizes that a step changes. Returns whether there were any.
bool widen(Type& type, Expr next) {
  if (next.dtype() != type.dtype || next.shape().size() != type.shape.size()) {
    refuse("a value changes its dtype or its rank from one iteration of a loop to the next",
           "Give it its final dtype and rank before the loop.");
  }
  bool changed = false;
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    if (!type.shape[axis] || type.shape[axis] == next.shape()[axis]) continue;
    type.shape[axis] = Expr();
    changed = true;
  }
  return changed;
}

/// The results of a loop's block. After the caller's scanned values come those that a gradient
/// needs: the step, the carried values and the random numbers. pruneControl drops the unused ones.
Exprs layOut(const Step& step, const Exprs& parameters) {
  const Block& block = *Builder::current().block();
  Exprs results{step.proceed ? cast(step.proceed, DType::Bool) : parameters[1]};
  results.insert(results.end(), step.carried.begin(), step.carried.end());
  results.insert(results.end(), step.scanned.begin(), step.scanned.end());
  Exprs kept = drawsOf(results, block);
  kept.insert(kept.end(), parameters.begin() + 2, parameters.end());
  results.push_back(parameters[0]);
  for (Expr x : kept) {
    if (hasOuterShape(x, block)) results.push_back(x);
  }
  return results;
}

}  // namespace

namespace prim {

const Primitive branch{
    .name = "if",
    .infer = inferBranch,
    .fold = foldBranch,
    .pullback = pullBackBranch,
    .aten = [](const Node& node, AtenEmitter& aten) { return aten.branch(node); },
    .takesComplex = true,
};

const Primitive loop{
    .name = "loop",
    .infer = inferLoop,
    .pullback = pullBackLoop,
    .aten = [](const Node& node, AtenEmitter& aten) { return aten.loop(node); },
    .takesComplex = true,
};

}  // namespace prim

bool LoopView::mayStopEarly() const {
  const Expr again = body().results.front();
  return proceed().integer() != 1 || (again != body().parameters[1] && again.integer() != 1);
}

bool isInside(Expr x, const Block& block) {
  const Block* home = x.node().block;
  while (home->depth > block.depth) home = home->parent;
  return home == &block;
}

Type outerType(Expr x, const Block& block) {
  Type type = typeOf(x);
  for (Expr& size : type.shape) {
    if (isInside(size, block)) size = Expr();
  }
  return type;
}

Types parameterTypes(const Block& block) {
  Types types;
  for (Expr parameter : block.parameters) types.push_back(outerType(parameter, block));
  return types;
}

Exprs branch(Expr condition, const std::function<Exprs()>& whenTrue,
             const std::function<Exprs()>& whenFalse) {
  condition = reshape(cast(condition, DType::Bool), {});
  if (const auto known = condition.integer()) return *known != 0 ? whenTrue() : whenFalse();
  Node node;
  node.op = &prim::branch;
  node.inputs = {condition};
  node.blocks = {makeSide(whenTrue), makeSide(whenFalse)};
  return Builder::current().add(std::move(node));
}

Exprs loop(Expr count, const Exprs& initial, const LoopBody& body, Expr proceed) {
  Node node;
  node.op = &prim::loop;
  node.inputs = {cast(count, DType::Int64), cast(proceed ? proceed : Expr(true), DType::Bool)};
  node.inputs.insert(node.inputs.end(), initial.begin(), initial.end());
  Types types;
  for (Expr x : node.inputs) types.push_back(typeOf(x));

  size_t scanned = 0;
  for (bool changed = true; changed;) {
    changed = false;
    node.blocks = {Builder::current().makeBlock(types, [&](const Exprs& parameters) {
      parameters[0].value()->isSize = true;  // It is never negative.
      Exprs carried;
      for (size_t i = 2; i < parameters.size(); ++i) {
        // Whatever it starts as, a gradient may pass through it in a later step.
        carried.push_back(isInexact(types[i].dtype) ? tap(parameters[i]) : parameters[i]);
      }
      const Step step = body(parameters[0].asWeak(), carried);
      expect(step.carried.size() == initial.size(), "a step gives every carried value");
      for (size_t i = 0; i < initial.size(); ++i) changed |= widen(types[i + 2], step.carried[i]);
      scanned = step.scanned.size();
      return layOut(step, parameters);
    })};
  }

  Exprs outputs = Builder::current().add(std::move(node));
  outputs.resize(initial.size() + scanned);
  // However many steps there were, all scanned values have that many.
  for (size_t i = initial.size() + 1; i < outputs.size(); ++i) {
    outputs[i] = reshape(outputs[i], withSize(outputs[i].shape(), 0, outputs[i - 1].size(0)));
  }
  return outputs;
}

Exprs overRows(const Exprs& stacks, const Exprs& initial,
               const std::function<Step(const Exprs&, const Exprs&)>& body, bool backwards) {
  const Expr length = stacks.at(0).size(0), count = largerSize(length, 1);
  Exprs sources;
  for (const Expr x : stacks) sources.push_back(reshape(x, withSize(x.shape(), 0, count)));
  Exprs results = loop(count, initial, [&](Expr step, const Exprs& carried) {
    Exprs rows;
    for (const Expr x : sources) rows.push_back(gather(x, 0, backwards ? count - 1 - step : step));
    Step next = body(rows, carried);
    for (size_t i = 0; i < initial.size(); ++i)
      next.carried[i] = reshape(next.carried[i], initial[i].shape());
    return next;
  });
  for (size_t i = initial.size(); i < results.size(); ++i) {
    results[i] = reshape(results[i], withSize(results[i].shape(), 0, length));
  }
  return results;
}

}  // namespace oge
