#include <torch/csrc/Exceptions.h>

#include "onnx_grad_ext/error.h"
#include "python/bindings.h"

PYBIND11_MODULE(_C, module) {
  namespace py = pybind11;
  const auto& error =
      py::register_exception<onnx_grad_ext::ExportError>(module, "ExportError", PyExc_RuntimeError);
  error.attr("__module__") = "onnx_grad_ext";
  error.attr("__doc__") =
      "The model cannot be exported. The message names the operator and your line, and gives "
      "advice.";

  oge::python::bindRecorder(module);
  oge::python::bindWitness(module);
  oge::python::bindThreads(module);
  oge::python::bindTensorPool(module);
  oge::python::bindOnnx(module);
  oge::python::bindFiles(module);
  oge::python::bindTorchScript(module);
  oge::python::bindBlocks(module);
  oge::python::bindMaps(module);
  oge::python::bindSandbox(module);
  oge::python::bindOperators(module);
}
