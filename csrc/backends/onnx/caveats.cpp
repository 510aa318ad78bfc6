#include "backends/onnx/caveats.h"

#include <algorithm>
#include <set>

#include "backends/onnx/data_nodes.h"
#include "ir/walk.h"

namespace oge {
namespace {

using enum DType;

bool isAmong(const std::string& type, std::string_view listed) {
  return listed.find(" " + type + " ") != std::string_view::npos;
}

bool isAmong(DType dtype, std::initializer_list<DType> listed) {
  return std::ranges::find(listed, dtype) != listed.end();
}

/// From the kernels that ONNX Runtime 1.32 registers for CUDA, for the operators that we emit.
bool hasCudaKernel(const std::string& type, DType dtype) {
  if (isAmong(type,
              " Abs Add And Cast Concat ConstantOfShape Div Expand Gather GatherElements Identity"
              " If Loop Mul Not Or RandomUniformLike Range Reshape ScatterElements Shape Sign Slice"
              " Squeeze Sub TopK Transpose Unsqueeze ")) {
    return true;
  }
  if (type == "NonZero") return dtype != Double;
  if (isAmong(dtype, {Half, Float, Double})) return type != "Atan";
  if (isAmong(type, " CumSum Less LessOrEqual Max Min Mod Pow ReduceSum ")) {
    return isAmong(dtype, {Int32, Int64});
  }
  if (type == "Equal") return isAmong(dtype, {Bool, Int32, Int64});
  if (type == "Neg") return isAmong(dtype, {Int8, Int16, Int32, Int64});
  if (type == "Where") return isAmong(dtype, {UInt8, Int32, Int64});
  if (type == "Clip") return isAmong(dtype, {UInt8, Int8, Int64});
  if (type == "Resize") return isAmong(dtype, {UInt8, Int32});
  if (type == "MaxPool") return isAmong(dtype, {UInt8, Int8});
  return isAmong(type, " ReduceMax ReduceMin ") && isAmong(dtype, {UInt8, Int8, Int32, Int64});
}

bool lacksInTensorRt(const OnnxNode& node, DType dtype) {
  return (node.type == "CumSum" && !isFloating(dtype)) ||
         (node.type == "MaxPool" && node.attributes.contains("dilations"));
}

/// The kinds of nodes on data that have this property, as "Atan of float32, MatMul of int64".
std::string kindsWhere(const OnnxGraph& graph,
                       const std::function<bool(const OnnxNode&, DType)>& holds) {
  std::set<std::string> kinds;
  forEachDataNode(graph, [&](const OnnxNode& node, DType dtype) {
    if (!holds(node, dtype)) return;
    kinds.insert((node.attributes.contains("dilations") ? "a dilated " : "") + node.type + " of " +
                 nameOf(dtype));
  });
  std::string text;
  for (const std::string& kind : kinds) text += (text.empty() ? "" : ", ") + kind;
  return text;
}

/// Python's numbers are float64 too, but meet the model's tensors in the dtype of those.
bool computesInFloat64(const Program& program) {
  const auto isWide = [](Expr x) { return partOf(x.dtype()) == Double; };
  const auto makesWideTensor = [&](const Node* node) {
    return std::ranges::any_of(node->outputs, [&](Expr x) { return isWide(x) && x.rank() > 0; });
  };
  // A scalar of the state, such as a learning rate, is a number of Python's too.
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const bool isState =
        i < program.outputNames.size() && program.outputNames[i].ends_with(".next");
    if (isWide(program.outputs[i]) && !isState) return true;
  }
  return std::ranges::any_of(reachableNodes(program.outputs), makesWideTensor);
}

}  // namespace

std::vector<std::string> caveatsOf(const Program& optimised, const OnnxModel& model,
                                   const Target& target) {
  std::vector<std::string> caveats;
  const auto note = [&](const char* start, const std::string& kinds) {
    if (!kinds.empty()) caveats.push_back(start + kinds + ".");
  };
  if (target.gpu) {
    note("ONNX Runtime's CUDA provider will leave these to the CPU: ",
         kindsWhere(model.graph, [](const OnnxNode& node, DType dtype) {
           return node.domain.empty() && !hasCudaKernel(node.type, dtype);
         }));
  }
  if (!target.portable) return caveats;
  note("TensorRT's table of operators lacks ", kindsWhere(model.graph, lacksInTensorRt));
  if (computesInFloat64(optimised)) {
    caveats.emplace_back(
        "the model computes in float64, for which OpenVINO uses float32. Convert it with float() "
        "to see the accuracy that you get there.");
  }
  return caveats;
}

}  // namespace oge
