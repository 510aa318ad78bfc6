// Calls of TorchScript functions and methods in the middle of a recording.
#pragma once

#include <ATen/core/function.h>
#include <ATen/core/ivalue.h>

#include <memory>
#include <vector>

#include "record/recorder.h"

namespace oge {

/// The script calls of one recording. When it ends, the attributes that they set are put back.
class ScriptCalls {
 public:
  explicit ScriptCalls(Recorder& recorder);
  ~ScriptCalls();
  ScriptCalls(const ScriptCalls&) = delete;
  ScriptCalls& operator=(const ScriptCalls&) = delete;

  /// Builds the function's graph, with all of its branches and loops, then runs it for the
  /// example's values, and returns the result. A method takes its module first. A scalar tensor may
  /// stand for a number that is known only at run time, and does so in the result.
  c10::IValue call(torch::jit::Function& function, std::vector<c10::IValue> arguments);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace oge
