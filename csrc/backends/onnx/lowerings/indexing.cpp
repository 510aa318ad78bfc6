#include <array>

#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/lowerings/scatters.h"
#include "ir/estimate.h"
#include "primitives/repeats.h"

namespace oge {
namespace {

/// Gather copies one number in the time of a whole row. So the lines of x are laid side by side.
Exprs legaliseGather(const Node& n, const Target& target) {
  constexpr double kFewestLines = 16, kFewestElements = 1 << 14;
  const Expr x = n[0], index = n[1], size = x.size(-1);
  const Expr lines = numel({x.shape().begin(), x.shape().end() - 1});
  Estimate estimate;
  if (!supports(target, can::tuneForCpu) || x.dtype() != DType::Float || isStored(n.result()) ||
      n.integer("axis") != x.rank() - 1 || estimate.size(lines) < kFewestLines ||
      estimate.elements(n.result()) < kFewestElements ||
      2 * estimate.elements(index) < estimate.size(size)) {
    return {};
  }
  const Expr rows = gather(transpose(reshape(x, {lines, size})), 0, flatten(index));
  return {reshape(transpose(rows), n.result().shape())};
}

Exprs legaliseScatterAdd(const Node& n, const Target& target) {
  const int64_t axis = n.integer("axis");
  const Expr updates = n[0], index = n[1];
  if (const Expr placed = placeDistinctRows(updates, axis, index, n[2])) return {placed};
  if (updates.dtype() == DType::Half) return computedIn(n, DType::Half, DType::Float);
  if (updates.dtype() < DType::Int32) return widenIntegers(n, target);
  if (!supports(target, can::scatterSum)) {
    const Expr rows = moveAxis(updates, axis, 0);
    return {moveAxis(combineRowsBySorting(rows, index, n[2], Combine::Add), 0, axis)};
  }
  return {addRows(updates, axis, index, n[2], target)};
}

Exprs legaliseScatterElements(const Node& n, const Target& target) {
  const Combine combine = combineOf(n);
  const Expr x = n[0];
  if (combine == Combine::Replace) return {};
  if (x.dtype() == DType::Half) return computedIn(n, DType::Half, DType::Float);
  if (x.dtype() < DType::Int32) return widenIntegers(n, target);
  if (supports(target, combine <= Combine::Multiply ? can::scatterSum : can::scatterExtreme)) {
    const int64_t axis = n.integer("axis");
    const bool bySlots = combine > Combine::Multiply && !n.has("few") &&
                         supports(target, can::branchForSpeed) && n[2].shape() == n[1].shape();
    const Expr rows = bySlots && n[1].rank() > 1 ? rowIndex(x, axis, n[1]) : Expr();
    const Expr form = rows ? extremeOfRowsInSlots(x, n[2], axis, rows, combine) : Expr();
    return form ? Exprs{form} : Exprs{};
  }
  const Expr positions = flatten(flatPositions(x, n.integer("axis"), n[1]));
  const Expr totals = combineRowsBySorting(flatten(n[2]), positions, numel(x.shape()), combine);
  return {combined(x, reshape(totals, x.shape()), combine)};
}

Names scatterElementsInOnnx(const Node& n, OnnxEmitter& out) {
  const Combine combine = combineOf(n);
  const int64_t axis = n.integer("axis");
  if (combine == Combine::Replace) {
    return {out.node(out.opset() < 11 ? "Scatter" : "ScatterElements", {n[0], n[1], n[2]},
                     {{"axis", axis}})};
  }
  const auto reduce = [&](const OnnxOperand& x, const OnnxOperand& updates, Combine how) {
    constexpr std::array kNames{"none", "add", "mul", "max", "min"};
    const std::string reduction = kNames.at(static_cast<size_t>(how));
    return out.node("ScatterElements", {x, n[1], updates},
                    {{"axis", axis}, {"reduction", reduction}});
  };
  const std::string result = reduce(n[0], n[2], combine);
  if (combine <= Combine::Multiply || !isFloating(n[0].dtype())) return {result};
  // A comparison skips NaN, and a sum does not.
  const Expr zero = scalar(0, n[0].dtype());
  const std::string kept = out.node("Where", {out.node("Equal", {n[0], n[0]}), result, n[0]});
  return {
      reduce(kept, out.node("Where", {out.node("Equal", {n[2], n[2]}), zero, n[2]}), Combine::Add)};
}

Exprs legaliseTopIndices(const Node& n, const Target& target) {
  if (!supports(target, can::integerTopK) && !isFloating(n[0].dtype())) {
    return emitLike(n, {cast(n[0], DType::Double), n[1]});
  }
  if (n[0].dtype() == DType::Half) return computedIn(n, DType::Half, DType::Float);
  if (!isFloating(n[0].dtype())) return widenIntegers(n, target);
  // Giving NaN its place takes as long as finding a few of many.
  constexpr double kLeastElements = 1 << 14, kLeastShareLeft = 8;
  Estimate estimate;
  if (n.has("finite") || n.has("exact") || !supports(target, can::branchForSpeed) ||
      estimate.elements(n[0]) <
          std::max(kLeastElements, kLeastShareLeft * estimate.elements(n.result()))) {
    return {};
  }
  return whileFinite(
      target, {n[0]}, n.outputs, [&] { return marked(n, "finite"); },
      [&] { return marked(n, "exact"); });
}

Names topIndicesInOnnx(const Node& n, OnnxEmitter& out) {
  const DType dtype = n[0].dtype();
  std::string keys = out.name(n[0]);
  if (isFloating(dtype) && !n.has("finite")) {
    // TopK does not order NaN. It becomes infinity, and infinity the largest finite number.
    const std::string finite = out.node("Min", {keys, scalar(largestOf(dtype), dtype)});
    keys = out.node("Where", {isNanNode(out, keys), scalar(kPlusInfinity, dtype), finite});
  }
  OnnxAttributes attributes{{"axis", n.integer("axis")}};
  if (out.opset() >= 11) {
    attributes["largest"] = n.integer("largest");
  } else if (n.integer("largest") == 0) {
    keys = out.node("Neg", {keys});
  }
  std::vector<OnnxOperand> inputs{keys};
  if (const auto count = n[1].integer(); count && out.opset() < 10) {
    attributes["k"] = *count;
  } else {
    out.needOpset(10);
    inputs.emplace_back(out.vector({n[1]}));
  }
  return {out.nodeWithOutputs("TopK", inputs, attributes, 2, "")[1]};
}

}  // namespace

void lowerIndexing(Lowerings& table) {
  table[&prim::gather] = {
      .legalise = legaliseGather,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("Gather", {n[0], n[1]}, {{"axis", n.integer("axis")}})};
      },
  };
  table[&prim::scatter_add] = {.legalise = legaliseScatterAdd};
  table[&prim::gather_elements] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (supports(target, can::gatherElements)) return {};
        return {gather(flatten(n[0]), 0, flatPositions(n[0], n.integer("axis"), n[1]))};
      },
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("GatherElements", {n[0], n[1]}, {{"axis", n.integer("axis")}})};
      },
  };
  table[&prim::scatter_elements] = {.legalise = legaliseScatterElements,
                                    .onnx = scatterElementsInOnnx};
  table[&prim::nonzero] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {nodeWithAxes(out, "Squeeze", out.node("NonZero", {n[0]}), {0})};
      },
  };
  table[&prim::top_indices] = {.legalise = legaliseTopIndices, .onnx = topIndicesInOnnx};
}

}  // namespace oge
