// Makes a branch or a loop of the graph from code that a front end runs: a script, or Python.
//
// The front end gives a callback for each side, or for one step. That may be called several times,
// each time in a trial that is then undone (memory.h). What the trials leave is joined (merge.h).
#pragma once

#include <exception>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "staging/memory.h"

namespace oge::script {

/// The count of a while loop.
constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();

class Stager {
 public:
  /// The code raises an exception on every path that gets here.
  struct Raised : std::exception {
    explicit Raised(Refusal why) : refusal(std::move(why)) {}
    Refusal refusal;
  };
  /// A loop that has made `step` steps.
  struct Progress {
    int64_t step = 0;
    Expr proceed;
    Items carried;
  };
  /// The graph is right only while this bool scalar is true.
  using Assume = std::function<void(Expr holds, const std::string& message)>;
  /// From the step's number and the carried items, to whether it goes on and the next items.
  using Body = std::function<Items(const Items&)>;

  Stager(Functionaliser& functionaliser, Assume assumeOutside, bool gradMode)
      : memory_(functionaliser), gradMode_(gradMode), assumeOutside_(std::move(assumeOutside)) {}

  Memory& memory() { return memory_; }
  /// A run-time check, which counts only if the present block runs.
  void assume(Expr holds, const std::string& message);
  /// `firstSide` is the one that is built first.
  Items choose(Expr condition, const std::function<Items()>& whenTrue,
               const std::function<Items()>& whenFalse, bool firstSide = true);
  Items repeat(Expr count, const Progress& progress, const Body& step);
  size_t detourCount() const { return detours_; }

 protected:
  /// What must hold for a block not to raise.
  struct Checks {
    Expr holds;
    std::vector<std::string> messages;
    std::vector<std::pair<Expr, std::string>> each;
  };

  Items guarded(Expr holds, Checks& checks, const std::function<Items()>& body);
  Items discharge(Items items, const Checks& checks);

  Memory memory_;
  bool gradMode_;
  std::vector<Checks*> checks_;
  /// How often something became unknown, and how often it took a form that is slow in a loop.
  /// A loop that raises these is tried in another way.
  size_t failures_ = 0;
  size_t detours_ = 0;

 private:
  Assume assumeOutside_;
};

}  // namespace oge::script
