#pragma once

#include "ir/builder.h"

namespace oge {

/// Where a chain of products ends in a dot product with t, moves the products over to t, if they
/// are computed there anyway: <B W, t> = <B, t W'>.
///
/// A second derivative along a direction is such a case. Reverse mode sends the direction forwards
/// through a network and the result backwards, and only the first trip is needed.
Program shareAdjointProducts(const Program& program);

}  // namespace oge
