// The parts of the extension module `_C`. Each adds its own functions and classes.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace oge::python {

/// Recorder and Program.
void bindRecorder(pybind11::module_& module);
/// lower(program, opset, portable): an OnnxModel as Python data.
void bindOnnx(pybind11::module_& module);
/// Script calls during a recording, and programs as TorchScript or ATen graphs.
void bindTorchScript(pybind11::module_& module);
/// vmap's levels.
void bindMaps(pybind11::module_& module);
/// The operator table, and users' own operators.
void bindOperators(pybind11::module_& module);

}  // namespace oge::python
