#include "passes/algorithms/linear.h"

#include <algorithm>

#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/differentiate.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/pooling.h"
#include "primitives/resizing.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Exprs expandOneHot(const Node& n) {
  const Expr count = sampleCount(n[0]);
  Expr positions = iota(count);
  if (!isAll(n[1], 1)) positions = truncDivide(positions, largerSize(n[1], 1));
  if (n[1] * n[2] != count) positions = remainder(positions, largerSize(n[2], 1));
  const Expr rows = unsqueeze(positions, 1), columns = iota(n[2]);
  // The builder does not know that the two orders are equal, and so keeps them apart.
  return {enterMap(n.has("separate") ? eq(columns, rows) : eq(rows, columns), n[0])};
}

/// The rows of `equal`, if it compares the number of a row with that of a column.
Expr rowOfIdentity(Expr equal, Expr level) {
  if (equal.rank() != 2 || equal.node()[0].dtype() != DType::Int64) return {};
  const auto ramp = rampOf(equal.node()[0] - equal.node()[1]);
  if (!ramp || ramp->steps.size() != 2) return {};
  const int64_t down = ramp->steps[0].integer().value_or(0);
  const bool isColumn = isAll(equal.size(1), 1);
  if (std::abs(down) != 1 || (!isColumn && ramp->steps[1].integer() != -down)) return {};
  const Expr count = sampleCount(level), start = ramp->offset * -down, size = equal.size(1);
  if (!provablyAtLeast(start, 0) || !provablyAtLeast(count, start + size)) return {};
  return slice(oneHot(level, 1, count), 0, start, size);
}

/// The sample of x in terms of a one_hot, or nothing.
Expr fromIdentity(Expr x, Expr level) {
  const Node& n = x.node();
  if (x.rank() == 0 || x.size(0) != sampleCount(level)) return {};
  if (n.op == &prim::equal) return rowOfIdentity(x, level);
  if (!isOneOf(n, {&prim::reshape, &prim::expand, &prim::cast})) return {};
  if (n.op == &prim::expand && n[0].rank() != x.rank()) return {};
  const Expr row = fromIdentity(n[0], level);
  if (!row) return {};
  const Shape shape(x.shape().begin() + 1, x.shape().end());
  if (n.op == &prim::reshape) return reshapedPlainly(row, shape);
  if (n.op == &prim::expand) return plainForm(expand(row, shape));
  // The cast comes first, so that all pieces of one identity have one seed.
  if (!isPrecise(x) || row.dtype() != DType::Bool) return {};
  const Expr flat = unreshaped(row), seed = seedOf(level, x.dtype());
  if (flat.is(prim::one_hot)) return reshape(seed, shape);
  if (!flat.is(prim::slice)) return {};
  return reshape(slice(seed, 0, flat.node()[1], flat.node()[2]), shape);
}

Ramp withRank(Ramp ramp, int64_t rank) {
  ramp.steps.insert(ramp.steps.begin(), rank - std::ssize(ramp.steps), Expr(0));
  return ramp;
}

std::optional<Ramp> rampWithin(Expr x, int depth) {
  if (x.rank() == 0) return Ramp{{}, x};
  if (x.is(prim::iota)) return Ramp{{1}, 0};
  const Node& n = x.node();
  if (depth == 0) return std::nullopt;
  if (n.op == &prim::reshape) {
    const auto ramp = n[0].rank() == 1 ? rampWithin(n[0], depth - 1) : std::nullopt;
    const auto found = std::ranges::find(x.shape(), n[0].size(0));
    if (!ramp || found == x.shape().end() || numel(x.shape()) != *found) return std::nullopt;
    Exprs steps(x.rank(), Expr(0));
    steps[found - x.shape().begin()] = ramp->steps[0];
    return Ramp{steps, ramp->offset};
  }
  // Indexing counts negative positions from the end, and a rising ramp has none.
  if (n.op == &prim::where && n[0].is(prim::less) && n[0].node().inputs[0] == n[2] &&
      isAll(n[0].node()[1], 0) && n[2].shape() == x.shape()) {
    const auto ramp = rampWithin(n[2], depth - 1);
    const auto isUp = [](Expr size) { return provablyAtLeast(size, 0); };
    return ramp && isUp(ramp->offset) && std::ranges::all_of(ramp->steps, isUp) ? ramp
                                                                                : std::nullopt;
  }
  if (!isOneOf(n, {&prim::add, &prim::subtract, &prim::multiply})) return std::nullopt;
  const auto left = rampWithin(n[0], depth - 1), right = rampWithin(n[1], depth - 1);
  if (!left || !right) return std::nullopt;
  if (n.op == &prim::multiply && n[0].rank() != 0 && n[1].rank() != 0) return std::nullopt;
  Ramp a = withRank(*left, x.rank());
  const Ramp b = withRank(*right, x.rank());
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    // An axis that may be broadcast at run time has no one step.
    if (x.size(axis).is(prim::size_broadcast)) return std::nullopt;
    Expr& step = a.steps[axis];
    step = n.op == &prim::multiply ? step * b.offset + b.steps[axis] * a.offset
                                   : emitLike(n, {step, b.steps[axis]}).front();
  }
  a.offset = emitLike(n, {a.offset, b.offset}).front();
  return a;
}

/// The few nodes that a gradient rule has built on g and on the node's operands, in plain form.
Expr plainShare(Expr share, const Node& node, Expr g, int depth = 5) {
  const Expr x = stripped(share);
  const Node& n = x.node();
  if (depth == 0 || x == g || n.inputs.empty() || !n.blocks.empty() || n.op->unique ||
      isSizeLike(x) || n.outputs.size() != 1 || std::ranges::count(node.inputs, x) != 0) {
    return x;
  }
  Exprs inputs = n.inputs;
  for (Expr& operand : inputs) operand = plainShare(operand, node, g, depth - 1);
  return plainForm(n, inputs);
}

}  // namespace

const Primitive prim::one_hot{
    .name = "one_hot",
    .infer =
        [](const Node& n) {
          return Types{{DType::Bool, {n[2]}}};
        },
    .levels = [](const Node& n, Ints& levels) { levels.push_back(n[0].node().id); },
    .expand = expandOneHot,
};

Expr oneHot(Expr level, Expr stride, Expr size) {
  return isAll(size, 1) ? full({1}, true, DType::Bool) : emit(prim::one_hot, {level, stride, size});
}

Expr seedOf(Expr level, DType dtype) { return cast(oneHot(level, 1, sampleCount(level)), dtype); }

bool isSeed(Expr x, Expr level) {
  return x.is(prim::cast) && isPrecise(x) && x.node()[0].is(prim::one_hot) &&
         x == seedOf(level, x.dtype());
}

Expr sampleOf(Expr x, Expr level) {
  const Expr row = fromIdentity(x, level);
  return row ? row : enterMap(x, level);
}

Exprs separateCopies(const Exprs& values, Expr level) {
  Rewriter rewriter([&](const Node& old, const Exprs&) {
    return old.op == &prim::one_hot && old[0] == level ? marked(old, "separate") : Exprs{};
  });
  const auto varies = [&](Expr each) { return variesOver(each, level); };
  for (const Node* node : nodesBehind(values, varies)) {
    for (const Expr operand : node->inputs) {
      if (!varies(operand)) rewriter.substitute(operand, operand);
    }
  }
  return rewriter(values);
}

std::optional<Ramp> rampOf(Expr x) {
  constexpr int kDeepest = 6;
  return x.dtype() == DType::Int64 ? rampWithin(x, kDeepest) : std::nullopt;
}

bool isLinear(const Node& n, const std::function<bool(Expr)>& varying) {
  if (!n.blocks.empty() || n.inputs.empty()) return false;
  const auto count = std::ranges::count_if(n.inputs, varying);
  const auto isTerm = [&](Expr x) { return varying(x) || isAll(x, 0); };
  if (isOneOf(n, {&prim::add, &prim::subtract, &prim::concat})) {
    return std::ranges::all_of(n.inputs, isTerm);
  }
  if (n.op == &prim::where) return !varying(n[0]) && isTerm(n[1]) && isTerm(n[2]);
  if (n.op == &prim::scatter_elements) {
    return n.integer("combine") == static_cast<int64_t>(Combine::Add) && isTerm(n[0]) &&
           !varying(n[1]) && isTerm(n[2]);
  }
  if (count != 1) return false;
  if (isOneOf(n, {&prim::multiply, &prim::matmul, &prim::conv_input, &prim::conv_weight})) {
    return varying(n[0]) || varying(n[1]);
  }
  if (n.op == &prim::conv) return n.inputs.size() == 2;
  if (!varying(n[0])) return false;
  if (n.op == &prim::pad) return isAll(n[3], 0);
  if (isOneOf(n, {&prim::cast, &prim::divide})) return isPrecise(n.result());
  return isOneOf(n, {&prim::reshape,
                     &prim::permute,
                     &prim::expand,
                     &prim::slice,
                     &prim::flip,
                     &prim::negate,
                     &prim::sum,
                     &prim::cumsum,
                     &prim::gather,
                     &prim::scatter_add,
                     &prim::gather_elements,
                     &prim::check,
                     &prim::avg_pool,
                     &prim::max_pool_spread,
                     &prim::enlarge,
                     &prim::bilinear,
                     &prim::resample,
                     &prim::resample_adjoint,
                     &prim::enter_map,
                     &prim::exit_map});
}

LinearPart::LinearPart(const Nodes& nodes, Expr level) {
  const auto varies = [&](Expr x) { return variesOver(x, level); };
  const auto isKnown = [&](Expr x) { return !varies(x) || contains(x); };
  // A size that is read off a sample would keep that sample alive.
  const auto isRead = [&](Expr size) { return size.is(prim::size_of) && varies(size.node()[0]); };
  for (const Node* node : nodes) {
    const Expr y = node->result();
    const bool belongs = nodes_.empty() ? isSeed(y, level)
                                        : varies(y) && std::ranges::any_of(node->inputs, varies) &&
                                              std::ranges::all_of(node->inputs, isKnown) &&
                                              isLinear(*node, varies) &&
                                              std::ranges::none_of(y.shape(), isRead);
    if (!belongs) continue;
    nodes_.push_back(node);
    values_.insert(y);
  }
}

LinearPart LinearPart::behind(Expr x, Expr level) {
  const Block* block = Builder::current().block();
  const auto follow = [&](Expr y) { return y.node().block == block && variesOver(y, level); };
  return {nodesBehind({x}, follow), level};
}

Expr LinearPart::valueFor(Expr x, Expr seed) const {
  Forms values{{this->seed(), cast(seed, this->seed().dtype())}};
  for (size_t k = 1; k < nodes_.size(); ++k) {
    const OriginScope origin(*nodes_[k]);
    Exprs inputs = nodes_[k]->inputs;
    for (Expr& operand : inputs) operand = contains(operand) ? values.at(operand) : operand;
    values[nodes_[k]->result()] = plainForm(*nodes_[k], inputs);
  }
  return values.at(x);
}

bool LinearPart::crossesMapOf(Expr x) const {
  return std::ranges::any_of(nodes_, [&](const Node* node) {
    return isOneOf(*node, {&prim::enter_map, &prim::exit_map}) && variesOver(x, (*node)[1]);
  });
}

Rows::Rows(Expr start, int64_t axis, Expr level)
    : level_(level), places_{{start, Place::wholeAxis(start, axis)}} {}

std::optional<Place> Rows::in(Expr x) {
  if (const auto found = places_.find(x); found != places_.end()) return found->second;
  const Node& n = x.node();
  std::optional<Place> agreed;
  for (size_t i = 0; i < n.inputs.size(); ++i) {
    if (!variesOver(n[i], level_)) continue;
    std::optional<Place> place = in(n[i]);
    place = place ? carried(n, i, *place) : place;
    if (!place || (agreed && agreed != place)) return places_[x] = std::nullopt;
    agreed = place;
  }
  return places_[x] = agreed;
}

Transposition::Shares Transposition::sharesOf(const Node& node) {
  const Expr g = cotangentOf(node.result());
  if (!g) return {};
  const OriginScope origin(node);
  if (node.op == &prim::exit_map) reentered_.push_back(node[1]);
  std::vector<bool> wanted;
  for (const Expr x : node.inputs) wanted.push_back(part_->contains(x));
  const Exprs all = node.op->pullback != nullptr ? node.op->pullback(node, {g}, wanted) : Exprs{};
  Shares shares;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) continue;
    const Expr x = node[i];
    Expr share = all.empty() ? node.op->gradient(node, i, g) : all[i];
    if (!share) continue;
    share = fitCotangent(share, x);
    for (const Expr level : reentered_) {
      if (variesOver(share, level) && !variesOver(x, level)) share = sumOverMap(share, level);
    }
    shares.emplace_back(x, plainShare(share, node, g));
  }
  return shares;
}

void Transposition::add(Expr x, Expr g) {
  Expr& total = cotangents_[x];
  total = total ? total + g : g;
}

Expr Transposition::cotangentOf(Expr x) const {
  const auto found = cotangents_.find(x);
  return found == cotangents_.end() ? Expr() : found->second;
}

}  // namespace oge
