// The parts of the extension module `_C`. Each adds its own functions and classes.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <stdexcept>

#include "frontends/eager/recorder.h"

namespace oge::python {

/// Python's garbage collector must not decide when thread-local state ends, so it is closed by
/// hand.
template <class T>
struct Closable {
  std::shared_ptr<T> object;

  T* operator->() const {
    if (!object) throw std::logic_error("it has been closed");
    return object.get();
  }
};

inline Recorder& recorder() {
  if (Recorder::current() == nullptr) throw std::logic_error("no recording is open on this thread");
  return *Recorder::current();
}

/// Recorder and Program.
void bindRecorder(pybind11::module_& module);
/// Observer, and the comparison of a program with a plain run.
void bindWitness(pybind11::module_& module);
/// The user's other threads: their calls, and their random numbers.
void bindThreads(pybind11::module_& module);
/// The reuse of tensors' memory from run to run.
void bindTensorPool(pybind11::module_& module);
/// lower(program, opset, portable): an OnnxModel as Python data.
void bindOnnx(pybind11::module_& module);
/// StagedFiles, whose errors become OSError.
void bindFiles(pybind11::module_& module);
/// Script calls during a recording, and programs as TorchScript or ATen graphs.
void bindTorchScript(pybind11::module_& module);
/// Python's branches and loops.
void bindBlocks(pybind11::module_& module);
/// vmap's levels.
void bindMaps(pybind11::module_& module);
/// What keeps a run of the model from changing anything outside the process.
void bindSandbox(pybind11::module_& module);
/// The operator table, and users' own operators.
void bindOperators(pybind11::module_& module);

}  // namespace oge::python
