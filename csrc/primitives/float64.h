// Functions for which ONNX Runtime has no exact float64 kernel.
#pragma once

#include "ir/builder.h"

namespace oge {

Expr cosineFromSine(Expr x);
Expr refinedArctangent(Expr x);
Expr integratedErf(Expr x);

}  // namespace oge
