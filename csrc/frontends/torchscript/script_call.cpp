#include "frontends/torchscript/script_call.h"

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "backends/aten/tensors.h"
#include "frontends/eager/bindings.h"
#include "frontends/eager/calls.h"
#include "frontends/torchscript/import.h"
#include "frontends/torchscript/interpreter.h"
#include "primitives/all.h"

namespace oge {
namespace {

namespace jit = torch::jit;
using script::Item;
using Values = std::vector<c10::IValue>;

bool isObject(const c10::IValue& value) { return value.isObject() && !value.isCustomClass(); }

/// The items of a list, a tuple, a dict or an object.
Values partsOf(const c10::IValue& value) {
  if (value.isList()) return value.toListRef().vec();
  if (value.isTuple()) return value.toTupleRef().elements().vec();
  if (isObject(value)) return value.toObjectRef().slots();
  Values parts;
  if (!value.isGenericDict()) return parts;
  for (const auto& entry : value.toGenericDict()) parts.push_back(entry.value());
  return parts;
}

/// Changes the items of a list, a dict or an object.
void setParts(const c10::IValue& value, const Values& parts) {
  size_t next = 0;
  if (value.isList()) {
    value.toList().clear();
    for (const c10::IValue& part : parts) value.toList().push_back(part);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) entry.setValue(parts.at(next++));
  } else {
    for (const c10::IValue& part : parts) value.toObjectRef().setSlot(next++, part);
  }
}

bool standsForNumber(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

/// An argument with the example's numbers in place of the tensors that stand for them.
c10::IValue withPlainNumbers(const c10::IValue& value, const c10::TypePtr& declared) {
  const bool optional = declared->kind() == c10::TypeKind::OptionalType;
  const c10::TypePtr type = optional ? declared->containedType(0) : declared;
  if (standsForNumber(value)) {
    const at::Scalar number = value.toTensor().item();
    return type->kind() == c10::TypeKind::FloatType ? c10::IValue(number.toDouble()) : number;
  }
  if (type->kind() == c10::TypeKind::ListType && value.isList() && *value.type() != *type) {
    c10::impl::GenericList list(type->containedType(0));
    for (const c10::IValue& item : value.toListRef())
      list.push_back(withPlainNumbers(item, list.elementType()));
    return list;
  }
  if (type->kind() != c10::TypeKind::TupleType || !value.isTuple()) return value;
  Values items = partsOf(value);
  for (size_t i = 0; i < items.size(); ++i)
    items[i] = withPlainNumbers(items[i], type->containedType(i));
  return c10::ivalue::Tuple::createNamed(items, value.type());
}

/// Runs a copy of the graph as it stands. The function's own executor would fuse operators, which
/// hides tensors from autograd, and would remember this run.
c10::IValue runForReal(const jit::Graph& graph, jit::Stack stack) {
  const auto copy = std::make_shared<jit::Graph>();
  copy->block()->cloneFrom(const_cast<jit::Block*>(graph.block()), [](jit::Value* x) { return x; });
  jit::Inline(*copy);
  for (size_t i = 0; i < stack.size(); ++i)
    stack[i] = withPlainNumbers(stack[i], copy->inputs()[i]->type());
  jit::InterpreterState(jit::Code(copy, "")).run(stack);
  return stack.back();
}

at::Device deviceOf(const Values& values) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
      return value.toTensor().device();
    // Objects may refer to themselves, and modules never do.
    const bool enter = !value.isObject() || value.isModule();
    if (const at::Device device = enter ? deviceOf(partsOf(value)) : at::kCPU; !device.is_cpu())
      return device;
  }
  return at::kCPU;
}

class ScriptCall {
 public:
  ScriptCall(Recorder& recorder, at::Device device)
      : recorder_(recorder),
        interpreter_(recorder.functionaliser(),
                     {.variableOf = [this](const at::Tensor& tensor) { return enter(tensor); },
                      .assume =
                          [this](Expr holds, const std::string& message) {
                            // Where the script itself raises, the file is no narrower than it.
                            recorder_.assumptions().add(holds, message,
                                                        !message.starts_with("the script raises"));
                          },
                      .device = device,
                      .gradMode = at::GradMode::is_enabled()}),
        memory_(interpreter_.memory()) {}

  ScriptResult run(const jit::Graph& graph, const Values& arguments) {
    script::Items items;
    for (const c10::IValue& argument : arguments) {
      items.push_back(
          interpreter_.lift(argument, items.empty() ? Builder::current().origin().scope : ""));
    }
    if (needsRewriting(graph)) enterEarlierTensors();
    std::vector<script::Items> before;
    for (const auto& entry : interpreter_.lifted()) before.push_back(entry.second->contents.items);

    const Item result = interpreter_.run(graph, items).at(0);
    const std::vector<Values> held = makeAttributesPlain();
    const c10::IValue real = runForReal(graph, arguments);

    for (const auto& [tensor, variable] : entered_) {
      if (memory_.current(variable) != variable) recorder_.bind(tensor, memory_.current(variable));
      bindGrad(tensor, memory_.current(variable));
    }
    for (size_t i = 0; i < before.size(); ++i) {
      const auto& [value, container] = interpreter_.lifted()[i];
      bindChanges(value, *container, before[i], held[i]);
    }
    c10::IValue bound = bind(result, real);
    return {std::move(bound), std::move(numbers_)};
  }

 private:
  Variable* enter(const at::Tensor& tensor) {
    Variable* variable = recorder_.variableOf(tensor);
    const at::Tensor& grad = tensor.requires_grad() ? tensor.mutable_grad() : at::Tensor();
    variable->state.grad = grad.defined() ? recorder_.variableOf(grad) : nullptr;
    variable->state.retainsGrad = tensor.retains_grad();
    entered_.emplace_back(tensor, variable);
    roots_.emplace(storageOf(tensor), variable->root);
    return variable;
  }

  /// A gradient that the script takes may go back to tensors that it is not given.
  void enterEarlierTensors() {
    torch::autograd::edge_list edges;
    for (const auto& entry : entered_) {
      if (entry.first.requires_grad())
        edges.push_back(torch::autograd::impl::gradient_edge(entry.first));
    }
    for (torch::autograd::Node* node : reachableNodes(edges)) {
      if (!node->tensor_pre_hooks().empty() || !node->pre_hooks().empty() ||
          !node->post_hooks().empty()) {
        refuse("a gradient that it takes may pass a hook",
               "Take that gradient outside the script.");
      }
      interpreter_.lift(leafOf(*node));
      for (const auto& hook : node->retains_grad_hooks()) {
        interpreter_.lift(recorder_.bindings().tensorOf(*node, static_cast<uint32_t>(hook.first)));
      }
    }
  }

  void bindGrad(const at::Tensor& tensor, Variable* variable) {
    const Item grad = memory_.gradOf(variable);
    if (grad.is(Item::Kind::None) || !tensor.requires_grad()) return;
    at::Tensor& real = tensor.mutable_grad();
    if (real.defined() && recorder_.bindings().find(real) == grad.tensor) return;
    // Where the example's path left none, another path may. The graph then has zeros.
    real = !real.defined()    ? at::zeros_like(tensor)
           : real.is_sparse() ? real.to_dense()
                              : real.clone();
    if (!grad.present) return recorder_.bind(real, grad.tensor);
    const Expr value = memory_.read(variable);
    recorder_.bind(
        real,
        branch(
            grad.present, [&] { return Exprs{reshape(memory_.read(grad.tensor), value.shape())}; },
            [&] { return Exprs{zerosLike(value)}; })
            .front());
  }

  /// A number that is state stands in its attribute as a tensor. Returns the parts as they were.
  std::vector<Values> makeAttributesPlain() {
    std::vector<Values> held;
    for (const auto& [value, container] : interpreter_.lifted()) {
      const Values& parts = held.emplace_back(partsOf(value));
      for (size_t i = 0; value.isModule() && i < parts.size(); ++i) {
        if (!standsForNumber(parts[i])) continue;
        c10::ivalue::Object& module = value.toObjectRef();
        module.setSlot(i, withPlainNumbers(parts[i], module.type()->getAttribute(i)));
      }
    }
    return held;
  }

  /// Follows what the script has stored in a list, a dict or an object that outlives the call.
  void bindChanges(const c10::IValue& value, script::Container& container,
                   const script::Items& before, const Values& held) {
    const script::Items& now = memory_.look(&container).items;
    const bool hasState = value.isModule() && std::ranges::any_of(held, standsForNumber);
    if (!hasState && std::ranges::equal(now, before, script::identical)) return;
    checkFixedLength(container);
    Values parts = partsOf(value);
    const size_t numbersBefore = numbers_.size();
    for (size_t i = 0; i < now.size(); ++i) {
      if (hasState && standsForNumber(held[i]) && now[i].number) {
        const at::Tensor number =
            bindNumber(now[i], at::scalar_to_tensor(parts[i].toScalar())).toTensor();
        number.unsafeGetTensorImpl()->set_wrapped_number(true);
        parts[i] = number;
      } else if (i >= before.size() || !identical(now[i], before[i])) {
        parts.at(i) = bind(now[i], parts.at(i));
      }
    }
    if (numbers_.size() != numbersBefore) {
      refuse("it stores a number that is only known at run time in an attribute or an argument",
             "Store a tensor.");
    }
    setParts(value, parts);
  }

  static void checkFixedLength(const script::Container& container) {
    if (container.hasSteps()) {
      refuse("a list whose length is only known at run time leaves the script",
             "Use torch.stack on it inside the script.");
    }
  }

  /// Binds the tensors of a real value, and returns the value to use in its place.
  c10::IValue bind(const Item& item, const c10::IValue& real) {
    const bool absent = real.isNone() || (real.isTensor() && !real.toTensor().defined());
    if (item.present) {
      recorder_.assumptions().add(absent ? ~item.present : item.present,
                                  "an optional result is None just where the example's is");
      if (absent) return {};
    }
    if (item.is(Item::Kind::Unknown) && real.isTensor() && !absent) {
      const at::Tensor alias = real.toTensor().clone();
      const Expr value = poison(*item.refusal, {unknownTypeOf(alias)}, enteredValues()).front();
      recorder_.bind(alias, recorder_.functionaliser().create(value));
      return alias;
    }
    if (item.refusal) throw Refusal(*item.refusal);
    if (item.is(Item::Kind::Tensor))
      return bindTensor(memory_.current(item.tensor), absent ? at::Tensor() : real.toTensor());
    if (item.is(Item::Kind::Number)) return bindNumber(item, real);
    if (item.container == nullptr || item.container->type->is_module())
      return absent ? c10::IValue() : real;

    checkFixedLength(*item.container);
    const script::Items& items = memory_.look(item.container).items;
    Values parts = partsOf(real);
    expect(parts.size() == items.size(), "a script's result has as many items as the real one");
    const size_t numbersBefore = numbers_.size();
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = bind(items[i], parts[i]);
    if (real.isTuple()) return c10::ivalue::Tuple::createNamed(parts, real.type());
    const bool retyped = real.isList() && numbers_.size() != numbersBefore;
    c10::IValue result = retyped ? c10::impl::GenericList(c10::AnyType::get()) : real;
    setParts(result, parts);
    return result;
  }

  Exprs enteredValues() {
    Exprs values;
    for (const auto& entry : entered_) values.push_back(memory_.read(entry.second));
    return values;
  }

  c10::IValue bindNumber(const Item& item, const c10::IValue& real) {
    if (!real.isTensor() && knownValue(item)) return real;
    const at::Scalar example = real.isTensor() ? real.toTensor().item() : real.toScalar();
    const at::Tensor number = at::scalar_tensor(example, toScalarType(item.number.dtype()));
    recorder_.bind(number, item.number);
    if (!real.isTensor()) numbers_.push_back(number);
    return number;
  }

  at::Tensor bindTensor(Variable* variable, at::Tensor real) {
    if (const auto found = bound_.find(variable); found != bound_.end()) return found->second;
    if (!real.defined()) {
      refuse("it gives a gradient that is None for the example, and not for other inputs",
             "Use an example that takes the path on which there is one.");
    }
    Variable* known = recorder_.bindings().find(real);
    if (known == variable) return real;
    const Expr value = memory_.read(variable);
    if (!stripped(value).is(prim::poison)) matchExample(value, real);

    // On other paths than the example's, this may be another tensor, or require a gradient.
    const at::AutoGradMode mode(true);
    if (variable->requiresGrad() && !real.requires_grad()) {
      real = real.detach().requires_grad_();
      if (!variable->state.isLeaf) real = real.view_as(real);
    } else if (known != nullptr) {
      real = variable->state.isLeaf ? real.detach().requires_grad_(variable->requiresGrad())
                                    : real.view_as(real);
    }
    // This refuses writes to memory that unrelated variables stand for.
    if (roots_.emplace(storageOf(real), variable->root).first->second != variable->root) {
      recorder_.bindings().bindExisting(real, variable);
    } else {
      recorder_.bind(real, variable);
    }
    recorder_.variableOf(real);
    bindGrad(real, variable);
    return bound_[variable] = real;
  }

  Recorder& recorder_;
  script::Interpreter interpreter_;
  script::Memory& memory_;
  std::vector<std::pair<at::Tensor, Variable*>> entered_;
  std::unordered_map<const c10::StorageImpl*, const Variable*> roots_;
  std::unordered_map<const Variable*, at::Tensor> bound_;
  std::vector<at::Tensor> numbers_;
};

}  // namespace

ScriptResult callScript(Recorder& recorder, jit::Function& function, const Values& arguments) {
  const Recorder::Pause pause(recorder);
  const OriginScope origin(recorder.originOf("the script " + function.name()));
  Builder::current().defaultFloat = toDType(c10::get_default_dtype_as_scalartype());
  try {
    if (!function.isGraphFunction()) refuse("it is not written in TorchScript");
    return ScriptCall(recorder, deviceOf(arguments))
        .run(*jit::toGraphFunction(function).graph(), arguments);
  } catch (const Refusal& refusal) {
    recorder.fail(refusal);  // The model may catch it.
    throw;
  }
}

void saveAttributes(const c10::IValue& object, UndoLog& log) {
  std::unordered_set<const void*> seen;
  for (Values waiting{object}; !waiting.empty();) {
    const c10::IValue value = waiting.back();
    waiting.pop_back();
    const bool isMutable = isObject(value) || value.isList() || value.isGenericDict();
    if (isMutable && !seen.insert(value.internalToPointer()).second) continue;
    const Values parts = partsOf(value);
    waiting.insert(waiting.end(), parts.begin(), parts.end());
    if (value.isGenericDict()) {
      log.add([dict = value.toGenericDict(), saved = value.toGenericDict().copy()] {
        dict.clear();
        for (const auto& entry : saved) dict.insert(entry.key(), entry.value());
      });
    } else if (isMutable) {
      log.add([value, parts] { setParts(value, parts); });
    }
  }
}

}  // namespace oge
