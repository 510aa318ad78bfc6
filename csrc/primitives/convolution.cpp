#include "primitives/convolution.h"

#include <algorithm>

#include "onnx/emitter.h"
#include "primitives/all.h"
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

OnnxAttributes onnxAttributesOf(const Node& node, const Window& window) {
  OnnxAttributes attributes = window.onnxAttributes();
  attributes["group"] = node.integer("groups");
  if (const auto kernel = staticSizes(spatialSizes(node[1]))) attributes["kernel_shape"] = *kernel;
  return attributes;
}

/// A stride leaves up to stride - 1 trailing positions unread, which ConvTranspose must be told of.
/// Where only run time knows how many, it makes the most, and the result is cut to size.
Names convInputToOnnx(const Node& node, OnnxEmitter& onnx) {
  Window window = Window::of(node);
  const Shape sizes = node.inputsFrom(2);
  const Shape padded = window.paddedSizes(sizes);
  Ints outputPadding;
  bool exact = true;
  for (size_t a = 0; a < window.axes(); ++a) {
    const Expr read = (node[0].size(imageAxis(a)) - 1) * window.stride[a] +
                      window.extent(a, node[1].size(imageAxis(a)));
    const std::optional<int64_t> known = (padded[a] - read).integer();
    exact = exact && (known || window.stride[a] == 1);
    const int64_t unread = known.value_or(window.stride[a] - 1);
    outputPadding.push_back(std::max<int64_t>(unread - window.after[a], 0));
    window.after[a] = std::max<int64_t>(window.after[a] - unread, 0);
  }
  OnnxAttributes attributes = onnxAttributesOf(node, window);
  attributes["output_padding"] = outputPadding;
  const bool square = node[1].size(0) == node.result().size(1) && isStored(node[1]);
  const std::string weight = square ? secondCopy(onnx, node[1]) : onnx.name(node[1]);
  const std::string whole = onnx.node("ConvTranspose", {node[0], weight}, attributes);
  if (exact) return {whole};
  onnx.needOpset(10);
  return {onnx.node("Slice", {whole, integerVector(Ints(sizes.size(), 0)), onnx.vector(sizes),
                              integerVector(spatialAxes(node[0]))})};
}

AtenValue atenEmpty(AtenEmitter& aten, Expr like, const Shape& shape) {
  return aten.call("aten::new_empty", {like, shape}).front();
}

/// The gradient for the input (0) or the weight (1). ATen pads evenly only, so x comes padded.
AtenValue atenAdjoint(const Node& node, AtenEmitter& aten, Expr g, AtenValue x, AtenValue w,
                      size_t which) {
  const Window window = Window::of(node);
  const Ints none(window.axes(), 0);
  Ints wanted(3, 0);
  wanted[which] = 1;
  return aten.call("aten::convolution_backward",
                   {g, atenPadded(aten, x, window), w, Expr{}, window.stride, none, window.dilation,
                    false, none, node.integer("groups"), wanted})[which];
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
    .expand = [](const Node& n) -> Exprs {
      const Expr y = convByPatches(n[0], n[1], Window::of(n), n.integer("groups"));
      return {addBias(y, n.inputs.size() > 2 ? n[2] : Expr{})};
    },
    .legalise = legaliseConv,
    .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
      const std::vector<OnnxOperand> operands(n.inputs.begin(), n.inputs.end());
      return {onnx.node("Conv", operands, onnxAttributesOf(n, Window::of(n)))};
    },
    .aten =
        [](const Node& n, AtenEmitter& aten) {
          const Window window = Window::of(n);
          const Ints none(window.axes(), 0);
          const bool even = window.before == window.after;
          const AtenValue x = aten.tensor(n[0]);
          return aten.call("aten::convolution", {even ? x : atenPadded(aten, x, window), n[1],
                                                 n.inputs.size() > 2 ? n[2] : Expr{}, window.stride,
                                                 even ? window.before : none, window.dilation,
                                                 false, none, n.integer("groups")});
        },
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
    .expand = [](const Node& n) -> Exprs {
      return {convInputByPatches(n[0], n[1], n.inputsFrom(2), Window::of(n), n.integer("groups"))};
    },
    .legalise = legaliseConvInput,
    .onnx = convInputToOnnx,
    .aten = [](const Node& n, AtenEmitter& aten) -> AtenValues {
      const AtenValue x = atenEmpty(aten, n[0], n.result().shape());
      const AtenValue padded = atenAdjoint(n, aten, n[0], x, aten.tensor(n[1]), 0);
      return {atenPadded(aten, padded, Window::of(n), 0, -1)};
    },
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
    .legalise = legaliseConvWeight,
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
