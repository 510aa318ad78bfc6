#include <algorithm>

#include "backends/onnx/lowerings/common.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/branching.h"
#include "primitives/control_nodes.h"

namespace oge {
namespace {

/// Scan takes at least one step, cannot stop early, and keeps all sizes.
bool fitsScan(const LoopView& view, const Target& target) {
  const Block& body = view.body();
  const auto isSteady = [&](Expr x) {
    return x.dtype() != DType::BFloat16 &&
           std::ranges::none_of(x.shape(), [&](Expr size) { return isInside(size, body); });
  };
  return supports(target, can::scan) && view.scannedCount() > 0 && !view.mayStopEarly() &&
         provablyAtLeast(view.count(), 1) && std::ranges::all_of(body.results, isSteady);
}

/// What a step reads of an outer value: one row in each step, from the first or from the last.
struct Row {
  Expr value, source;
  bool backwards = false;
};

/// A copy of the body, and its rows. If it needs the step's number otherwise, that is one too.
std::pair<const Block*, std::vector<Row>> rowsOf(const LoopView& view) {
  std::vector<Row> rows;
  Builder& builder = Builder::current();
  const Expr numbers = iota(view.count());
  const Block* copy = builder.makeBlock(parameterTypes(view.body()), [&](const Exprs& parameters) {
    const Expr step = parameters[0], fromEnd = view.count() - 1 - step;
    step.value()->isSize = true;
    Exprs results = Rewriter().inlineBlock(view.body(), parameters);
    nodesBehind(results, [&](Expr x) {
      const Node& n = x.node();
      if (n.block != builder.block()) return false;
      const bool isRow = n.op == &prim::gather && n.integer("axis") == 0 &&
                         n[0].node().block != n.block && n[0].size(0) == view.count() &&
                         n[0].dtype() != DType::BFloat16 && (n[1] == step || n[1] == fromEnd);
      if ((isRow || x == step) && std::ranges::find(rows, x, &Row::value) == rows.end()) {
        rows.push_back(isRow ? Row{x, n[0], n[1] != step} : Row{x, numbers});
      }
      return !isRow;
    });
    if (rows.empty()) rows.push_back({step, numbers});
    return results;
  });
  return {copy, rows};
}

/// Scan hands each step its rows and stores its results in place. A Loop gathers the first and
/// allocates the second, and takes up to twice as long for small tensors. Gives nothing if Scan
/// cannot say this loop.
Names loopAsScan(const Node& node, OnnxEmitter& onnx) {
  const LoopView view(node);
  if (!fitsScan(view, onnx.target())) return {};
  const auto found = rowsOf(view);
  const Block& copy = *found.first;
  const std::vector<Row>& rows = found.second;

  std::vector<OnnxOperand> inputs;
  Types types;
  Ints directions;
  for (size_t i = 0; i < view.carriedCount(); ++i) {
    inputs.emplace_back(onnx.name(view.initial(i)));
    types.push_back(typeOf(view.parameter(i)));
  }
  for (const Row& row : rows) {
    inputs.emplace_back(onnx.name(row.source));
    types.push_back(
        {row.source.dtype(), {row.source.shape().begin() + 1, row.source.shape().end()}});
    directions.push_back(row.backwards ? 1 : 0);
  }
  const Block* body = Builder::current().makeBlock(types, [&](const Exprs& parameters) {
    const auto firstRow = parameters.begin() + static_cast<ptrdiff_t>(view.carriedCount());
    Exprs arguments{integerScalar(0), Expr(true)};
    arguments.insert(arguments.end(), parameters.begin(), firstRow);
    Rewriter rewriter;
    auto parameter = firstRow;
    for (const Row& row : rows) {
      if (row.value == copy.parameters[0]) {
        arguments[0] = *parameter;
        parameter->value()->isSize = true;
      }
      rewriter.substitute(row.value, *parameter++);
    }
    const Exprs results = rewriter.inlineBlock(copy, arguments);
    return Exprs(results.begin() + 1, results.end());
  });
  const auto isLeaf = [](Expr x) { return x.is(prim::weight) || x.is(prim::constant); };
  if (avoids(onnx.target(), fault::scanWithCaptures) &&
      !std::ranges::all_of(body->captures, isLeaf)) {
    return {};
  }
  return onnx.nodeWithOutputs("Scan", inputs,
                              {{"body", onnx.subgraph(*body)},
                               {"num_scan_inputs", static_cast<int64_t>(rows.size())},
                               {"scan_input_directions", directions}},
                              node.outputs.size(), "");
}

Names receivedAll(const Node& node, OnnxEmitter& onnx, Names outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = onnx.received(outputs[i], node.outputs[i].dtype());
  }
  return outputs;
}

Names branchToOnnx(const Node& node, OnnxEmitter& onnx) {
  const std::string condition = onnx.name(node[0]);
  OnnxAttributes sides;
  sides["then_branch"] = onnx.subgraph(*node.blocks[0]);
  sides["else_branch"] = onnx.subgraph(*node.blocks[1]);
  return receivedAll(
      node, onnx,
      onnx.nodeWithOutputs("If", {condition}, std::move(sides), node.outputs.size(), ""));
}

Names loopToOnnx(const Node& node, OnnxEmitter& onnx) {
  if (Names scan = loopAsScan(node, onnx); !scan.empty()) return scan;
  const LoopView view(node);
  if (view.carriedCount() == 0) onnx.needOpset(11);
  std::vector<OnnxOperand> inputs;
  for (Expr x : node.inputs) inputs.emplace_back(onnx.passed(onnx.name(x), x.dtype()));
  Names outputs = onnx.nodeWithOutputs("Loop", inputs, {{"body", onnx.subgraph(view.body())}},
                                       node.outputs.size(), "");
  outputs = receivedAll(node, onnx, std::move(outputs));
  if (!view.mayStopEarly() && provablyAtLeast(view.count(), 1)) return outputs;

  // After no step at all, a runtime gives 0 for each size of a scanned value that is no constant.
  for (size_t i = 0; i < view.scannedCount(); ++i) {
    Shape shape{Expr(0)};  // To Reshape, 0 means "as it is".
    for (Expr size : outerType(view.scanned(i), view.body()).shape)
      shape.push_back(size ? size : 0);
    std::string& stacked = outputs[view.carriedCount() + i];
    if (staticSizes(shape)) continue;
    // Given the vector itself, ONNX Runtime would put -1 in it, which an empty tensor cannot take.
    const std::string given = onnx.node("Shape", {stacked});
    const std::string missing = onnx.node("Equal", {given, Expr(0)});
    stacked =
        onnx.node("Reshape", {stacked, onnx.node("Where", {missing, onnx.vector(shape), given})});
  }
  return outputs;
}

}  // namespace

void lowerControl(Lowerings& table) {
  table[&prim::branch] = {.onnx = branchToOnnx};
  table[&prim::loop] = {.onnx = loopToOnnx};
  table[&prim::only_for_speed] = {
      .legalise =
          [](const Node&, const Target& target) {
            return !supports(target, can::branchForSpeed) ? Exprs{false} : Exprs{};
          },
  };
}

}  // namespace oge
