// Slices, and the pads that are their gradients.
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/guards.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// How far one pass moves a slice, and how many parts it looks at. These keep the time linear.
constexpr int kFurthest = 24;
constexpr size_t kMostParts = 256, kMostPartsAcross = 4;
constexpr int kFurthestAcross = 3;

struct Cut {
  int64_t axis = 0;
  Expr start, length;
  int64_t step = 1;

  Expr of(Expr x) const { return slice(x, axis, start, length, step); }
  Cut along(int64_t other) const { return {other, start, length, step}; }
};

bool isAlong(Expr x, const Primitive& op, int64_t axis) {
  return x.is(op) && x.node().integer("axis") == axis;
}

/// The cut of a concatenation, from the parts that it covers, if those are known.
Expr cutOfParts(const Exprs& parts, const Cut& cut) {
  if (cut.step != 1 || parts.size() > kMostParts) return {};
  const Expr end = cut.start + cut.length;
  Exprs kept;
  Expr last = 0;
  for (const Expr part : parts) {
    const Expr first = last;
    last = first + part.size(cut.axis);
    if (provablyAtLeast(cut.start, last) || provablyAtLeast(first, end)) continue;
    const Expr from = provablyAtLeast(first, cut.start)   ? first
                      : provablyAtLeast(cut.start, first) ? cut.start
                                                          : Expr{};
    const Expr to = provablyAtLeast(end, last) ? last : provablyAtLeast(last, end) ? end : Expr{};
    if (!from || !to || !provablyAtLeast(to, from)) return {};
    kept.push_back(slice(part, cut.axis, from - first, to - from));
  }
  return kept.empty() ? Expr{} : concat(kept, cut.axis);
}

/// The cut of something that was itself cut or joined along that axis.
Expr cutOfPieces(Expr x, const Cut& cut) {
  const Node& n = x.node();
  if (isAlong(x, prim::slice, cut.axis)) {
    const int64_t step = n.integer("step");
    return slice(n[0], cut.axis, n[1] + cut.start * step, cut.length, cut.step * step);
  }
  if (isAlong(x, prim::concat, cut.axis)) return cutOfParts(n.inputs, cut);
  if (!isAlong(x, prim::pad, cut.axis)) return {};
  const auto margin = [&](Expr size) { return expand(n[3], withSize(x.shape(), cut.axis, size)); };
  const Expr parts = cutOfParts({margin(n[1]), n[0], margin(n[2])}, cut);
  return parts.is(prim::concat) ? Expr{} : parts;
}

/// The cut of something that was moved along other axes, if it needs only pieces that are at hand.
Expr cutAcross(Expr x, const Cut& cut, int reach) {
  const Node& n = x.node();
  if (x.number()) return cut.of(x);
  if (isAlong(x, prim::concat, cut.axis) || isAlong(x, prim::pad, cut.axis)) {
    const Expr piece = cutOfPieces(x, cut);
    return piece && (piece.number() || std::ranges::count(n.inputs, piece) != 0) ? piece : Expr();
  }
  if (reach == 0 || !isOneOf(n, {&prim::concat, &prim::pad, &prim::slice}) ||
      n.integer("axis") == cut.axis || n.inputs.size() > kMostPartsAcross) {
    return {};
  }
  Exprs inputs = n.inputs;
  for (size_t i = 0; i < (n.op == &prim::concat ? inputs.size() : 1); ++i) {
    if (!(inputs[i] = cutAcross(n[i], cut, reach - 1))) return {};
  }
  return emitLike(n, inputs).front();
}

/// The cut of x, made before the work that gives x. Nothing if that would save no arithmetic.
Expr cutEarlier(Expr x, const Cut& cut, const Usage& usage, int reach) {
  if (const Expr pieces = cutOfPieces(x, cut)) return pieces;
  if (const Expr across = cutAcross(x, cut, kFurthestAcross)) return across;
  if (reach == 0 || !usage.single(x)) return {};
  const Node& n = x.node();
  const auto cutOf = [&](Expr operand, int64_t axis) {
    const Expr earlier = cutEarlier(operand, cut.along(axis), usage, reach - 1);
    return earlier ? earlier : cut.along(axis).of(operand);
  };

  if (n.op == &prim::permute) {
    const Ints& order = n.integers("order");
    const Expr earlier = cutEarlier(n[0], cut.along(order[cut.axis]), usage, reach - 1);
    return earlier ? permute(earlier, order) : Expr{};
  }
  if (n.op == &prim::reshape) {
    for (const AxisGroup& group :
         groupAxes(n[0].shape(), x.shape()).value_or(std::vector<AxisGroup>{})) {
      if (group.to != Ints{cut.axis} || group.from.size() != 1) continue;
      const Expr earlier = cutEarlier(n[0], cut.along(group.from[0]), usage, reach - 1);
      return earlier ? reshape(earlier, withSize(x.shape(), cut.axis, cut.length)) : Expr{};
    }
    return {};
  }
  if (!n.op->elementwise && n.op != &prim::matmul) return {};

  // Operands line up at their last axes. In a product, rows come from one and columns from the
  // other.
  const int64_t fromEnd = cut.axis - x.rank();
  std::vector<bool> spans;
  for (size_t i = 0; i < n.inputs.size(); ++i) {
    const bool inner = n.op == &prim::matmul && fromEnd == (i == 0 ? -1 : -2);
    spans.push_back(!inner && n[i].rank() >= -fromEnd && !isAll(n[i].size(fromEnd), 1));
    if (spans.back() && n[i].size(fromEnd) != x.size(cut.axis)) return {};
  }
  Exprs inputs = n.inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (spans[i]) inputs[i] = cutOf(n[i], n[i].rank() + fromEnd);
  }
  return expand(emitLike(n, inputs).front(), withSize(x.shape(), cut.axis, cut.length));
}

Expr narrowSlice(const Node& n, const Usage& usage) {
  const Cut cut{n.integer("axis"), n[1], n[2], n.integer("step")};
  // One order for the two, so that equal parts of a weight are recognised.
  if (n[0].is(prim::permute) && n[0].value()->varies == kWithWeights) {
    const Ints& order = n[0].node().integers("order");
    return tidied(permute(cut.along(order[cut.axis]).of(n[0].node()[0]), order), usage);
  }
  // Cutting each operand copies it, which pays only if much is cut away.
  const auto kept = exampleOf(cut.length), whole = exampleOf(n[0].size(cut.axis));
  return cutEarlier(n[0], cut, usage, kept && whole && *kept * 2 <= *whole ? kFurthest : 0);
}

bool isZeroPad(Expr x) { return x.is(prim::pad) && isAll(x.node()[3], 0); }

/// Zeros times finite weights are zeros. Data might be infinite, so its products are kept.
Expr narrowMatmul(const Node& n) {
  // A product with a 1 x 1 matrix is a scaling, which other rewrites see through.
  if (isAll(n[0].size(-1), 1) && isAll(n[0].size(-2), 1)) return n[0] * n[1];
  const Expr weights = n[1];
  if (!isZeroPad(n[0]) || weights.rank() != 2 || weights.value()->varies != kWithWeights ||
      !isStoredAndFinite(weights)) {
    return {};
  }
  const Node& padding = n[0].node();
  const int64_t axis = padding.integer("axis");
  if (axis < n[0].rank() - 1) return pad(matmul(padding[0], weights), axis, padding[1], padding[2]);
  return matmul(padding[0], slice(weights, 0, padding[1], padding[0].size(-1)));
}

/// The terms of a sum whose partial sums nothing else uses.
Exprs termsOfSum(const Node& root, const Usage& usage) {
  Exprs terms, open{root[1], root[0]};
  while (!open.empty()) {
    const Expr x = open.back();
    open.pop_back();
    if (x.is(prim::add) && usage.single(x)) {
      open.insert(open.end(), {x.node()[1], x.node()[0]});
    } else {
      terms.push_back(x);
    }
  }
  return terms;
}

/// Terms that together are the sum of these pads along one axis: fewer, if some lie side by side.
Exprs sideBySide(Exprs pads, int64_t axis) {
  const auto startOf = [](Expr x) { return exampleOf(x.node()[1]).value_or(0); };
  std::stable_sort(pads.begin(), pads.end(),
                   [&](Expr a, Expr b) { return startOf(a) < startOf(b); });
  const Shape shape = pads[0].shape();
  const Expr first = pads[0].node()[1];
  Exprs parts, rest;
  Expr start, end = first;
  for (const Expr x : pads) {
    const Expr part = x.node()[0], before = x.node()[1];
    if (before == start && part.shape() == parts.back().shape()) {
      parts.back() = parts.back() + part;
    } else if (provablyAtLeast(before, end)) {
      if (before != end) parts.push_back(zeros(withSize(shape, axis, before - end), x.dtype()));
      parts.push_back(part);
      start = before;
      end = before + part.size(axis);
    } else {
      rest.push_back(x);
    }
  }
  rest.push_back(pad(concat(parts, axis), axis, first, shape[axis] - end));
  return rest;
}

}  // namespace

Expr narrowWork(const Node& node, const Usage& usage) {
  if (node.op == &prim::slice) return narrowSlice(node, usage);
  return node.op == &prim::matmul ? narrowMatmul(node) : Expr{};
}

Expr joinPaddedTerms(const Node& node, const Usage& usage) {
  if (node.op != &prim::add) return {};
  const Exprs terms = termsOfSum(node, usage);
  std::map<int64_t, Exprs> padsAlong;
  Exprs fewer;
  for (const Expr x : terms) {
    const bool joins = isZeroPad(x) && x.shape() == node.result().shape();
    (joins ? padsAlong[x.node().integer("axis")] : fewer).push_back(x);
  }
  for (const auto& [axis, pads] : padsAlong) {
    for (const Expr x : sideBySide(pads, axis)) fewer.push_back(x);
  }
  if (fewer.size() == terms.size()) return {};
  Expr total = fewer[0];
  for (size_t i = 1; i < fewer.size(); ++i) total = total + fewer[i];
  return total;
}

}  // namespace oge
