#include "api/eager.h"

#include <ATen/ATen.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <sstream>

#include "api/common.h"

namespace oge {
namespace {

using onnx_grad_ext::Tensors;

/// Makes the arguments of a call from a flat list of tensors.
class Dealer {
 public:
  explicit Dealer(const Tensors& tensors) : tensors_(tensors) {}

  std::vector<c10::IValue> deal(c10::ArrayRef<c10::Argument> arguments) {
    size_t reserved = 0;
    for (const c10::Argument& argument : arguments) reserved += needed(argument);
    const size_t least = reserved;
    std::vector<c10::IValue> values;
    if (tensors_.size() >= least) {
      for (const c10::Argument& argument : arguments) {
        reserved -= needed(argument);
        const bool leftOut = argument.default_value() && !available(argument.type(), reserved);
        values.push_back(leftOut ? *argument.default_value() : take(argument.type(), reserved));
      }
    }
    if (tensors_.size() >= least && left() == 0) return values;
    std::string names;
    for (const c10::Argument& argument : arguments) {
      names += (names.empty() ? "" : ", ") + argument.name() + ": " + argument.type()->repr_str();
    }
    throw onnx_grad_ext::ExportError("the inputs do not fit: the model takes (" + names +
                                     "), but the number of inputs given is " +
                                     std::to_string(tensors_.size()) + ".");
  }

 private:
  static size_t needed(const c10::TypePtr& type) {
    if (type->cast<c10::ListType>() || type->cast<c10::OptionalType>()) return 0;
    if (!type->cast<c10::TupleType>()) return 1;
    size_t count = 0;
    for (const c10::TypePtr& item : type->containedTypes()) count += needed(item);
    return count;
  }
  static size_t needed(const c10::Argument& argument) {
    return argument.default_value() ? 0 : needed(argument.type());
  }
  size_t left() const { return tensors_.size() - next_; }

  /// `reserved` tensors are left for what comes later.
  c10::IValue take(const c10::TypePtr& type, size_t reserved) {
    if (const auto tuple = type->cast<c10::TupleType>()) {
      reserved += needed(type);
      std::vector<c10::IValue> items;
      for (const c10::TypePtr& item : tuple->elements()) {
        reserved -= needed(item);
        items.push_back(take(item, reserved));
      }
      return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
    }
    if (const auto list = type->cast<c10::ListType>()) {
      const c10::TypePtr& item = list->getElementType();
      c10::impl::GenericList items(item);
      while (available(item, reserved)) items.push_back(take(item, reserved));
      return items;
    }
    if (const auto optional = type->cast<c10::OptionalType>()) {
      const c10::TypePtr& item = optional->getElementType();
      return available(item, reserved) ? take(item, reserved) : c10::IValue();
    }
    const at::Tensor& tensor = tensors_.at(next_++);
    if (type->cast<c10::TensorType>()) return tensor;
    if (tensor.dim() == 0 && type->cast<c10::IntType>()) return tensor.item<int64_t>();
    if (tensor.dim() == 0 && type->cast<c10::FloatType>()) return tensor.item<double>();
    if (tensor.dim() == 0 && type->cast<c10::BoolType>()) return tensor.item<bool>();
    throw onnx_grad_ext::ExportError(
        "the inputs do not fit: input number " + std::to_string(next_) +
        " cannot stand for an argument of type " + type->repr_str() + ".");
  }
  bool available(const c10::TypePtr& type, size_t reserved) const {
    return left() >= reserved + std::max<size_t>(needed(type), 1);
  }

  const Tensors& tensors_;
  size_t next_ = 0;
};

void flattenResult(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) tensors.push_back(value.toTensor().detach());
  } else if (value.isDouble()) {
    tensors.push_back(at::scalar_tensor(value.toDouble(), at::kDouble));
  } else if (value.isInt() || value.isBool()) {
    tensors.push_back(at::scalar_tensor(value.toScalar(), value.isInt() ? at::kLong : at::kBool));
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) flattenResult(item, tensors);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) flattenResult(item, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) flattenResult(item.value(), tensors);
  }
}

/// A deep copy on the CPU, whose parameters are leaves again.
torch::jit::Module moduleCopy(const torch::jit::Module& module) {
  // Given a device, PyTorch 2.9 does not copy the tensors that are on it already.
  torch::jit::Module copy = module.deepcopy().deepcopy(at::Device(at::kCPU));
  for (const c10::IValue& attribute : copy.attributes()) {
    if (attribute.isTensor() && attribute.toTensor().defined() &&
        attribute.toTensor().requires_grad()) {
      attribute.toTensor().detach_().requires_grad_();
    }
  }
  return copy;
}

/// A script that was made on a GPU names that device, which this machine may lack.
void moveToCpu(torch::jit::Block& block) {
  namespace jit = torch::jit;
  for (jit::Node* node : nodesOf(block)) {
    if (node->outputs().size() != 1) continue;
    const jit::WithInsertPoint here(node);
    jit::Graph& graph = *block.owningGraph();
    if (node->output()->type()->cast<c10::DeviceObjType>()) {
      node->output()->replaceAllUsesWith(graph.insertConstant(at::Device(at::kCPU)));
    } else if (node->kind() == c10::Symbol::aten("cuda")) {
      node->output()->replaceAllUsesWith(node->input(0));
      node->destroy();
    } else if (node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value) &&
               node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
      node->t_(c10::attr::value, node->t(c10::attr::value).cpu());
    }
  }
}

/// The interpreter puts a traceback before the cause.
std::string causeOf(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  std::istringstream lines(own != nullptr ? own->what_without_backtrace() : error.what());
  std::string last;
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty()) last = line;
  }
  return last.ends_with('.') ? last : last + '.';
}

/// A module, where there is one, is the function's first argument.
Tensors runFunction(torch::jit::Function& function, const torch::jit::Module* module,
                    const Tensors& inputs) {
  const c10::ArrayRef<c10::Argument> arguments = function.getSchema().arguments();
  const auto graph = torch::jit::toGraphFunction(function).graph()->copy();
  torch::jit::Inline(*graph);
  moveToCpu(*graph->block());
  torch::jit::GraphFunction onCpu(function.qualname(), graph, nullptr);
  const auto attempt = [&](const std::function<bool(size_t)>& needsGrad) {
    Tensors copies;
    for (const at::Tensor& x : inputs) {
      const bool needed = x.is_floating_point() && needsGrad(copies.size());
      copies.push_back(privateCopy(x.cpu(), needed || x.requires_grad()));
    }
    std::vector<c10::IValue> stack =
        Dealer(copies).deal(arguments.slice(module != nullptr ? 1 : 0));
    if (module != nullptr) stack.insert(stack.begin(), moduleCopy(*module)._ivalue());
    const torch::jit::GraphOptimizerEnabledGuard asWritten(false);
    try {
      onCpu.run(stack);
    } catch (const std::exception& error) {
      throw onnx_grad_ext::ExampleError("the inputs do not fit: on them the model fails with " +
                                        causeOf(error));
    }
    Tensors results;
    for (const c10::IValue& value : stack) flattenResult(value, results);
    return results;
  };
  // An input counts as requiring a gradient if one is asked of it. For the others that does no
  // harm, unless the script writes to them: so try all, then all but one, then only one, then none.
  try {
    return attempt([](size_t) { return true; });
  } catch (const onnx_grad_ext::ExampleError& error) {
    if (std::string_view(error.what()).find("grad") == std::string_view::npos) throw;
  }
  for (const bool others : {true, false}) {
    for (size_t one = 0; one < inputs.size(); ++one) {
      try {
        return attempt([&](size_t i) { return (i != one) == others; });
      } catch (const onnx_grad_ext::ExampleError&) {
        continue;
      }
    }
  }
  return attempt([](size_t) { return false; });
}

}  // namespace

Tensors runEagerly(const torch::jit::Module& module, const std::string& method,
                   const Tensors& inputs) {
  return runFunction(module.get_method(method).function(), &module, inputs);
}

Tensors runEagerly(const std::shared_ptr<torch::jit::Graph>& graph, const Tensors& inputs) {
  torch::jit::GraphFunction function("graph", graph, nullptr);
  return runFunction(function, nullptr, inputs);
}

}  // namespace oge
