#pragma once

#include "ir/builder.h"

namespace oge {

/// A run-time check is a Gather out of range, for which OpenVINO and ONNX Runtime's CUDA provider
/// read 0 and go on. After this pass, a check that fails anywhere makes all floating outputs NaN.
/// Where there are none, it makes a Reshape fail, which costs a GPU a wait for the result.
Program showFailures(const Program& program);

}  // namespace oge
