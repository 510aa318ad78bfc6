#pragma once

#include <string>
#include <vector>

#include "api/call_log.h"
#include "api/carried.h"
#include "frontends/eager/recorder.h"
#include "onnx_grad_ext/onnx_grad_ext.h"
#include "pipeline/state.h"

namespace oge {

/// One recorded run of a C++ function. The recorder's builder is the current one while this lives.
struct Run {
  /// `calls` gets the calls that the function has made, also if it then throws.
  Run(const onnx_grad_ext::Function& function, const onnx_grad_ext::Inputs& inputs,
      std::vector<Carried> state, std::vector<std::string>* calls = nullptr);

  CallLog log;
  Recorder recorder;
  std::vector<Carried> carried, changed;
  Stateful made;
  onnx_grad_ext::Tensors outputs;
};

}  // namespace oge
