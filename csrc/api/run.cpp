#include "api/run.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "api/common.h"
#include "api/engine_hook.h"

namespace oge {

namespace api = onnx_grad_ext;

Run::Run(const api::Function& function, const api::Inputs& inputs, std::vector<Carried> state,
         std::vector<std::string>* calls)
    : carried(std::move(state)) {
  const auto restore = c10::make_scope_exit([&] {
    if (calls != nullptr) *calls = log.calls();
    recorder.rollBack();
  });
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

}  // namespace oge
