// Sums, products and powers that ONNX Runtime's own operators would get wrong. Those add floats one
// after another, so that a long sum drifts, and compute with integers in float64, which rounds
// beyond 53 bits and does not wrap around.
#pragma once

#include "backends/onnx/target.h"
#include "ir/builder.h"

namespace oge {

Exprs legaliseSum(const Node& node, const Target& target);
Exprs legaliseCumsum(const Node& node, const Target& target);
Exprs legaliseProd(const Node& node, const Target& target);
Exprs integerPower(const Node& node, const Target& target);

}  // namespace oge
