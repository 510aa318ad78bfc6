#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <memory>

#include "staging/undo.h"

namespace oge {

/// While it lives, saves each tensor that existed before it just ahead of this thread's first
/// write. All else that an export must restore goes into the same log.
class Journal {
 public:
  Journal();
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  /// For a write that no ATen call shows.
  void willWrite(const at::Tensor& tensor);
  /// Remembers a tensor's .grad, requires_grad and memory, which may be replaced without a write.
  void watch(const at::Tensor& tensor);
  /// Whether a call has written to the memory of a tensor that is older than the journal.
  bool wasWritten(const at::Tensor& tensor) const;
  /// Whether a call has made the memory of this tensor.
  bool wasMade(const at::Tensor& tensor) const;
  UndoLog& log();
  void rollBack();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace oge
