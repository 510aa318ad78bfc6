// Forms that are fast, but right only for finite numbers. The file tests its data, which costs one
// sum, and takes the exact form where the test fails.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace oge {

/// A bool scalar. Numbers whose sum overflows count as infinite.
Expr allFinite(Expr x);

/// If(all of `tested` are finite) { fast() } else { exact() }, in the shapes of `like`. A file that
/// avoids branches has just the exact form.
Exprs whileFinite(const Target& target, const Exprs& tested, const Exprs& like,
                  const std::function<Exprs()>& fast, const std::function<Exprs()>& exact);

/// Whether x is a constant or a weight, perhaps rearranged, that holds no infinity and no NaN.
bool isStoredAndFinite(Expr x);

}  // namespace oge
