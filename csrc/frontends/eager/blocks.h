// What a recording needs in order to run Python code inside a branch or a loop of the graph.
//
// Such code runs on real tensors like any other, but only as a trial. Afterwards the whole
// construct runs once more, unseen, to give the example's values:
//
//   Savepoint s;  side();  s.end(...)      for each side: recorded in a block, then undone
//   Unseen u;     construct();             for real; its results are bound to the node's outputs
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <unordered_set>
#include <vector>

#include "frontends/eager/journal.h"
#include "frontends/eager/recorder.h"
#include "staging/stager.h"

namespace oge {

/// Undoes what a trial does to real tensors, and to what the recorder knows of them.
class Savepoint {
 public:
  explicit Savepoint(Recorder& recorder);
  ~Savepoint();
  Savepoint(const Savepoint&) = delete;
  Savepoint& operator=(const Savepoint&) = delete;

  /// The variables keep their states, for the stager to collect.
  void keepVariables() { trial_.keep(); }
  /// Call before a tensor is used, or with `writes` changed.
  void willUse(const at::Tensor& tensor, bool writes);
  void watch(const at::Tensor& tensor) { journal_.watch(tensor); }
  UndoLog& log() { return log_; }

  /// These are older than the trial. It has used the first, which require a gradient, and has
  /// changed the second. The third got their variables too late, inside it.
  std::vector<at::Tensor> sources, written, adopted;

 private:
  Recorder& recorder_;
  Savepoint* outer_;
  script::Trial trial_;
  Journal journal_;
  UndoLog log_;
  std::unordered_set<const c10::TensorImpl*> seenUsed_, seenWritten_;
};

/// Makes a gradient of `outputs` go to `inputs` as `backward` says, with no need of the engine.
/// That is recorded now, on stand-ins, and gives one tensor or none for each input.
void attachBackward(
    Recorder& recorder, const std::vector<at::Tensor>& inputs,
    const std::vector<at::Tensor>& outputs,
    const std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>& backward);

}  // namespace oge
