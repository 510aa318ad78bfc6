// Quantisers look for an initializer straight at a MatMul or an LSTM. PyTorch keeps such weights in
// another layout. A file without gradients needs only the operator's, and so stores that.
#pragma once

#include <functional>
#include <memory>

#include "ir/graph.h"

namespace oge {

/// The elements of a value that depends on weights and constants alone.
using EvaluateStored = std::function<std::shared_ptr<const Bytes>(Expr)>;

bool hasGradients(const Program& program);

/// Before legalising: has each large LSTM read its weights in the fused operator alone.
Program markLargeLstms(const Program& optimised);

/// After legalising: stores each large weight as its one user takes it.
Program storeWeightsAsUsed(const Program& legalised, const EvaluateStored& evaluate);

}  // namespace oge
