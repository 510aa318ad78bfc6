#include "staging/undo.h"

#include <exception>
#include <utility>

namespace oge {

void UndoLog::rollBack() {
  std::exception_ptr failure;
  for (auto steps = std::exchange(steps_, {}); !steps.empty(); steps.pop_back()) {
    try {
      steps.back()();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace oge
