// grad(), backward(), .grad, and what decides where gradients flow.
#include <algorithm>
#include <map>
#include <unordered_set>

#include "frontends/torchscript/interpreter.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/differentiate.h"
#include "primitives/presence.h"

namespace oge::script {
namespace {

using Kind = Item::Kind;

bool flagOf(const Item& item) {
  const std::optional<int64_t> known = item.number ? item.number.integer() : std::nullopt;
  if (!known) refuse("one of its flags is only known at run time", "Pass True or False.");
  return *known != 0;
}

Refusal needsRequiresGrad(const std::string& what) {
  return {Builder::current().origin(), what + " does not require a gradient",
          "Call requires_grad_() on the input, or on the example input, before it is used."};
}

/// The captures that a gradient reaches from one result of a block.
std::unordered_set<Expr> reachedCaptures(const Block& block, Expr result) {
  std::unordered_set<Expr> reached;
  walkGradientPaths({result}, [&](Expr x) {
    if (!isInside(x, block)) reached.insert(x);
    return isInside(x, block);
  });
  return reached;
}

/// For each value, when a gradient gets there: a branch may take the side that does not use it, and
/// a loop may make no step. Blocks inside those are not told apart.
std::unordered_map<Expr, Expr> whenReached(const Exprs& outputs, const Backward& backward) {
  std::map<int64_t, const Node*, std::greater<>> nodes;
  walkGradientPaths(outputs, [&](Expr x) {
    if (backward.reaches(x)) nodes.emplace(x.node().id, &x.node());
    return backward.reaches(x);
  });
  std::unordered_map<Expr, Expr> when;
  const auto add = [&](Expr x, Expr condition) {
    if (!backward.reaches(x)) return;
    Expr& known = when[x];
    known = known ? known | condition : condition;
  };
  for (Expr output : outputs) add(output, true);
  for (const auto& [id, node] : nodes) {
    for (size_t k = 0; k < node->outputs.size(); ++k) {
      if (!when.contains(node->outputs[k])) continue;
      const Expr here = when[node->outputs[k]];
      if (node->op == &prim::branch) {
        const auto first = reachedCaptures(*node->blocks[0], node->blocks[0]->results[k]);
        const auto second = reachedCaptures(*node->blocks[1], node->blocks[1]->results[k]);
        for (Expr x : node->dependencies()) {
          if (first.contains(x)) add(x, second.contains(x) ? here : here & (*node)[0]);
          if (second.contains(x) && !first.contains(x)) add(x, here & ~(*node)[0]);
        }
        continue;
      }
      Expr runs = true;
      if (const LoopView loop(*node); node->op == &prim::loop) {
        if (k < loop.carriedCount()) add(loop.initial(k), here);
        runs = loop.proceed() & (loop.count() > 0);
      }
      for (Expr x : node->dependencies()) add(x, here & runs);
    }
  }
  return when;
}

}  // namespace

Interpreter::Outcome Interpreter::useAutograd(const JitNode& node, const Items& inputs) {
  const std::string name = nameOf(node);
  if (!node.kind().is_aten() && !node.kind().is_prim()) return {};
  if (name == "is_grad_enabled") return Items{Item::ofNumber(gradMode_)};
  if (name == "set_grad_enabled") {
    gradMode_ = flagOf(inputs[0]);
    return Items{};
  }
  if (name == "backward") {
    const bool several = node.input(0)->type()->kind() == c10::TypeKind::ListType;
    const Item given =
        several || inputs[1].is(Kind::None)
            ? inputs[1]
            : memory_.create(Container::Kind::List, c10::ListType::ofTensors(), {inputs[1]});
    runBackward(several ? itemsOf(inputs[0]) : Items{inputs[0]}, given, flagOf(inputs[3]));
    return Items{};
  }
  if (name != "grad" && name != "requires_grad_" && name != "retain_grad") return {};
  if (inputs[0].is(Kind::Unknown)) return Items(node.outputs().size(), inputs[0]);
  if (name == "grad") {
    return Items{node.kind().is_aten() ? takeGradients(node, inputs)
                                       : readGrad(tensorOf(inputs[0]))};
  }
  Variable* tensor = tensorOf(inputs[0]);
  if (name == "requires_grad_") {
    const bool required = flagOf(inputs[1]);
    if (required && !isInexact(memory_.read(tensor).dtype())) {
      refuse("only a floating tensor can require a gradient", "Check the dtypes of the inputs.");
    }
    memory_.functionaliser().setRequiresGrad(tensor, required);
  } else if (!tensor->state.isLeaf && !tensor->state.retainsGrad) {
    memory_.change(tensor).retainsGrad = true;
  }
  memory_.gradHolders.push_back(tensor);
  return Items(node.outputs().size(), Item::ofTensor(tensor));
}

Item Interpreter::readGrad(Variable* tensor) {
  Item grad = memory_.gradOf(tensor);
  if (grad.is(Kind::None) && !tensor->requiresGrad()) {
    if (host_.missesGradient) host_.missesGradient(tensor);
    grad.refusal = std::make_shared<Refusal>(needsRequiresGrad("the tensor whose .grad is read"));
  }
  return grad;
}

/// Returns whether every output requires a gradient.
bool Interpreter::gatherRoots(const Items& outputs, const Item& given, Exprs& edges, Exprs& seeds) {
  const Items cotangents = given.is(Kind::None) ? Items(outputs.size()) : itemsOf(given);
  if (cotangents.size() != outputs.size()) refuse("it needs one gradient for each output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    Variable* output = tensorOf(outputs[i]);
    const Expr value = memory_.read(output);
    if (!output->requiresGrad()) {
      if (!deferred_) deferred_ = needsRequiresGrad("the output");
      return false;
    }
    edges.push_back(output->state.edge);
    if (cotangents[i].is(Kind::None)) {
      assume(eq(numel(value.shape()), 1),
             "an output that is no scalar needs a gradient to be given");
      seeds.push_back(fullLike(value, 1));
    } else {
      seeds.push_back(memory_.read(tensorOf(cotangents[i])));
    }
  }
  return true;
}

/// The living leaves, or the tensors that retain their gradients.
std::vector<Variable*> Interpreter::holders(bool leaves) {
  std::vector<Variable*> found;
  std::unordered_set<Variable*> seen;
  for (Variable* tensor : memory_.gradHolders) {
    const Variable::State& state = tensor->state;
    if (memory_.alive(tensor) && state.edge &&
        (leaves ? state.isLeaf : state.retainsGrad && !state.isLeaf) &&
        seen.insert(tensor).second) {
      found.push_back(tensor);
    }
  }
  return found;
}

Item Interpreter::takeGradients(const JitNode& node, const Items& inputs) {
  const Items wrt = itemsOf(inputs[1]);
  const Items outputs = itemsOf(inputs[0]);
  const auto giveUp = [&](const Item& why) { return listOf(node, Items(wrt.size(), why)); };
  for (const Items* items : {&wrt, &outputs}) {
    const auto unknown = std::ranges::find(*items, Kind::Unknown, &Item::kind);
    if (unknown != items->end()) return giveUp(*unknown);
  }
  Exprs targets;
  for (const Item& item : wrt) {
    Variable* tensor = tensorOf(item);
    memory_.read(tensor);
    targets.push_back(tensor->state.edge);
    if (tensor->requiresGrad()) continue;
    if (host_.missesGradient) host_.missesGradient(tensor);
    if (!deferred_) deferred_ = needsRequiresGrad("a tensor that it is taken with respect to");
  }
  Exprs edges;
  Exprs seeds;
  gatherRoots(outputs, inputs[2], edges, seeds);
  if (deferred_) return giveUp(Item::unknown(*deferred_));
  memory_.checkComplete(edges, targets, false);

  const bool createGraph = flagOf(inputs[4]);
  const ZerosWatch zeros;
  Backward backward(edges, seeds, targets);
  const bool allowUnused = flagOf(inputs[5]);
  auto when = allowUnused ? whenReached(edges, backward) : std::unordered_map<Expr, Expr>();
  Items gradients;
  for (Expr target : targets) {
    Item& gradient = gradients.emplace_back();
    if (allowUnused && !when.contains(target)) continue;
    if (!backward.reaches(target)) {
      refuse("the output does not depend on one of the tensors", "Pass allow_unused=True.");
    }
    Expr g = backward.gradientOf(target);
    zeros.check(g, host_.assume);
    g = g ? g : zerosLike(target);
    gradient = Item::ofTensor(memory_.functionaliser().create(createGraph ? g : stopGradient(g)));
    if (allowUnused && when[target].integer() != 1) gradient.present = when[target];
  }
  for (Variable* tensor : holders(false)) {
    if (backward.reaches(tensor->state.edge))
      accumulate(tensor, backward.gradientOf(tensor->state.edge), createGraph);
  }
  return listOf(node, gradients);
}

void Interpreter::runBackward(const Items& outputs, const Item& given, bool createGraph) {
  Exprs edges;
  Exprs seeds;
  if (!gatherRoots(outputs, given, edges, seeds)) return;
  std::vector<Variable*> receivers = holders(true);
  for (Variable* tensor : holders(false)) receivers.push_back(tensor);
  Exprs targets;
  for (const Variable* tensor : receivers) targets.push_back(tensor->state.edge);
  memory_.checkComplete(edges, targets, true);

  const ZerosWatch zeros;
  Backward backward(edges, seeds, targets);
  for (size_t i = 0; i < receivers.size(); ++i) {
    if (!backward.reaches(targets[i])) continue;
    zeros.check(backward.gradientOf(targets[i]), host_.assume);
    accumulate(receivers[i], backward.gradientOf(targets[i]), createGraph);
    const auto ancestry = memory_.ancestry.find(targets[i]);
    if (ancestry == memory_.ancestry.end()) continue;
    for (Variable* leaf : ancestry->second.leaves) {
      if (backward.reaches(leaf->state.edge)) continue;
      memory_.setGrad(
          leaf,
          Item::unknown(Refusal(
              Builder::current().origin(),
              "only run time knows whether it adds to the .grad of a tensor from before the loop",
              "Use torch.autograd.grad.")));
    }
  }
}

void Interpreter::accumulate(Variable* tensor, Expr g, bool createGraph) {
  const Item old = memory_.gradOf(tensor);
  const bool inPlace = old.is(Kind::Tensor) && !old.present && !createGraph;
  Variable* grad = memory_.functionaliser().accumulate(
      {memory_.current(old.tensor), old.present, inPlace}, tensor->state.edge, g, createGraph);
  if (inPlace) return memory_.didWrite(grad, false);
  memory_.setGrad(tensor, Item::ofTensor(grad));
}

}  // namespace oge::script
