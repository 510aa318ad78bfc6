#include "plugin/inference_call.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/passes/constant_propagation.h>

#include <algorithm>
#include <sstream>
#include <unordered_map>
#include <variant>

#include "api/script.h"

namespace oge {
namespace {

namespace jit = torch::jit;

/// An attribute that changes with every call would otherwise use up all memory.
constexpr size_t kMostPlans = 32;

bool isPlain(const c10::IValue& value) {
  return value.isNone() || value.isBool() || value.isInt() || value.isDouble() ||
         value.isString() || value.isIntList() || value.isDoubleList() || value.isDevice();
}

/// Whether the elements are all there is to know: a history or a .grad is not in the graph.
bool isBare(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_leaf() && !tensor.grad().defined();
}

}  // namespace

struct InferenceCall::Signature {
  /// All but the sizes and the elements.
  std::string key;
  /// The distinct tensors, and the numbers among the arguments as scalars.
  std::vector<at::Tensor> tensors;
  /// For each input of the graph: its place among those, its items' places, or else its value.
  std::vector<std::variant<size_t, std::vector<size_t>, c10::IValue>> sources;
  std::vector<c10::TypePtr> types;
};

InferenceCall::InferenceCall(std::shared_ptr<jit::Graph> body, size_t arguments)
    : body_(std::move(body)), arguments_(arguments), original_(body_, "original") {}

std::optional<InferenceCall::Signature> InferenceCall::signatureOf(
    c10::ArrayRef<c10::IValue> values) const {
  Signature signature;
  std::ostringstream key;
  std::unordered_map<const c10::TensorImpl*, size_t> places;
  const auto placeOf = [&](const at::Tensor& tensor) {
    const auto [place, fresh] =
        places.emplace(tensor.unsafeGetTensorImpl(), signature.tensors.size());
    if (fresh) {
      signature.tensors.push_back(tensor);
      signature.types.emplace_back(c10::TensorType::get());
    }
    key << place->second << tensor.toString() << tensor.dim() << tensor.device() << ' ';
    return place->second;
  };
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::IValue& value = values[i];
    if (value.isTensor()) {
      if (!isBare(value.toTensor())) return std::nullopt;
      signature.sources.emplace_back(placeOf(value.toTensor()));
    } else if (value.isTensorList()) {
      std::vector<size_t> items;
      for (const at::Tensor& tensor : value.toTensorVector()) {
        if (!isBare(tensor)) return std::nullopt;
        items.push_back(placeOf(tensor));
      }
      signature.sources.emplace_back(std::move(items));
    } else if (i < arguments_ && (value.isInt() || value.isDouble())) {
      signature.sources.emplace_back(signature.tensors.size());
      signature.tensors.push_back(
          at::scalar_tensor(value.toScalar(), value.isInt() ? at::kLong : at::kDouble));
      signature.types.push_back(value.type());
      key << value.tagKind();
    } else if (!body_->inputs()[i]->hasUses()) {
      signature.sources.emplace_back(c10::IValue());
    } else if (isPlain(value)) {
      signature.sources.emplace_back(value);
      key << value;
    } else {
      return std::nullopt;
    }
    key << '\0';
  }
  signature.key = key.str();
  return signature;
}

/// The graph with this call's plain values as constants, in the form that rewriteIfPure takes.
std::shared_ptr<jit::Graph> InferenceCall::specialised(const Signature& signature) const {
  auto graph = std::make_shared<jit::Graph>();
  for (const c10::TypePtr& type : signature.types) graph->addInput()->setType(type);
  std::vector<jit::Value*> operands;
  for (const auto& source : signature.sources) {
    if (const auto* place = std::get_if<size_t>(&source)) {
      operands.push_back(graph->inputs()[*place]);
    } else if (const auto* places = std::get_if<std::vector<size_t>>(&source)) {
      std::vector<jit::Value*> items;
      for (const size_t each : *places) items.push_back(graph->inputs()[each]);
      operands.push_back(
          graph->insertNode(graph->createList(c10::TensorType::get(), items))->output());
    } else {
      operands.push_back(graph->insertConstant(std::get<c10::IValue>(source)));
    }
  }
  std::vector<jit::Value*> results = jit::insertGraph(*graph, *body_, operands);
  for (jit::Value* input : graph->inputs()) results.push_back(input);
  graph->registerOutput(graph->insertNode(graph->createTuple(results))->output());
  jit::ConstantPropagationImmutableTypes(graph);  // A flag may have switched the gradient off.
  return graph;
}

std::optional<jit::Code> InferenceCall::codeFor(const Signature& signature) {
  const std::lock_guard lock(mutex_);
  if (plans_.size() >= kMostPlans && !plans_.contains(signature.key)) plans_.clear();
  const auto known = plans_.find(signature.key);
  Plan plan;
  for (size_t i = 0; i < signature.tensors.size(); ++i) {
    std::vector<int64_t>& sizes = plan.sizes.emplace_back(signature.tensors[i].sizes().vec());
    for (size_t axis = 0; axis < sizes.size() && known != plans_.end(); ++axis) {
      if (sizes[axis] != known->second.sizes[i][axis]) sizes[axis] = -1;
    }
  }
  if (known != plans_.end() && known->second.sizes == plan.sizes) return known->second.code;

  onnx_grad_ext::Inputs inputs;
  for (size_t i = 0; i < signature.tensors.size(); ++i) {
    inputs.push_back({c10::str("input_", i), signature.tensors[i]});
    for (int64_t axis = 0; axis < std::ssize(plan.sizes[i]); ++axis) {
      if (plan.sizes[i][axis] < 0) inputs[i].dynamicAxes[axis] = c10::str("size_", i, "_", axis);
    }
  }
  try {
    const auto graph = rewriteIfPure(specialised(signature), inputs, body_->outputs().size());
    if (graph) plan.code.emplace(graph, "rewritten");
  } catch (const onnx_grad_ext::ExampleError&) {
    return std::nullopt;  // The fault is in this call's values, and libtorch will name it.
  } catch (const onnx_grad_ext::ExportError& refusal) {
    TORCH_WARN("onnx_grad_ext leaves this graph as it is: ", refusal.what());
  }
  return (plans_[signature.key] = std::move(plan)).code;
}

void InferenceCall::operator()(jit::Stack& stack) {
  const size_t count = body_->inputs().size();
  const auto signature =
      c10::InferenceMode::is_enabled() ? signatureOf(jit::last(stack, count)) : std::nullopt;
  const std::optional<jit::Code> code = signature ? codeFor(*signature) : std::nullopt;
  if (!code) return jit::InterpreterState(original_).run(stack);

  jit::drop(stack, count);
  stack.insert(stack.end(), signature->tensors.begin(), signature->tensors.end());
  jit::InterpreterState(*code).run(stack);
  if (!stack.back().isTuple()) return;
  const auto results = jit::pop(stack).toTuple();
  stack.insert(stack.end(), results->elements().begin(), results->elements().end());
}

}  // namespace oge
