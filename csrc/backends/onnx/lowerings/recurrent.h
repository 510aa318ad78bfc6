#pragma once

#include "ir/primitive.h"

namespace oge {

namespace prim {
/// (x, W, R, B, states..., [lengths]), "cell": ONNX's LSTM, GRU or RNN. Only legalising makes it.
extern const Primitive fused_recurrent;
}  // namespace prim

/// An attribute of `recurrent`. The file then has no loops for inputs that are not finite, which
/// would need the weights again. It passes a NaN on, and fails for an infinity.
inline constexpr const char* kFusedAlone = "fused_alone";

}  // namespace oge
