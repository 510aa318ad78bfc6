// Random numbers and run-time checks.
#pragma once

#include <string>

#include "ir/builder.h"

namespace oge {

/// Uniform in [0, 1), and standard normal. Each call is a draw of its own.
Expr randomUniform(const Shape& shape, DType dtype);
Expr randomNormal(const Shape& shape, DType dtype);

/// x, but the graph fails at run time, showing `message`, unless the bool scalar `holds` is true.
/// Refuses at once if it is known to be false.
Expr checked(Expr x, Expr holds, const std::string& message);
/// The same, where `holds` says that int64 positions lie on an axis of this size. With `wraps`, a
/// negative one may come back counted from the start.
Expr checkedPositions(Expr positions, Expr holds, Expr size, bool wraps,
                      const std::string& message);

}  // namespace oge
