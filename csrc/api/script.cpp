// The API for TorchScript, which is read rather than recorded.
#include "api/script.h"

#include <c10/core/InferenceMode.h>

#include "api/common.h"
#include "api/eager.h"
#include "backends/aten/script_module.h"
#include "backends/aten/tensors.h"
#include "frontends/torchscript/attributes.h"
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
              script::Attributes attributes;
              Stateful made = importMethod(module, method, inputs, &attributes);
              made.prune(state == api::State::Io);
              if (!made.initial.empty()) return made;
            }
            return importMethod(module, method, inputs, nullptr);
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
             const Emit& emit, Runner runner = Runner::Any) {
  checkInputs(inputs);
  const c10::InferenceMode withAutograd(false);
  Builder builder;
  const Builder::Use use(builder);
  const Exprs declared = declareInputs(inputs);
  // libtorch goes first: of inputs that do not fit, it has the clearest account.
  const api::Tensors expected = options.check ? script.run(examplesOf(inputs), 1) : api::Tensors();
  Stateful made = script.import(declared);
  nameOutputs(made, inputs, options);
  made.program = optimise(made.program, runner);
  if (options.check) {
    const Program own = made.withoutNext();
    expect(expected.size() == own.outputs.size(), "the graph has the outputs of the script");
    checkAgainstEager(own, made.firstInputs(examplesOf(inputs)), expected);
    const auto second = made.initial.empty() ? std::nullopt : secondResults(script, inputs);
    if (second) checkSecondCall(made, inputs, *second);
  }
  return emit(made);
}

/// The state that several methods of one module have between them.
class SharedState {
 public:
  /// Imports the methods until none shows more state, or more that another method reads.
  SharedState(const torch::jit::Module& module, const std::vector<api::Method>& methods)
      : module_(module) {
    const c10::InferenceMode withAutograd(false);
    const auto progress = [&] { return std::pair(attributes_.findings(), live_.size()); };
    for (std::optional<decltype(progress())> known; known != progress();) {
      known = progress();
      writers_.clear();
      for (const api::Method& method : methods) {
        Builder builder;
        const Builder::Use use(builder);
        const Stateful made = import(method.name, declareInputs(method.inputs));
        for (const std::string& name : writtenState(neededPart(made.program))) {
          writers_[name].insert(method.name);
        }
      }
    }
  }

  Stateful import(const std::string& method, const Exprs& inputs) {
    Stateful made = importMethod(module_, method, inputs, &attributes_);
    const auto nameAt = [&](size_t i) {
      return made.program.inputs[inputs.size() + i].node().text("name");
    };
    std::vector<bool> keep = made.isWeight;
    for (size_t i = 0; i < keep.size(); ++i) keep[i] = keep[i] || live_.contains(nameAt(i));
    keep = liveState(made.program, keep);
    for (size_t i = 0; i < keep.size(); ++i) {
      if (keep[i]) live_.insert(nameAt(i));
    }
    made.keepOnly(keep);
    return made;
  }

  const Writers& writers() const { return writers_; }

 private:
  const torch::jit::Module& module_;
  script::Attributes attributes_;
  std::set<std::string> live_;
  Writers writers_;
};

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
      [&](const oge::Stateful& made) { return oge::toFlatModule(made.program, inputs, options); },
      oge::Runner::Libtorch);
}

Models lowerMethods(const torch::jit::Module& module, const std::vector<Method>& methods,
                    State state) {
  std::set<std::string> names;
  for (const Method& method : methods) {
    oge::methodOf(module, method.name);
    oge::checkInputs(method.inputs);
    if (!names.insert(method.name).second) {
      throw ExportError("the method '" + method.name + "' is given twice.");
    }
  }
  std::optional<oge::SharedState> shared;
  if (state != State::Drop) shared.emplace(module, methods);
  Models models;
  for (const Method& method : methods) {
    oge::Script script = oge::scriptOf(module, method.name, State::Drop);
    oge::Sharing sharing{method.name, {}};
    if (shared) {
      script.import = [&](const oge::Exprs& inputs) { return shared->import(method.name, inputs); };
      sharing.writers = shared->writers();
    }
    const auto emit = [&](const oge::Stateful& made) {
      return oge::toModel(made, method.options, &sharing);
    };
    models.emplace(method.name, oge::convert(script, method.inputs, method.options, emit));
  }
  return models;
}

Model lower(const torch::jit::Module& module, const Inputs& inputs, const Options& options) {
  return oge::convert(oge::scriptOf(module, options.method, options.state), inputs, options,
                      [&](const oge::Stateful& made) { return oge::toModel(made, options); });
}

}  // namespace onnx_grad_ext
