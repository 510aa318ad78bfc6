// A Python loop that takes one gradient for each coordinate is a map over directions, unrolled:
//
//     sum(grad(slope[:, i].sum(), x)[0][:, i] for i in range(n))
//
// Step i starts from pad(ones, i, n - 1 - i), the gradient of its slice. Nodes that all steps have
// alike, apart from that seed and from slices at i, are built once under a map. A sum or a stack of
// the steps' results then is the map's own, and the other passes see a Jacobian or its diagonal.
#include <algorithm>
#include <map>
#include <tuple>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/linear.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Fewer steps are as fast one by one.
constexpr size_t kFewestSteps = 4;
/// Each loop takes a pass over the block.
constexpr int kMostLoops = 8;

/// The seeds of one loop, by position. They are consecutive.
using Seeds = std::map<int64_t, const Node*>;

/// Whether x is eye(n), perhaps with its rows reshaped.
bool isIdentity(Expr x) {
  if (!isStored(x) || !unreshaped(x).is(prim::cast)) return false;
  const Expr level = mapLevel(x.size(0));
  return isSeed(unreshaped(sampleOf(x, level)), level);
}

/// Zeros with one slice of equal numbers, or else a row of an identity.
struct Seed {
  /// That slice, or the identity.
  Expr source;
  int64_t axis = 0, position = 0, size = 0;
};

std::optional<Seed> seedAt(const Node& n) {
  if (!isOneOf(n, {&prim::pad, &prim::concat, &prim::slice}) || !isPrecise(n[0])) return {};
  const int64_t axis = n.integer("axis");
  Expr source = n[0], position = 0, size = n.result().size(axis);
  if (n.op == &prim::concat) {
    const auto isZero = [](Expr x) { return isAll(x, 0); };
    if (std::ranges::count_if(n.inputs, isZero) + 1 != std::ssize(n.inputs)) return {};
    for (size_t i = 0; isZero(source); source = n[++i]) position = position + source.size(axis);
  } else {
    position = n[1];
  }
  bool fits = source.number() && isModerate(source) && isAll(source.size(axis), 1);
  if (n.op == &prim::pad) fits = fits && isAll(n[3], 0);
  if (n.op == &prim::slice) {
    fits = axis == 0 && isAll(size, 1) && isIdentity(source);
    size = source.size(0);
  }
  if (!fits || !position.integer() || !size.integer()) return {};
  return Seed{source, axis, *position.integer(), *size.integer()};
}

/// What the operand of n is a reshape of, if that keeps the axes before n's own, and goes along it.
Expr innerStep(const Node& n, Expr operand) {
  const Expr inner = unreshaped(operand);
  const int64_t axis = n.integer("axis");
  const bool fits =
      inner.is(*n.op) && inner.node().integer("axis") == axis &&
      std::equal(inner.shape().begin(), inner.shape().begin() + axis, operand.shape().begin());
  return fits ? inner : Expr();
}

/// In nested loops, the seed for slope[:, i, k] is a pad of a pad. This gives one pad at i * K + k.
Expr flatSeed(const Node& n, const Exprs& in) {
  const int64_t axis = n.integer("axis");
  const Expr inner = innerStep(n, in[0]), size = n.result().size(axis);
  const std::optional<Seed> seed = inner ? seedAt(inner.node()) : std::nullopt;
  if (!seed || !isAll(in[3], 0) || !isAll(in[0].size(axis), 1) || !staticSizes({in[1], size}))
    return {};
  const Expr flat =
      embedSlice(seed->source, axis, size * seed->size, in[1] * seed->size + seed->position);
  return reshape(flat, withSize(in[0].shape(), axis, size));
}

/// The same for the slice of a slice that reads x[:, i, k].
Expr flatSlice(const Node& n, const Exprs& in) {
  const int64_t axis = n.integer("axis");
  const Expr inner = innerStep(n, in[0]), size = in[0].size(axis);
  if (!inner || !isAll(in[2], 1) || !isAll(inner.size(axis), 1)) return {};
  const Expr x = inner.node()[0], first = inner.node()[1];
  if (!staticSizes({in[1], first, size, x.size(axis)})) return {};
  const Expr flat = reshape(x, withSize(in[0].shape(), axis, x.size(axis) * size));
  return slice(flat, axis, first * size + in[1], 1);
}

Exprs withNestedLoopsFlat(const Exprs& results) {
  const auto isNested = [](const Node* n) {
    return n->op == &prim::pad && flatSeed(*n, n->inputs);
  };
  if (std::ranges::none_of(Body(results).nodes(), isNested)) return results;
  Rewriter rewriter([](const Node& old, const Exprs& inputs) {
    const Expr flat = old.op == &prim::pad                          ? flatSeed(old, inputs)
                      : old.op == &prim::slice && isPrecise(old[0]) ? flatSlice(old, inputs)
                                                                    : Expr();
    return flat ? Exprs{flat} : Exprs{};
  });
  return rebuilt(results, rewriter);
}

Seeds longestLoop(const Body& body) {
  std::map<std::tuple<int64_t, int64_t, int64_t>, Seeds> loops;
  for (const Node* node : body.nodes()) {
    const std::optional<Seed> seed = seedAt(*node);
    if (seed) loops[{seed->source.node().id, seed->axis, seed->size}][seed->position] = node;
  }
  Seeds longest;
  for (const auto& [each, seeds] : loops) {
    const bool hasGaps = seeds.rbegin()->first - seeds.begin()->first >= std::ssize(seeds);
    if (!hasGaps && seeds.size() > longest.size()) longest = seeds;
  }
  return longest;
}

class Roller {
 public:
  Roller(const Body& body, const Seeds& seeds)
      : body_(&body), first_(seeds.begin()->first), count_(std::ssize(seeds)) {
    level_ = mapLevel(count_);
    kinds_.emplace_back();
    for (const auto& [position, node] : seeds) join(*node, 0, position);
    for (const Node* node : body.nodes()) classify(*node);
  }

  Forms forms() {
    for (Kind& kind : kinds_) {
      if (std::ssize(kind.steps) == count_) roll(kind);
    }
    Forms forms;
    for (const Node* node : body_->nodes()) {
      const Expr y = node->result();
      const OriginScope origin(*node);
      if (const Kind* kind = rolledKindOf(y)) {
        forms[y] = select(exitMap(kind->rolled, level_), 0, members_.at(y).position - first_);
      } else if (const Expr all = node->op == &prim::add ? summed(y) : stacked(*node)) {
        forms[y] = all;
      }
    }
    return forms;
  }

 private:
  /// The nodes that play one part, each in its own step.
  struct Kind {
    Nodes steps;
    Expr rolled;
  };
  struct Member {
    size_t kind = 0;
    int64_t position = 0;
  };
  /// An operand is a kind, a value that all steps share, or the step's position.
  using Operand = std::pair<int64_t, int64_t>;
  using Signature = std::tuple<const Primitive*, Attributes, const Payload*, std::vector<Operand>>;

  void join(const Node& node, size_t kind, int64_t position) {
    members_[node.result()] = {kind, position};
    kinds_[kind].steps.push_back(&node);
  }

  bool slicesAt(const Node& n, int64_t position) const {
    return n.op == &prim::slice && n[1].integer() == position && isAll(n[2], 1) &&
           isPrecise(n[0]) && provablyAtLeast(n[0].size(n.integer("axis")), first_ + count_);
  }

  void classify(const Node& n) {
    if (members_.contains(n.result()) || !n.blocks.empty() || n.outputs.size() != 1 ||
        !isPrecise(n.result()) || n.op->unique) {
      return;
    }
    std::optional<int64_t> position;
    std::vector<Operand> operands;
    for (const Expr x : n.inputs) {
      const auto found = members_.find(x);
      if (found == members_.end()) {
        operands.emplace_back(x.node().id, x.value()->index);
        continue;
      }
      if (position && position != found->second.position) return;
      position = found->second.position;
      operands.emplace_back(-1, found->second.kind);
    }
    const auto isMember = [&](Expr x) { return members_.contains(x); };
    if (!position || !(isLinear(n, isMember) || n.op->elementwise)) return;
    if (slicesAt(n, *position)) operands[1] = {-2, 0};
    const Signature signature{n.op, n.attributes, n.payload.get(), operands};
    const auto [entry, isNew] = signatures_.emplace(signature, kinds_.size());
    if (isNew) kinds_.emplace_back();
    join(n, entry->second, *position);
  }

  const Kind* rolledKindOf(Expr x) const {
    const auto found = members_.find(x);
    if (found == members_.end() || !kinds_[found->second.kind].rolled) return nullptr;
    return &kinds_[found->second.kind];
  }

  Expr rolledSeed(const Node& n) const {
    const auto [source, axis, position, size] = *seedAt(n);
    const Expr seed = seedOf(level_, source.dtype());
    if (n.op == &prim::slice) return reshape(embedSlice(seed, 0, size, first_), n.result().shape());
    const Expr own = plainForm(
        expand(alongAxis(seed, axis, source.rank()), withSize(source.shape(), axis, count_)));
    return embedSlice(own * repeatedScalar(source), axis, size, first_);
  }

  void roll(Kind& kind) {
    const Node& n = *kind.steps.front();
    const OriginScope origin(n);
    if (&kind == kinds_.data()) {
      kind.rolled = rolledSeed(n);
      return;
    }
    Exprs inputs = n.inputs;
    for (Expr& x : inputs) x = members_.contains(x) ? rolledKindOf(x)->rolled : x;
    if (!slicesAt(n, members_.at(n.result()).position)) {
      kind.rolled = emitLike(n, inputs).front();
      return;
    }
    const int64_t axis = n.integer("axis");
    const Expr own = alongAxis(oneHot(level_, 1, count_), axis, n[0].rank());
    kind.rolled = sum(masked(slice(inputs[0], axis, first_, count_), own), {axis}, true);
  }

  /// A chain of additions that holds one term from each step.
  Expr summed(Expr total) const {
    const Nodes& users = body_->usersOf(total);
    if (users.size() == 1 && users[0] != nullptr && users[0]->op == &prim::add) return {};
    std::map<const Kind*, std::map<int64_t, int>> counts;
    Exprs terms, waiting = total.node().inputs;
    while (!waiting.empty()) {
      const Expr x = waiting.back();
      waiting.pop_back();
      const Kind* kind = rolledKindOf(x);
      if (kind == nullptr && x.is(prim::add) && body_->usersOf(x).size() == 1) {
        waiting.insert(waiting.end(), x.node().inputs.begin(), x.node().inputs.end());
        continue;
      }
      terms.push_back(x);
      if (kind != nullptr) ++counts[kind][members_.at(x).position];
    }
    std::erase_if(counts, [&](const auto& entry) {
      const auto isOnce = [](const auto& step) { return step.second == 1; };
      return std::ssize(entry.second) != count_ || !std::ranges::all_of(entry.second, isOnce);
    });
    if (counts.empty()) return {};
    Expr result = scalar(0, total.dtype());
    for (const auto& entry : counts) result = result + sumOverMap(entry.first->rolled, level_);
    for (const Expr x : terms) result = counts.contains(rolledKindOf(x)) ? result : result + x;
    return result;
  }

  /// A concatenation of all steps, in order.
  Expr stacked(const Node& n) const {
    if (n.op != &prim::concat || std::ssize(n.inputs) != count_) return {};
    const Kind* kind = rolledKindOf(n[0]);
    for (int64_t k = 0; k < count_; ++k) {
      if (kind == nullptr || rolledKindOf(n[k]) != kind) return {};
      if (members_.at(n[k]).position != first_ + k) return {};
    }
    const int64_t axis = n.integer("axis");
    return flatten(moveAxis(exitMap(kind->rolled, level_), 0, axis), axis, axis + 1);
  }

  const Body* body_;
  int64_t first_, count_;
  Expr level_;
  /// The seeds are the first. Each kind comes after those of its operands.
  std::vector<Kind> kinds_;
  std::map<Signature, size_t> signatures_;
  std::unordered_map<Expr, Member> members_;
};

}  // namespace

Exprs rollLoops(const Exprs& results) {
  const Exprs flat = withNestedLoopsFlat(results);
  Exprs current = flat;
  for (int loop = 0; loop < kMostLoops; ++loop) {
    const Body body(current);
    const Seeds seeds = longestLoop(body);
    if (seeds.size() < kFewestSteps) break;
    current = body.resultsWith(Roller(body, seeds).forms());
  }
  return current == flat ? results : current;
}

}  // namespace oge
