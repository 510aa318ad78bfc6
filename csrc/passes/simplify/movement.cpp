// Chains of reshapes and permutations.
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Ints axesAboveOne(const Shape& shape) {
  Ints axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (!isAll(shape[i], 1)) axes.push_back(static_cast<int64_t>(i));
  }
  return axes;
}

bool swapsLastTwo(Expr x) {
  if (!x.is(prim::permute)) return false;
  Ints order = x.node().integers("order");
  std::swap(order[order.size() - 1], order[order.size() - 2]);
  return std::is_sorted(order.begin(), order.end());
}

/// A run of elements that two permutations both move as one: where it lies before each of them.
struct Piece {
  Expr size;
  std::pair<int64_t, int64_t> inSource, inReshaped;
};

/// permute(reshape(permute(x))) with one permutation, if the reshape only splits and merges axes.
Expr acrossReshape(const Node& outer, const Usage& usage) {
  const Expr reshaped = outer[0], inner = reshaped.node()[0];
  const auto groups = groupAxes(inner.shape(), reshaped.shape());
  if (!groups) return {};
  const Ints& first = inner.node().integers("order");
  std::vector<Piece> pieces;
  for (const AxisGroup& group : *groups) {
    if (group.from.size() > 1 && group.to.size() > 1) return {};
    const bool splits = group.from.size() == 1;
    for (const int64_t axis : splits ? group.to : group.from) {
      const auto rank = static_cast<int64_t>(pieces.size());
      pieces.push_back({(splits ? reshaped : inner).size(axis),
                        {first[splits ? group.from[0] : axis], rank},
                        {splits ? axis : group.to[0], rank}});
    }
  }
  std::sort(pieces.begin(), pieces.end(),
            [](const Piece& a, const Piece& b) { return a.inSource < b.inSource; });
  Shape sizes;
  for (const Piece& piece : pieces) sizes.push_back(piece.size);
  Ints order;
  for (const int64_t axis : outer.integers("order")) {
    std::map<int64_t, int64_t> within;
    for (size_t i = 0; i < pieces.size(); ++i) {
      const auto [home, rank] = pieces[i].inReshaped;
      if (home == axis) within[rank] = static_cast<int64_t>(i);
    }
    for (const auto& entry : within) order.push_back(entry.second);
  }
  const Expr split = tidied(reshape(inner.node()[0], sizes), usage);
  return tidied(reshape(permute(split, order), outer.result().shape()), usage);
}

/// permute(x, order), by way of a tensor that lacks the axes of size 1.
Expr permuteWithoutUnits(Expr x, const Ints& order, const Usage& usage) {
  const Ints kept = axesAboveOne(x.shape());
  Shape sizes, result;
  Ints fewer;
  for (const int64_t axis : kept) sizes.push_back(x.size(axis));
  for (const int64_t axis : order) {
    result.push_back(x.size(axis));
    const auto found = std::ranges::find(kept, axis);
    if (found != kept.end()) fewer.push_back(found - kept.begin());
  }
  return tidied(reshape(tidied(permute(tidied(reshape(x, sizes), usage), fewer), usage), result),
                usage);
}

/// A permutation of a stack, as a stack of permutations, if those are simple and it is not.
Expr intoStack(const Node& n, const Usage& usage) {
  const Node& stacked = n[0].node();
  const int64_t axis = stacked.integer("axis");
  Ints order = n.integers("order"), others = order;
  std::erase_if(others, [&](int64_t each) { return each == axis || isAll(n[0].size(each), 1); });
  if (order.back() == axis || movesOneAxis(order) || !movesOneAxis(others) ||
      !std::ranges::all_of(stacked.inputs, [&](Expr x) { return isAll(x.size(axis), 1); })) {
    return {};
  }
  Exprs parts;
  for (const Expr part : stacked.inputs) parts.push_back(permuteWithoutUnits(part, order, usage));
  return concat(parts, std::ranges::find(order, axis) - order.begin());
}

Expr mergePermute(const Node& n, const Usage& usage) {
  const Expr x = n[0];
  Ints order = n.integers("order"), moved = order;
  std::erase_if(moved, [&](int64_t axis) { return isAll(x.size(axis), 1); });
  if (std::is_sorted(moved.begin(), moved.end())) {
    return tidied(reshape(x, n.result().shape()), usage);
  }
  if (x.is(prim::permute)) {
    for (int64_t& axis : order) axis = x.node().integers("order")[axis];
    return permute(x.node()[0], order);
  }
  if (!movesOneAxis(order) && movesOneAxis(moved)) return permuteWithoutUnits(x, order, usage);
  if (!usage.single(x)) return {};
  if (x.is(prim::concat)) return intoStack(n, usage);
  if (x.is(prim::reshape) && x.node()[0].is(prim::permute) && usage.single(x.node()[0])) {
    return acrossReshape(n, usage);
  }
  // A product transposes its operands for free, but not its result.
  if (x.is(prim::matmul) && swapsLastTwo(n.result()) && x.node()[0].rank() == x.node()[1].rank()) {
    return matmul(tidied(transpose(x.node()[1]), usage), tidied(transpose(x.node()[0]), usage));
  }
  return {};
}

Expr mergeConcat(const Node& n, const Usage& usage) {
  constexpr size_t kMostParts = 128;
  const int64_t axis = n.integer("axis");
  Exprs parts;
  for (const Expr part : n.inputs) {
    if (part.is(prim::concat) && part.node().integer("axis") == axis && usage.single(part) &&
        part.node().inputs.size() < kMostParts) {
      parts.insert(parts.end(), part.node().inputs.begin(), part.node().inputs.end());
    } else {
      parts.push_back(part);
    }
  }
  return parts.size() == n.inputs.size() ? Expr{} : concat(parts, axis);
}

}  // namespace

std::optional<std::vector<AxisGroup>> groupAxes(const Shape& from, const Shape& to) {
  const Ints left = axesAboveOne(from), right = axesAboveOne(to);
  Exprs products;
  for (const int64_t axis : right) {
    products.push_back(products.empty() ? to[axis] : multiplySizes(products.back(), to[axis]));
  }
  std::vector<AxisGroup> groups;
  AxisGroup open;
  Expr product = 1;
  ptrdiff_t matched = 0;
  for (const int64_t axis : left) {
    product = multiplySizes(product, from[axis]);
    if (isAll(product, 0)) return std::nullopt;
    open.from.push_back(axis);
    const auto found = std::find(products.begin() + matched, products.end(), product);
    if (found == products.end()) continue;
    const ptrdiff_t end = found - products.begin() + 1;
    open.to.assign(right.begin() + matched, right.begin() + end);
    groups.push_back(std::exchange(open, {}));
    matched = end;
  }
  if (!open.from.empty() || matched != std::ssize(right)) return std::nullopt;
  return groups;
}

bool movesOneAxis(const Ints& order) {
  return std::ranges::any_of(order, [&](int64_t moved) {
    Ints others = order;
    std::erase(others, moved);
    return std::ranges::is_sorted(others);
  });
}

Expr mergeMovement(const Node& node, const Usage& usage) {
  if (node.op == &prim::permute) return mergePermute(node, usage);
  if (node.op == &prim::concat) return mergeConcat(node, usage);
  if (node.op == &prim::reshape && node[0].is(prim::reshape)) {
    return reshape(node[0].node()[0], node.result().shape());
  }
  if (node.op == &prim::flip && node[0].is(prim::flip) &&
      node[0].node().integer("axis") == node.integer("axis")) {
    return node[0].node()[0];
  }
  return {};
}

}  // namespace oge
