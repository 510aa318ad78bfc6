#include <cmath>
#include <span>

#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"
#include "primitives/convolution.h"

namespace oge {
namespace {

/// For a conv_input node: how many positions at the end of each padded axis its stride skips.
Shape unreadPositions(const Node& node) {
  const Window window = Window::of(node);
  Shape unread = window.paddedSizes(node.inputsFrom(2));
  for (size_t a = 0; a < unread.size(); ++a) {
    const Expr lastStart = (node[0].size(imageAxis(a)) - 1) * window.stride[a];
    unread[a] = unread[a] - lastStart - window.extent(a, node[1].size(imageAxis(a)));
  }
  return unread;
}

/// ONNX Runtime convolves blocks of 8 or 16 channels, and gathers short rows slowly.
constexpr int64_t kFewChannels = 8;

bool areFew(Expr channels) { return channels.integer().value_or(kFewChannels) < kFewChannels; }

/// For a dtype that runtimes have no convolution in. Otherwise nothing.
Exprs withoutKernel(const Node& node) {
  const DType dtype = node[0].dtype();
  if (dtype == DType::Float || dtype == DType::Half) return {};
  if (dtype != DType::BFloat16) return node.op->expand(node);
  Exprs inputs = node.inputs;
  for (Expr& x : inputs) x = x.dtype() == dtype ? cast(x, DType::Float) : x;
  return {cast(emitLike(node, inputs).front(), dtype)};
}

Exprs withChannelsInFours(const Node& node) {
  const int64_t channels = node[1].size(1).integer().value_or(0);
  if (node.integer("groups") != 1 || channels <= 3 || channels % 3 != 0 || channels % 4 == 0)
    return {};
  Exprs inputs = node.inputs;
  for (size_t i = 0; i < 2; ++i) inputs[i] = pad(inputs[i], 1, 0, 4 - channels % 4);
  return emitLike(node, inputs);
}

/// The kernel with its input and output channels exchanged in each group, and its taps reversed.
Expr adjointKernel(Expr w, int64_t groups) {
  const Expr out = divideSizes(w.size(0), groups);
  const Expr exchanged = flatten(transpose(unflatten(w, 0, {groups, out}), 1, 2), 0, 1);
  return reshape(flip(flatten(exchanged, 2), 2), exchanged.shape());
}

/// A fixed scale for each channel of g, as batch normalisation leaves, goes into a fixed kernel.
Exprs inputWithScaledKernel(const Node& node) {
  const Expr g = node[0];
  const Expr w = node[1];
  if (!g.is(prim::multiply) || g.dtype() != DType::Float || !isStored(w)) return {};
  for (size_t i = 0; i < 2; ++i) {
    const Expr scale = g.node()[i];
    if (!isStored(scale) || g.node()[1 - i].shape() != g.shape()) continue;
    const Shape channels = withSize(Shape(g.shape().size(), 1), 1, w.size(0));
    if (broadcastShapes(scale.shape(), channels) != channels) continue;
    Exprs inputs = node.inputs;
    inputs[0] = g.node()[1 - i];
    inputs[1] = w * alongAxis(flatten(expand(scale, channels)), 0, w.rank());
    return emitLike(node, inputs);
  }
  return {};
}

/// convByRowPairs adds a kernel's three rows, and later subtracts them again. Where one tap is zero
/// or lost in that sum, as in a masked kernel, rounding errors would take the place of exact zeros.
bool rowsAreAlike(Expr w) {
  // A factor for each channel scales all three rows.
  while (isOneOf(w.node(), {&prim::multiply, &prim::divide})) {
    const auto spansRows = [](Expr x) { return x.rank() > 1 && !isAll(x.size(-2), 1); };
    const Expr a = w.node()[0], b = w.node()[1];
    if (spansRows(a) == spansRows(b) || (spansRows(b) && w.is(prim::divide))) return false;
    w = spansRows(a) ? a : b;
  }
  if (!isOneOf(w.node(), {&prim::weight, &prim::constant})) return false;
  const auto bytes = bytesOf(w.node());
  const std::span taps(static_cast<const float*>(bytes->data), bytes->size / sizeof(float));
  const auto width = static_cast<size_t>(w.size(-1).integer().value_or(1));
  for (size_t first = 0; first < taps.size(); first += 3 * width) {
    for (size_t i = first; i < first + width; ++i) {
      const auto [least, most] = std::minmax(
          {std::abs(taps[i]), std::abs(taps[i + width]), std::abs(taps[i + 2 * width])});
      if (!(least >= most * 0x1p-24F)) return false;
    }
  }
  return true;
}

/// Whether convByRowPairs saves more in products than it spends on sums.
bool rowPairsPay(Expr x, Expr w, const Window& window, const Target& target) {
  constexpr int64_t kBlock = 16, kLeastRows = 6, kLeastHarmonicChannels = 64;
  const auto sizes = staticSizes(w.shape());
  if (!supports(target, can::tuneForCpu) || x.dtype() != DType::Float || !isStored(w) || !sizes ||
      window.axes() != 2 || window.dilated() || window.before[0] == 0) {
    return false;
  }
  const int64_t out = (*sizes)[0], in = (*sizes)[1];
  return (*sizes)[2] == 3 && (*sizes)[3] >= 3 && in % kBlock == 0 && x.size(1) == in &&
         2 * in * out >= kLeastHarmonicChannels * (in + out) &&
         Estimate().size(x.size(2)) >= kLeastRows;
}

/// Winograd's F(2, 3) down the image: two rows of the result take four products with a row of taps,
/// not six. Each still reads only the three rows in its own window.
Expr convByRowPairs(Expr x, Expr w, const Window& window) {
  // Of each four rows that give a pair, row `first` plus `sign` times row `second`.
  const auto mixed = [&](int64_t first, int64_t second, double sign) {
    const Expr taps = reshape(floatVector({1, sign}, DType::Float), {1, 1, 2, 1});
    const Window rows{{2, 1},
                      {second - first, 1},
                      {window.before[0] - first, 0},
                      {window.after[0] + second - 2, 0}};
    return conv(x, expand(taps, {x.size(1), 1, 2, 1}), {}, rows, x.size(1));
  };
  const auto product = [&](Expr rows, Expr taps) {
    return conv(rows, taps, {}, {{1, 1}, {1, 1}, {0, window.before[1]}, {0, window.after[1]}}, 1);
  };
  const Expr top = slice(w, 2, 0, 1), middle = slice(w, 2, 1, 1), bottom = slice(w, 2, 2, 1);
  const Expr even = product(mixed(1, 2, 1), (top + bottom + middle) * 0.5);
  const Expr odd = product(mixed(1, 2, -1), (middle - (top + bottom)) * 0.5);
  const Expr upper = product(mixed(0, 2, -1), top) + (even + odd);
  const Expr lower = product(mixed(1, 3, -1), -bottom) + (even - odd);
  const Expr pairs =
      reshape(concat({upper, lower}, 3), withSize(upper.shape(), 2, 2 * upper.size(2)));
  return cropImage(pairs, {0, 0}, window.outputSizes(spatialSizes(x), spatialSizes(w)));
}

/// With stride 1, the gradient for the input is itself a convolution.
Exprs inputAsConv(const Node& node, const Target& target) {
  Window window = Window::of(node);
  const std::optional<Ints> kernel = staticSizes(spatialSizes(node[1]));
  const int64_t groups = node.integer("groups");
  if (window.strided() || !kernel || (groups == 1 && areFew(node[1].size(1)))) return {};
  for (size_t a = 0; a < window.axes(); ++a) {
    const int64_t reach = ((*kernel)[a] - 1) * window.dilation[a];
    window.before[a] = reach - window.before[a];
    window.after[a] = reach - window.after[a];
    if (window.before[a] < 0 || window.after[a] < 0) return {};
  }
  const Expr g = node[0], w = adjointKernel(node[1], groups);
  const Expr x = rowPairsPay(g, w, window, target) && rowsAreAlike(node[1])
                     ? convByRowPairs(g, w, window)
                     : conv(g, w, {}, window, groups);
  return {reshape(x, node.result().shape())};
}

/// ConvTranspose takes the number of unread positions as an attribute. Where only run time knows
/// it, this makes the most that there can be, and cuts the result to size.
Exprs inputWithFixedMargin(const Node& node) {
  const Window window = Window::of(node);
  const Shape sizes = node.inputsFrom(2);
  const Shape unread = unreadPositions(node);
  Shape largest = sizes;
  for (size_t a = 0; a < sizes.size(); ++a) {
    if (!unread[a].integer()) largest[a] = sizes[a] - unread[a] + (window.stride[a] - 1);
  }
  if (largest == sizes) return {};
  const Expr whole = convInput(node[0], node[1], largest, window, node.integer("groups"));
  return {cropImage(whole, Ints(sizes.size(), 0), sizes)};
}

/// The positions of one parity along an axis, which a stride of 2 reaches with every other tap.
struct Phase {
  Expr kernel;
  int64_t before = 0, after = 0;
};

/// `w` is an adjoint kernel. `extra` is how many more positions a phase has than g.
Phase phaseOf(Expr w, int64_t axis, int64_t parity, int64_t padding, int64_t extra) {
  const int64_t taps = w.size(axis).integer().value_or(0), reach = taps - 1 - padding;
  const int64_t first = (reach + parity) % 2, count = (taps - first + 1) / 2;
  const int64_t before = (reach - parity - first) / 2;
  return {slice(w, axis, first, count, 2), before, extra + count - 1 - before};
}

/// With stride 2, each of the four phases of an image is a convolution with stride 1. For a
/// depthwise kernel, those are several times faster in ONNX Runtime than its ConvTranspose.
Exprs inputByPhases(const Node& node) {
  const Window window = Window::of(node);
  const Expr g = node[0], w = node[1];
  const int64_t groups = node.integer("groups");
  const auto kernel = staticSizes(spatialSizes(w)), channels = staticSizes({w.size(0), w.size(1)});
  if (window.stride != Ints{2, 2} || window.dilated() || !kernel || !channels || !isStored(w) ||
      g.dtype() != DType::Float || *channels != Ints{groups, 1} || areFew(groups / 2)) {
    return {};
  }
  Ints extra;
  for (size_t a = 0; a < 2; ++a) {
    const int64_t taps = (*kernel)[a], padding = window.before[a];
    if (taps < 2 || padding >= taps) return {};
    // Enough for the largest image that gives g, and for the last tap of each phase.
    extra.push_back(std::max(taps - padding - window.after[a], int64_t{0}) / 2);
  }
  const Expr adjoint = adjointKernel(w, groups);
  Exprs rows;
  for (int64_t i = 0; i < 2; ++i) {
    const Phase down = phaseOf(adjoint, 2, i, window.before[0], extra[0]);
    Exprs pair;
    for (int64_t j = 0; j < 2; ++j) {
      const Phase across = phaseOf(down.kernel, 3, j, window.before[1], extra[1]);
      if (std::min({down.before, down.after, across.before, across.after}) < 0) return {};
      const Window plain{{1, 1}, {1, 1}, {down.before, across.before}, {down.after, across.after}};
      pair.push_back(conv(g, across.kernel, {}, plain, groups));
    }
    const Shape& shape = pair[0].shape();
    const Expr woven =
        transpose(reshape(concat(pair, 1), {shape[0], 2, shape[1] * shape[2] * shape[3]}));
    rows.push_back(reshape(woven, withSize(shape, 3, 2 * shape[3])));
  }
  const Shape& half = rows[0].shape();
  const Expr whole = reshape(concat(rows, 3), withSize(half, 2, 2 * half[2]));
  return {reshape(cropImage(whole, {0, 0}, node.inputsFrom(2)), node.result().shape())};
}

/// ONNX Runtime leaves a ConvTranspose with uneven padding to the CPU. This one has none.
Exprs inputCutAfterwards(const Node& node) {
  const Window window = Window::of(node);
  const Shape sizes = node.inputsFrom(2), unread = unreadPositions(node);
  Ints after = window.after;
  for (size_t a = 0; a < after.size(); ++a) {
    after[a] = std::max<int64_t>(after[a] - unread[a].integer().value_or(0), 0);
  }
  if (after == window.before) return {};
  const Expr whole = convInput(node[0], node[1], window.paddedSizes(sizes), window.unpadded(),
                               node.integer("groups"));
  return {cropImage(whole, window.before, sizes)};
}

/// With zeros between the elements of g, the stride is 1, and a convolution gives the whole result.
Exprs inputBySpacing(const Node& node) {
  const Window window = Window::of(node);
  const Shape sizes = node.inputsFrom(2), padded = window.paddedSizes(sizes);
  Expr g = node[0];
  for (size_t a = 0; a < window.axes(); ++a) {
    const Expr reach = window.extent(a, node[1].size(imageAxis(a))) - 1;
    g = embedSlice(g, imageAxis(a), padded[a] + reach, reach, window.stride[a]);
  }
  Window plain = Window::plain(window.axes());
  plain.dilation = window.dilation;
  const int64_t groups = node.integer("groups");
  const Expr whole = conv(g, adjointKernel(node[1], groups), {}, plain, groups);
  return {reshape(cropImage(whole, window.before, sizes), node.result().shape())};
}

/// With few channels in a group, rows of the image are the longest blocks to copy patches in.
Exprs weightBySlices(const Node& node) {
  const Shape& shape = node.result().shape();
  const std::optional<Ints> kernel = staticSizes(node.inputsFrom(2));
  if (!kernel || !areFew(shape[1]) || numel(toShape(*kernel)).integer() > kMostSlicedTaps)
    return {};
  Exprs slices = tapSlices(node[0], *kernel, spatialSizes(node[1]), Window::of(node));
  const Expr g = flatten(node[1], 2);
  const Expr groups = node.integer("groups");
  if (shape[0] == groups && shape[1] == 1) {
    for (Expr& part : slices) part = sum(part * g, {2});
    return {reshape(sum(stack(slices, 2), Ints{0}), shape)};
  }
  const Expr patches =
      reshape(stack(slices, 2), {g.size(0), groups, shape[1] * slices.size(), g.size(2)});
  const Expr perGroup = unflatten(g, 1, {groups, divideSizes(shape[0], groups)});
  return {reshape(transpose(sum(matmul(patches, transpose(perGroup)), Ints{0})), shape)};
}

Exprs legaliseConv(const Node& node, const Target& target) {
  const Exprs form = avoids(target, fault::channelsInThrees) ? withChannelsInFours(node) : Exprs{};
  return form.empty() ? withoutKernel(node) : form;
}

Exprs legaliseConvInput(const Node& node, const Target& target) {
  if (Exprs form = inputWithScaledKernel(node); !form.empty()) return form;
  if (Exprs form = inputAsConv(node, target); !form.empty()) return form;
  if (Exprs form = withoutKernel(node); !form.empty()) return form;
  if (!supports(target, can::convTranspose3d) && Window::of(node).axes() > 2)
    return inputBySpacing(node);
  if (Exprs form = supports(target, can::tuneForCpu) ? inputByPhases(node) : Exprs{};
      !form.empty()) {
    return form;
  }
  if (Exprs form = inputWithFixedMargin(node); !form.empty()) return form;
  return supports(target, can::unevenConvTranspose) ? Exprs{} : inputCutAfterwards(node);
}

Exprs legaliseConvWeight(const Node& node, const Target& /*target*/) {
  if (Exprs form = weightBySlices(node); !form.empty()) return form;
  return node.op->expand(node);
}

OnnxAttributes onnxAttributesOf(const Node& node, const Window& window) {
  OnnxAttributes attributes = windowAttributes(window);
  attributes["group"] = node.integer("groups");
  if (const auto kernel = staticSizes(spatialSizes(node[1]))) attributes["kernel_shape"] = *kernel;
  return attributes;
}

Names convInputToOnnx(const Node& node, OnnxEmitter& onnx) {
  Window window = Window::of(node);
  Ints outputPadding;
  for (const Expr size : unreadPositions(node)) {
    const int64_t unread = size.integer().value_or(0);
    int64_t& after = window.after[outputPadding.size()];
    outputPadding.push_back(std::max<int64_t>(unread - after, 0));
    after = std::max<int64_t>(after - unread, 0);
  }
  OnnxAttributes attributes = onnxAttributesOf(node, window);
  attributes["output_padding"] = outputPadding;
  // OpenVINO would take a square weight for the forward convolution's, which it lays out otherwise.
  const bool square = node[1].size(0) == node.result().size(1) && isStored(node[1]);
  const std::string weight = square ? secondCopy(onnx, node[1]) : onnx.name(node[1]);
  return {onnx.node("ConvTranspose", {node[0], weight}, attributes)};
}

}  // namespace

void lowerConvolution(Lowerings& table) {
  table[&prim::conv] = {
      .legalise = legaliseConv,
      .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
        const std::vector<OnnxOperand> operands(n.inputs.begin(), n.inputs.end());
        return {onnx.node("Conv", operands, onnxAttributesOf(n, Window::of(n)))};
      },
  };
  table[&prim::conv_input] = {.legalise = legaliseConvInput, .onnx = convInputToOnnx};
  table[&prim::conv_weight] = {.legalise = legaliseConvWeight};
}

}  // namespace oge
