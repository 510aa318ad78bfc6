#include "backends/onnx/shared_axes.h"

#include <algorithm>

#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"
#include "primitives/all.h"

namespace oge {
namespace {

/// (x), "axis": the size that x has, whatever has been declared.
const Primitive kFedSize = {
    .name = "fed_size",
    .infer = [](const Node&) -> Types {
      return {{DType::Int64, {}}};
    },
};

}  // namespace

Program checkSharedAxes(Program program) {
  Expr holds = true;
  std::string names;
  for (const Expr x : program.inputs) {
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const Expr size = x.size(axis);
      if (!size.is(prim::size_of) || (size.node()[0] == x && size.node().integer("axis") == axis)) {
        continue;
      }
      holds = holds & eq(emit(kFedSize, {x}, {{"axis", axis}}), size);
      const std::string name = " '" + x.node().text(("axis" + std::to_string(axis)).c_str()) + "'";
      if (names.find(name) == std::string::npos) names += name;
    }
  }
  if (names.empty()) return program;
  // Runtimes run the whole graph, so the output that is cheapest to pass over will do.
  Estimate estimate;
  const auto cost = [&](Expr y) { return std::pair(!isFloating(y.dtype()), estimate.bytes(y)); };
  Expr& output = *std::ranges::min_element(program.outputs, {}, cost);
  output = checked(output, holds, "the file needs that the axes of one name are equal:" + names);
  return program;
}

void lowerFedSize(Lowerings& table) {
  table[&kFedSize] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("Gather", {out.node("Shape", {n[0]}), Expr(n.integer("axis"))})};
      },
  };
}

}  // namespace oge
