#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "files/staged_files.h"
#include "python/bindings.h"

namespace oge::python {

void bindFiles(pybind11::module_& module) {
  namespace py = pybind11;
  using Path = std::filesystem::path;
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets this signature.
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const FileError& error) {
      // OSError becomes the subclass for this number, such as PermissionError.
      const auto message = py::reinterpret_steal<py::str>(PyUnicode_DecodeFSDefault(error.what()));
      const int number = error.code.default_error_condition().value();
      PyErr_SetObject(PyExc_OSError, py::make_tuple(number, message).ptr());
    }
  });
  py::class_<Closable<NewFolders>>(module, "NewFolders")
      .def(py::init([](const Path& folder) {
        return Closable<NewFolders>{std::make_shared<NewFolders>(folder)};
      }))
      .def("close", [](Closable<NewFolders>& self) { self.object.reset(); });
  using Open = Closable<StagedFiles>;
  py::class_<Open>(module, "StagedFiles")
      .def(py::init([](const std::vector<Path>& destinations) {
        return Open{std::make_shared<StagedFiles>(destinations)};
      }))
      .def("path_of", [](Open& self, size_t destination) { return self->pathOf(destination); })
      .def("can_have_data", [](Open& self) { return self->canHaveData(); })
      .def("add_data", [](Open& self, const Path& stem) { return self->addData(stem); })
      // Writing to a pipe waits for its reader, which may be another thread.
      .def(
          "commit", [](Open& self) { self->commit(); }, py::call_guard<py::gil_scoped_release>())
      .def("close", [](Open& self) { self.object.reset(); });
}

}  // namespace oge::python
