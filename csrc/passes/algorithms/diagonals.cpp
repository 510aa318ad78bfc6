// A diagonal entry of a matrix F is <e, F e>, for a seed e. Any step of F can move to the other
// side, as its transpose: <e, B A e> = <B' e, A e>. A Hessian is symmetric, so for its second half
// B' e is a value that the first half computes anyway. For two layers with slopes s and curvatures
// c, the trace
//
//     z1 = e @ w1;  z2 = (z1 * s1) @ w2
//     sum over e of <e, ((z2 * c2) @ w2.T * s1 + z1 * c1) @ w1.T>
//
// becomes
//
//     sum((sum over e of z2 * z2) * c2) + sum((sum over e of z1 * z1) * c1)
//
// Axes that the diagonal keeps, such as a batch, must not be mixed by the steps that move.
#include <algorithm>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/linear.h"
#include "passes/algorithms/shortcut.h"
#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

constexpr double kMostWorkLeft = 0.95;

/// sum(value * seed, axes), where the seed is a one_hot of the level, broadcast.
struct Diagonal {
  const Node* sum = nullptr;
  Expr value, seed, level;
};

std::optional<Diagonal> diagonalAt(const Node& sum) {
  if (sum.op != &prim::sum || !isPrecise(sum[0])) return std::nullopt;
  const Node& product = sum[0].node();
  const bool masks = product.op == &prim::where && isAll(product[2], 0);
  for (size_t i = 0; i < 2 && (masks || product.op == &prim::multiply); ++i) {
    const Expr value = product[1 - i];
    Expr hot = unreshaped(product[i]);
    if (hot.is(prim::cast)) hot = hot.node()[0];
    if (!hot.is(prim::one_hot) || !isPrecise(value) || value.shape() != sum[0].shape()) continue;
    const Expr seed = reshape(cast(hot, value.dtype()), product[i].shape());
    return Diagonal{&sum, value, plainForm(expand(seed, value.shape())), hot.node()[0]};
  }
  return std::nullopt;
}

bool isCostly(const Node& node) {
  return isOneOf(node, {&prim::matmul, &prim::conv, &prim::conv_input, &prim::conv_weight});
}

/// base * factor, where all directions share the factor.
struct Factored {
  Expr base, factor;
};

class Folding {
 public:
  Folding(const Diagonal& diagonal, const Body& body, Work& work)
      : diagonal_(diagonal),
        body_(&body),
        work_(&work),
        part_(LinearPart::behind(diagonal.value, diagonal.level)),
        transposed_(part_) {}

  /// The diagonal, or with `summed` its sum over all directions. Nothing if it cannot be folded.
  Expr folded(bool summed) {
    const Expr value = diagonal_.value;
    if (!part_.contains(value) || part_.crossesMapOf(value)) return {};
    for (const int64_t axis : allAxes(value)) {
      if (isAll(diagonal_.sum->result().size(axis), 1)) continue;
      kept_.emplace_back(diagonal_.seed, axis, diagonal_.level);
    }
    transposed_.add(value, diagonal_.seed);
    moved_.insert(&(*diagonal_.sum)[0].node());
    Expr total;
    for (auto it = part_.nodes().rbegin(); it != part_.nodes().rend(); ++it) {
      const Expr g = transposed_.cotangentOf((*it)->result());
      if (!g || move(**it)) continue;
      const Expr term = product((*it)->result(), g, summed);
      if (!term) return {};
      total = total ? total + term : term;
    }
    return total;
  }

 private:
  using Places = std::vector<Place>;

  bool varies(Expr x) const { return variesOver(x, diagonal_.level); }

  /// Where the axes that the diagonal keeps lie in a cotangent. Nothing if they are mixed.
  std::optional<Places> placesIn(Expr g) {
    Places places;
    for (Rows& rows : kept_) {
      const std::optional<Place> place = rows.in(g);
      if (!place) return std::nullopt;
      places.push_back(*place);
    }
    return places;
  }

  /// Whether the transpose of a product is computed anyway, or costs far less than the product.
  bool pays(const Node& node, Expr share) const {
    const Expr x = unreshaped(share);
    if (part_.contains(x)) return x.node().id < node.id;
    return isCostly(x.node()) && 2 * work_->of(x.node()) < work_->of(node);
  }

  bool move(const Node& node) {
    const auto isMoved = [&](const Node* user) { return moved_.contains(user); };
    if (node.result() == part_.seed() || isOneOf(node, {&prim::enter_map, &prim::exit_map}) ||
        !std::ranges::all_of(body_->usersOf(node.result()), isMoved)) {
      return false;
    }
    const Transposition::Shares shares = transposed_.sharesOf(node);
    for (const auto& [x, share] : shares) {
      if (!placesIn(share) || (isCostly(node) && !pays(node, share))) return false;
    }
    for (const auto& [x, share] : shares) transposed_.add(x, share);
    moved_.insert(&node);
    return true;
  }

  Factored factored(Expr x, int depth) {
    if (const auto found = factored_.find(x); found != factored_.end()) return found->second;
    const Node& n = x.node();
    Factored result{x, scalar(1, x.dtype())};
    if (depth > 0 && isOneOf(n, {&prim::add, &prim::subtract}) && varies(n[0]) && varies(n[1])) {
      const Factored a = factored(n[0], depth - 1), b = factored(n[1], depth - 1);
      if (a.base == b.base) result = {a.base, emitLike(n, {a.factor, b.factor}).front()};
    } else if (depth > 0 && n.op == &prim::reshape) {
      const auto [base, factor] = factored(n[0], depth - 1);
      const auto moved = [&](Expr y) {
        return reshapedPlainly(expand(y, n[0].shape()), x.shape());
      };
      result = {moved(base), factor.rank() == 0 ? factor : moved(factor)};
    } else if (depth > 0 && isOneOf(n, {&prim::multiply, &prim::divide, &prim::negate})) {
      const size_t i = varies(n[0]) ? 0 : 1;
      Exprs inputs = n.inputs;
      result = factored(n[i], depth - 1);
      inputs[i] = result.factor;
      result.factor = emitLike(n, inputs).front();
    }
    return factored_[x] = result;
  }

  /// <x, g>, in the shape of the diagonal.
  Expr product(Expr x, Expr g, bool summed) {
    constexpr int kDeepest = 32;
    const std::optional<Places> kept = placesIn(g);
    if (!kept || !varies(g) || !std::ranges::is_sorted(*kept, {}, &Place::axis)) return {};
    Ints axes = allAxes(x);
    for (const Place& place : *kept) {
      if (!place.isWholeAxisOf(x)) return {};
      std::erase(axes, place.axis);
    }
    const OriginScope origin(x.node());
    const Factored a = factored(x, kDeepest), b = factored(g, kDeepest);
    const Expr bases = summed ? sumOverMap(a.base * b.base, diagonal_.level) : a.base * b.base;
    const Expr term = sum(expand(bases * (a.factor * b.factor), x.shape()), axes, true);
    return cast(reshape(term, diagonal_.sum->result().shape()), diagonal_.value.dtype());
  }

  Diagonal diagonal_;
  const Body* body_;
  Work* work_;
  LinearPart part_;
  Transposition transposed_;
  std::unordered_set<const Node*> moved_;
  std::vector<Rows> kept_;
  std::unordered_map<Expr, Factored> factored_;
};

/// The sum over all directions, if that is the only use of the diagonal.
Expr traceOf(const Diagonal& diagonal, const Body& body) {
  for (Expr x = diagonal.sum->result();;) {
    const Nodes& users = body.usersOf(x);
    if (users.size() != 1 || users[0] == nullptr) return {};
    const Node& user = *users[0];
    x = user.result();
    if (user.op == &prim::reshape) continue;
    const bool sums = user.op == &prim::exit_map && user.integer("sum") != 0;
    return sums && user[1] == diagonal.level ? x : Expr();
  }
}

}  // namespace

Exprs foldDiagonals(const Exprs& results) {
  const Body body(results);
  Work work(body.levels());
  Forms forms;
  for (const Node* node : body.nodes()) {
    const std::optional<Diagonal> diagonal = diagonalAt(*node);
    if (!diagonal || body.usersOf((*node)[0]).size() != 1) continue;
    const OriginScope origin(*node);
    const Expr level = diagonal->level, trace = traceOf(*diagonal, body);
    const Expr old = trace ? trace : node->result();
    const Expr fast = Folding(*diagonal, body, work).folded(static_cast<bool>(trace));
    const int64_t first = level.node().id;
    if (!fast || work.behind({fast}, first) > kMostWorkLeft * work.behind({old}, first)) continue;
    const Expr entry = separateCopies(node->outputs, level).front();
    forms[old] = reshape(shortcut(fast, trace ? sumOverMap(entry, level) : entry), old.shape());
  }
  return body.resultsWith(std::move(forms));
}

}  // namespace oge
