#pragma once

#include <string>
#include <vector>

#include "ir/onnx_model.h"

namespace oge {

/// The state whose output NAME.next a caller may bind to the memory of the input NAME. In whatever
/// order a runtime takes the nodes, and whatever it fuses, it has read NAME before it writes there.
std::vector<std::string> stateUpdatableInPlace(OnnxGraph& graph,
                                               const std::vector<std::string>& state);

}  // namespace oge
