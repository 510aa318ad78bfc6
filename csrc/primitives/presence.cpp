#include "primitives/presence.h"

#include <algorithm>
#include <unordered_map>

#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

struct Watch : Payload {
  bool isPassed = false;
};

thread_local size_t watchesPassed = 0, singularPassed = 0;

/// Whether its block may compute x with a primitive whose derivative is infinite somewhere.
bool hasSingularity(Expr x) {
  return std::ranges::any_of(reachableNodes({x}), [&](const Node* node) {
    const bool isSmooth = node->op == &prim::pow && (*node)[1].number().value_or(0) >= 2;
    const bool isQuotient = node->op == &prim::divide && !(*node)[1].number();
    const bool isSingular = node->op == &prim::sqrt || node->op == &prim::log ||
                            node->op == &prim::log1p || isQuotient ||
                            (node->op == &prim::pow && !isSmooth);
    return node->block == x.node().block && (isSingular || !node->blocks.empty());
  });
}

/// A formula's value for each of the 64 cases of six conditions, one bit a case.
class TruthTable {
 public:
  uint64_t of(Expr x) {
    if (const auto constant = x.integer()) return *constant != 0 ? ~uint64_t{0} : 0;
    if (const auto found = known_.find(x); found != known_.end()) return found->second;
    const uint64_t bits = computed(x);
    return known_[x] = bits;
  }

  /// The formula is too large, and the bits mean nothing.
  bool isFull() const { return conditions_ > kRoom; }

 private:
  static constexpr unsigned kRoom = 6;

  uint64_t computed(Expr x) {
    const Node& node = x.node();
    if (++nodes_ > 256) conditions_ = kRoom + 1;
    if (isFull()) return 0;
    if (x.is(prim::logical_not)) return ~of(node[0]);
    if (x.is(prim::logical_and)) return of(node[0]) & of(node[1]);
    if (x.is(prim::logical_or)) return of(node[0]) | of(node[1]);
    if (x.is(prim::equal) && node[0].dtype() == DType::Bool) return ~(of(node[0]) ^ of(node[1]));
    uint64_t bits = 0;
    for (unsigned i = 0; i < 64; ++i) bits |= uint64_t{(i >> conditions_) & 1U} << i;
    ++conditions_;
    return bits;
  }

  std::unordered_map<Expr, uint64_t> known_;
  unsigned conditions_ = 0, nodes_ = 0;
};

}  // namespace

namespace prim {

const Primitive optional{
    .name = "optional",
    .infer = [](const Node& node) { return Types{typeOf(node[0])}; },
    .gradient = [](const Node& node, size_t i,
                   Expr g) { return i == 2 ? onlyIf(node[1], g) : Expr(); },
    .takesComplex = true,
};

const Primitive by_order{
    .name = "by_order",
    .unique = true,
    .infer = [](const Node& node) { return Types{typeOf(node[0])}; },
};

}  // namespace prim

size_t settledOperand(const Node& byOrder) { return byOrder.data<Watch>().isPassed ? 1 : 0; }

Expr onlyIf(Expr present, Expr g, bool isZeroOtherwise) {
  if (!g || present.integer() == 0) return {};
  if (present.integer() == 1 || presenceOf(g) == present) return g;
  const Expr value = isZeroOtherwise ? g : masked(g, present);
  const Expr both = g.is(prim::optional) ? present & presenceOf(g) : present;
  return emit(prim::optional, {stopGradient(value), both, bare(g)});
}

Expr absentIfZeros(Expr g, Expr item) {
  const auto watch = std::make_shared<Watch>();
  const Expr watched = withGradient(g, {g}, [watch, item](const Exprs&, Expr, Expr next) {
    watch->isPassed = true;
    ++watchesPassed;
    singularPassed += hasSingularity(item) ? 1 : 0;
    return Exprs{next};
  });
  const Expr value = stopGradient(item);
  const Expr isHarmless = ~any(isNan(value) | isInf(value), allAxes(g));
  const Expr isUsed = any(ne(stopGradient(g), 0), allAxes(g));
  return onlyIf(emit(prim::by_order, {isUsed, isUsed | isHarmless}, {}, watch), watched, true);
}

ZerosWatch::ZerosWatch() : before_(watchesPassed), singularBefore_(singularPassed) {}

bool ZerosWatch::isLikely() const { return singularPassed != singularBefore_; }

void ZerosWatch::check(Expr gradient,
                       const std::function<void(Expr, const std::string&)>& assume) const {
  if (!gradient || watchesPassed == before_) return;
  const Expr g = stopGradient(gradient);
  assume(~any(isNan(g), allAxes(g)),
         "a second derivative through an indexed list of dynamic length has no NaN, which could "
         "come from an item that is not read");
}

Expr presenceOf(Expr g) { return g.is(prim::optional) ? g.node()[1] : Expr(static_cast<bool>(g)); }

bool isAlwaysPresent(Expr g) {
  TruthTable table;
  return table.of(presenceOf(g)) == ~uint64_t{0} && !table.isFull();
}

Expr presenceOfAny(const Exprs& cotangents) {
  Expr any = false;
  for (const Expr g : cotangents) {
    if (!g) continue;
    const Expr present = presenceOf(g);
    if (present.integer() == 1) return present;
    any = any.integer() == 0 || any == present ? present : any | present;
  }
  return any;
}

Expr bare(Expr g) { return g.is(prim::optional) ? g.node()[2] : g; }

bool needsNoMask(Expr g) { return !g || stripped(g) == stripped(bare(g)); }

Expr keepingPresence(Expr g, const std::function<Expr(Expr)>& function) {
  return onlyIf(presenceOf(g), function(bare(g)), needsNoMask(g));
}

Expr addCotangents(Expr a, Expr b) {
  if (!a || !b) return a ? a : b;
  if (!a.is(prim::optional) && !b.is(prim::optional)) return a + b;
  if (presenceOf(a) != presenceOf(b)) return onlyIf(presenceOfAny({a, b}), a + b, true);
  return onlyIf(presenceOf(a), bare(a) + bare(b), needsNoMask(a) && needsNoMask(b));
}

}  // namespace oge
