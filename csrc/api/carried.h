// The tensors that a C++ function changes from one call to the next.
#pragma once

#include <string>
#include <vector>

#include "frontends/eager/recorder.h"
#include "onnx_grad_ext/function.h"

namespace oge {

struct Carried {
  std::string name;
  at::Tensor tensor;
  bool isWeight = false;
  /// It is the tensor's .grad that changes. Where there is none, zeros stand for it.
  bool isGrad = false;

  /// Makes it an input of the recording, and returns its first value.
  at::Tensor declare(Recorder& recorder) const;
  at::Tensor value() const;
};

/// What a recording that has just stopped has changed, the weights first.
std::vector<Carried> changedTensors(Recorder& recorder, const onnx_grad_ext::Function& function,
                                    const onnx_grad_ext::Tensors& arguments);

}  // namespace oge
