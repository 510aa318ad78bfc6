// What OpenVINO 2026.5 gets wrong around If and Loop, and the nodes that keep it from that.
#pragma once

#include "backends/onnx/emitter.h"

namespace oge {

/// The outputs to use for a branch or a loop that has just been emitted with these.
Names safeForOpenVino(const Node& node, Names outputs, OnnxEmitter& out);

}  // namespace oge
