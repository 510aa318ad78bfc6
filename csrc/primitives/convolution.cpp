#include "primitives/convolution.h"

#include <algorithm>

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Expr emitWindowed(const Primitive& op, Exprs inputs, const Shape& sizes, const Window& window,
                  int64_t groups) {
  inputs.insert(inputs.end(), sizes.begin(), sizes.end());
  Attributes attributes = window.attributes();
  attributes["groups"] = groups;
  return emit(op, std::move(inputs), std::move(attributes));
}

Expr addBias(Expr y, Expr bias) { return bias ? y + alongAxis(bias, 1, y.rank()) : y; }

AtenValue atenEmpty(AtenEmitter& aten, Expr like, const Shape& shape) {
  return aten.call("aten::new_empty", {like, shape}).front();
}

/// ATen pads evenly only. Uneven padding is added to x first.
Window paddingLeftByAten(const Window& window) {
  return window.before == window.after ? window.unpadded() : window;
}

Ints paddingInAten(const Window& window) {
  return window.before == window.after ? window.before : Ints(window.axes(), 0);
}

/// The gradient for the input (0), with the padding that ATen leaves, or for the weight (1).
AtenValue atenAdjoint(const Node& node, AtenEmitter& aten, Expr g, AtenValue x, AtenValue w,
                      size_t which) {
  const Window window = Window::of(node);
  Ints wanted(3, 0);
  wanted[which] = 1;
  return aten.call("aten::convolution_backward",
                   {g, atenPadded(aten, x, paddingLeftByAten(window)), w, Expr{}, window.stride,
                    paddingInAten(window), window.dilation, false, Ints(window.axes(), 0),
                    node.integer("groups"), wanted})[which];
}

/// Where the samples have both images and kernels of their own, the expansion serves.
Exprs batchConv(const Batch& b) {
  if (b.onlyFirst()) return batchImage(b);
  if (b.mapped[0] || b.node.integer("groups") != 1) return {};
  // One image and many kernels: they are more output channels.
  Exprs inputs{b[0]};
  for (size_t i = 1; i < b.inputs.size(); ++i) inputs.push_back(flatten(b.whole(i), 0, 1));
  const Expr y = emitLike(b.node, inputs).front();
  return {transpose(unflatten(y, 1, {b.count, b.whole(1).size(1)}), 0, 1)};
}

}  // namespace

const Primitive prim::conv = {
    .name = "conv",
    .infer = [](const Node& n) -> Types {
      const Shape sizes = Window::of(n).outputSizes(spatialSizes(n[0]), spatialSizes(n[1]));
      return {{n[0].dtype(), imageShape(n[0].size(0), n[1].size(0), sizes)}};
    },
    .gradient =
        [](const Node& n, size_t i, Expr g) {
          if (i == 2) return sum(sum(g, spatialAxes(g)), Ints{0});
          const Window window = Window::of(n);
          return i == 0 ? convInput(g, n[1], spatialSizes(n[0]), window, n.integer("groups"))
                        : convWeight(n[0], g, spatialSizes(n[1]), window, n.integer("groups"));
        },
    .batch = batchConv,
    .expand = [](const Node& n) -> Exprs {
      const Expr y = convByPatches(n[0], n[1], Window::of(n), n.integer("groups"));
      return {addBias(y, n.inputs.size() > 2 ? n[2] : Expr{})};
    },
    .aten =
        [](const Node& n, AtenEmitter& aten) {
          const Window window = Window::of(n);
          const AtenValue x = atenPadded(aten, aten.tensor(n[0]), paddingLeftByAten(window));
          return aten.call(
              "aten::convolution",
              {x, n[1], n.inputs.size() > 2 ? n[2] : Expr{}, window.stride, paddingInAten(window),
               window.dilation, false, Ints(window.axes(), 0), n.integer("groups")});
        },
    .ofComplex = complexBilinear,
};

const Primitive prim::conv_input = {
    .name = "conv_input",
    .infer = [](const Node& n) -> Types {
      const Expr channels = n[1].size(1) * n.integer("groups");
      return {{n[0].dtype(), imageShape(n[0].size(0), channels, n.inputsFrom(2))}};
    },
    .gradient =
        [](const Node& n, size_t i, Expr g) {
          const Window window = Window::of(n);
          if (i == 1) return convWeight(g, n[0], spatialSizes(n[1]), window, n.integer("groups"));
          return oge::reshape(oge::conv(g, n[1], {}, window, n.integer("groups")), n[0].shape());
        },
    .batch = [](const Batch& b) { return b.onlyFirst() ? batchImage(b) : Exprs{}; },
    .expand = [](const Node& n) -> Exprs {
      return {convInputByPatches(n[0], n[1], n.inputsFrom(2), Window::of(n), n.integer("groups"))};
    },
    .aten = [](const Node& n, AtenEmitter& aten) -> AtenValues {
      const AtenValue x = atenEmpty(aten, n[0], n.result().shape());
      const AtenValue padded = atenAdjoint(n, aten, n[0], x, aten.tensor(n[1]), 0);
      return {atenPadded(aten, padded, paddingLeftByAten(Window::of(n)), 0, -1)};
    },
    .ofComplex = complexBilinear,
};

const Primitive prim::conv_weight = {
    .name = "conv_weight",
    .infer = [](const Node& n) -> Types {
      const Expr perGroup = divideSizes(n[0].size(1), n.integer("groups"));
      return {{n[0].dtype(), imageShape(n[1].size(1), perGroup, n.inputsFrom(2))}};
    },
    .gradient =
        [](const Node& n, size_t i, Expr g) {
          const Window window = Window::of(n);
          if (i == 0) return convInput(n[1], g, spatialSizes(n[0]), window, n.integer("groups"));
          return oge::reshape(oge::conv(n[0], g, {}, window, n.integer("groups")), n[1].shape());
        },
    .expand = [](const Node& n) -> Exprs {
      return {convWeightByPatches(n[0], n[1], n.inputsFrom(2), Window::of(n), n.integer("groups"))};
    },
    .aten = [](const Node& n, AtenEmitter& aten) -> AtenValues {
      const AtenValue w = atenEmpty(aten, n[0], n.result().shape());
      return {atenAdjoint(n, aten, n[1], aten.tensor(n[0]), w, 1)};
    },
};

Expr conv(Expr x, Expr w, Expr bias, const Window& window, Expr groups) {
  const std::optional<int64_t> fixed = groups.integer();
  if (!fixed) return addBias(convByPatches(x, w, window, groups), bias);
  return emitWindowed(prim::conv, bias ? Exprs{x, w, bias} : Exprs{x, w}, {}, window, *fixed);
}

Expr convInput(Expr g, Expr w, const Shape& sizes, const Window& window, Expr groups) {
  const std::optional<int64_t> fixed = groups.integer();
  if (!fixed) return convInputByPatches(g, w, sizes, window, groups);
  return emitWindowed(prim::conv_input, {g, w}, sizes, window, *fixed);
}

Expr convWeight(Expr x, Expr g, const Shape& kernel, const Window& window, Expr groups) {
  const std::optional<int64_t> fixed = groups.integer();
  if (!fixed) return convWeightByPatches(x, g, kernel, window, groups);
  return emitWindowed(prim::conv_weight, {x, g}, kernel, window, *fixed);
}

}  // namespace oge
