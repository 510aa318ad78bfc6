#include "passes/factors.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/estimate.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Shorter rows leave little to gain.
constexpr int64_t kShortestRow = 16;
/// With more factors held back, the rest could leave the range of its dtype.
constexpr int kMostFactors = 3;

/// A factor has one number for each row, or is one stored row.
enum class Kind : uint8_t { PerRow, StoredRow };
/// What a node does with an operand whose factor is held back.
enum class Use : uint8_t { Needs, PassesOn, Absorbs };

/// base * factor. Without a factor, a plain value.
struct Scaled {
  Expr base, factor;
  int count = 0;

  Expr value() const { return factor ? base * factor : base; }
};

bool hasRows(Expr x) {
  return (x.dtype() == DType::Float || x.dtype() == DType::Double) && x.rank() >= 2 &&
         x.size(-1).integer() >= kShortestRow && !isStored(x);
}

/// Which operand of a product is a factor of the other.
std::optional<size_t> factorIn(const Node& n, Kind kind) {
  for (size_t i = 0; i < 2 && n.op == &prim::multiply; ++i) {
    const Expr f = n[i];
    if (n[1 - i].shape() != n.result().shape() || !isModerate(f)) continue;
    const bool isPerRow = f.rank() == 0 || isAll(f.size(-1), 1);
    const bool isRow = !isPerRow && isStored(f) && numel(f.shape()) == f.size(-1);
    if (kind == Kind::PerRow ? isPerRow : isRow) return i;
  }
  return std::nullopt;
}

/// base * a.factor * b.factor
Scaled joined(Expr base, const Scaled& a, const Scaled& b) {
  if (!a.factor || !b.factor) return {base, a.factor ? a.factor : b.factor, a.count + b.count};
  const Scaled both{base, a.factor * b.factor, a.count + b.count};
  const bool isSafe = both.count <= kMostFactors && isModerate(both.factor) &&
                      (isStored(a.factor) || isStored(b.factor));
  return isSafe ? both : Scaled{both.value()};
}

class Deferral {
 public:
  Deferral(const Program& program, Kind kind) : kind_(kind) {
    const std::vector<const Node*> nodes = reachableNodes(program.outputs);
    for (const Node* node : nodes) label(*node);
    needed_.insert(program.outputs.begin(), program.outputs.end());
    for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
      const Node& n = **it;
      // No factor is held back on the way into a block, or out of it.
      for (const Block* block : n.blocks)
        needed_.insert(block->results.begin(), block->results.end());
      const Exprs operands = n.dependencies();
      for (size_t i = 0; i < operands.size(); ++i) {
        const Use use = labels_.contains(operands[i]) ? useOf(n, i) : Use::Needs;
        if (use == Use::Needs || (use == Use::PassesOn && !isHeldBack(n.result()))) {
          needed_.insert(operands[i]);
        }
      }
      hasWork_ = hasWork_ || isHeldBack(n.result());
    }
  }

  bool hasWork() const { return hasWork_; }

  /// Every value is built in full too. That is dead code where all its users take the parts.
  Exprs rewrite(const Node& old, const Exprs& inputs) {
    const bool takesParts =
        std::ranges::any_of(old.inputs, [&](Expr x) { return held_.contains(x); });
    if (!takesParts && !isHeldBack(old.result())) return {};
    const Scaled result = partsOf(old, inputs);
    if (!result.base) return {};
    if (result.factor && isHeldBack(old.result())) held_[old.result()] = result;
    return {result.value()};
  }

 private:
  bool isHeldBack(Expr x) const { return labels_.contains(x) && !needed_.contains(x); }

  /// Values that could have a factor held back get a number, which is equal if the factors are.
  void label(const Node& n) {
    if (!n.origin->gradient || !hasRows(n.result())) return;
    uint64_t label = 0;
    for (size_t i = 0; i < n.inputs.size(); ++i) {
      const auto found = labels_.find(n[i]);
      if (found == labels_.end() || useOf(n, i) == Use::Needs) continue;
      if (n.op == &prim::multiply) label += found->second;
      if (n.op != &prim::multiply && useOf(n, i) == Use::PassesOn) label = found->second;
    }
    if (const auto i = factorIn(n, kind_)) label += n[*i].node().id + 1;
    if (label != 0) labels_[n.result()] = label;
  }

  Use useOf(const Node& n, size_t i) const {
    if (!n.origin->gradient || !n.blocks.empty()) return Use::Needs;
    if (n.op == &prim::sum) {
      return n.integers("axes") == Ints{n[0].rank() - 1} ? Use::Absorbs : Use::Needs;
    }
    if (n.op == &prim::matmul && i == 0 && n[1].rank() == 2) {
      if (kind_ == Kind::PerRow) return Use::PassesOn;
      // The weight is stored once more for each factor.
      const bool pays =
          isStored(n[1]) && Estimate().elements(n[0]) >= 8 * Estimate().elements(n[1]);
      return pays ? Use::Absorbs : Use::Needs;
    }
    // Its form for ONNX weights the rows as it adds them.
    if (n.op == &prim::scatter_add && kind_ == Kind::PerRow && n[0].rank() == 2)
      return Use::Absorbs;
    if (n[i].shape() != n.result().shape()) return Use::Needs;
    if (n.op == &prim::multiply) return factorIn(n, kind_) ? Use::Absorbs : Use::PassesOn;
    if (n.op == &prim::negate) return Use::PassesOn;
    if (n.op != &prim::add && n.op != &prim::subtract) return Use::Needs;
    const auto other = labels_.find(n[1 - i]);
    return other != labels_.end() && other->second == labels_.at(n[i]) ? Use::PassesOn : Use::Needs;
  }

  /// Nothing if the node is to be copied.
  Scaled partsOf(const Node& n, const Exprs& inputs) const {
    const auto operand = [&](size_t i) {
      const auto found = held_.find(n[i]);
      return found == held_.end() ? Scaled{inputs[i]} : found->second;
    };
    if (const auto i = factorIn(n, kind_)) {
      return joined(operand(1 - *i).base, operand(1 - *i), {{}, inputs[*i], 1});
    }
    const Scaled a = operand(0);
    if (n.op == &prim::multiply) return joined(a.base * operand(1).base, a, operand(1));
    if (!a.factor || n.op == &prim::scatter_add) return {};
    if (kind_ == Kind::StoredRow && n.op == &prim::sum) return {};
    if (kind_ == Kind::StoredRow && n.op == &prim::matmul) {
      return {matmul(a.base, reshape(a.factor, {a.base.size(-1), 1}) * inputs[1])};
    }
    Exprs bases = inputs;
    bases[0] = a.base;
    if (n.op == &prim::add || n.op == &prim::subtract) {
      if (operand(1).factor != a.factor) return {};
      bases[1] = operand(1).base;
    }
    return {emitLike(n, bases).front(), a.factor, a.count};
  }

  Kind kind_;
  bool hasWork_ = false;
  std::unordered_map<Expr, uint64_t> labels_;
  /// The values that some user needs in full.
  std::unordered_set<Expr> needed_;
  std::unordered_map<Expr, Scaled> held_;
};

}  // namespace

Program deferFactors(const Program& program) {
  Program current = program;
  for (const Kind kind : {Kind::StoredRow, Kind::PerRow}) {
    Deferral deferral(current, kind);
    if (!deferral.hasWork()) continue;
    current = Rewriter([&](const Node& old, const Exprs& inputs) {
      return deferral.rewrite(old, inputs);
    })(current);
  }
  return current;
}

}  // namespace oge
