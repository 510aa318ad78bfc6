#include "frontends/eager/user_code.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "frontends/eager/bindings.h"
#include "frontends/eager/calls.h"
#include "primitives/all.h"
#include "primitives/presence.h"

namespace oge {
namespace {

using Gradients = UserCode::Gradients;
using Action = std::function<Gradients(const Gradients&)>;
using AutogradNode = torch::autograd::Node;

struct Before : torch::autograd::FunctionPreHook {
  explicit Before(Action run) : action(std::move(run)) {}
  Gradients operator()(const Gradients& gradients) override { return action(gradients); }
  Action action;
};

struct After : torch::autograd::FunctionPostHook {
  explicit After(Action run) : action(std::move(run)) {}
  Gradients operator()(const Gradients& results, const Gradients& /*inputs*/) override {
    return action(results);
  }
  Action action;
};

/// Puts a hook at the front or the back of a list, and returns how to take it out again.
template <class Hook, class List>
std::function<void()> insert(List& hooks, bool front, Action action) {
  auto hook = std::make_unique<Hook>(std::move(action));
  const void* address = hook.get();
  hooks.insert(front ? hooks.begin() : hooks.end(), std::move(hook));
  return [&hooks, address] {
    std::erase_if(hooks, [&](const auto& each) { return each.get() == address; });
  };
}

Exprs tapsOfInputs(Bindings& bindings, AutogradNode& node) {
  Exprs taps;
  for (uint32_t i = 0; i < node.num_inputs(); ++i) taps.push_back(bindings.tapOf(node, i));
  return taps;
}

Exprs tapsOfNextEdges(Bindings& bindings, AutogradNode& node) {
  Exprs taps;
  for (const auto& edge : node.next_edges()) {
    taps.push_back(edge.function ? bindings.tapOf(*edge.function, edge.input_nr) : Expr());
  }
  return taps;
}

}  // namespace

UserCode::UserCode(Recorder& recorder, Backward& backward, const std::vector<AutogradNode*>& nodes)
    : recorder_(recorder), backward_(backward) {
  for (AutogradNode* node : nodes) surround(*node);
}

UserCode::~UserCode() { undo_.rollBack(); }

void UserCode::surround(AutogradNode& node) {
  const Action leaveHooks = [this, &node](const Gradients& gradients) {
    leave(node, gradients);
    return gradients;
  };
  // A hook on a result of a branch or a loop stands on such a node too, and was set in plain sight.
  const bool unseen = recorder_.bindings().isUnseen(node);
  if (unseen && !recorder_.bindings().tapOf(node, 0)) return;
  if (!node.tensor_pre_hooks().empty()) {
    undo_.add(insert<Before>(
        node.tensor_pre_hooks(), true,
        [this, &node](const Gradients& gradients) { return enter(node, gradients, false); }));
    undo_.add(insert<Before>(node.tensor_pre_hooks(), false, leaveHooks));
  }
  const bool own = isUserFunction(node) && !unseen;
  const bool hookedAfter = !node.post_hooks().empty();
  if (leafOf(node).defined() && (hookedAfter || node.tensor_post_acc_grad_hooks())) {
    refuse("a hook runs after a gradient has been added to .grad",
           "Do its work after backward() has returned, or use Tensor.register_hook.");
  }
  if (!own && !hookedAfter && node.pre_hooks().empty()) return;

  undo_.add(insert<Before>(node.pre_hooks(), true, [this, &node](const Gradients& gradients) {
    for (const Expr tap : tapsOfInputs(recorder_.bindings(), node)) {
      if (tap) reported_.emplace(tap, backward_.gradientOf(tap));
    }
    return enter(node, gradients, false);
  }));
  undo_.add(insert<Before>(node.pre_hooks(), false, leaveHooks));
  if (own) {
    undo_.add(insert<Before>(node.pre_hooks(), false, [this, &node](const Gradients& gradients) {
      return enter(node, gradients, true);
    }));
  } else if (hookedAfter) {
    undo_.add(insert<After>(node.post_hooks(), true, [this, &node](const Gradients& results) {
      return enterAfterNode(node, results);
    }));
  }
  if (own || hookedAfter) {
    undo_.add(insert<After>(node.post_hooks(), false, [this, &node](const Gradients& results) {
      leaveAfterNode(node, results);
      return results;
    }));
  }
}

Expr UserCode::reportedGradient(Expr tap) {
  const auto found = reported_.find(tap);
  return found == reported_.end() ? backward_.gradientOf(tap) : found->second;
}

Expr UserCode::capturedGradient(Expr tap, const at::Tensor& result) {
  const auto found = beforeHooks_.find(tap);
  const bool early = found != beforeHooks_.end() &&
                     found->second.first._unsafe_get_target() == result.unsafeGetTensorImpl();
  return early ? found->second.second : reportedGradient(tap);
}

Expr UserCode::unreachable(const AutogradNode& node, const at::Tensor& like) const {
  const Refusal refusal(recorder_.originOf(node.name()),
                        "a hook uses a gradient that arises inside a single operator",
                        "Use Tensor.register_hook or Module.register_full_backward_hook.");
  return poison(refusal, {unknownTypeOf(like)}).front();
}

Gradients UserCode::enter(AutogradNode& node, const Gradients& gradients, bool materialise) {
  const Exprs taps = tapsOfInputs(recorder_.bindings(), node);
  Gradients copies(gradients.size());
  given_.assign(gradients.size(), Expr());
  for (size_t i = 0; i < gradients.size(); ++i) {
    // The engine passes one tensor along several edges, so each edge gets a copy to stand for it.
    if (gradients[i].defined()) copies[i] = gradients[i].clone();
    // The zeros that PyTorch would make for a Function have the example's sizes.
    const bool differentiable = !node.input_metadata(i).was_default_constructed();
    if (!copies[i].defined() && materialise && differentiable) {
      copies[i] = node.input_metadata(i).zeros_like();
    }
    if (!copies[i].defined()) continue;
    const Expr g = taps[i] ? backward_.gradientOf(taps[i]) : unreachable(node, copies[i]);
    if (gradients[i].defined()) {
      beforeHooks_.try_emplace(taps[i], WeakTensor(gradients[i].getIntrusivePtr()), g);
    }
    recorder_.bind(copies[i], g ? g : zerosLike(taps[i]));
    given_[i] = recorder_.valueOf(copies[i]);
  }
  recorder_.start();
  return copies;
}

void UserCode::leave(AutogradNode& node, const Gradients& gradients) {
  recorder_.stop();
  const Exprs taps = tapsOfInputs(recorder_.bindings(), node);
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Expr g = gradients[i].defined() ? recorder_.valueOf(gradients[i]) : Expr();
    if (taps[i]) {
      // Also if unchanged: the code may have kept the tensor, to differentiate with respect to it.
      const Expr before = backward_.gradientOf(taps[i]);
      backward_.replace(taps[i], before ? onlyIf(presenceOf(before), g) : g);
    } else if (i >= given_.size() || g != given_[i]) {
      recorder_.fail(Refusal(recorder_.originOf(node.name()),
                             "a hook changes a gradient that arises inside a single operator",
                             "Use Tensor.register_hook or Module.register_full_backward_hook."));
    }
  }
}

// What one of PyTorch's own nodes passes to each of its edges, for a hook that follows it.
Gradients UserCode::enterAfterNode(AutogradNode& node, const Gradients& results) {
  Exprs outputs = tapsOfInputs(recorder_.bindings(), node);
  const Exprs inputs = tapsOfNextEdges(recorder_.bindings(), node);
  Exprs seeds;
  for (const Expr tap : outputs) seeds.push_back(tap ? backward_.gradientOf(tap) : Expr());
  Backward local(outputs, seeds, inputs);

  // One input may be computed from another, so each is cut off once it has been read.
  std::vector<size_t> order(inputs.size());
  std::iota(order.begin(), order.end(), 0);
  const auto id = [&](size_t i) { return inputs[i] ? inputs[i].node().id : -1; };
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return id(a) > id(b); });
  Gradients copies(results.size());
  given_.assign(results.size(), Expr());
  for (const size_t i : order) {
    if (!results[i].defined()) continue;
    copies[i] = results[i].clone();
    const bool alone = inputs[i] && std::count(inputs.begin(), inputs.end(), inputs[i]) == 1;
    const Expr g = alone ? local.gradientOf(inputs[i]) : Expr();
    if (inputs[i]) local.replace(inputs[i], Expr());
    recorder_.bind(copies[i], g ? g : unreachable(node, copies[i]));
    given_[i] = recorder_.valueOf(copies[i]);
  }
  recorder_.start();
  return copies;
}

void UserCode::leaveAfterNode(AutogradNode& node, const Gradients& results) {
  recorder_.stop();
  const Exprs inputs = tapsOfNextEdges(recorder_.bindings(), node);
  Exprs values;
  for (const at::Tensor& result : results)
    values.push_back(result.defined() ? recorder_.valueOf(result) : Expr());
  if (!isUserFunction(node) && values == given_) return;

  Exprs used;
  for (const Expr tap : tapsOfInputs(recorder_.bindings(), node)) {
    if (!tap) continue;
    if (const Expr g = backward_.gradientOf(tap)) used.push_back(g);
    backward_.replace(tap, Expr());
  }
  const Expr present = used.empty() ? Expr(true) : presenceOfAny(used);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) {
      backward_.add(inputs[i], onlyIf(present, values[i]));
    } else if (values[i] && node.next_edge(i).function) {
      recorder_.fail(Refusal(recorder_.originOf(node.name()),
                             "user code gives a gradient for a tensor that was not recorded",
                             "Compute the function's inputs inside forward."));
    }
  }
}

}  // namespace oge
