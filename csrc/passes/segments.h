// A long axis, or a long loop, cut into segments of equal length. The last may be shorter.
#pragma once

#include "ir/builder.h"

namespace oge {

struct Segments {
  /// There is always one, also for a total of 0.
  Segments(Expr total, Expr longest);

  Expr total, count, length;

  Expr startOf(Expr segment) const;
  Expr lengthOf(Expr segment) const;

 private:
  Expr longest_, lengths_;
};

}  // namespace oge
