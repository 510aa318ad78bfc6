#include "backends/onnx/openvino.h"

#include <algorithm>
#include <unordered_set>

#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/rules.h"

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

/// OpenVINO may give the memory of an If's output to a later tensor, and enlarge it before that
/// output has been read. It keeps the memory of a Reshape whose shape depends on data. In ONNX
/// Runtime a Reshape copies nothing.
Names afterBranch(const Node& node, Names outputs, OnnxEmitter& out) {
  if (hasFixedSizes(node)) return outputs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (node.outputs[i].rank() == 0) continue;
    const std::string shape = out.node("Shape", {outputs[i]});
    outputs[i] = out.node("Reshape", {outputs[i], out.node("Where", {node[0], shape, shape})});
  }
  return outputs;
}

/// After no step at all, OpenVINO gives garbage for a carried value that the body does not read,
/// and the rows of an earlier run for a scanned one.
Names afterLoop(const LoopView& loop, Names outputs, OnnxEmitter& out) {
  const Expr hasRun = loop.proceed() & (loop.count() > 0);
  if (hasRun.integer() == 1) return outputs;
  const Block& body = loop.body();
  std::unordered_set<Expr> read(body.results.begin(), body.results.end());
  for (const Node* node : schedule(body.results, &body)) {
    for (const Expr x : node->dependencies()) read.insert(x);
  }
  for (size_t i = 0; i < loop.carriedCount(); ++i) {
    if (read.contains(loop.parameter(i)) || loop.last(i).shape() != loop.initial(i).shape())
      continue;
    const std::string both = out.node(
        "Concat", {unsqueeze(loop.initial(i), 0), nodeWithAxes(out, "Unsqueeze", outputs[i], {0})},
        {{"axis", 0}});
    outputs[i] = out.node("Gather", {both, cast(hasRun, DType::Int64)});
  }
  // This one costs a copy of all that a loop has kept for its gradient.
  for (size_t i = loop.carriedCount();
       out.target().portable && out.opset() >= 10 && i < outputs.size(); ++i) {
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
