// Faster forms of the gradient of max pooling.
#include "primitives/all.h"
#include "primitives/pooling.h"

namespace oge {

Exprs legaliseMaxPoolSpread(const Node& node, const Target& /*target*/) {
  return node.op->expand(node);
}

}  // namespace oge
