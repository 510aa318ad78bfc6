// ONNX Runtime's inner loops run along the last axis, and each start of one costs as much as dozens
// of elements. With coordinates or small matrices last, that is most of the time:
//
//     d = x[:, None] - x     [n, n, 3]            d = xt[:, :, None] - xt[:, None]     [3, n, n]
//     r = (d * d).sum(2)     [n, n]         ->    r = (d * d).sum(0)                   [n, n]
//
// A value is *turned* if its short last axes have been moved to the front. Each node costs
// something in either layout, and so does each change of layout. The cheapest choice is a minimum
// cut.
#include "backends/onnx/short_axes.h"

#include <algorithm>
#include <cmath>

#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/min_cut.h"
#include "passes/algorithms/body.h"

namespace oge {
namespace {

constexpr int64_t kLongestShortAxis = 16, kMostShortElements = 144;

// Nanoseconds, measured in ONNX Runtime on one thread.
constexpr double kPerNode = 600, kPerInnerLoop = 5, kPerMatrixProduct = 100, kPerElement = 0.2;
constexpr double kPerTransposedFloat = 0.3, kPerTransposedOther = 2;

/// How many of the last axes are short. At least one axis is left before them.
int64_t shortAxesOf(const Shape& shape) {
  int64_t count = 0, elements = 1;
  for (auto size = shape.rbegin(); size != shape.rend(); ++size, ++count) {
    const int64_t length = size->integer().value_or(0);
    elements *= std::min(length, kLongestShortAxis);
    if (length < 1 || length > kLongestShortAxis || elements > kMostShortElements) return count;
  }
  return 0;
}

/// The number of elements in the last `count` axes.
Expr widthOf(const Shape& shape, int64_t count) {
  return numel({shape.end() - std::min(count, std::ssize(shape)), shape.end()});
}

/// The layout of a node's operands and result, once all have the same rank.
struct Frame {
  int64_t rank = 0, shortAxes = 0;

  Shape aligned(Shape shape) const {
    shape.insert(shape.begin(), rank - std::ssize(shape), Expr(1));
    return shape;
  }
  Shape turned(const Shape& plain) const {
    Shape shape = aligned(plain);
    std::rotate(shape.begin(), shape.end() - shortAxes, shape.end());
    return shape;
  }
  int64_t turnedAxis(int64_t axis) const { return (axis + shortAxes) % rank; }
  Expr width(Expr x) const { return widthOf(x.shape(), shortAxes); }
};

/// The first operands are tensors, and any others are sizes.
size_t tensorCount(const Node& n) {
  const bool all = n.op->elementwise || isOneOf(n, {&prim::concat, &prim::matmul});
  return all ? n.inputs.size() : 1;
}

bool isReduction(const Node& n) { return isOneOf(n, {&prim::sum, &prim::amax, &prim::amin}); }

/// Nothing if the node cannot work on turned values.
std::optional<Frame> frameOf(const Node& n) {
  if (n.inputs.empty() || !n.blocks.empty() || isStored(n.result())) return {};
  const bool shrinks = isReduction(n) || n.op == &prim::slice;
  const Expr widest = shrinks ? n[0] : n.result();
  const Frame frame{widest.rank(), shortAxesOf(widest.shape())};
  if (frame.shortAxes == 0 || isAll(frame.width(widest), 1) || isComplex(widest.dtype())) return {};
  bool fits = shrinks || n.op->elementwise || isOneOf(n, {&prim::concat, &prim::pad, &prim::flip});
  if (n.op == &prim::reshape) {
    fits = widthOf(n[0].shape(), shortAxesOf(n[0].shape())) == frame.width(widest);
  } else if (n.op == &prim::expand) {
    fits = true;
  } else if (n.op == &prim::permute) {
    const Ints& order = n.integers("order");
    const int64_t first = frame.rank - frame.shortAxes;
    fits = *std::min_element(order.begin() + first, order.end()) == first;
  } else if (n.op == &prim::matmul) {
    fits = frame.shortAxes >= 2 && isPrecise(widest) && n[0].rank() > 2 && n[1].rank() > 2 &&
           n[0].size(-1).integer().value_or(0) > 0 &&
           provablyAtLeast(kLongestShortAxis, n[0].size(-1));
  }
  return fits ? std::optional(frame) : std::nullopt;
}

/// A reshape takes its operand in that operand's own frame.
Frame frameOfOperands(const Node& n, const Frame& frame) {
  return n.op == &prim::reshape ? Frame{n[0].rank(), shortAxesOf(n[0].shape())} : frame;
}

class Costs {
 public:
  /// What it saves to compute the node on turned values. It may be negative.
  double saving(const Node& n, const Frame& frame) {
    if (n.op == &prim::reshape) return 0;
    if (n.op != &prim::matmul)
      return kPerInnerLoop * (loops(n, frame, false) - loops(n, frame, true));
    const double elements = estimate_.elements(n.result());
    const double matrices = elements / estimate_.size(widthOf(n.result().shape(), 2));
    const double perProduct = kPerElement * static_cast<double>(byteSize(n[0].dtype())) / 2;
    return matrices * kPerMatrixProduct - kPerNode -
           elements * estimate_.size(n[0].size(-1)) * perProduct;
  }

  /// Of turning x, or of turning it back.
  double conversion(Expr x, const Frame& frame) {
    const double width = estimate_.size(frame.width(x)), elements = estimate_.elements(x);
    if (isStored(x) || width == 1 || width == elements) return 0;
    return 2 * kPerNode +
           elements * (x.dtype() == DType::Float ? kPerTransposedFloat : kPerTransposedOther);
  }

 private:
  /// How often an inner loop starts. It ends where the operands' and the result's shapes part.
  double loops(const Node& n, const Frame& frame, bool isTurned) {
    const auto laidOut = [&](Expr x) {
      return isTurned ? frame.turned(x.shape()) : frame.aligned(x.shape());
    };
    std::vector<Shape> shapes;
    for (size_t i = 0; i < tensorCount(n); ++i) shapes.push_back(laidOut(n[i]));
    shapes.push_back(laidOut(n.result()));
    const Shape whole = isReduction(n) ? shapes.front() : shapes.back();
    const bool broadcasts = n.op->elementwise || n.op == &prim::expand || isReduction(n);
    const auto staysInPlace = [&](int64_t axis) {
      const int64_t plain = isTurned ? (axis + frame.rank - frame.shortAxes) % frame.rank : axis;
      if (n.op == &prim::permute) return n.integers("order")[plain] == plain;
      return plain != n.integer("axis");
    };
    std::optional<std::vector<bool>> inner;
    int64_t axis = frame.rank - 1;
    for (; axis >= 0; --axis) {
      if (!broadcasts && !staysInPlace(axis)) break;
      if (!broadcasts || isAll(whole[axis], 1)) continue;
      std::vector<bool> spans;
      spans.reserve(shapes.size());
      for (const Shape& shape : shapes) spans.push_back(!isAll(shape[axis], 1));
      if (inner && *inner != spans) break;
      inner = spans;
    }
    // Slices and their kin copy one run for each entry of the axes before theirs.
    const bool copiesRuns = !broadcasts && n.op != &prim::permute && n.op != &prim::flip;
    double count = n.op == &prim::concat ? static_cast<double>(n.inputs.size()) : 1;
    for (axis -= copiesRuns ? 1 : 0; axis >= 0; --axis) count *= estimate_.size(whole[axis]);
    return count;
  }

  Estimate estimate_;
};

/// The nodes to compute on turned values.
std::unordered_map<const Node*, Frame> choose(const Body& body) {
  std::unordered_map<const Node*, Frame> frames;
  std::unordered_map<const Node*, size_t> vertices;
  std::unordered_map<const Node*, double> savings;
  Costs costs;
  double gains = 0;
  for (const Node* node : body.nodes()) {
    const std::optional<Frame> frame = frameOf(*node);
    if (!frame) continue;
    vertices.emplace(node, 2 + frames.size());
    frames.emplace(node, *frame);
    gains += std::max(savings[node] = costs.saving(*node, *frame), 0.0);
  }
  if (gains < 2 * kPerNode || !std::isfinite(gains)) return {};

  // A node on the sink's side is turned. Each conversion has a vertex, so that it is paid once.
  Network network(2 + frames.size());
  const auto takesTurned = [&](const Node* user, Expr x) {
    const auto reader = frames.find(user), maker = frames.find(&x.node());
    return reader != frames.end() && maker != frames.end() &&
           frameOfOperands(*user, reader->second).width(x) == maker->second.width(x);
  };
  std::unordered_map<Expr, size_t> turnings;
  for (const Node* node : body.nodes()) {
    if (!frames.contains(node)) continue;
    const size_t own = vertices.at(node);
    const double saving = std::round(savings.at(node));
    network.connect(saving > 0 ? own : Network::kSource, saving > 0 ? Network::kSink : own,
                    std::abs(saving));
    for (size_t i = 0; i < tensorCount(*node); ++i) {
      const Expr x = (*node)[i];
      const auto [turning, isNew] = turnings.try_emplace(x);
      if (isNew) {
        turning->second = network.addVertex();
        network.connect(takesTurned(node, x) ? vertices.at(&x.node()) : Network::kSource,
                        turning->second,
                        std::ceil(costs.conversion(x, frameOfOperands(*node, frames.at(node)))));
      }
      network.connect(turning->second, own, kPlusInfinity);
    }
    const size_t back = network.addVertex();
    network.connect(back, own, std::ceil(costs.conversion(node->result(), frames.at(node))));
    for (const Node* user : body.usersOf(node->result())) {
      if (user != nullptr && user->op == &prim::size_of) continue;
      network.connect(takesTurned(user, node->result()) ? vertices.at(user) : Network::kSource,
                      back, kPlusInfinity);
    }
  }
  const std::vector<bool> isTurned = network.sinkSide();
  std::erase_if(frames, [&](const auto& entry) { return !isTurned[vertices.at(entry.first)]; });
  return frames;
}

/// x with its short axes as one, and first.
Expr turn(Expr x, const Frame& frame) {
  Shape shape = frame.aligned(x.shape());
  shape.resize(frame.rank - frame.shortAxes);
  const Expr width = frame.width(x);
  if (isAll(width, 1) || isAll(numel(shape), 1)) return x;
  shape.push_back(width);
  const Expr turned = moveAxis(reshape(x, shape), -1, 0);
  return turned.is(prim::permute) ? marked(turned.node(), kStaysInPlace).front() : turned;
}

Expr turnBack(Expr turned, const Shape& plain, const Frame& frame) {
  Shape shape(plain.begin(), plain.end() - frame.shortAxes);
  shape.insert(shape.begin(), widthOf(plain, frame.shortAxes));
  return reshape(isAll(shape[0], 1) ? turned : moveAxis(reshape(turned, shape), 0, -1), plain);
}

/// The node on these operands, whose tensors are turned. `shape` is that of its plain result.
Expr onTurned(const Node& n, const Frame& frame, const Exprs& in, const Shape& shape) {
  if (n.op == &prim::reshape) return reshape(in[0], frame.turned(shape));
  if (n.op == &prim::expand) return expand(in[0], frame.turned(shape));
  if (n.op == &prim::matmul) {
    const int64_t inner = frame.shortAxes - 1;
    return sum(unsqueeze(in[0], inner + 1) * unsqueeze(in[1], inner - 1), {inner});
  }
  Attributes attributes = n.attributes;
  if (n.has("axis")) attributes["axis"] = frame.turnedAxis(n.integer("axis"));
  if (n.has("axes")) {
    Ints& axes = std::get<Ints>(attributes["axes"]);
    for (int64_t& axis : axes) axis = frame.turnedAxis(axis);
    std::ranges::sort(axes);
  }
  if (n.has("order")) {
    Ints& order = std::get<Ints>(attributes["order"]);
    for (int64_t axis = 0; axis < frame.rank; ++axis) {
      order[frame.turnedAxis(axis)] = frame.turnedAxis(n.integers("order")[axis]);
    }
  }
  return emit(*n.op, in, std::move(attributes), n.payload);
}

}  // namespace

Exprs putShortAxesFirst(const Exprs& results) {
  const std::unordered_map<const Node*, Frame> frames = choose(Body(results));
  if (frames.empty()) return results;
  // Every turned value is also turned back. That is dead code where all its users take it turned.
  std::unordered_map<Expr, Expr> turned;
  Rewriter rewriter([&](const Node& old, Exprs inputs) -> Exprs {
    const auto found = frames.find(&old);
    if (found == frames.end()) return {};
    const Shape shape = emitLike(old, inputs).front().shape();
    const Frame ofOperands = frameOfOperands(old, found->second);
    for (size_t i = 0; i < tensorCount(old); ++i) {
      if (inputs[i].rank() == 0 && old.op->elementwise) continue;
      const bool isAtHand = turned.contains(old[i]) &&
                            frames.at(&old[i].node()).width(old[i]) == ofOperands.width(old[i]);
      inputs[i] = reshape(isAtHand ? turned.at(old[i]) : turn(inputs[i], ofOperands),
                          ofOperands.turned(inputs[i].shape()));
    }
    turned[old.result()] = onTurned(old, found->second, inputs, shape);
    return {turnBack(turned[old.result()], shape, found->second)};
  });
  return rebuilt(results, rewriter);
}

}  // namespace oge
