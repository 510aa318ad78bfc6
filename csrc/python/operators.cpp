// The functions that users register stay in Python, in _record/operators.py, and are called there
// by name: a Python object in a C++ registry would outlive the interpreter.
#include "onnx_grad_ext/operators.h"

#include <pybind11/stl.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "frontends/eager/foreign_call.h"
#include "ops/table.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

namespace py = pybind11;

py::list argumentList(const Arguments& arguments) {
  py::list list;
  for (const c10::IValue& value : arguments) list.append(torch::jit::toPyObject(value));
  return list;
}

Tensors tensorsIn(const py::object& sequence) {
  Tensors tensors;
  for (const py::handle item : sequence) {
    tensors.push_back(item.is_none() ? at::Tensor() : item.cast<at::Tensor>());
  }
  return tensors;
}

void setDecomposition(const std::string& name, bool present) {
  if (!present) return onnx_grad_ext::registerDecomposition(name, nullptr);
  onnx_grad_ext::registerDecomposition(name, [name](const Arguments& arguments) {
    const py::gil_scoped_acquire gil;
    const py::object call =
        py::module_::import("onnx_grad_ext._record.operators").attr("decompose");
    return tensorsIn(call(name, argumentList(arguments)));
  });
}

void setGradient(const std::string& name, bool present) {
  if (!present) return onnx_grad_ext::registerGradient(name, nullptr);
  onnx_grad_ext::registerGradient(
      name, [name](const Tensors& gradients, const Tensors& results, const Arguments& arguments) {
        const py::gil_scoped_acquire gil;
        const py::object call =
            py::module_::import("onnx_grad_ext._record.operators").attr("differentiate");
        return tensorsIn(call(name, gradients, results, argumentList(arguments)));
      });
}

std::optional<std::string> translate(const c10::OperatorHandle& op, const Arguments& arguments,
                                     const std::vector<Ints>& dynamic, int64_t opset) {
  const py::gil_scoped_acquire gil;
  const py::object call = py::module_::import("onnx_grad_ext._export.symbolics").attr("translate");
  try {
    return call(c10::toString(op.operator_name()), argumentList(arguments), dynamic, opset)
        .cast<std::optional<std::string>>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse("its symbolic function cannot be used: " + py::str(error.value()).cast<std::string>(),
           "Write it in other operators with onnx_grad_ext.register_decomposition.");
  }
}

}  // namespace

void bindOperators(py::module_& module) {
  module.def("operator_names", [] {
    std::vector<std::string> names;
    for (const auto& entry : operators().rules()) names.push_back(entry.first);
    return names;
  });
  module.def("complex_operator_names", [] {
    std::vector<std::string> names;
    for (const auto& entry : operators().complexRules()) names.push_back(entry.first);
    return names;
  });
  module.def("operator_refusals", [] { return operators().refusals(); });
  module.def("set_decomposition", &setDecomposition);
  module.def("set_gradient", &setGradient);
  module.def("set_translated", [](std::set<std::string> names) {
    return std::exchange(translatedOperators(), std::move(names));
  });
  module.def("is_translated",
             [](const std::string& name) { return translatedOperators().contains(name); });
  setTranslator(translate);
}

}  // namespace oge::python
