// Records a run of the autograd engine: the real one gives the example's values and calls the
// user's hooks, while primitives/differentiate builds the graph.
#pragma once

#include <functional>
#include <vector>

#include "frontends/eager/recorder.h"

namespace oge {

struct EngineRequest {
  std::vector<at::Tensor> outputs;
  /// One for each output; undefined means ones.
  std::vector<at::Tensor> seeds;
  /// Empty means every leaf.
  std::vector<at::Tensor> inputs;
  bool createGraph = false;
  /// backward(), which adds to .grad, rather than grad(), which returns.
  bool accumulate = false;
};

struct EngineResult {
  /// The tensors to give to the caller in place of the real engine's.
  std::vector<at::Tensor> gradients;
  /// For each, a bool scalar if only run time knows whether it is None, as after a branch that uses
  /// the input on one side. Otherwise undefined.
  std::vector<at::Tensor> presences;
};

/// `run` calls the real engine, and returns its results for `inputs` unless it accumulates. It is
/// called with the recorder paused.
EngineResult recordEngine(Recorder& recorder, const EngineRequest& request,
                          const std::function<std::vector<at::Tensor>()>& run);

}  // namespace oge
