// An export seeds the shared random generators and puts them back, many times. Meanwhile the user's
// other threads go on from the states that those had before, which are swapped in for each draw.
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <pybind11/stl.h>

#include <chrono>
#include <mutex>
#include <thread>

#include "frontends/eager/observer.h"
#include "python/bindings.h"
#include "sandbox/sandbox.h"

namespace oge::python {
namespace {

namespace py = pybind11;

/// Held during each of PyTorch's draws. The wait is limited, since the holder may need the GIL.
class DrawLock {
 public:
  DrawLock() : lock_(mutex(), std::chrono::seconds(2)) {}
  bool isHeld() const { return lock_.owns_lock(); }

 private:
  static std::recursive_timed_mutex& mutex() {
    static std::recursive_timed_mutex one;
    return one;
  }

  std::unique_lock<std::recursive_timed_mutex> lock_;
};

/// The other threads' states of PyTorch's generators. They are guarded by the DrawLock.
struct TorchStates {
  std::thread::id exporter;
  std::vector<std::pair<at::Generator, at::Tensor>> theirs;
  bool areSwapped = false, haveMoved = false;

  static TorchStates& get() {
    static auto* const one = new TorchStates;  // A daemon thread may draw while the process ends.
    return *one;
  }

  void swap() {
    const at::DisableRecordFunctionGuard unobserved;
    for (auto& [generator, state] : theirs) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(std::exchange(state, generator.get_state()));
    }
    areSwapped = !areSwapped;
    haveMoved = true;
  }
};

/// The model's own threads are in its sandbox, and the autograd engine's inherit its callbacks.
bool isOtherThread(std::thread::id exporter) {
  return std::this_thread::get_id() != exporter && sandbox::current() == nullptr &&
         !at::hasThreadLocalCallbacks();
}

class OpenDraw : public at::ObserverContext {
 public:
  OpenDraw() {
    TorchStates& states = TorchStates::get();
    swaps_ = lock_->isHeld() && !states.areSwapped && isOtherThread(states.exporter);
    if (swaps_) states.swap();
  }

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& function) {
    const auto name = function.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    return op && drawsItself(*op) ? std::make_unique<OpenDraw>() : nullptr;
  }

  static void end(const at::RecordFunction&, at::ObserverContext* context) {
    auto* draw = static_cast<OpenDraw*>(context);
    if (draw == nullptr) return;
    if (draw->swaps_) TorchStates::get().swap();
    draw->lock_.reset();
  }

 private:
  std::optional<DrawLock> lock_{std::in_place};
  bool swaps_;
};

/// Gives all other threads this profile function, or takes it off.
void shareProfile(const py::object& profile) {
#if PY_VERSION_HEX < 0x030c0000
  // Later releases have threading.setprofile_all_threads.
  const Py_tracefunc forward = [](PyObject* target, PyFrameObject* frame, int event,
                                  PyObject* arg) {
    if (event < PyTrace_C_CALL || event > PyTrace_C_RETURN) return 0;
    const char* name = event == PyTrace_C_CALL     ? "c_call"
                       : event == PyTrace_C_RETURN ? "c_return"
                                                   : "c_exception";
    Py_INCREF(target);
    Py_XDECREF(PyObject_CallFunction(target, "OsO", frame, name, arg));
    Py_DECREF(target);
    PyErr_Clear();
    return 0;
  };
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) {
    if (thread == PyThreadState_Get()) continue;
    if (profile.is_none() && thread->c_profilefunc == forward) {
      _PyEval_SetProfile(thread, nullptr, nullptr);
    } else if (!profile.is_none() && thread->c_profilefunc == nullptr) {
      _PyEval_SetProfile(thread, forward, profile.ptr());
    }
  }
#else
  const py::object own = py::module_::import("sys").attr("getprofile")();
  py::module_::import("threading").attr("setprofile_all_threads")(profile);
  py::module_::import("sys").attr("setprofile")(own);
#endif
}

class OtherThreads : public std::enable_shared_from_this<OtherThreads> {
 public:
  /// `python` is the generator behind `random.random`. `listener` gets their compiled calls.
  OtherThreads(py::object python, py::object listener)
      : python_(std::move(python)), listener_(std::move(listener)) {}

  void open(const std::vector<at::Generator>& generators) {
    theirs_ = base_.attr("getstate")(python_);
    shareProfile(py::cpp_function(
        [self = shared_from_this()](py::handle frame, const std::string& event, py::handle arg) {
          if (event.starts_with("c_")) self->hear(frame, event, arg);
        }));
    const py::gil_scoped_release unlocked;
    const DrawLock lock;
    TorchStates& states = TorchStates::get() = {.exporter = exporter_};
    for (const at::Generator& each : generators) states.theirs.emplace_back(each, each.get_state());
    callback_ = at::addGlobalCallback(at::RecordFunctionCallback(OpenDraw::begin, OpenDraw::end)
                                          .scopes({at::RecordScope::FUNCTION}));
  }

  /// A generator that they have drawn from keeps their state.
  void close() {
    shareProfile(py::none());
    if (hasMoved_ && !isSwapped_) swapPython();
    isClosed_ = true;
    const py::gil_scoped_release unlocked;
    const DrawLock lock;
    at::removeCallback(callback_);
    TorchStates& states = TorchStates::get();
    if (states.haveMoved && !states.areSwapped) states.swap();
    states = {};
  }

 private:
  /// No bytecode runs between a swap and the draw, so no other thread does.
  void hear(py::handle frame, const std::string& event, py::handle function) {
    if (event != "c_call" && isSwapped_) swapPython();
    listener_(frame, event, function);
    const bool draws =
        PyCFunction_Check(function.ptr()) && PyCFunction_GetSelf(function.ptr()) == python_.ptr();
    if (event == "c_call" && draws && !isSwapped_ && isOtherThread(exporter_)) swapPython();
  }

  void swapPython() {
    if (isClosed_) return;
    base_.attr("setstate")(python_, std::exchange(theirs_, base_.attr("getstate")(python_)));
    isSwapped_ = !isSwapped_;
    hasMoved_ = true;
  }

  /// The compiled class, whose methods keep the GIL.
  py::object base_ = py::module_::import("_random").attr("Random");
  py::object python_, listener_, theirs_;
  std::thread::id exporter_ = std::this_thread::get_id();
  at::CallbackHandle callback_ = 0;
  bool isSwapped_ = false, hasMoved_ = false, isClosed_ = false;
};

}  // namespace

void bindThreads(py::module_& module) {
  py::class_<OtherThreads, std::shared_ptr<OtherThreads>>(module, "OtherThreads")
      .def(py::init<py::object, py::object>())
      .def("open", &OtherThreads::open)
      .def("close", &OtherThreads::close);
  module.def("between_draws", [](const py::function& function) {
    std::optional<DrawLock> lock;
    {
      const py::gil_scoped_release unlocked;
      lock.emplace();
    }
    return function();
  });
}

}  // namespace oge::python
