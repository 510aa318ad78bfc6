// A pipeline is a list of named passes.
#pragma once

#include <functional>
#include <vector>

#include "ir/builder.h"

namespace oge {

struct Pass {
  const char* name = nullptr;
  std::function<Program(const Program&)> run;
  /// It only saves time or memory. ONNX_GRAD_EXT_SKIP=name,name or =all leaves such passes out.
  bool optional = false;
};

/// Applies the passes in turn, logs each result, and adds those that change the graph to
/// `changedBy`.
Program runPasses(Program program, const std::vector<Pass>& passes);

}  // namespace oge
