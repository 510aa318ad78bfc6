#include "sandbox/sandbox.h"

#include <pybind11/stl.h>
#include <sys/stat.h>

#include <array>

#include "python/bindings.h"
#include "sandbox/hooks.h"

namespace oge::python {
namespace {

namespace py = pybind11;
using sandbox::Run;
using sandbox::Sandbox;

/// Gives `use(run)`. The thread leaves its sandbox meanwhile, since the hooks take the same mutex.
template <class Use>
auto withRun(const Sandbox& own, const Use& use) {
  const std::unique_ptr<Sandbox, void (*)(Sandbox*)> outside(
      sandbox::enter(nullptr), [](Sandbox* before) { sandbox::enter(before); });
  const py::gil_scoped_release released;
  const std::scoped_lock lock(own.run->mutex);
  return use(*own.run);
}

/// A built-in method that takes one argument or none, such as a file's `write`. It is changed where
/// it is defined, which also reaches a bound method that was stored earlier, as csv.writer has one.
struct Diversion {
  PyMethodDef* method = nullptr;
  PyCFunction original = nullptr;
  PyObject* handler = nullptr;
};

std::array<Diversion, 16> diversions;

template <size_t I>
PyObject* diverted(PyObject* self, PyObject* argument) {
  const Diversion& diversion = diversions[I];
  if (sandbox::current() != nullptr) {
    PyObject* result = PyObject_CallFunctionObjArgs(diversion.handler, self, argument, nullptr);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
  }
  return diversion.original(self, argument);
}

/// Until it is called with None, a thread in a sandbox calls the handler first. If that returns
/// NotImplemented, the method itself runs.
void divertMethod(const py::handle& descriptor, py::object handler) {
  static constexpr auto kEntries = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{diverted<I>...};
  }
  (std::make_index_sequence<diversions.size()>());
  expect(Py_IS_TYPE(descriptor.ptr(), &PyMethodDescr_Type), "a built-in method is diverted");
  PyMethodDef* method = reinterpret_cast<PyMethodDescrObject*>(descriptor.ptr())->d_method;
  expect(method->ml_flags == METH_O || method->ml_flags == METH_NOARGS,
         "a diverted method takes at most one argument");
  auto* found = std::ranges::find_if(diversions, [&](const Diversion& each) {
    return each.method == method || each.method == nullptr;
  });
  expect(found != diversions.end(), "few methods are diverted");
  if (found->method == nullptr) *found = {method, method->ml_meth, nullptr};
  method->ml_meth = handler.is_none() ? found->original : kEntries.at(found - diversions.begin());
  Py_XSETREF(found->handler, handler.release().ptr());
}

}  // namespace

void bindSandbox(py::module_& module) {
  py::class_<Sandbox>(module, "Sandbox")
      .def(py::init([](const Sandbox* parent) {
        auto made = std::make_unique<Sandbox>();
        made->run = parent != nullptr ? parent->run : std::make_shared<Run>();
        return made;
      }))
      .def("switch_off", [](Sandbox& self) { self.isOn = false; })
      .def("is_outside",
           [](const Sandbox& self, int descriptor) {
             return withRun(self, [&](Run& run) { return run.isOutside(descriptor); });
           })
      .def("was_open",
           [](const Sandbox& self, const std::string& path) {
             return withRun(self, [&](Run& run) {
               struct stat status {};
               return stat(path.c_str(), &status) == 0 &&
                      run.older.contains({status.st_dev, status.st_ino});
             });
           })
      .def("block",
           [](const Sandbox& self, const std::string& what) {
             withRun(self, [&](Run& run) { run.blocked = run.blocked.value_or(what); });
           })
      .def("take_blocked",
           [](const Sandbox& self) -> std::optional<py::bytes> {
             return withRun(self, [](Run& run) { return std::exchange(run.blocked, {}); });
           })
      .def("note_command",
           [](const Sandbox& self) { withRun(self, [](Run& run) { run.isStale = true; }); })
      .def("has_written",
           [](const Sandbox& self) {
             return withRun(self, [](Run& run) { return !run.overlay.isEmpty(); });
           })
      .def("has_read_back",
           [](const Sandbox& self) {
             return withRun(self, [](Run& run) { return run.overlay.hasReadBack(); });
           })
      .def("has_open_logs",
           [](const Sandbox& self) {
             return withRun(self, [](Run& run) { return !run.openLogs().empty(); });
           })
      .def("hand_over_logs",
           [](const Sandbox& self) { withRun(self, [](Run& run) { run.handOverLogs(); }); });
  module.def(
      "enter_sandbox",
      [](Sandbox* entered) {
        if (entered != nullptr) sandbox::installHooks();
        sandbox::enter(entered);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def("current_sandbox", &sandbox::current, py::return_value_policy::reference);
  module.def("divert_method", &divertMethod);
}

}  // namespace oge::python
