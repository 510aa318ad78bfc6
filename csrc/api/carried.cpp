#include "api/carried.h"

#include <ATen/ATen.h>

#include <unordered_set>

#include "frontends/eager/bindings.h"
#include "frontends/eager/journal.h"

namespace oge {

at::Tensor Carried::value() const {
  if (!isGrad) return tensor;
  return tensor.grad().defined() ? tensor.grad() : at::zeros_like(tensor);
}

at::Tensor Carried::declare(Recorder& recorder) const {
  recorder.journal().watch(tensor);
  if (isGrad) tensor.mutable_grad() = value().clone();
  std::vector<Axis> axes;
  for (const int64_t size : tensor.sizes()) axes.push_back({size, "", {}});
  recorder.addState(value(), name, axes);
  return recorder.exampleInputs().back();
}

std::vector<Carried> changedTensors(Recorder& recorder, const onnx_grad_ext::Function& function,
                                    const onnx_grad_ext::Tensors& arguments) {
  std::vector<Carried> changed, grads;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const at::Tensor& x : arguments) seen.insert(x.unsafeGetTensorImpl());
  const auto look = [&](const at::Tensor& x, const std::string& name, bool isWeight) {
    if (!seen.insert(x.unsafeGetTensorImpl()).second) return;
    if (recorder.journal().wasWritten(x) && !recorder.journal().wasMade(x)) {
      changed.push_back({name, x, isWeight});
    }
    if (x.is_leaf() && x.grad().defined()) {
      seen.insert(x.grad().unsafeGetTensorImpl());
      grads.push_back({name + ".grad", x, false, true});
    }
  };
  for (const auto& [name, x] : function.weights()) look(x, name, true);
  for (const at::Tensor& x : recorder.bindings().olderTensors()) {
    look(x, c10::str("state", changed.size() + grads.size()), false);
  }
  changed.insert(changed.end(), grads.begin(), grads.end());
  return changed;
}

}  // namespace oge
