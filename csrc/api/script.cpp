// The API for TorchScript, which is read rather than recorded.
#include "api/script.h"

#include <c10/core/InferenceMode.h>

#include "api/common.h"
#include "api/eager.h"
#include "backends/aten/script_module.h"
#include "backends/aten/tensors.h"
#include "frontends/torchscript/import.h"
#include "ir/inputs.h"
#include "pipeline/pipeline.h"
#include "pipeline/self_check.h"

namespace oge {
namespace {

namespace api = onnx_grad_ext;

/// The same script, as the importer and as libtorch run it.
struct Script {
  std::function<Stateful(const Exprs&)> import;
  std::function<api::Tensors(const api::Tensors&, int calls)> run;
};

torch::jit::Method methodOf(const torch::jit::Module& module, const std::string& name) {
  if (auto found = module.find_method(name)) return *found;
  std::string others;
  for (const torch::jit::Method& method : module.get_methods()) {
    others += (others.empty() ? ", only " : ", ") + method.name();
  }
  throw api::ExportError("the module has no method '" + name + "'" + others + ".");
}

Script scriptOf(const torch::jit::Module& module, const std::string& method, api::State state) {
  methodOf(module, method);
  return {[&, state](const Exprs& inputs) {
            if (state != api::State::Drop) {
              Stateful made = importMethod(module, method, inputs, true);
              made.prune(state == api::State::Io);
              if (!made.initial.empty()) return made;
            }
            return importMethod(module, method, inputs, false);
          },
          [&](const api::Tensors& inputs, int calls) {
            return runEagerly(module, method, inputs, calls);
          }};
}

Script scriptOf(const std::shared_ptr<torch::jit::Graph>& graph) {
  return {[&](const Exprs& inputs) { return Stateful{importGraph(graph, inputs)}; },
          [&](const api::Tensors& inputs, int /*calls*/) { return runEagerly(graph, inputs); }};
}

/// Nothing for a script that cannot be called twice.
std::optional<api::Tensors> secondResults(const Script& script, const api::Inputs& inputs) {
  try {
    return script.run(examplesOf(inputs), 2);
  } catch (const api::ExampleError&) {
    return std::nullopt;
  }
}

Exprs declareInputs(const api::Inputs& inputs) {
  InputList declared;
  for (const api::Input& each : inputs) {
    declared.add(each.name, toDType(each.example.scalar_type()), axesOf(each),
                 InputList::OnClash::Refuse);
  }
  return declared.values();
}

template <class Emit>
auto convert(const Script& script, const api::Inputs& inputs, const api::Options& options,
             const Emit& emit) {
  checkInputs(inputs);
  const c10::InferenceMode withAutograd(false);
  Builder builder;
  const Builder::Use use(builder);
  const Exprs declared = declareInputs(inputs);
  // libtorch goes first: of inputs that do not fit, it has the clearest account.
  const api::Tensors expected = options.check ? script.run(examplesOf(inputs), 1) : api::Tensors();
  Stateful made = script.import(declared);
  nameOutputs(made, inputs, options);
  made.program = optimise(made.program);
  if (options.check) {
    const Program own = made.withoutNext();
    expect(expected.size() == own.outputs.size(), "the graph has the outputs of the script");
    checkAgainstEager(own, made.firstInputs(examplesOf(inputs)), expected);
    const auto second = made.initial.empty() ? std::nullopt : secondResults(script, inputs);
    if (second) checkSecondCall(made, inputs, *second);
  }
  return emit(made);
}

}  // namespace

std::shared_ptr<torch::jit::Graph> rewriteIfPure(const std::shared_ptr<torch::jit::Graph>& graph,
                                                 const api::Inputs& inputs, size_t results) {
  if (!needsRewriting(*graph)) return nullptr;
  return convert(scriptOf(graph), inputs, {}, [&](const Stateful& made) {
    Program program = made.program;
    const auto rest = program.outputs.begin() + static_cast<ptrdiff_t>(results);
    const bool pure = std::equal(rest, program.outputs.end(), program.inputs.begin(),
                                 program.inputs.end(), isUnchanged);
    if (!pure) throw api::ExportError("it writes to an argument, a parameter or a buffer.");
    program.outputs.resize(results);
    program.outputNames.resize(results);
    return toGraph(program, deviceOf(inputs));
  });
}

}  // namespace oge

namespace onnx_grad_ext {

bool needsRewriting(const torch::jit::Graph& graph) { return oge::needsRewriting(graph); }

std::shared_ptr<torch::jit::Graph> rewrite(const std::shared_ptr<torch::jit::Graph>& graph,
                                           const Inputs& inputs, const Options& options) {
  if (!needsRewriting(*graph)) return graph;
  return oge::convert(oge::scriptOf(graph), inputs, options, [&](const oge::Stateful& made) {
    return oge::toGraph(made.program, oge::deviceOf(inputs));
  });
}

torch::jit::Module rewrite(const torch::jit::Module& module, const Inputs& inputs,
                           const Options& options) {
  if (!needsRewriting(*oge::methodOf(module, options.method).graph())) return module;
  return oge::convert(
      oge::scriptOf(module, options.method, State::Drop), inputs, options,
      [&](const oge::Stateful& made) { return oge::toFlatModule(made.program, inputs, options); });
}

Model lower(const torch::jit::Module& module, const Inputs& inputs, const Options& options) {
  return oge::convert(oge::scriptOf(module, options.method, options.state), inputs, options,
                      [&](const oge::Stateful& made) { return oge::toModel(made, options); });
}

}  // namespace onnx_grad_ext
