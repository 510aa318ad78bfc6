// An OnnxModel as plain Python data, laid out as python/onnx_grad_ext/_export/model.py describes.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "ir/walk.h"
#include "onnx_grad_ext/version.h"
#include "pipeline/to_onnx.h"
#include "primitives/nodes.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

namespace py = pybind11;

py::dict toPython(const OnnxGraph& graph);

/// A read-only array of bytes that keeps their owner alive.
py::array shareBytes(const std::shared_ptr<const Bytes>& bytes) {
  using Held = std::shared_ptr<const Bytes>;
  if (!bytes || bytes->size == 0) return py::array_t<uint8_t>(0);
  const py::capsule owner(new Held(bytes), [](void* held) { delete static_cast<Held*>(held); });
  py::array_t<uint8_t> array(static_cast<py::ssize_t>(bytes->size),
                             static_cast<const uint8_t*>(bytes->data), owner);
  array.attr("setflags")(false);
  return std::move(array);
}

py::tuple toPython(const OnnxTensor& tensor) {
  return py::make_tuple(tensor.name, onnxTypeCode(tensor.dtype), tensor.sizes,
                        shareBytes(tensor.bytes));
}

py::tuple toPython(const OnnxValueInfo& value) {
  return py::make_tuple(value.name, onnxTypeCode(value.dtype), value.shape);
}

/// The field of AttributeProto, and its value.
struct AttributeField {
  using Field = std::pair<const char*, py::object>;
  Field operator()(int64_t value) const { return {"i", py::cast(value)}; }
  Field operator()(double value) const { return {"f", py::cast(value)}; }
  Field operator()(const std::string& value) const { return {"s", py::cast(value)}; }
  Field operator()(const Ints& value) const { return {"ints", py::cast(value)}; }
  Field operator()(const std::vector<double>& value) const { return {"floats", py::cast(value)}; }
  Field operator()(const std::vector<std::string>& value) const {
    return {"strings", py::cast(value)};
  }
  Field operator()(const OnnxTensor& value) const { return {"t", toPython(value)}; }
  Field operator()(const std::shared_ptr<OnnxGraph>& value) const {
    return {"g", toPython(*value)};
  }
};

py::tuple toPython(const OnnxNode& node) {
  py::list attributes;
  for (const auto& [name, attribute] : node.attributes) {
    const auto [field, value] = std::visit(AttributeField{}, attribute);
    attributes.append(py::make_tuple(name, field, value));
  }
  return py::make_tuple(node.name, node.type, node.domain, node.inputs, node.outputs, attributes);
}

template <class T>
py::list toList(const std::vector<T>& items) {
  py::list list;
  for (const T& item : items) list.append(toPython(item));
  return list;
}

py::dict toPython(const OnnxGraph& graph) {
  py::dict result;
  result["name"] = graph.name;
  result["inputs"] = toList(graph.inputs);
  result["outputs"] = toList(graph.outputs);
  result["initializers"] = toList(graph.initializers);
  result["nodes"] = toList(graph.nodes);
  return result;
}

py::dict lower(const Program& program, int64_t opset, bool portable, bool gpu, Weights weights,
               const Sharing* sharing) {
  const auto [model, state] = toOnnx(program, {opset, portable, gpu}, weights, sharing);
  py::dict result;
  result["opset"] = model.opset;
  result["graph"] = toPython(model.graph);
  result["weights"] = model.weights;
  result["state"] = state;
  result["metadata"] = model.metadata;
  py::list checks;
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::check)
      checks.append(py::make_tuple(node->text("message"), node->origin->location));
  }
  result["checks"] = checks;
  result["warnings"] = model.warnings;
  result["passes"] = model.passes;
  return result;
}

}  // namespace

void bindOnnx(py::module_& module) {
  module.attr("VERSION") = ONNX_GRAD_EXT_VERSION;
  py::enum_<Weights>(module, "Weights")
      .value("STORED", Weights::Stored)
      .value("REPLACEABLE", Weights::Replaceable)
      .value("FED", Weights::Fed);
  py::class_<Sharing>(module, "Sharing").def(py::init<std::string, Writers>());
  module.def("lower", &lower, py::arg("program"), py::arg("opset"), py::arg("portable"),
             py::arg("gpu"), py::arg("weights") = Weights::Stored, py::arg("sharing") = py::none());
  module.def("written_state", &writtenState);
}

}  // namespace oge::python
