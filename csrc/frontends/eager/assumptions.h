// What a recording has taken from the example, and the file must therefore check at run time.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "staging/functionalise.h"

namespace oge {

class Assumptions {
 public:
  struct Assumption {
    /// A bool scalar.
    Expr holds;
    /// States the condition.
    std::string text;
    Origin origin;
    /// Eager PyTorch works where it does not hold, so the user has to be told.
    bool narrows = true;
  };

  /// `reason` follows the condition in its text, or stands for it if that is not about sizes.
  void add(Expr holds, const std::string& reason, bool narrows = true);

  /// For a condition that the graph checks already.
  void note(const std::string& text, const Origin& origin) {
    all_.push_back({true, text, origin, true});
  }

  /// `copy` is a view of `source` wherever `apart` is false, as x.t().reshape(-1) is for one row.
  /// That matters only if one of them is used after the other was written to.
  void mayShare(const Variable* source, const Variable* copy, Expr apart, bool apartInExample);
  void willUse(const Variable* tensor);

  /// Takes the conditions that count only if the present block runs.
  std::function<void(Expr holds, const std::string& message)> checkInBlock;
  /// How many of those narrow the graph, and depend on a value of their block.
  size_t localCount = 0;

  const std::vector<Assumption>& all() const { return all_; }
  /// The same values, but none can be computed unless all assumptions hold.
  Exprs guard(Exprs outputs) const;

 private:
  struct Twin {
    const Variable* other;
    uint64_t version;
    Expr apart;
    bool apartInExample;
    Origin origin;
  };

  std::vector<Assumption> all_;
  std::unordered_set<Expr> known_;
  /// By the root of a chain of views.
  std::unordered_multimap<const Variable*, Twin> twins_;
};

}  // namespace oge
