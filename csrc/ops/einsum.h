// Sums of products over labelled axes, as matrix products.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

namespace oge {

/// A tensor with a label for each axis. A label that repeats takes the diagonal.
struct Labelled {
  Expr value;
  Ints labels;
};

/// Multiplies the factors and sums over the labels that `result` lacks. Sizes of 1 broadcast.
Expr contract(std::vector<Labelled> factors, const Ints& result);
/// torch.einsum.
Expr einsum(const std::string& equation, const Exprs& operands);

}  // namespace oge
