// Which of the equal forms of a convolution goes to ONNX.
#include "primitives/all.h"
#include "primitives/convolution.h"

namespace oge {
namespace {

/// For a dtype that runtimes have no convolution in. Otherwise nothing.
Exprs withoutKernel(const Node& node) {
  const DType dtype = node[0].dtype();
  if (dtype == DType::Float || dtype == DType::Half) return {};
  if (dtype != DType::BFloat16) return node.op->expand(node);
  Exprs inputs = node.inputs;
  for (Expr& x : inputs) x = x.dtype() == dtype ? cast(x, DType::Float) : x;
  return {cast(emitLike(node, inputs).front(), dtype)};
}

/// The kernel with its input and output channels exchanged in each group, and its taps reversed.
Expr adjointKernel(Expr w, int64_t groups) {
  const Expr out = divideSizes(w.size(0), groups);
  Expr result = flatten(transpose(unflatten(w, 0, {groups, out}), 1, 2), 0, 1);
  for (const int64_t axis : spatialAxes(w)) result = flip(result, axis);
  return result;
}

/// With stride 1, the gradient for the input is itself a convolution.
Exprs inputAsConv(const Node& node) {
  Window window = Window::of(node);
  const std::optional<Ints> kernel = staticSizes(spatialSizes(node[1]));
  if (window.strided() || !kernel) return {};
  for (size_t a = 0; a < window.axes(); ++a) {
    const int64_t reach = ((*kernel)[a] - 1) * window.dilation[a];
    window.before[a] = reach - window.before[a];
    window.after[a] = reach - window.after[a];
    if (window.before[a] < 0 || window.after[a] < 0) return {};
  }
  const int64_t groups = node.integer("groups");
  const Expr x = conv(node[0], adjointKernel(node[1], groups), {}, window, groups);
  return {reshape(x, node.result().shape())};
}

}  // namespace

Exprs legaliseConv(const Node& node, const Target& /*target*/) { return withoutKernel(node); }

Exprs legaliseConvInput(const Node& node, const Target& /*target*/) {
  if (Exprs form = inputAsConv(node); !form.empty()) return form;
  return withoutKernel(node);
}

Exprs legaliseConvWeight(const Node& node, const Target& /*target*/) {
  return node.op->expand(node);
}

}  // namespace oge
