#include "api/eager.h"

#include <ATen/ATen.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <sstream>

#include "api/common.h"
#include "backends/aten/tensors.h"
#include "frontends/torchscript/arguments.h"

namespace oge {
namespace {

using onnx_grad_ext::Tensors;

c10::IValue toValue(const Dealt& dealt, const Tensors& inputs) {
  if (dealt.kind == Dealt::Kind::Fixed) return dealt.value;
  if (dealt.kind == Dealt::Kind::Tensor) return inputs[dealt.input];
  if (dealt.kind == Dealt::Kind::Number) {
    return inputs[dealt.input].to(toScalarType(dealt.dtype)).item();
  }
  std::vector<c10::IValue> items;
  for (const Dealt& item : dealt.items) items.push_back(toValue(item, inputs));
  if (dealt.kind == Dealt::Kind::Tuple) return c10::ivalue::Tuple::createNamed(items, dealt.type);
  c10::impl::GenericList list(dealt.type->containedType(0));
  for (const c10::IValue& item : items) list.push_back(item);
  return list;
}

void flattenResult(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) tensors.push_back(value.toTensor().detach());
  } else if (value.isComplexDouble()) {
    tensors.push_back(at::scalar_tensor(value.toScalar(), at::kComplexDouble));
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
                    const Tensors& inputs, int calls) {
  std::vector<GivenInput> given;
  for (const at::Tensor& x : inputs) given.push_back({toDType(x.scalar_type()), x.dim()});
  const c10::ArrayRef<c10::Argument> formals = function.getSchema().arguments();
  const std::vector<Dealt> arguments = dealInputs(formals.slice(module != nullptr ? 1 : 0), given);
  const auto graph = torch::jit::toGraphFunction(function).graph()->copy();
  torch::jit::Inline(*graph);
  moveToCpu(*graph->block());
  torch::jit::GraphFunction onCpu(function.qualname(), graph, nullptr);
  using NeedsGrad = std::function<bool(size_t)>;
  const auto call = [&](const c10::IValue& self, const NeedsGrad& needsGrad) {
    Tensors copies;
    for (const at::Tensor& x : inputs) {
      const bool needed = (x.is_floating_point() || x.is_complex()) && needsGrad(copies.size());
      copies.push_back(privateCopy(x.cpu(), needed || x.requires_grad()));
    }
    std::vector<c10::IValue> stack;
    if (module != nullptr) stack.push_back(self);
    for (const Dealt& argument : arguments) stack.push_back(toValue(argument, copies));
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
  const auto attempt = [&](const NeedsGrad& needsGrad) {
    const c10::IValue self = module != nullptr ? moduleCopy(*module)._ivalue() : c10::IValue();
    for (int i = 1; i < calls; ++i) call(self, needsGrad);
    return call(self, needsGrad);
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
                   const Tensors& inputs, int calls) {
  return runFunction(module.get_method(method).function(), &module, inputs, calls);
}

Tensors runEagerly(const std::shared_ptr<torch::jit::Graph>& graph, const Tensors& inputs) {
  torch::jit::GraphFunction function("graph", graph, nullptr);
  return runFunction(function, nullptr, inputs, 1);
}

}  // namespace oge
