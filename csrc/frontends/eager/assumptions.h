// What a recording has taken from the example, and the file must therefore check at run time.
#pragma once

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

  /// `copy` is a view of `source` wherever `apart` is false, as x.t().reshape(-1) is for one row.
  /// That matters only if one of them is used after the other was written to.
  void mayShare(const Variable* source, const Variable* copy, Expr apart, bool apartInExample);
  void willUse(const Variable* tensor);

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
