#include "passes/places.h"

#include <algorithm>

#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/normalisation.h"
#include "primitives/pooling.h"
#include "primitives/resizing.h"

namespace oge {
namespace {

/// The axis of the result that runs in step with this axis of operand i, or -1.
int64_t axisAfter(const Node& n, size_t i, int64_t axis) {
  const int64_t aligned = axis + n.result().rank() - n[i].rank();
  const auto unless = [&](bool mixes) { return mixes ? -1 : axis; };
  if (n.op->elementwise || n.op == &prim::expand) return aligned;
  if (n.op == &prim::matmul) return axis == n[i].rank() - (i == 0 ? 1 : 2) ? -1 : aligned;
  if (n.op == &prim::gather) {
    const int64_t along = n.integer("axis");
    if (i == 1) return along + axis;
    return axis > along ? aligned : unless(axis == along);
  }
  if (isOneOf(n, {&prim::concat, &prim::gather_elements, &prim::scatter_elements})) {
    const auto agrees = [&](Expr x) { return x.size(axis) == n[i].size(axis); };
    return unless(axis == n.integer("axis") || !std::ranges::all_of(n.inputs, agrees));
  }
  if (n.op == &prim::max_pool_spread) return unless(axis > 1);
  if (i != 0) return -1;
  if (n.op == &prim::permute) {
    const Ints& order = n.integers("order");
    return std::ranges::find(order, axis) - order.begin();
  }
  if (isOneOf(n, {&prim::check, &prim::enter_map, &prim::exit_map})) return aligned;
  if (isOneOf(n, {&prim::slice, &prim::pad, &prim::flip, &prim::cumsum, &prim::softmax,
                  &prim::log_softmax, &prim::argmax, &prim::argmin, &prim::top_indices,
                  &prim::scatter_add, &prim::resample, &prim::resample_adjoint})) {
    return unless(axis == n.integer("axis"));
  }
  if (isOneOf(n, {&prim::sum, &prim::prod, &prim::amax, &prim::amin, &prim::standardise})) {
    return unless(std::ranges::count(n.integers("axes"), axis) != 0);
  }
  if (isOneOf(n, {&prim::conv, &prim::conv_input})) return unless(axis > 0);
  if (isOneOf(n, {&prim::max_pool, &prim::avg_pool, &prim::enlarge, &prim::bilinear})) {
    return unless(axis > 1);
  }
  return -1;
}

}  // namespace

std::optional<Place> carried(const Node& node, size_t i, const Place& place) {
  if (!node.blocks.empty()) return std::nullopt;
  if (node.op == &prim::reshape)
    return placeAfterReshape(place, node[0].shape(), node.result().shape());
  const int64_t axis = axisAfter(node, i, place.axis);
  if (axis < 0 || node.result().size(axis) != node[i].size(place.axis)) return std::nullopt;
  return Place{axis, place.inner, place.extent};
}

std::optional<Place> placeAfterReshape(const Place& place, const Shape& from, const Shape& to) {
  if (numel(from) != numel(to)) return std::nullopt;
  const Expr stride = strideOf(place, from);
  for (int64_t axis = 0; axis < std::ssize(to); ++axis) {
    const Expr inner = exactQuotient(stride, strideOf({axis, 1, {}}, to));
    if (inner && exactQuotient(to[axis], inner * place.extent)) {
      return Place{axis, inner, place.extent};
    }
  }
  return std::nullopt;
}

Expr strideOf(const Place& place, const Shape& shape) {
  return multiplySizes(place.inner, numel({shape.begin() + place.axis + 1, shape.end()}));
}

Expr exactQuotient(Expr a, Expr b) {
  if (b.integer() == 0) return {};
  if (a == b) return 1;
  const Expr quotient = divideSizes(a, b);
  return multiplySizes(quotient, b) == a ? quotient : Expr();
}

}  // namespace oge
