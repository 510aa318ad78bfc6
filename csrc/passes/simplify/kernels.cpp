// A factor for each channel of an image costs nothing in the stored kernel that makes the image.
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// x * scale, if x is the gradient for a convolution's input.
Expr withScaledKernel(Expr x, Expr scale, const Usage& usage) {
  if (!x.is(prim::conv_input) || !usage.single(x) || x.node().integer("groups") != 1) return {};
  Exprs inputs = x.node().inputs;
  const Shape channels = withSize(Shape(x.rank(), 1), 1, x.size(1));
  if (!isStored(inputs[1]) || broadcastShapes(scale.shape(), channels) != channels) return {};
  inputs[1] = inputs[1] * scale;
  return emitLike(x.node(), inputs).front();
}

}  // namespace

Expr scaleKernelInstead(const Node& node, const Usage& usage) {
  if (node.op != &prim::multiply || node[0].dtype() != DType::Float ||
      !Builder::current().origin().gradient) {
    return {};
  }
  for (size_t i = 0; i < 2; ++i) {
    const Expr x = node[i], scale = node[1 - i];
    if (!isStored(scale) || scale.rank() == 0) continue;
    if (const Expr scaled = withScaledKernel(x, scale, usage)) return scaled;
    // An activation's slope may lie between the two.
    for (size_t j = 0; j < 2 && x.is(prim::multiply) && usage.single(x); ++j) {
      if (const Expr scaled = withScaledKernel(x.node()[j], scale, usage)) {
        return scaled * x.node()[1 - j];
      }
    }
  }
  return {};
}

}  // namespace oge
