#pragma once

#include "ir/builder.h"

namespace oge {

/// Computes on many short vectors or small matrices with those axes first, where that saves time.
Exprs putShortAxesFirst(const Exprs& results);

}  // namespace oge
