// LAPACK's vectors have signs that cannot be foreseen. These give them the graph's.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace oge {

bool givesVectors(const std::string& op);

/// Changes the results of such a call, and what autograd has saved of them, to the convention of
/// ops/decompositions.h. A `pattern` from 1 to kSignPatterns then negates some of the vectors.
void settleSigns(const std::string& op, const std::vector<at::Tensor>& results, int pattern);
inline constexpr int kSignPatterns = 3;

}  // namespace oge
