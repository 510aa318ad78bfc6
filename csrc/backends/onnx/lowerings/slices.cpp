#include <numeric>

#include "backends/onnx/lowerings/common.h"

namespace oge {
namespace {

Exprs legaliseSlice(const Node& n, const Target& target) {
  const int64_t step = n.integer("step");
  // In a loop, the bounds of a Slice would be more nodes than the Slice itself.
  if (isAll(n[2], 1) && n[1].node().block->depth > 0) {
    return {unsqueeze(gather(n[0], n.integer("axis"), n[1]), n.integer("axis"))};
  }
  // Before opset 10, Slice takes constants only, and no step.
  if (supports(target, can::dynamicSlice) || (step == 1 && n[1].integer() && endOf(n).integer()))
    return {};
  return {gather(n[0], n.integer("axis"), n[1] + iota(n[2]) * step)};
}

Names sliceInOnnx(const Node& n, OnnxEmitter& out) {
  if (out.opset() < 10) {
    return {out.node("Slice", {n[0]},
                     {{"starts", Ints{n[1].integer().value_or(0)}},
                      {"ends", Ints{endOf(n).integer().value_or(0)}},
                      {"axes", Ints{n.integer("axis")}}})};
  }
  // One Slice cuts several axes.
  Exprs starts, ends, axes, steps;
  Expr x = n.result();
  for (; x.is(prim::slice); x = x.node()[0]) {
    const Node& cut = x.node();
    if (std::find(axes.begin(), axes.end(), Expr(cut.integer("axis"))) != axes.end()) break;
    starts.push_back(cut[1]);
    ends.push_back(endOf(cut));
    axes.emplace_back(cut.integer("axis"));
    steps.emplace_back(cut.integer("step"));
  }
  return {out.node("Slice",
                   {x, out.vector(starts), out.vector(ends), out.vector(axes), out.vector(steps)})};
}

Exprs legalisePad(const Node& n, const Target& target) {
  const DType dtype = n[0].dtype();
  // Neither tract nor ONNX Runtime's CUDA provider pads integers.
  const bool hasKernel = isFloating(dtype) && !isReducedFloat(dtype);
  const bool takesFill = n[3].number() || !avoids(target, fault::ignoredPadValue);
  return supports(target, can::dynamicPad) && hasKernel && takesFill ? Exprs{} : n.op->expand(n);
}

Names padInOnnx(const Node& n, OnnxEmitter& out) {
  // One Pad serves several axes.
  const int64_t rank = n[0].rank();
  Exprs amounts(2 * rank, Expr(0));
  Expr x = n.result();
  for (; x.is(prim::pad) && x.node()[3] == n[3]; x = x.node()[0]) {
    const int64_t axis = x.node().integer("axis");
    if (!isAll(amounts[axis], 0) || !isAll(amounts[rank + axis], 0)) break;
    amounts[axis] = x.node()[1];
    amounts[rank + axis] = x.node()[2];
  }
  return {out.node("Pad", {x, out.vector(amounts), n[3]})};
}

Exprs legaliseIota(const Node& n, const Target& target) {
  if (supports(target, can::range)) return {};
  const auto count = n[0].integer();
  if (!count) return {reshape(nonzero(full({n[0]}, true, DType::Bool)), {n[0]})};
  Ints values(*count);
  std::iota(values.begin(), values.end(), 0);
  return {integerVector(values)};
}

}  // namespace

void lowerSlices(Lowerings& table) {
  table[&prim::slice] = {.legalise = legaliseSlice, .onnx = sliceInOnnx};
  table[&prim::flip] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (supports(target, can::dynamicSlice)) return {};
        const Expr size = n[0].size(n.integer("axis"));
        return {gather(n[0], n.integer("axis"), size - 1 - iota(size))};
      },
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        const std::string last = out.vector({Expr(-1)});
        return {out.node("Slice", {n[0], last, out.vector({Expr(-kToTheEnd)}),
                                   out.vector({Expr(n.integer("axis"))}), last})};
      },
  };
  table[&prim::concat] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {
            out.node("Concat", {n.inputs.begin(), n.inputs.end()}, {{"axis", n.integer("axis")}})};
      },
  };
  table[&prim::pad] = {.legalise = legalisePad, .onnx = padInOnnx};
  table[&prim::iota] = {
      .legalise = legaliseIota,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("Range", {Expr(0), n[0], Expr(1)})};
      },
  };
}

}  // namespace oge
