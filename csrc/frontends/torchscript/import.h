// Reads TorchScript. The script is interpreted on abstract values: what is known at export time is
// resolved, and the rest is built in the current builder, with its gradients expanded.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <memory>
#include <string>
#include <vector>

#include "pipeline/state.h"

namespace oge {

namespace script {
class Attributes;
}

/// Whether a graph, or anything that it calls, takes a gradient, packs a sequence, or was written
/// by toModule.
bool needsRewriting(const torch::jit::Graph& graph);

/// The inputs are dealt to the method's arguments as arguments.h describes.
///
/// An input whose .grad is read, or that a gradient is asked for, counts as requiring one. Nothing
/// is run, and the module is not changed. The program is not yet optimised, and its outputs, which
/// are the tensors and numbers in the result, have empty names. With `attributes`, all that
/// this method or an earlier one changes is state, not yet pruned.
Stateful importMethod(const torch::jit::Module& module, const std::string& method,
                      const Exprs& inputs, script::Attributes* attributes);

/// The same for a graph that takes no module. Tensors that it holds become constants.
Program importGraph(const std::shared_ptr<torch::jit::Graph>& graph, const Exprs& inputs);

}  // namespace oge
