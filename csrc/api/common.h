// What the two sources of a program, TorchScript and C++ code, have in common.
#pragma once

#include <string>
#include <vector>

#include "ir/leaves.h"
#include "onnx_grad_ext/onnx_grad_ext.h"
#include "pipeline/first_run.h"
#include "pipeline/state.h"

namespace oge {

/// Throws unless the inputs have names and examples.
void checkInputs(const onnx_grad_ext::Inputs& inputs);
std::vector<Axis> axesOf(const onnx_grad_ext::Input& input);
onnx_grad_ext::Tensors examplesOf(const onnx_grad_ext::Inputs& inputs);
/// A leaf with memory of its own, for the model to do with as it likes.
at::Tensor privateCopy(const at::Tensor& example, bool requiresGrad);

/// The given names, then "output_N". Throws if there are too many, or one is used twice.
std::vector<std::string> outputNames(const onnx_grad_ext::Inputs& inputs,
                                     const onnx_grad_ext::Options& options, size_t outputs);

/// Gives a program's own outputs those names.
void nameOutputs(Stateful& recorded, const onnx_grad_ext::Inputs& inputs,
                 const onnx_grad_ext::Options& options);
/// `expected` is what the model gives when it is called on the example for the second time.
void checkSecondCall(const Stateful& optimised, const onnx_grad_ext::Inputs& inputs,
                     const onnx_grad_ext::Tensors& expected);
onnx_grad_ext::Model toModel(const Stateful& optimised, const onnx_grad_ext::Options& options,
                             const Sharing* sharing = nullptr);
/// Where the weights of a rewritten graph go: to the first device that is not the CPU.
at::Device deviceOf(const onnx_grad_ext::Inputs& inputs);
torch::jit::Module toFlatModule(const Program& optimised, const onnx_grad_ext::Inputs& inputs,
                                const onnx_grad_ext::Options& options);

/// The nodes of a block and of those inside it, in order, as a list that outlasts changes to them.
std::vector<torch::jit::Node*> nodesOf(torch::jit::Block& block);

}  // namespace oge
