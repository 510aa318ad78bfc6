// Passes that find a cheaper algorithm for a derivative. They run after differentiation and before
// batching, where a Jacobian is still one row under a map (see linear.h). Each takes the results of
// the current block, and returns new ones; its file opens with an example.
#pragma once

#include "ir/builder.h"

namespace oge {

/// A Python loop that takes one gradient for each coordinate becomes a map over directions.
Exprs rollLoops(const Exprs& results);
/// Rows of identity matrices become seeds, and maps with one sample go.
Exprs findSeeds(const Exprs& results);
/// Diagonals, slices, sums and products with vectors move into the maps whose results they use.
Exprs moveUsesIntoMaps(const Exprs& results);
/// Norms and weighted sums of outer products are taken from their factors.
Exprs factorOuterProducts(const Exprs& results);
/// A diagonal of a Hessian reuses the first half of the work for the second.
Exprs foldDiagonals(const Exprs& results);
/// A Jacobian is taken by columns where that is cheaper than by rows, or the other way round.
Exprs chooseDirections(const Exprs& results);
/// Directions that never meet share one sample.
Exprs colourDirections(const Exprs& results);
/// Leaves no one_hot, so that the program can be batched.
Exprs spellOutSeeds(const Exprs& results);

}  // namespace oge
