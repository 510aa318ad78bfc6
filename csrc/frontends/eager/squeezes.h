// squeeze() drops a dynamic axis where its size is 1, and the graph, whose ranks are fixed, keeps
// it. That often makes no difference:
//
//   y = x.squeeze(0)      y may lack its first axis
//   z = y.sin() * 2       so may z
//   z * x, z.sum()        these are the same either way
//   z.shape, z[0]         these are not, so the file checks that the size is not 1
#pragma once

#include <unordered_map>
#include <vector>

#include "frontends/eager/assumptions.h"
#include "ops/call.h"

namespace oge {

class Squeezes {
 public:
  /// Follows a call, whose results are `made`. It takes the assumptions of a squeeze() out of the
  /// call's notes, and adds those that this call depends on to `assumptions`.
  void follow(const Call& call, bool isPointwise, const std::vector<Argument>& made,
              Assumptions& assumptions);
  /// For any use of a tensor that is no call.
  void fixRank(const Variable* tensor, Assumptions& assumptions) const;

  /// An axis that eager PyTorch lacks unless `isKept`.
  struct Axis {
    /// How many axes come after it.
    int64_t following = 0;
    Expr isKept;
    std::string reason;
    Origin origin;
  };

 private:
  const std::vector<Axis>& axesOf(const Variable* tensor) const;
  bool has(const Variable* tensor, const Axis& axis) const;
  void note(const Variable* tensor, const Axis& axis);
  void noteSqueeze(const Call& call, const Variable* result);
  bool followPointwise(const Call& call, const Variable* operand, const Axis& axis,
                       const Variable* result);

  std::unordered_map<const Variable*, std::vector<Axis>> axes_;
};

}  // namespace oge
