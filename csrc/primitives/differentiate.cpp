#include "primitives/differentiate.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/presence.h"

namespace oge {
namespace {

/// The nodes that gradients from `outputs` pass through, by id, leaving out those before `firstId`.
std::vector<const Node*> activeNodes(const Exprs& outputs, int64_t firstId) {
  return nodesBehind(outputs, [&](Expr x) { return x.active() && x.node().id >= firstId; });
}

/// Whether its gradient of zeros is zeros, whatever its operands hold.
bool keepsZeros(const Node& node) {
  return isOneOf(node, {&prim::tap, &prim::reshape, &prim::permute, &prim::expand, &prim::slice,
                        &prim::cast, &prim::add, &prim::subtract, &prim::negate, &prim::sum,
                        &prim::concat, &prim::pad, &prim::gather});
}

}  // namespace

Expr fitCotangent(Expr g, Expr x) {
  if (g.shape() == x.shape() && g.dtype() == x.dtype()) return g;
  return keepingPresence(g, [&](Expr each) {
    const Shape both = broadcastShapes(each.shape(), x.shape());
    return cast(sumTo(expand(each, both), x.shape()), x.dtype());
  });
}

struct Backward::State {
  /// The values that lie on a path to a target, each with the nodes on such a path that use it.
  std::unordered_map<Expr, std::vector<const Node*>> users;
  /// The nodes that have a gradient to pass on, and have not yet done so.
  std::unordered_set<const Node*> waiting;
  std::unordered_map<Expr, Expr> cotangents;
  /// The finished vmaps that this pass has gone back into. One that is still open is not among
  /// them: its samples each take a gradient of their own.
  Exprs reentered;

  Expr cotangentOf(Expr x) const {
    const auto found = cotangents.find(x);
    return found == cotangents.end() ? Expr() : found->second;
  }

  void accumulate(Expr x, Expr g) {
    if (!g || !users.contains(x)) return;
    g = fitCotangent(g, x);
    for (const Expr level : reentered) {
      if (variesOver(g, level) && !variesOver(x, level)) g = sumOverMap(g, level);
    }
    Expr& sum = cotangents[x];
    sum = addCotangents(sum, g);
  }

  static Exprs applyRule(const Node& node, const Exprs& g, const std::vector<bool>& wanted) {
    if (node.op->pullback != nullptr) return node.op->pullback(node, g, wanted);
    Exprs gradients(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) gradients[i] = node.op->gradient(node, i, g[0]);
    }
    return gradients;
  }

  /// In a run that has none of the cotangents, the node passes nothing on.
  static Exprs applyWherePresent(const Node& node, Exprs g, const std::vector<bool>& wanted) {
    const auto isPlain = [](Expr x) { return x && !x.is(prim::optional); };
    if (std::ranges::any_of(g, isPlain)) return applyRule(node, g, wanted);
    const Expr present = presenceOfAny(g);
    bool isZeroOtherwise = keepsZeros(node);
    for (Expr& each : g) {
      if (!each || presenceOf(each) != present) continue;
      isZeroOtherwise = isZeroOtherwise && needsNoMask(each);
      each = bare(each);
    }
    Exprs gradients = applyRule(node, g, wanted);
    for (Expr& each : gradients) each = onlyIf(present, each, isZeroOtherwise);
    return gradients;
  }

  void pullBack(const Node& node) {
    Exprs g;
    for (const Expr x : node.outputs) g.push_back(cotangentOf(x));
    if (std::none_of(g.begin(), g.end(), [](Expr x) { return static_cast<bool>(x); })) return;

    if (node.op == &prim::exit_map && std::ranges::count(reentered, node[1]) == 0) {
      reentered.push_back(node[1]);
    }
    const Exprs inputs = node.dependencies();
    std::vector<bool> wanted;
    for (const Expr x : inputs) wanted.push_back(users.contains(x));
    Origin origin = *node.origin;
    origin.gradient = true;
    const OriginScope scope(std::move(origin));
    try {
      const Exprs gradients = applyWherePresent(node, g, wanted);
      for (size_t i = 0; i < std::min(inputs.size(), gradients.size()); ++i) {
        accumulate(inputs[i], gradients[i]);
      }
    } catch (const Refusal& refusal) {
      // It only matters if an output needs this gradient, or a derivative of it.
      Exprs sources = inputs;
      std::copy_if(g.begin(), g.end(), std::back_inserter(sources),
                   [](Expr x) { return static_cast<bool>(x); });
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (wanted[i]) accumulate(inputs[i], poison(refusal, {typeOf(inputs[i])}, sources).front());
      }
    }
  }

  /// Runs every waiting node between x and the outputs, the latest first.
  void settle(Expr x) {
    std::vector<const Node*> nodes;
    const auto visit = [&](Expr value) {
      const auto found = users.find(value);
      if (found == users.end()) return;
      for (const Node* user : found->second) {
        if (waiting.erase(user) != 0) nodes.push_back(user);
      }
    };
    visit(x);
    for (size_t next = 0; next < nodes.size();
         ++next) {  // NOLINT(modernize-loop-convert): it grows.
      for (const Expr output : nodes[next]->outputs) visit(output);
    }
    std::sort(nodes.begin(), nodes.end(),
              [](const Node* a, const Node* b) { return a->id > b->id; });
    for (const Node* node : nodes) pullBack(*node);
  }
};

Backward::Backward(const Exprs& outputs, const Exprs& seeds, const Exprs& targets)
    : state_(std::make_unique<State>()) {
  const std::unordered_set<Expr> sought(targets.begin(), targets.end());
  int64_t firstId = std::numeric_limits<int64_t>::max();
  for (const Expr x : targets) {
    if (x) firstId = std::min(firstId, x.node().id);
  }
  for (const Node* node : activeNodes(outputs, firstId)) {
    bool leadsOn = false;
    for (const Expr x : node->dependencies()) {
      const auto found = state_->users.find(x);
      if (found == state_->users.end()) continue;
      found->second.push_back(node);
      leadsOn = true;
    }
    if (leadsOn) state_->waiting.insert(node);
    for (const Expr x : node->outputs) {
      if (x.active() && (leadsOn || sought.contains(x))) state_->users[x];
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) state_->accumulate(outputs[i], seeds.at(i));
}

Backward::~Backward() = default;

bool Backward::reaches(Expr x) const { return state_->users.contains(x); }

Expr Backward::gradientOf(Expr x) {
  state_->settle(x);
  return state_->cotangentOf(x);
}

Exprs Backward::gradientsOf(Exprs values) {
  for (Expr& x : values) x = gradientOf(x);
  return values;
}

void Backward::replace(Expr x, Expr g) {
  state_->settle(x);
  state_->cotangents.erase(x);
  state_->accumulate(x, g);
}

void Backward::add(Expr x, Expr g) { state_->accumulate(x, g); }

Exprs differentiate(const Exprs& outputs, const Exprs& seeds, const Exprs& targets) {
  Backward backward(outputs, seeds, targets);
  Exprs gradients = backward.gradientsOf(targets);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!gradients[i] && backward.reaches(targets[i])) gradients[i] = zerosLike(targets[i]);
  }
  return gradients;
}

Exprs leavesOf(const Exprs& outputs) {
  Exprs leaves;
  for (const Node* node : activeNodes(outputs, 0)) {
    if (node->op == &prim::tap && !node->inputs.back().active()) leaves.push_back(node->result());
  }
  return leaves;
}

}  // namespace oge
