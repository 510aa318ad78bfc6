#include "writer/proto.h"

#include <set>

#include "onnx_grad_ext/version.h"

namespace oge {
namespace {

/// The oldest version of the format that has this opset, so that the most runtimes load the file.
int64_t irVersionFor(int64_t opset) {
  constexpr std::pair<int64_t, int64_t> kFirstOpsetOf[] = {
      {25, 13}, {24, 12}, {23, 11}, {21, 10}, {19, 9}, {15, 8}, {12, 7}, {11, 6}, {10, 5}};
  for (const auto& [first, version] : kFirstOpsetOf) {
    if (opset >= first) return version;
  }
  return 4;
}

int32_t elementType(DType dtype) { return static_cast<int32_t>(onnxTypeCode(dtype)); }

void fillValue(const OnnxValueInfo& value, onnx::ValueInfoProto& proto) {
  proto.set_name(value.name);
  auto& type = *proto.mutable_type()->mutable_tensor_type();
  type.set_elem_type(elementType(value.dtype));
  auto& shape = *type.mutable_shape();
  for (const OnnxSize& size : value.shape) {
    auto& axis = *shape.add_dim();
    if (const auto* fixed = std::get_if<int64_t>(&size)) axis.set_dim_value(*fixed);
    if (const auto* name = std::get_if<std::string>(&size)) axis.set_dim_param(*name);
  }
}

void fillTensor(const OnnxTensor& tensor, onnx::TensorProto& proto, const StoreTensor& store) {
  if (!tensor.name.empty()) proto.set_name(tensor.name);
  proto.set_data_type(elementType(tensor.dtype));
  for (int64_t size : tensor.sizes) proto.add_dims(size);
  store(tensor, proto);
}

using Domains = std::set<std::string>;
void fillGraph(const OnnxGraph& graph, onnx::GraphProto& proto, const StoreTensor& store,
               Domains& domains);

struct FillAttribute {
  onnx::AttributeProto& proto;
  Domains& domains;

  void operator()(int64_t value) const {
    proto.set_type(onnx::AttributeProto::INT);
    proto.set_i(value);
  }
  void operator()(double value) const {
    proto.set_type(onnx::AttributeProto::FLOAT);
    proto.set_f(static_cast<float>(value));
  }
  void operator()(const std::string& value) const {
    proto.set_type(onnx::AttributeProto::STRING);
    proto.set_s(value);
  }
  void operator()(const Ints& values) const {
    proto.set_type(onnx::AttributeProto::INTS);
    for (int64_t value : values) proto.add_ints(value);
  }
  void operator()(const std::vector<double>& values) const {
    proto.set_type(onnx::AttributeProto::FLOATS);
    for (double value : values) proto.add_floats(static_cast<float>(value));
  }
  void operator()(const std::vector<std::string>& values) const {
    proto.set_type(onnx::AttributeProto::STRINGS);
    for (const std::string& value : values) proto.add_strings(value);
  }
  void operator()(const OnnxTensor& value) const {
    proto.set_type(onnx::AttributeProto::TENSOR);
    fillTensor(value, *proto.mutable_t(), storeInline);
  }
  void operator()(const std::shared_ptr<OnnxGraph>& value) const {
    proto.set_type(onnx::AttributeProto::GRAPH);
    fillGraph(*value, *proto.mutable_g(), storeInline, domains);
  }
};

void fillGraph(const OnnxGraph& graph, onnx::GraphProto& proto, const StoreTensor& store,
               Domains& domains) {
  proto.set_name(graph.name.empty() ? "main_graph" : graph.name);
  for (const OnnxValueInfo& value : graph.inputs) fillValue(value, *proto.add_input());
  for (const OnnxValueInfo& value : graph.outputs) fillValue(value, *proto.add_output());
  for (const OnnxTensor& tensor : graph.initializers) {
    fillTensor(tensor, *proto.add_initializer(), store);
  }
  for (const OnnxNode& node : graph.nodes) {
    onnx::NodeProto& added = *proto.add_node();
    if (!node.name.empty()) added.set_name(node.name);
    added.set_op_type(node.type);
    if (!node.domain.empty()) {
      added.set_domain(node.domain);
      domains.insert(node.domain);
    }
    for (const std::string& name : node.inputs) added.add_input(name);
    for (const std::string& name : node.outputs) added.add_output(name);
    for (const auto& [name, value] : node.attributes) {
      onnx::AttributeProto& attribute = *added.add_attribute();
      attribute.set_name(name);
      std::visit(FillAttribute{attribute, domains}, value);
    }
  }
}

}  // namespace

size_t byteCount(const OnnxTensor& tensor) { return tensor.bytes ? tensor.bytes->size : 0; }

void storeInline(const OnnxTensor& tensor, onnx::TensorProto& proto) {
  std::string& data = *proto.mutable_raw_data();
  if (byteCount(tensor) == 0) return;
  data.assign(static_cast<const char*>(tensor.bytes->data), tensor.bytes->size);
}

onnx::ModelProto toProto(const OnnxModel& model, const StoreTensor& store) {
  onnx::ModelProto proto;
  proto.set_ir_version(irVersionFor(model.opset));
  proto.set_producer_name("onnx_grad_ext");
  proto.set_producer_version(ONNX_GRAD_EXT_VERSION);
  proto.add_opset_import()->set_version(model.opset);
  for (const auto& [key, value] : model.metadata) {
    onnx::StringStringEntryProto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  Domains domains;
  fillGraph(model.graph, *proto.mutable_graph(), store, domains);
  for (const std::string& domain : domains) {
    onnx::OperatorSetIdProto& opset = *proto.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(1);
  }
  return proto;
}

}  // namespace oge
