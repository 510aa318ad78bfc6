// Every tensor is a Variable, and a view is a function of the tensor that it looks at.
//
//   a = x * 2                 a = x * 2                     version of a: 0
//   b = a[0]                  b = view(a)                   version of b: 0
//   c = a.t()                 c = view(a)                   version of c: 0
//   b.add_(1)                 a = writeBack(a, b + 1)       version of a: 1
//   y = c.sum()               c = view(a), y = sum(c)       version of c: 1
//
// The invariant: the root of a chain of views always has the present value of the memory, and a
// view's value is present just if its version is the root's. So a write goes up to the root at
// once, and leaves the views stale. A read comes down from the nearest parent that is not stale.
// Nothing else may use the value of a view.
//
// Gradients follow the same chain. A write that autograd sees gives the root a new edge and raises
// its `history`, and a stale view of another history gets a new edge when it is read. Any other
// write, as under no_grad or through detach(), changes the values and keeps the edges.
#include "staging/functionalise.h"

#include <algorithm>

#include "ops/table.h"
#include "primitives/all.h"
#include "staging/write_back.h"

namespace oge {
namespace {

/// A value that no gradient passes through, for a tensor whose gradients go to `edge`.
Expr onOldPath(Expr value, Expr edge) { return edge ? tap(value, edge) : stopGradient(value); }

Argument tensorResult(Variable* variable) {
  Argument result;
  result.variable = variable;
  return result;
}

/// The tensors of a call that `selected` picks, with lists flattened.
std::vector<Variable*> tensorsWhere(const Call& call, bool Argument::*selected) {
  std::vector<Variable*> tensors;
  for (const auto& [name, argument] : call.arguments) {
    if (!(argument.*selected)) continue;
    if (argument.variable != nullptr) tensors.push_back(argument.variable);
    for (const Argument& item : argument.items) tensors.push_back(item.variable);
  }
  return tensors;
}

/// Result i of a call, as a function of the tensor that it is a view of.
ViewRule viewRuleFor(const std::shared_ptr<const Call>& call, const Variable* parent, size_t i) {
  return [call, parent, i, origin = Builder::current().origin()](Expr value) {
    const OriginScope scope(origin);
    Call again = *call;
    for (auto& [name, argument] : again.arguments) {
      if ((argument.aliased || argument.written) && argument.variable == parent)
        argument.value = value;
    }
    return applyRule(again).at(i).asWeak(false);
  };
}

void attach(Variable* tensor, Variable* parent, ViewRule view, bool detached) {
  tensor->parent = parent;
  tensor->root = parent->root;
  tensor->view = std::move(view);
  tensor->detached = detached;
  tensor->state.version = parent->root->state.version;
  tensor->state.history = parent->root->state.history;
}

/// In-place operators that change how a tensor looks at its memory, and not the memory.
bool changesOnlyTheView(const Call& call) {
  static const std::vector<std::string> names = {
      "aten::squeeze_",  "aten::unsqueeze_", "aten::t_",         "aten::transpose_",
      "aten::swapaxes_", "aten::swapdims_",  "aten::as_strided_"};
  return std::find(names.begin(), names.end(), call.name) != names.end() ||
         (call.has("alone") && !call.flag("alone"));
}

}  // namespace

Variable::State& Functionaliser::change(Variable* tensor) {
  if (beforeChange) beforeChange(tensor);
  return tensor->state;
}

Variable* Functionaliser::create(Expr value) {
  Variable* tensor = &variables_.emplace_back();
  tensor->serial = variables_.size() - 1;
  tensor->state.value = value.active() ? tap(value) : value;
  if (value.active()) tensor->state.edge = tensor->state.value;
  tensor->state.isLeaf = !value.active();
  return tensor;
}

Variable* Functionaliser::createView(Variable* parent, ViewRule view, bool detached) {
  const Expr whole = read(parent);
  Variable* tensor = create(view(detached ? stopGradient(whole) : whole));
  attach(tensor, parent, std::move(view), detached);
  return tensor;
}

Variable* Functionaliser::detach(Variable* tensor) {
  return createView(
      tensor, [](Expr x) { return x; }, true);
}

void Functionaliser::setValue(Variable* tensor, Expr value, bool tracked) {
  Variable::State& state = change(tensor);
  if (tracked && value.active()) {
    state.value = state.edge = tap(value);
    state.isLeaf = false;
  } else if (tracked && state.edge && !state.isLeaf) {
    // Overwritten by constants, it stays in the graph, and passes zeros on.
    state.value = state.edge =
        tap(withGradient(value, {state.edge},
                         [](const Exprs& /*in*/, Expr /*result*/, Expr /*g*/) { return Exprs{}; }));
  } else {
    state.value = onOldPath(value, state.edge);
  }
}

Expr Functionaliser::read(Variable* tensor) {
  const Variable::State& root = tensor->root->state;
  std::vector<Variable*> stale;
  for (Variable* view = tensor; view->state.version != root.version; view = view->parent) {
    stale.push_back(view);
  }
  for (auto next = stale.rbegin(); next != stale.rend(); ++next) {
    Variable* view = *next;
    // A view that was made to require a gradient by itself has its own history.
    const bool follows = !view->detached && view->state.history != root.history &&
                         !(view->state.isLeaf && view->requiresGrad());
    const Expr whole = view->parent->state.value;
    setValue(view, view->view(follows ? whole : stopGradient(whole)), follows && whole.active());
    view->state.version = root.version;
    view->state.history = root.history;
  }
  return tensor->state.value;
}

void Functionaliser::write(Variable* tensor, Expr value, bool tracked) {
  const Expr old = read(tensor);
  value = cast(value, old.dtype());
  if (value.shape() != old.shape()) {
    // Sizes that broadcasting has merged with others are still the tensor's own.
    value = value.rank() <= old.rank() ? expand(value, old.shape()) : reshape(value, old.shape());
  }
  tracked = tracked && (value.active() || tensor->requiresGrad());

  const uint64_t version = tensor->root->state.version + 1;
  const uint64_t history = tensor->root->state.history + (tracked ? 1 : 0);
  for (; tensor != nullptr; tensor = tensor->parent) {
    const bool ownsHistory = tensor->parent == nullptr || tensor->detached;
    // Other views are left stale: their gradients must pass through the base that now holds them.
    if (ownsHistory) {
      setValue(tensor, value, tracked);
      tensor->state.version = version;
      tensor->state.history = history;
      tracked = false;
    }
    if (tensor->parent != nullptr)
      value = writeBack(tensor->parent->state.value, tensor->view, value);
  }
}

void Functionaliser::setRequiresGrad(Variable* tensor, bool required) {
  const Expr value = read(tensor);
  if (required == tensor->requiresGrad()) return;
  Variable::State& state = change(tensor);
  state.value = required ? leaf(value) : stopGradient(value);
  state.edge = required ? state.value : Expr();
  state.isLeaf = true;
}

Variable* Functionaliser::accumulate(const EarlierGrad& earlier, Expr edge, Expr g,
                                     bool createGraph) {
  g = g ? g : zerosLike(edge);
  if (earlier.grad != nullptr) {
    const Expr before = read(earlier.grad);
    g = branch(
            earlier.present ? earlier.present : Expr(true),
            [&] { return Exprs{reshape(before, g.shape()) + g}; }, [&] { return Exprs{g}; })
            .front();
  }
  if (!earlier.inPlace) return create(createGraph ? g : stopGradient(g));
  write(earlier.grad, g, createGraph);
  return earlier.grad;
}

void Functionaliser::readArgument(Argument& argument, bool gradMode) {
  for (Argument& item : argument.items) readArgument(item, gradMode);
  if (argument.variable == nullptr) return;
  const Expr value = read(argument.variable);
  // The caller marks a number that was wrapped in a tensor by a weak value.
  argument.value = (gradMode ? value : stopGradient(value)).asWeak(argument.value.weak());
}

std::vector<Argument> Functionaliser::call(Call call, bool gradMode,
                                           const SharesMemory& sharesMemory) {
  if (call.name == "aten::detach" || call.name == "aten::data" || call.name == "prim::data") {
    return {tensorResult(detach(call.arguments.at(0).second.variable))};
  }
  if (call.name == "aten::detach_") {
    Variable* tensor = call.arguments.at(0).second.variable;
    setRequiresGrad(tensor, false);
    return {tensorResult(tensor)};
  }
  for (auto& entry : call.arguments) readArgument(entry.second, gradMode);
  const Exprs values = applyRule(call);
  if (call.notes) call.notes->results = values;

  std::vector<Variable*> written = tensorsWhere(call, &Argument::written);
  const std::vector<Variable*> outs = tensorsWhere(call, &Argument::isOut);
  for (const auto& [name, value] : call.writes) {
    Variable* tensor = call.argument(name.c_str()).variable;
    if (tensor != nullptr) write(tensor, value, false);
    std::erase(written, tensor);
  }
  const std::vector<Variable*> aliased = tensorsWhere(call, &Argument::aliased);
  Variable* parent = aliased.size() == 1 ? aliased.front() : nullptr;
  const bool reshapes = changesOnlyTheView(call);
  const bool mayResize = !outs.empty() || call.has("alone");
  const auto shared =
      parent == nullptr && !reshapes ? nullptr : std::make_shared<const Call>(std::move(call));

  std::vector<Argument> results(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const Expr value = values[i].asWeak(false);
    if (!value) continue;
    if (i < written.size()) {
      Variable* tensor = results[i].variable = written[i];
      const bool resized = reshapes || (mayResize && read(tensor).shape() != value.shape());
      if (!resized) {
        write(tensor, value, gradMode);
      } else if (!reshapes && tensor->parent != nullptr) {
        write(tensor, reshape(value, read(tensor).shape()), gradMode);
      } else {
        // Whatever shared its memory goes on with the old variable; the caller binds the new one.
        results[i].variable = create(cast(value, read(tensor).dtype()));
        if (reshapes) attach(results[i].variable, tensor, viewRuleFor(shared, tensor, i), false);
      }
    } else if (parent != nullptr && sharesMemory(i)) {
      results[i].variable = create(value);
      attach(results[i].variable, parent, viewRuleFor(shared, parent, i),
             !gradMode && parent->requiresGrad());
    } else {
      results[i].variable = create(value);
    }
  }
  return results;
}

}  // namespace oge
