#pragma once

#include <functional>
#include <vector>

namespace oge {

/// How to take changes back. Whoever is about to change something adds the step that restores it.
class UndoLog {
 public:
  void add(std::function<void()> step) { steps_.push_back(std::move(step)); }
  /// Runs the steps, the latest first, and forgets them. One that throws does not stop the others:
  /// its error is raised at the end.
  void rollBack();

 private:
  std::vector<std::function<void()>> steps_;
};

}  // namespace oge
