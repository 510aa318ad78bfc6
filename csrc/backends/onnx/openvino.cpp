#include "backends/onnx/openvino.h"

#include <algorithm>
#include <unordered_set>

#include "backends/onnx/lowerings/common.h"
#include "primitives/control_nodes.h"

namespace oge {
namespace {

/// Whether a runtime's own inference is sure to find all the sizes in a branch.
bool hasFixedSizes(const Node& branch) {
  const auto isFixed = [](Expr x) { return staticSizes(x.shape()).has_value(); };
  return std::ranges::all_of(branch.blocks, [&](const Block* side) {
    return std::ranges::all_of(side->captures, isFixed) &&
           std::ranges::all_of(schedule(side->results, side), [&](const Node* node) {
             return node->blocks.empty() && std::ranges::all_of(node->outputs, isFixed);
           });
  });
}

/// OpenVINO keeps the memory of a Reshape whose shape depends on data. In ONNX Runtime a Reshape
/// copies nothing.
Names afterBranch(const Node& node, Names outputs, OnnxEmitter& out) {
  if (!avoids(out.target(), fault::reusedBranchOutput) || hasFixedSizes(node)) return outputs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (node.outputs[i].rank() == 0) continue;
    const std::string shape = out.node("Shape", {outputs[i]});
    outputs[i] = out.node("Reshape", {outputs[i], out.node("Where", {node[0], shape, shape})});
  }
  return outputs;
}

Names afterLoop(const LoopView& loop, Names outputs, OnnxEmitter& out) {
  const Expr hasRun = loop.proceed() & (loop.count() > 0);
  if (hasRun.integer() == 1) return outputs;
  const Block& body = loop.body();
  std::unordered_set<Expr> read(body.results.begin(), body.results.end());
  for (const Node* node : schedule(body.results, &body)) {
    for (const Expr x : node->dependencies()) read.insert(x);
  }
  for (size_t i = 0; avoids(out.target(), fault::staleCarriedValue) && i < loop.carriedCount();
       ++i) {
    if (read.contains(loop.parameter(i)) || loop.last(i).shape() != loop.initial(i).shape())
      continue;
    const std::string both = out.node(
        "Concat", {unsqueeze(loop.initial(i), 0), nodeWithAxes(out, "Unsqueeze", outputs[i], {0})},
        {{"axis", 0}});
    outputs[i] = out.node("Gather", {both, cast(hasRun, DType::Int64)});
  }
  // This one costs a copy of all that a loop has kept for its gradient.
  if (!avoids(out.target(), fault::staleScannedValue) ||
      !supports(out.target(), can::dynamicSlice)) {
    return outputs;
  }
  for (size_t i = loop.carriedCount(); i < outputs.size(); ++i) {
    const std::string zero = out.vector({Expr(0)});
    outputs[i] =
        out.node("Slice", {outputs[i], zero, out.vector({where(hasRun, INT32_MAX, 0)}), zero});
  }
  return outputs;
}

}  // namespace

Names safeForOpenVino(const Node& node, Names outputs, OnnxEmitter& out) {
  if (node.op == &prim::branch) return afterBranch(node, std::move(outputs), out);
  return afterLoop(LoopView(node), std::move(outputs), out);
}

}  // namespace oge
