// The API for C++ code, which is recorded as it runs.
#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>

#include "api/carried.h"
#include "api/common.h"
#include "api/engine_hook.h"
#include "frontends/eager/journal.h"
#include "frontends/eager/recorder.h"
#include "pipeline/pipeline.h"
#include "pipeline/self_check.h"

namespace oge {
namespace {

namespace api = onnx_grad_ext;

/// One run of a function. The recorder's builder is the current one while this lives.
struct Run {
  Run(const api::Function& function, const api::Inputs& inputs, std::vector<Carried> state)
      : carried(std::move(state)) {
    const auto restore = c10::make_scope_exit([&] { recorder.rollBack(); });
    api::Tensors arguments;
    for (const api::Input& input : inputs) {
      arguments.push_back(privateCopy(input.example, input.example.requires_grad()));
      recorder.addInput(arguments.back(), input.name, axesOf(input), InputList::OnClash::Refuse);
    }
    for (const Carried& each : carried) {
      made.initial.push_back(each.declare(recorder));
      made.isWeight.push_back(each.isWeight);
    }
    for (const auto& [name, tensor] : function.weights()) recorder.addWeight(tensor, name);

    const EngineHook hook(log);
    recorder.start();
    api::Tensors results = function(arguments);
    recorder.stop();
    std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });
    for (const at::Tensor& result : results) outputs.push_back(result.detach().clone());
    std::vector<std::string> names(results.size());
    for (const Carried& each : carried) {
      results.push_back(each.value());
      names.push_back(each.name + ".next");
    }
    made.program = recorder.finish(results, names);
    changed = changedTensors(recorder, function, arguments);
  }

  CallLog log;
  Recorder recorder;
  std::vector<Carried> carried, changed;
  Stateful made;
  api::Tensors outputs;
};

/// What the function gives at its second call, or nothing if it cannot be called twice.
std::optional<api::Tensors> secondResults(const api::Function& function, const api::Inputs& inputs,
                                          const std::vector<Carried>& carried) {
  Journal journal;
  const auto restore = c10::make_scope_exit([&] { journal.rollBack(); });
  for (const Carried& each : carried) journal.watch(each.tensor);
  api::Tensors results;
  for (int call = 0; call < 2; ++call) {
    api::Tensors arguments;
    for (const api::Input& input : inputs) {
      arguments.push_back(privateCopy(input.example, input.example.requires_grad()));
    }
    try {
      results = function(arguments);
    } catch (const c10::Error&) {
      return std::nullopt;
    }
  }
  std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });
  for (at::Tensor& result : results) result = result.detach().clone();
  return results;
}

/// The example, repeated a different number of times for each name. Unlike new values at new sizes,
/// that keeps indices in range and sizes divisible.
api::Tensors repeatedExample(const api::Inputs& inputs) {
  std::map<std::string, int64_t> factors;
  api::Tensors examples;
  for (const api::Input& input : inputs) {
    Ints repeats;
    for (const Axis& axis : axesOf(input)) {
      const auto next = static_cast<int64_t>(factors.size()) + 2;
      repeats.push_back(axis.name.empty() ? 1 : factors.emplace(axis.name, next).first->second);
    }
    examples.push_back(input.example.detach().repeat(repeats));
  }
  return examples;
}

api::Inputs secondInputs(const api::Inputs& inputs, const api::Options& options) {
  const api::Tensors examples =
      options.secondExample.empty() ? repeatedExample(inputs) : options.secondExample;
  api::Inputs second = inputs;
  bool fits = examples.size() == inputs.size();
  for (size_t i = 0; fits && i < inputs.size(); ++i) {
    const at::Tensor& first = inputs[i].example;
    fits = examples[i].defined() && examples[i].dim() == first.dim() &&
           examples[i].scalar_type() == first.scalar_type();
    if (!fits) break;
    second[i].example = privateCopy(examples[i], first.requires_grad());
    int64_t place = 0;
    for (const Axis& axis : axesOf(inputs[i])) {
      fits &= (examples[i].size(place++) == axis.size) == axis.name.empty();
    }
  }
  if (!fits) {
    throw api::ExportError(
        "Options::secondExample must be like the example, but differ in every dynamic size.");
  }
  return second;
}

[[noreturn]] void refuseBakedSize(const std::string& evidence) {
  throw Refusal(
      {}, "the function reads a dynamic size as a plain number: " + evidence,
      "Use -1, flatten(), mean(), zeros_like() and their like, or onnx_grad_ext::sizeOf() "
      "in arithmetic. Or do not declare that axis dynamic.");
}

/// In C++ a size is a plain integer, which cannot be followed. So the function runs again at other
/// sizes, where it must make the very same calls, and give what the first run's program gives.
void checkAtOtherSizes(const api::Function& function, const api::Inputs& inputs,
                       const api::Options& options, const Run& first) {
  const api::Inputs second = secondInputs(inputs, options);
  const std::vector<std::string> calls = first.log.calls();
  std::vector<std::string> otherCalls;
  api::Tensors expected;
  try {
    const Run run(function, second, first.carried);
    otherCalls = run.log.calls();
    expected = run.outputs;
  } catch (const c10::Error& error) {
    throw Refusal({},
                  std::string("the function fails at other sizes of its dynamic axes: ") +
                      error.what_without_backtrace(),
                  "Give inputs that it accepts in Options::secondExample.");
  }
  const auto [a, b] =
      std::mismatch(calls.begin(), calls.end(), otherCalls.begin(), otherCalls.end());
  if (a != calls.end() || b != otherCalls.end()) {
    refuseBakedSize("where it calls " + (a == calls.end() ? "nothing" : *a) +
                    ", at other sizes it calls " + (b == otherCalls.end() ? "nothing" : *b));
  }
  // A size can also arrive in the elements of a tensor, which no call shows.
  try {
    checkAgainstEager(first.made.withoutNext(), first.made.firstInputs(examplesOf(second)),
                      expected);
  } catch (const std::exception&) {
    refuseBakedSize("at other sizes, the graph does not give what the function gives");
  }
}

/// A C++ number that changes from call to call, as the step of torch::optim::Adam does, shows as
/// other calls in a further run.
void refuseOutsideState(const api::Function& function, const api::Inputs& inputs, const Run& run) {
  if (Run(function, inputs, run.carried).log.calls() == run.log.calls()) return;
  throw Refusal({}, "the function keeps state that is no tensor, and makes other calls each time",
                "Keep all that changes in tensors, or export one call with State::Drop.");
}

template <class Emit>
auto record(const api::Function& function, const api::Inputs& inputs, const api::Options& options,
            api::State state, const Emit& emit) {
  checkInputs(inputs);
  const c10::InferenceMode withAutograd(false);
  Run first(function, inputs, {});
  std::optional<Run> withState;
  if (state != api::State::Drop && !first.changed.empty()) {
    withState.emplace(function, inputs, first.changed).made.prune(state == api::State::Io);
    if (withState->made.initial.empty()) withState.reset();
  }
  if (withState) refuseOutsideState(function, inputs, *withState);
  Run& run = withState ? *withState : first;
  Stateful& made = run.made;
  nameOutputs(made, inputs, options);
  made.program = optimise(made.program);
  if (options.check) {
    checkAgainstEager(made.withoutNext(), made.firstInputs(examplesOf(inputs)), first.outputs);
    const auto second = withState ? secondResults(function, inputs, run.carried) : std::nullopt;
    if (second) checkSecondCall(made, inputs, *second);
  }
  const auto isDynamic = [](const api::Input& input) { return !input.dynamicAxes.empty(); };
  if (std::any_of(inputs.begin(), inputs.end(), isDynamic)) {
    checkAtOtherSizes(function, inputs, options, run);
  }
  return emit(made);
}

}  // namespace
}  // namespace oge

namespace onnx_grad_ext {

torch::jit::Module trace(const Function& function, const Inputs& inputs, const Options& options) {
  return oge::record(function, inputs, options, State::Drop, [&](const oge::Stateful& made) {
    return oge::toFlatModule(made.program, inputs, options);
  });
}

Model lower(const Function& function, const Inputs& inputs, const Options& options) {
  return oge::record(function, inputs, options, options.state,
                     [&](const oge::Stateful& made) { return oge::toModel(made, options); });
}

at::Tensor sizeOf(const at::Tensor& tensor, int64_t axis) {
  oge::Recorder* recorder = oge::Recorder::listening();
  if (recorder == nullptr) return at::scalar_tensor(tensor.size(axis), at::kLong);
  const oge::Recorder::Pause pause(*recorder);
  at::Tensor size = sizeOf(tensor, axis);
  recorder->bind(size, recorder->valueOf(tensor).size(axis));
  return size;
}

}  // namespace onnx_grad_ext
