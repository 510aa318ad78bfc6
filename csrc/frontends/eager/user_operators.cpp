#include "frontends/eager/user_operators.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>

#include <map>
#include <mutex>
#include <set>

#include "frontends/eager/bindings.h"
#include "frontends/eager/concrete_call.h"
#include "frontends/eager/conventions.h"
#include "frontends/eager/foreign_call.h"
#include "frontends/eager/recorder.h"
#include "ops/extension.h"
#include "primitives/all.h"

namespace oge {
namespace {

using onnx_grad_ext::Decomposition;
using onnx_grad_ext::Gradient;

template <class Function>
class Registry {
 public:
  static Registry& instance() {
    static Registry registry;
    return registry;
  }

  void set(const std::string& name, Function function) {
    const std::lock_guard lock(mutex_);
    functions_.erase(name);
    if (function) functions_.emplace(name, std::move(function));
  }

  Function find(const Call& call) { return find(c10::OperatorName(call.name, call.overload)); }

  Function find(const c10::OperatorName& op) {
    const std::lock_guard lock(mutex_);
    if (functions_.empty()) return nullptr;
    auto found =
        functions_.find(op.name + "." + (op.overload_name.empty() ? "default" : op.overload_name));
    if (found == functions_.end()) found = functions_.find(op.name);
    return found == functions_.end() ? nullptr : found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Function> functions_;
};

/// A decomposition that calls its own operator gets the built-in rule.
class Decomposing {
 public:
  explicit Decomposing(std::string name) : name_(std::move(name)) { names().insert(name_); }
  ~Decomposing() { names().erase(name_); }
  Decomposing(const Decomposing&) = delete;
  Decomposing& operator=(const Decomposing&) = delete;

  static std::set<std::string>& names() {
    thread_local std::set<std::string> open;
    return open;
  }

 private:
  std::string name_;
};

/// Runs a user's function under the recorder, or if the graph is not a recorder's under a new one.
class Listening {
 public:
  Listening() : builder_(Builder::current()) {
    if (Recorder::current() == nullptr) own_.emplace();
    use_.emplace(builder_);
  }

  /// Makes stand-ins stand for these values.
  static Tensors bound(const Tensors& standIns, const Exprs& values) {
    const at::AutoGradMode gradMode(true);
    Tensors tensors;
    for (size_t i = 0; i < values.size(); ++i) {
      tensors.push_back(standIns.at(i).detach().requires_grad_(values[i].active()).clone());
      Recorder::current()->bind(tensors.back(), values[i]);
    }
    return tensors;
  }

  static Tensors run(const char* what, const std::function<Tensors()>& function) {
    Recorder& recorder = *Recorder::current();
    try {
      const Recorder::Pause restore(recorder);
      recorder.start();
      return function();
    } catch (const onnx_grad_ext::ExportError&) {
      throw;
    } catch (const std::exception& error) {
      refuse(std::string("its registered ") + what + " failed with " + error.what(),
             "Correct the function that was registered.");
    }
  }

  Exprs valuesOf(const Tensors& tensors) {
    // This raises whatever the recorder has put off.
    if (own_) own_->finish({}, {});
    Exprs values;
    for (const at::Tensor& tensor : tensors) {
      values.push_back(tensor.defined() ? Recorder::current()->valueOf(tensor) : Expr());
    }
    return values;
  }

 private:
  Builder& builder_;
  std::optional<Recorder> own_;
  std::optional<Builder::Use> use_;
};

/// From now on autograd takes each result for its counterpart.
void redirectAutograd(const Tensors& results, const Tensors& counterparts) {
  for (size_t i = 0; i < results.size(); ++i) {
    const bool tracked = counterparts[i].requires_grad();
    torch::autograd::impl::set_gradient_edge(
        results[i],
        tracked ? torch::autograd::impl::gradient_edge(counterparts[i]) : torch::autograd::Edge());
  }
}

/// Of a fixed combination of the results, with respect to the arguments that require a gradient.
Tensors gradientsOf(const Decomposition& function, const ConcreteCall& call) {
  Tensors tensors = tensorsIn(call.arguments), leaves;
  for (at::Tensor& tensor : tensors) {
    tensor = tensor.detach().requires_grad_(tensor.requires_grad());
    if (tensor.requires_grad()) leaves.push_back(tensor);
  }
  at::Tensor total = at::zeros({});
  for (const at::Tensor& y : function(withTensors(call.arguments, tensors))) {
    const at::Tensor weights = at::arange(y.numel(), y.options()).remainder(3).add(1).view_as(y);
    if (y.requires_grad()) total = total + (y * weights).sum();
  }
  Tensors gradients(leaves.size());
  if (total.requires_grad()) {
    // Not the default engine: Python's leaves an error set where the backward raises one.
    torch::autograd::edge_list edges;
    for (const at::Tensor& x : leaves) edges.push_back(torch::autograd::impl::gradient_edge(x));
    gradients = torch::autograd::Engine::get_base_engine().execute(
        {torch::autograd::impl::gradient_edge(total)}, {at::ones_like(total)}, /*keep_graph=*/true,
        /*create_graph=*/false, /*accumulate_grad=*/false, edges);
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = at::zeros_like(leaves[i]);
  }
  return gradients;
}

/// The self-check cannot see this, since the decomposition also serves the plain run.
void compareWithOwnGradient(const Decomposition& decomposition, const ConcreteCall& call) {
  if (std::ranges::none_of(call.results, [](const at::Tensor& y) { return y.requires_grad(); })) {
    return;
  }
  Tensors own;
  bool hasOwn = true;
  try {
    own = gradientsOf(
        [&](const Arguments& arguments) {
          Tensors results = run(call.op, arguments);
          for (const at::Tensor& y : results) {
            if (y.grad_fn() && y.grad_fn()->name().find("NotImplemented") != std::string::npos) {
              hasOwn = false;
            }
          }
          return hasOwn ? results : Tensors();
        },
        call);
  } catch (const std::exception&) {
    hasOwn = false;
  }
  if (!hasOwn) return;
  const Tensors derived = gradientsOf(decomposition, call);
  for (size_t i = 0; i < own.size(); ++i) {
    const at::Tensor expected = own[i].nan_to_num(0, 0, 0).to(at::kDouble);
    const at::Tensor error = derived[i].nan_to_num(0, 0, 0) - expected;
    const double tolerance = own[i].element_size() == 2 ? 0.1 : 0.01;
    if (error.norm().item<double>() > tolerance * expected.norm().item<double>() + 1e-4) {
      refuse("its registered decomposition has another gradient than the operator",
             "Correct the decomposition, or give the gradient too, with register_gradient.");
    }
  }
}

Exprs decompose(const Decomposition& decomposition, const ConcreteCall& call, bool hasGradient) {
  const Decomposing decomposing(call.op.schema().name());
  Listening listening;
  const bool eager = !call.results.empty();
  const at::AutoGradMode gradMode(!eager || at::GradMode::is_enabled());
  const Arguments arguments =
      eager
          ? call.arguments
          : withTensors(call.arguments, Listening::bound(tensorsIn(call.arguments), call.operands));
  Tensors results = Listening::run("decomposition", [&] { return decomposition(arguments); });
  Exprs values = listening.valuesOf(results);
  if (!eager) return values;

  const auto alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.defined() && a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes();
  };
  if (!std::ranges::equal(results, call.results, alike)) {
    refuse(
        "the results of its registered decomposition differ from its own in number, dtype or shape",
        "Correct the decomposition.");
  }
  if (!hasGradient) compareWithOwnGradient(decomposition, call);
  // A result may be an argument, whose place in autograd must stay its own.
  for (at::Tensor& result : results) result = result.clone();
  redirectAutograd(call.results, results);
  return values;
}

Tensors callGradient(const Gradient& gradient, const Tensors& gradients, const Tensors& results,
                     const Arguments& arguments) {
  Tensors given = gradient(gradients, results, arguments);
  const size_t count = tensorsIn(arguments).size();
  TORCH_CHECK(given.size() == count, "a registered gradient returned ", given.size(),
              " values for ", count, " tensor arguments");
  return given;
}

/// Stands in autograd for a call with a registered gradient. The recorder follows its backward as
/// it does that of any Function.
struct RegisteredGradient : torch::autograd::Function<RegisteredGradient> {
  struct Saved : torch::CustomClassHolder {
    Gradient gradient;
    Arguments arguments;
    size_t tensorCount = 0;
  };

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList tensors,
                         const ConcreteCall* call, const Gradient* gradient) {
    auto saved = c10::make_intrusive<Saved>();
    saved->gradient = *gradient;
    saved->arguments = call->arguments;
    saved->tensorCount = tensors.size();
    context->saved_data["call"] = c10::IValue::make_capsule(std::move(saved));
    Tensors results;
    for (const at::Tensor& result : call->results) results.push_back(result.detach());
    Tensors all = tensors.vec();
    all.insert(all.end(), results.begin(), results.end());
    context->save_for_backward(all);
    return results;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto capsule = context->saved_data["call"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    const Tensors all = context->get_saved_variables();
    const Tensors results(all.begin() + static_cast<std::ptrdiff_t>(saved.tensorCount), all.end());
    Tensors given =
        callGradient(saved.gradient, gradients, results, withTensors(saved.arguments, all));
    given.resize(given.size() + 2);  // None for the two pointers.
    return given;
  }
};

/// Without an eager run, the function is recorded when the gradient is taken: once for each result.
Expr withRegisteredGradient(const Gradient& gradient, const ConcreteCall& call, const Exprs& values,
                            size_t index) {
  Exprs inputs = call.operands;
  inputs.insert(inputs.end(), values.begin(), values.end());
  return withGradient(values[index], inputs,
                      [=, arguments = call.arguments, count = call.operands.size(),
                       results = values.size()](const Exprs& in, Expr y, Expr g) {
                        Exprs all = in;
                        all[count + index] = y;
                        for (size_t i = 0; i < results; ++i)
                          all.push_back(i == index ? g : zerosLike(in[count + i]));
                        Listening listening;
                        Tensors tensors;
                        for (const Expr value : all) tensors.push_back(standIn(value));
                        tensors = Listening::bound(tensors, all);
                        const auto first = tensors.begin() + static_cast<std::ptrdiff_t>(count);
                        const auto middle = first + static_cast<std::ptrdiff_t>(results);
                        const at::AutoGradMode gradMode(true);
                        return listening.valuesOf(Listening::run("gradient", [&] {
                          return callGradient(gradient, {middle, tensors.end()}, {first, middle},
                                              withTensors(arguments, tensors));
                        }));
                      });
}

Exprs attachGradient(const Gradient& gradient, const ConcreteCall& call, const Exprs& values) {
  if (call.results.empty()) {
    Exprs results;
    for (size_t i = 0; i < values.size(); ++i) {
      results.push_back(withRegisteredGradient(gradient, call, values, i));
    }
    return results;
  }
  const Tensors tensors = tensorsIn(call.arguments);
  redirectAutograd(call.results,
                   RegisteredGradient::apply(at::TensorList(tensors), &call, &gradient));
  return values;
}

/// The values of the user's symbolic function, with the sizes and the gradients of the rule's.
Exprs translated(const ConcreteCall& call, Exprs values) {
  const Exprs own = foreignCall(call, "its symbolic function cannot be used");
  for (size_t i = 0; i < std::min(values.size(), own.size()); ++i) {
    values[i] = withGradient(reshape(stopGradient(own[i]), values[i].shape()), {values[i]},
                             [](const Exprs&, Expr, Expr g) { return Exprs{g}; });
  }
  return values;
}

/// A call such as unique() or nonzero() of constants has results whose sizes only running it shows.
Exprs withKnownSizes(const Call& call, Exprs values) {
  const auto isConstant = [](Expr x) {
    return x && x.value()->varies == 0 && x.value()->levels.empty() && !x.active();
  };
  const auto isOpen = [](Expr x) { return !staticSizes(x.shape()); };
  if (!std::ranges::all_of(values, isConstant) || std::ranges::none_of(values, isOpen)) {
    return values;
  }
  const auto op = pureOperator(call);
  const Tensors results = op ? concreteCall(*op, call).results : Tensors();
  for (size_t i = 0; i < results.size() && results.size() == values.size(); ++i) {
    values[i] = toConstant(results[i]);
  }
  return values;
}

Exprs applyExtendedRule(const Call& call) {
  const bool nested = Decomposing::names().contains(call.name);
  const auto decomposition = nested ? nullptr : Registry<Decomposition>::instance().find(call);
  const auto gradient = nested ? nullptr : Registry<Gradient>::instance().find(call);
  const bool registered = decomposition || gradient;
  const bool isTranslated = translatedOperators().contains(call.name);
  if (!registered && hasRule(call) && !isTranslated) {
    return withKnownSizes(call, applyBuiltInRule(call));
  }

  const auto op = pureOperator(call);
  if (!op && registered) {
    refuse("a registered rule cannot serve an operator that changes or aliases an argument",
           "Define the operator so that it returns new tensors.");
  }
  // The check of a random operator's result would compare two draws.
  if (!op || (!registered && op->hasTag(at::Tag::nondeterministic_seeded))) {
    return applyBuiltInRule(call);
  }
  const ConcreteCall concrete = concreteCall(*op, call);
  Exprs values = decomposition   ? decompose(decomposition, concrete, gradient != nullptr)
                 : hasRule(call) ? applyBuiltInRule(call)
                                 : foreignCall(concrete, whyNoRule(call));
  if (isTranslated && !decomposition && hasRule(call)) values = translated(concrete, values);
  return gradient ? attachGradient(gradient, concrete, values) : values;
}

}  // namespace

void applyRegisteredRules(const c10::OperatorHandle& op, const Arguments& arguments,
                          const Tensors& results) {
  const auto decomposition = Registry<Decomposition>::instance().find(op.operator_name());
  const auto gradient = Registry<Gradient>::instance().find(op.operator_name());
  if ((!decomposition && !gradient) || Decomposing::names().contains(op.schema().name())) return;
  // A recorder does not see PyTorch's own backward formulas.
  const auto node = torch::autograd::get_current_node();
  if (node && !isUserFunction(*node)) return;
  const ConcreteCall call{op, arguments, {}, results};
  if (gradient) {
    attachGradient(gradient, call, {});
    return;
  }
  const Decomposing decomposing(op.schema().name());
  Tensors counterparts = decomposition(arguments);
  if (counterparts.size() != results.size()) return;
  for (at::Tensor& each : counterparts) each = each.clone();
  redirectAutograd(results, counterparts);
}

void prepareOperators() {
  adoptConventions();
  setRuleExtension(applyExtendedRule);
}

}  // namespace oge

void onnx_grad_ext::registerDecomposition(const std::string& name, Decomposition decomposition) {
  oge::Registry<Decomposition>::instance().set(name, std::move(decomposition));
}

void onnx_grad_ext::registerGradient(const std::string& name, Gradient gradient) {
  oge::Registry<Gradient>::instance().set(name, std::move(gradient));
}
