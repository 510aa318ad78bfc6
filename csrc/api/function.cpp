// The API for C++ code, which is recorded as it runs.
#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>

#include "api/carried.h"
#include "api/common.h"
#include "api/probes.h"
#include "api/run.h"
#include "frontends/eager/journal.h"
#include "frontends/eager/recorder.h"
#include "pipeline/pipeline.h"
#include "pipeline/self_check.h"

namespace oge {
namespace {

namespace api = onnx_grad_ext;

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

/// A C++ number that changes from call to call, as the step of torch::optim::Adam does, shows as
/// other calls in a further run.
void refuseOutsideState(const api::Function& function, const api::Inputs& inputs, const Run& run) {
  if (Run(function, inputs, run.carried).log.calls() == run.log.calls()) return;
  throw Refusal({}, "the function keeps state that is no tensor, and makes other calls each time",
                "Keep all that changes in tensors, or export one call with State::Drop.");
}

template <class Emit>
auto record(const api::Function& function, const api::Inputs& inputs, const api::Options& options,
            api::State state, const Emit& emit, Runner runner = Runner::Any) {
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
  made.program = optimise(made.program, runner);
  if (options.check) {
    checkAgainstEager(made.withoutNext(), made.firstInputs(examplesOf(inputs)), first.outputs);
    const auto second = withState ? secondResults(function, inputs, run.carried) : std::nullopt;
    if (second) checkSecondCall(made, inputs, *second);
    checkOnOtherValues(function, inputs, run);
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
  return oge::record(
      function, inputs, options, State::Drop,
      [&](const oge::Stateful& made) { return oge::toFlatModule(made.program, inputs, options); },
      oge::Runner::Libtorch);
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
