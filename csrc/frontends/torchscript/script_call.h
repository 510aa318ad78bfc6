// Calls of TorchScript functions and methods in the middle of a recording.
#pragma once

#include <ATen/core/function.h>
#include <ATen/core/ivalue.h>

#include <vector>

#include "frontends/eager/recorder.h"
#include "staging/undo.h"

namespace oge {

struct ScriptResult {
  c10::IValue value;
  /// The scalar tensors in it that stand for numbers which are only known at run time.
  std::vector<at::Tensor> numbers;
};

/// Builds a function's graph, with all of its branches and loops, then runs it for the example's
/// values. A method takes its module first. Among the arguments, a scalar tensor that is marked as
/// a wrapped number stands for a number.
ScriptResult callScript(Recorder& recorder, torch::jit::Function& function,
                        const std::vector<c10::IValue>& arguments);

/// Saves the attributes of a script's object, with the lists, dicts and objects in them.
void saveAttributes(const c10::IValue& object, UndoLog& log);

}  // namespace oge
