#include "backends/onnx/data_nodes.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace oge {
namespace {

DType fromTypeCode(const OnnxAttribute& code) {
  auto dtype = DType::Bool;
  while (onnxTypeCode(dtype) != std::get<int64_t>(code)) {
    dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
  }
  return dtype;
}

/// Of the operators without subgraphs. `operand` is the dtype that the node computes in.
DType outputType(const OnnxNode& node, size_t output, DType operand) {
  static const std::set<std::string> kPredicates{"Equal", "IsNaN", "Less", "LessOrEqual"};
  static const std::set<std::string> kPositions{"ArgMax", "ArgMin", "NonZero", "Shape"};
  const std::string& type = node.type;
  if (!node.domain.empty()) return operand;
  if (kPredicates.contains(type)) return DType::Bool;
  if (kPositions.contains(type)) return DType::Int64;
  if (output == 1 && (type == "TopK" || type == "MaxPool")) return DType::Int64;
  if (type == "Cast") return fromTypeCode(node.attributes.at("to"));
  if (type != "ConstantOfShape") return operand;
  const auto value = node.attributes.find("value");
  return value == node.attributes.end() ? DType::Float : std::get<OnnxTensor>(value->second).dtype;
}

class Walk {
 public:
  explicit Walk(const std::function<void(const OnnxNode&, DType)>& visit) : visit_(visit) {}

  void through(const OnnxGraph& graph) {
    for (const OnnxTensor& x : graph.initializers) values_[x.name] = {x.dtype, false};
    for (const OnnxValueInfo& x : graph.inputs) values_[x.name] = {x.dtype, !x.shape.empty()};
    for (const OnnxNode& node : graph.nodes) through(node);
  }

 private:
  struct Known {
    DType dtype = DType::Float;
    bool isData = false;
  };

  void through(const OnnxNode& node) {
    const OnnxGraph* inner = nullptr;
    for (const auto& entry : node.attributes) {
      const auto* graph = std::get_if<std::shared_ptr<OnnxGraph>>(&entry.second);
      if (graph != nullptr) through(*(inner = graph->get()));
    }
    const size_t typed = node.type == "Where" ? 1 : 0;
    const DType dtype = node.inputs.empty() ? DType::Float : values_[node.inputs[typed]].dtype;
    const bool grows = inner != nullptr || node.type == "Range" || node.type == "Expand" ||
                       node.type == "ConstantOfShape";
    const auto holdsData = [&](const std::string& x) { return values_[x].isData; };
    const bool isData =
        node.type != "Shape" && (grows || std::ranges::any_of(node.inputs, holdsData));
    if (isData) visit_(node, dtype);
    for (size_t i = 0, count = node.outputs.size(); i < count; ++i) {
      values_[node.outputs[i]] = {inner != nullptr
                                      ? inner->outputs[inner->outputs.size() - count + i].dtype
                                      : outputType(node, i, dtype),
                                  isData};
    }
  }

  const std::function<void(const OnnxNode&, DType)>& visit_;
  std::unordered_map<std::string, Known> values_;
};

}  // namespace

void forEachDataNode(const OnnxGraph& graph,
                     const std::function<void(const OnnxNode&, DType)>& visit) {
  Walk(visit).through(graph);
}

}  // namespace oge
