#include "frontends/torchscript/interpreter.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>

#include "backends/aten/tensors.h"
#include "frontends/torchscript/source.h"
#include "primitives/all.h"

namespace oge::script {
namespace {

namespace jit = torch::jit;
using Kind = Item::Kind;

constexpr size_t kDeepestCall = 200;

bool mentionsTensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), mentionsTensors);
}

bool hasType(const Item& item, const c10::TypePtr& type) {
  if (item.is(Kind::Tensor)) return type->kind() == c10::TypeKind::TensorType;
  if (item.is(Kind::Container)) {
    return item.container->type->isSubtypeOf(*type) ||
           (item.container->kind == Container::Kind::Tuple &&
            type->kind() == c10::TypeKind::AnyTupleType);
  }
  if (!item.is(Kind::Number)) return item.constant.type()->isSubtypeOf(*type);
  const DType dtype = item.number.dtype();
  const c10::IValue sample = isComplex(dtype)       ? c10::IValue(c10::complex<double>())
                             : isFloating(dtype)    ? c10::IValue(0.0)
                             : dtype == DType::Bool ? c10::IValue(false)
                                                    : c10::IValue(0);
  return sample.type()->isSubtypeOf(*type);
}

Expr isNone(const Item& item) {
  if (item.is(Kind::Unknown)) throw Refusal(*item.refusal);
  return item.present ? ~item.present : Expr(item.is(Kind::None));
}

}  // namespace

Item Interpreter::lift(const c10::IValue& value, const std::string& path) {
  return lift(value, path, true);
}

Item Interpreter::lift(const c10::IValue& value, const std::string& path, bool fromHost) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return {};
  if (value.isBool() || value.isInt() || value.isDouble()) return Item::ofNumber(toNumber(value));
  if (value.isComplexDouble()) return Item::ofNumber(oge::toNumber(value.toComplexDouble()));
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    try {
      // A trace holds the Python numbers of an expression as such tensors.
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        return fromHost ? Item::ofNumber(memory_.read(host_.variableOf(tensor)))
                        : lift(tensor.item(), "", false);
      }
      Variable* variable = nullptr;
      if (fromHost) {
        variable = host_.variableOf(tensor);
        memory_.gradHolders.push_back(variable);
      } else {
        auto& [kept, elements] = constants_[tensor.unsafeGetTensorImpl()];
        if (!elements) std::tie(kept, elements) = std::pair(tensor, toConstant(tensor));
        variable = memory_.functionaliser().create(elements);
      }
      if (tensor.layout() == at::kStrided && tensor.is_contiguous())
        memory_.contiguous.insert(variable);
      return Item::ofTensor(variable);
    } catch (const Refusal& refusal) {
      return Item::unknown(refusal);
    }
  }
  const bool isObject = value.isObject() && !value.isCustomClass();
  if (!isObject && !value.isList() && !value.isTuple() && !value.isGenericDict()) {
    return Item::ofConstant(value);
  }
  if (const auto found = liftedByAddress_.find(value.internalToPointer());
      fromHost && found != liftedByAddress_.end()) {
    return found->second;
  }
  Item item = memory_.create(isObject          ? Container::Kind::Object
                             : value.isList()  ? Container::Kind::List
                             : value.isTuple() ? Container::Kind::Tuple
                                               : Container::Kind::Dict,
                             value.type());
  item.container->path = path;
  if (fromHost) {
    liftedByAddress_.emplace(value.internalToPointer(), item);
    lifted_.emplace_back(value, item.container);
  }
  Container::Contents& contents = item.container->contents;
  if (isObject) {
    const c10::ivalue::Object& object = value.toObjectRef();
    for (size_t slot = 0; slot < object.slots().size(); ++slot) {
      const std::string name =
          (path.empty() ? "" : path + ".") + object.type()->getAttributeName(slot);
      contents.items.push_back(lift(object.getSlot(slot), name, fromHost));
    }
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      contents.keys.push_back(entry.key());
      contents.items.push_back(lift(entry.value(), path, fromHost));
    }
  } else {
    for (const c10::IValue& part :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      contents.items.push_back(lift(part, path, fromHost));
    }
  }
  return item;
}

Items Interpreter::run(const jit::Graph& graph, const Items& arguments) {
  Items results;
  try {
    results = call(graph, arguments, nullptr);
  } catch (const Raised& raised) {
    throw Refusal(deferred_.value_or(raised.refusal));
  }
  if (deferred_) throw Refusal(*deferred_);
  return results;
}

Items Interpreter::call(const jit::Graph& graph, const Items& arguments, const JitNode* caller) {
  if (frames_.size() > kDeepestCall) refuse("its calls are nested too deeply");
  const Container* self = arguments.empty() ? nullptr : arguments.front().container;
  std::string scope = frames_.empty() ? Builder::current().origin().scope : frames_.back().scope;
  if (self != nullptr && self->type->is_module() && !self->path.empty()) scope = self->path;
  frames_.push_back({{}, caller, std::move(scope)});
  const auto leave = [](std::vector<Frame>* frames) { frames->pop_back(); };
  const std::unique_ptr<std::vector<Frame>, decltype(leave)> leaver(&frames_, leave);
  return runBlock(*graph.block(), arguments);
}

Items Interpreter::callMethod(const JitNode& node, const std::string& name,
                              const Items& arguments) {
  const Item self = known(arguments.front());
  const auto type =
      self.container != nullptr ? self.container->type->cast<c10::ClassType>() : nullptr;
  jit::Function* method = type ? type->findMethod(name) : nullptr;
  if (method == nullptr || !method->isGraphFunction()) {
    refuse("the method " + name + " is not written in TorchScript");
  }
  return call(*jit::toGraphFunction(*method).graph(), arguments, &node);
}

Item Interpreter::valueOf(const jit::Value* value) {
  Item item = frames_.back().values.at(value);
  if (item.tensor != nullptr) item.tensor = memory_.current(item.tensor);
  return item;
}

Items Interpreter::runBlock(const jit::Block& block, const Items& arguments) {
  const auto define = [&](c10::ArrayRef<const jit::Value*> values, const Items& items) {
    expect(values.size() == items.size(), "a script's node gives as many values as it declares");
    for (size_t i = 0; i < items.size(); ++i)
      frames_.back().values.insert_or_assign(values[i], items[i]);
  };
  const auto read = [&](c10::ArrayRef<const jit::Value*> values) {
    Items items;
    for (const jit::Value* value : values) items.push_back(valueOf(value));
    return items;
  };
  define(block.inputs(), arguments);
  for (const JitNode* node : block.nodes()) {
    if (node->kind() == c10::prim::Constant) {
      define(node->outputs(), {constant(*node)});
      continue;
    }
    const OriginScope scope(originOf(*node));
    define(node->outputs(), execute(*node, read(node->inputs())));
  }
  return read(block.outputs());
}

Origin Interpreter::originOf(const JitNode& node) {
  std::vector<const JitNode*> stack{&node};
  for (auto frame = frames_.rbegin(); frame != frames_.rend() && frame->caller != nullptr;
       ++frame) {
    stack.push_back(frame->caller);
  }
  std::string location = locate(stack);
  // What only PyTorch's own modules did is put down to the line that called the script.
  if (location.empty()) location = Builder::current().origin().location;
  return {node.kind().toQualString(), std::move(location), frames_.back().scope};
}

Item Interpreter::constant(const JitNode& node) {
  if (node.output()->type()->kind() == c10::TypeKind::FunctionType) return Item::ofConstant({});
  return lift(jit::toIValue(node.output()).value_or(c10::IValue()), "", false);
}

Item Interpreter::known(Item item) {
  if (item.is(Kind::Unknown)) throw Refusal(*item.refusal);
  if (item.present) assume(std::exchange(item.present, Expr()), "an optional value is None");
  return item;
}

Expr Interpreter::numberOf(const Item& item) {
  const Item there = known(item);
  if (there.is(Kind::Tensor)) return reshape(stopGradient(memory_.read(there.tensor)), {}).asWeak();
  if (!there.is(Kind::Number)) refuse("it needs a number, and gets something else");
  return there.number;
}

Variable* Interpreter::tensorOf(const Item& item) {
  const Item there = known(item);
  if (there.is(Kind::Number)) return newTensor(there.number).tensor;
  if (there.refusal) throw Refusal(*there.refusal);
  if (!there.is(Kind::Tensor)) refuse("it needs a tensor, and gets None");
  return memory_.current(there.tensor);
}

Item Interpreter::listOf(const JitNode& node, Items items) {
  return memory_.create(Container::Kind::List, node.outputs().back()->type(), std::move(items));
}

/// Nodes that run other code. What goes wrong in them is not theirs to hide.
Items Interpreter::execute(const JitNode& node, const Items& inputs) {
  const c10::Symbol kind = node.kind();
  if (kind == c10::prim::If) return runIf(node, numberOf(inputs[0]));
  if (kind == c10::prim::Loop) return runLoop(node, inputs);
  if (kind == c10::prim::CallMethod) return callMethod(node, node.s(c10::attr::name), inputs);
  if (kind == c10::prim::Enter) return callMethod(node, "__enter__", inputs);
  if (kind == c10::prim::Exit) return callMethod(node, "__exit__", {inputs[0], {}, {}, {}});
  if (kind == c10::prim::fork) return call(*node.g(c10::attr::Subgraph), inputs, &node);
  if (kind == c10::prim::CallFunction) {
    jit::Function& function = *node.input(0)->type()->expectRef<c10::FunctionType>().function();
    if (!function.isGraphFunction()) refuse(function.name() + " is not written in TorchScript");
    return call(*jit::toGraphFunction(function).graph(), {inputs.begin() + 1, inputs.end()}, &node);
  }
  if (kind == c10::prim::RaiseException) {
    const c10::IValue& text = inputs.at(0).constant;
    const std::string message = text.isString() ? text.toStringRef() : "an exception";
    if (message.find("@torch.jit.unused") != std::string::npos) refuse(message);
    throw Raised(Refusal(Builder::current().origin(), "the script raises \"" + message + "\"",
                         "Check that the inputs are such as the model accepts."));
  }
  if (kind == c10::prim::PythonOp) {
    refuse("the script calls back into Python",
           "Script that function too, or export the model without scripting it.");
  }
  if (const Outcome outcome = useAutograd(node, inputs)) return *outcome;
  try {
    return operate(node, inputs);
  } catch (const Refusal& refusal) {
    return abandon(node, inputs, refusal);
  }
}

Items Interpreter::operate(const JitNode& node, Items inputs) {
  // These take any item, known or not.
  for (const auto rule : {&Interpreter::inspect, &Interpreter::construct, &Interpreter::changeList,
                          &Interpreter::useDict}) {
    if (const Outcome outcome = (this->*rule)(node, inputs)) return *outcome;
  }
  const c10::FunctionSchema* schema = node.maybeSchema();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool optional = schema != nullptr && i < schema->arguments().size() &&
                          schema->arguments()[i].type()->kind() == c10::TypeKind::OptionalType;
    if (optional && inputs[i].present) {
      refuse(
          "only run time knows whether its argument " + schema->arguments()[i].name() + " is None",
          "Test for None in the script, and make a call for each case.");
    }
    inputs[i] = known(inputs[i]);
  }
  for (const auto rule :
       {&Interpreter::computeNow, &Interpreter::readList, &Interpreter::describeTensor,
        &Interpreter::convertTensor, &Interpreter::calculate, &Interpreter::joinSteps}) {
    if (const Outcome outcome = (this->*rule)(node, inputs)) return *outcome;
  }
  return callAten(node, inputs);
}

/// Makes all that a node gives or changes an error to use.
Items Interpreter::abandon(const JitNode& node, const Items& inputs, const Refusal& refusal) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  for (size_t i = 0; schema != nullptr && i < std::min(inputs.size(), schema->arguments().size());
       ++i) {
    const c10::AliasInfo* alias = schema->arguments()[i].alias_info();
    if (alias == nullptr || (!alias->isWrite() && (alias->containedTypes().empty() ||
                                                   !alias->containedTypes().front().isWrite()))) {
      continue;
    }
    // A write to what is itself unknown might change any tensor.
    if (inputs[i].tensor == nullptr) throw Refusal(refusal);
    const Expr old = memory_.read(inputs[i].tensor);
    Exprs operands{old};
    for (const Item& input : inputs) {
      if (input.tensor != nullptr) operands.push_back(memory_.read(input.tensor));
    }
    memory_.functionaliser().write(inputs[i].tensor,
                                   poison(refusal, {typeOf(old)}, operands).front(), gradMode_);
    memory_.didWrite(inputs[i].tensor, gradMode_);
  }
  if (node.kind() == c10::prim::SetAttr) throw Refusal(refusal);
  // Most text that holds run-time values is only the message of an exception.
  Item unknown = Item::unknown(refusal);
  if (node.outputs().size() != 1 || node.output()->type()->kind() != c10::TypeKind::StringType) {
    ++failures_;
  } else if (!inputs.empty()) {
    unknown.constant = inputs.front().constant;
  }
  return Items(node.outputs().size(), unknown);
}

/// Questions about what an item is, and nodes that change nothing.
Interpreter::Outcome Interpreter::inspect(const JitNode& node, const Items& inputs) {
  const std::string name = nameOf(node);
  const auto answer = [](Expr x) { return Items{Item::ofNumber(x)}; };
  if (name == "Print" || name == "warn" ||
      node.kind().ns().toUnqualString() == std::string("profiler")) {
    return Items(node.outputs().size());
  }
  if (name == "Uninitialized") return Items{{.kind = Kind::Unset}};
  if (name == "wait" || name == "profile") return Items{inputs[0]};
  if (name == "unchecked_cast" || name == "unchecked_unwrap_optional") {
    Item item = inputs[0];
    if (node.output()->type()->kind() != c10::TypeKind::OptionalType) item.present = Expr();
    return Items{item};
  }
  if (name == "_unwrap_optional") return Items{known(inputs[0])};
  if (name == "has_torch_function" || name == "is_autocast_enabled" ||
      name == "is_autocast_cpu_enabled") {
    return answer(false);
  }
  if (name == "__is__" || name == "__isnot__") {
    const bool withNone = inputs[0].is(Kind::None) || inputs[1].is(Kind::None);
    const Expr same = withNone ? isNone(inputs[inputs[0].is(Kind::None) ? 1 : 0]) : Expr();
    if (!withNone && !identical(known(inputs[0]), known(inputs[1]))) {
      if (inputs[0].is(Kind::Number))
        return answer(name == "__is__" ? equal(inputs[0], inputs[1])
                                       : ~equal(inputs[0], inputs[1]));
      if (inputs[0].tensor != nullptr && inputs[1].tensor != nullptr &&
          std::ranges::count(memory_.rootsOf(inputs[0].tensor), inputs[1].tensor->root) != 0 &&
          inputs[0].tensor->root != inputs[1].tensor->root) {
        refuse("only run time knows whether these are one tensor");
      }
      return answer(name != "__is__");
    }
    const Expr holds = withNone ? same : Expr(true);
    return answer(name == "__is__" ? holds : ~holds);
  }
  if (name == "isinstance") {
    const Expr absent = isNone(inputs[0]);
    const auto& types = node.tys(c10::attr::types);
    const bool ifThere =
        std::ranges::any_of(types, [&](auto& type) { return hasType(inputs[0], type); });
    const bool ifAbsent = std::ranges::any_of(types, [](auto& type) { return hasType({}, type); });
    return answer(where(absent, ifAbsent, ifThere));
  }
  if (name == "EnumValue")
    return Items{lift(known(inputs[0]).constant.toEnumHolder()->value(), "", false)};
  if (name == "EnumName")
    return Items{Item::ofConstant(known(inputs[0]).constant.toEnumHolder()->name())};
  return {};
}

/// Lets libtorch do what involves no tensor and nothing that is known only at run time.
Interpreter::Outcome Interpreter::computeNow(const JitNode& node, const Items& inputs) {
  const auto isTensor = [](const jit::Value* value) { return mentionsTensors(value->type()); };
  const c10::FunctionSchema* schema = node.maybeSchema();
  if (schema == nullptr || schema->is_mutable() || node.outputs().empty() ||
      std::ranges::any_of(node.inputs(), isTensor) ||
      std::ranges::any_of(node.outputs(), isTensor) ||
      !(node.kind().is_aten() || node.kind().is_prim())) {
    return {};
  }
  // An item of a list must stay the very one that is in it.
  if (!inputs.empty() && inputs[0].is(Kind::Container) && nameOf(node) == "__getitem__") return {};
  jit::Stack stack;
  for (const Item& input : inputs) {
    std::optional<c10::IValue> value = knownValue(input);
    if (!value) return {};
    stack.push_back(std::move(*value));
  }
  if (schema->is_vararg()) stack.emplace_back(static_cast<int64_t>(inputs.size()));
  try {
    node.getOperation()(stack);
  } catch (const c10::Error& error) {
    refuse(error.what_without_backtrace());
  } catch (const std::exception& error) {
    refuse(error.what());
  }
  Items results;
  for (const c10::IValue& value : stack) results.push_back(lift(value, "", false));
  return results;
}

}  // namespace oge::script
