#include "api/common.h"

#include <algorithm>
#include <set>

#include "backends/aten/script_module.h"
#include "pipeline/self_check.h"
#include "pipeline/to_onnx.h"

namespace oge {

using onnx_grad_ext::ExportError;
using onnx_grad_ext::Input;
using onnx_grad_ext::Inputs;

namespace {

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) TORCH_WARN("onnx_grad_ext: ", warning);
}

}  // namespace

std::vector<Axis> axesOf(const Input& input) {
  std::vector<Axis> axes;
  for (const int64_t size : input.example.sizes()) axes.push_back({size, "", {}});
  const int64_t rank = input.example.dim();
  for (const auto& [axis, name] : input.dynamicAxes) {
    const std::string which = "axis " + std::to_string(axis) + " of input '" + input.name + "'";
    if (axis < -rank || axis >= rank) throw ExportError("there is no " + which + ".");
    if (name.empty()) throw ExportError("the dynamic " + which + " needs a name.");
    axes[axis < 0 ? axis + rank : axis].name = name;
  }
  return axes;
}

void checkInputs(const Inputs& inputs) {
  std::set<std::string> names;
  for (const Input& input : inputs) {
    if (input.name.empty()) throw ExportError("every input needs a name.");
    if (!names.insert(input.name).second) {
      throw ExportError("two inputs are named '" + input.name + "'.");
    }
    if (!input.example.defined()) throw ExportError("input '" + input.name + "' has no example.");
  }
}

onnx_grad_ext::Tensors examplesOf(const Inputs& inputs) {
  onnx_grad_ext::Tensors examples;
  for (const Input& input : inputs) examples.push_back(input.example);
  return examples;
}

at::Tensor privateCopy(const at::Tensor& example, bool requiresGrad) {
  return example.detach().clone().set_requires_grad(requiresGrad);
}

std::vector<std::string> outputNames(const Inputs& inputs, const onnx_grad_ext::Options& options,
                                     size_t outputs) {
  std::vector<std::string> names = options.outputNames;
  if (names.size() > outputs) {
    throw ExportError(std::to_string(names.size()) + " outputs are named, but the model returns " +
                      std::to_string(outputs) + ".");
  }
  while (names.size() < outputs) names.push_back("output_" + std::to_string(names.size()));
  std::set<std::string> taken;
  for (const Input& input : inputs) taken.insert(input.name);
  for (const std::string& name : names) {
    if (name.empty()) throw ExportError("the name of an output is empty.");
    if (!taken.insert(name).second) throw ExportError("the name '" + name + "' is used twice.");
  }
  return names;
}

onnx_grad_ext::Model toModel(const Stateful& optimised, const onnx_grad_ext::Options& options,
                             const Sharing* sharing) {
  const bool gpu = options.target == onnx_grad_ext::Hardware::Gpu;
  FileModel file = toOnnx(optimised.program, {options.opset, options.portable, gpu},
                          sharing == nullptr ? Weights::Stored : Weights::Replaceable, sharing);
  warn(earlierGradients(optimised.program));
  warn(file.model.warnings);
  return onnx_grad_ext::Model(std::make_shared<OnnxModel>(std::move(file.model)), file.state);
}

void nameOutputs(Stateful& recorded, const Inputs& inputs, const onnx_grad_ext::Options& options) {
  std::vector<std::string>& names = recorded.program.outputNames;
  if (names.empty()) throw ExportError("the model returns no tensor.");
  std::ranges::copy(outputNames(inputs, options, names.size() - recorded.initial.size()),
                    names.begin());
  std::set<std::string> taken(names.begin(), names.end());
  for (const Expr x : recorded.program.inputs) taken.insert(x.node().text("name"));
  if (taken.size() != names.size() + recorded.program.inputs.size()) {
    throw ExportError("an input or an output has the name of some of the model's state.");
  }
}

void checkSecondCall(const Stateful& optimised, const Inputs& inputs,
                     const onnx_grad_ext::Tensors& expected) {
  const Program own = optimised.withoutNext();
  const auto mismatch = findMismatch(own, optimised.secondInputs(examplesOf(inputs)), expected);
  if (!mismatch) return;
  throw Refusal({},
                "on a second call, the graph's output '" + own.outputNames.at(mismatch->output) +
                    "' differs from the model's " + mismatch->extent,
                "Keep all that changes in tensors, or export one call with the state dropped.");
}

at::Device deviceOf(const Inputs& inputs) {
  for (const Input& input : inputs) {
    if (!input.example.is_cpu()) return input.example.device();
  }
  return at::kCPU;
}

torch::jit::Module toFlatModule(const Program& optimised, const Inputs& inputs,
                                const onnx_grad_ext::Options& options) {
  warn(earlierGradients(optimised));
  return toModule(optimised, flatInterface(optimised), deviceOf(inputs), options.method);
}

std::vector<torch::jit::Node*> nodesOf(torch::jit::Block& block) {
  std::vector<torch::jit::Node*> nodes;
  for (torch::jit::Node* node : block.nodes()) {
    nodes.push_back(node);
    for (torch::jit::Block* inner : node->blocks()) {
      const std::vector<torch::jit::Node*> nested = nodesOf(*inner);
      nodes.insert(nodes.end(), nested.begin(), nested.end());
    }
  }
  return nodes;
}

}  // namespace oge
