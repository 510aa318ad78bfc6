#include "frontends/eager/integers.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

bool isCount(Expr x) {
  const Node& n = x.node();
  if (x.value()->isSize || x.integer() || isOneOf(n, {&prim::argmax, &prim::argmin})) return true;
  if (x.is(prim::cast)) return n[0].dtype() == DType::Bool;
  if (isOneOf(n, {&prim::reshape, &prim::sum})) return isCount(n[0]);
  return isOneOf(n, {&prim::polynomial, &prim::size_quotient, &prim::size_relu,
                     &prim::size_broadcast}) &&
         std::ranges::all_of(n.inputs, isCount);
}

/// The integers that each one gets its magnitude from, also in an earlier iteration or run.
class Feedback {
 public:
  explicit Feedback(const Program& program) {
    for (const Expr x : program.inputs) {
      const auto next = std::ranges::find(program.outputNames, x.node().text("name") + ".next");
      if (next == program.outputNames.end()) continue;
      joined_[x] = {program.outputs[next - program.outputNames.begin()]};
    }
    for (const Node* node : reachableNodes(program.outputs)) {
      for (size_t i = 0; node->op == &prim::branch && i < node->outputs.size(); ++i) {
        joined_[node->outputs[i]] = {node->blocks[0]->results[i], node->blocks[1]->results[i]};
      }
      const LoopView loop(*node);
      for (size_t i = 0; node->op == &prim::loop && i < loop.carriedCount(); ++i) {
        joined_[loop.parameter(i)] = joined_[loop.last(i)] = {loop.initial(i), loop.next(i)};
      }
    }
  }

  /// By at least how much `x` multiplies what it was itself.
  double gain(Expr x) const {
    const Expr value = x.node()[0];
    const auto isFed = [&](Expr each) { return comesFrom(each, x); };
    if (!value.is(prim::polynomial)) return value.is(prim::negate) || !isFed(value) ? 0 : 2;
    double total = 0;
    for (const Term& term : termsOf(value.node())) {
      if (term.coefficient == -1 || std::ranges::none_of(term.factors, isFed)) continue;
      total += std::abs(static_cast<double>(term.coefficient)) *
               static_cast<double>(term.factors.size());
    }
    return total;
  }

 private:
  bool comesFrom(Expr x, Expr source) const {
    // A remainder and a minimum are polynomials in these, and keep a number small.
    const auto limits = [](Expr each) {
      return isOneOf(each.node(), {&prim::size_quotient, &prim::size_relu, &prim::remainder,
                                   &prim::divide, &prim::minimum});
    };
    std::unordered_set<Expr> seen;
    for (Exprs waiting{x}; !waiting.empty();) {
      const Expr each = waiting.back();
      waiting.pop_back();
      if (each == source) return true;
      if (!isSizeLike(each) || !seen.insert(each).second || limits(each)) continue;
      const auto found = joined_.find(each);
      const Exprs& earlier = found != joined_.end() ? found->second : each.node().inputs;
      if (each.is(prim::polynomial) && std::ranges::any_of(earlier, limits)) continue;
      waiting.insert(waiting.end(), earlier.begin(), earlier.end());
    }
    return false;
  }

  std::unordered_map<Expr, Exprs> joined_;
};

}  // namespace

IntegerKind integerKind(Expr scalar) {
  while (scalar.is(prim::reshape)) scalar = scalar.node()[0];
  const Node& n = scalar.node();
  if (isCount(scalar)) return IntegerKind::Size;
  if (scalar.is(prim::cast) && isInteger(n[0].dtype())) return IntegerKind::Narrow;
  const bool isState = scalar.is(prim::input) && n.payload;
  const bool isVariable = std::ranges::count(n.block->parameters, scalar) > 0;
  return isState || isVariable ? IntegerKind::Carried : IntegerKind::Any;
}

std::vector<std::string> growingIntegers(const Program& program, const std::string& message) {
  std::vector<const Node*> checks = reachableNodes(program.outputs);
  std::erase_if(checks, [&](const Node* node) {
    return node->op != &prim::check || node->text("message").find(message) == std::string::npos;
  });
  if (checks.empty()) return {};
  const Feedback feedback(program);
  std::vector<std::string> lines;
  for (const Node* check : checks) {
    if (feedback.gain(check->result()) >= 2) lines.push_back(check->origin->location);
  }
  return lines;
}

}  // namespace oge
