// C++ code reads a size, or a tensor's memory, as plain numbers, which no recording can follow. So
// the function runs again on other inputs. There it must make the very same calls, and give what
// the first run's program gives. That program must be optimised.
#pragma once

#include "api/run.h"

namespace oge {

/// Refuses a function that reads elements directly, as with accessor() or data_ptr().
void checkOnOtherValues(const onnx_grad_ext::Function& function,
                        const onnx_grad_ext::Inputs& inputs, const Run& first);

/// Refuses a function that computes with a dynamic size or branches on it.
void checkAtOtherSizes(const onnx_grad_ext::Function& function, const onnx_grad_ext::Inputs& inputs,
                       const onnx_grad_ext::Options& options, const Run& first);

}  // namespace oge
