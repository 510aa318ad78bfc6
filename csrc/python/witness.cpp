#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <string_view>
#include <unordered_set>

#include "backends/aten/evaluate.h"
#include "frontends/eager/observer.h"
#include "frontends/eager/samples.h"
#include "frontends/eager/vector_signs.h"
#include "ir/walk.h"
#include "pipeline/pipeline.h"
#include "pipeline/self_check.h"
#include "primitives/nodes.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;

/// Wrapped, or pybind11 would make a list of it.
struct Draws {
  std::vector<Draw> all;
};

/// Calls `meet` with each frame on the stack whose code has not been there before.
class FrameWalk {
 public:
  explicit FrameWalk(py::function meet) : meet_(std::move(meet)) {}

  void operator()() {
    const py::gil_scoped_acquire gil;
    const auto own = [](auto* object) {
      return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
    };
    py::object frame = own(PyThreadState_GetFrame(PyThreadState_Get()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      if (seen_.insert(own(PyFrame_GetCode(raw)).ptr()).second) meet_(frame);
      frame = own(PyFrame_GetBack(raw));
    }
  }

 private:
  py::function meet_;
  std::unordered_set<PyObject*> seen_;
};

/// PyTorch prints what an observer throws. An interrupt is passed on, to be raised after the call.
template <class... Arguments>
std::function<void(Arguments...)> contained(std::function<void(Arguments...)> function) {
  return [function = std::move(function)](Arguments... arguments) {
    try {
      function(arguments...);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire gil;
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    }
  };
}

/// For each node, a hash of what it does and the line that it comes from.
std::vector<std::pair<size_t, std::string>> outline(const Program& program) {
  std::vector<std::pair<size_t, std::string>> lines;
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::input || node->origin->location.empty()) continue;
    std::string_view content = node->op->name;
    const auto bytes = node->op == &prim::constant ? bytesOf(*node) : nullptr;
    if (bytes) content = {static_cast<const char*>(bytes->data), bytes->size};
    size_t hash = std::hash<std::string_view>()(content);
    for (const Expr x : node->inputs)
      hash = 31 * hash + std::hash<double>()(x.number().value_or(0));
    // A scalar is shared by all its users, and so has only the line of the first.
    if (!bytes || node->result().rank() > 0) lines.emplace_back(hash, node->origin->location);
  }
  return lines;
}

/// An operator from outside PyTorch may not test its indices, and write out of bounds. A CUDA
/// kernel tests them, but then no later call of the process works. So the graph, whose checks run
/// on the CPU, shows first whether these inputs are safe.
bool isUnsafe(const Program& program, const Tensors& inputs) {
  const auto isForeignCheck = [](const Node* node) {
    const std::string& op = node->origin->op;
    return node->op == &prim::check && op.find("::") != std::string::npos &&
           !op.starts_with("aten::") && !op.starts_with("prim::");
  };
  const bool isOnHost = std::ranges::all_of(inputs, &at::Tensor::is_cpu);
  if (isOnHost && std::ranges::none_of(reachableNodes(program.outputs), isForeignCheck))
    return false;
  Tensors copies;
  for (const at::Tensor& input : inputs) copies.push_back(input.cpu());
  try {
    evaluate(program, copies);
    return false;
  } catch (const onnx_grad_ext::ExportError&) {
    return true;
  }
}

}  // namespace

void bindWitness(py::module_& module) {
  module.attr("FIRST_FREE_SEED") = kFirstFreeSeed;
  module.attr("FREE_SEEDS") = kFreeSeeds;
  module.attr("SIGN_PATTERNS") = kSignPatterns;
  py::class_<Draws>(module, "Draws");  // NOLINT(bugprone-unused-raii)
  using OpenObserver = Closable<Observer>;
  py::class_<OpenObserver>(module, "Observer")
      .def(py::init([](bool applyRules, const py::function& meet,
                       const std::function<void(const at::Tensor&)>& log) {
        OpenObserver made{std::make_shared<Observer>(applyRules)};
        made->beforeEach = contained(std::function<void()>(FrameWalk(meet)));
        if (log) made->afterEach = contained(log);
        return made;
      }))
      .def("call_count", [](OpenObserver& self) { return self->callCount(); })
      .def("limit_calls", [](OpenObserver& self, size_t most) { self->mostCalls = most; })
      .def("spoil_failures", [](OpenObserver& self) { self->spoilsFailures = true; })
      .def("negate_vectors", [](OpenObserver& self, int pattern) { self->signPattern = pattern; })
      .def("after_aligning",
           [](OpenObserver& self, const std::function<void(const std::string&)>& note) {
             self->afterAligning = contained(note);
           })
      .def("has_seen_vectors", [](OpenObserver& self) { return self->hasSeenVectors; })
      .def("draws", [](OpenObserver& self) { return Draws{self->draws()}; })
      .def("close", [](OpenObserver& self) { self.object.reset(); });

  module.def("example_inputs", [] { return recorder().exampleInputs(); });
  module.def("is_unsafe", &isUnsafe);
  module.def("outline", &outline);
  module.def("line_of_output", [](const Program& program, size_t output) {
    return program.outputs.at(output).node().origin->location;
  });
  // (the output, how it differs); each output's error if none does; None if a run-time check fails.
  module.def("find_mismatch",
             [](const Program& optimised, const Tensors& inputs, const Tensors& expected,
                const Draws* draws, bool atExample) -> py::object {
               const Program program = draws != nullptr && recorder().samples().any()
                                           ? optimise(recorder().pinned(draws->all, atExample))
                                           : optimised;
               try {
                 std::map<size_t, double> errors;
                 const auto mismatch = findMismatch(program, inputs, expected, &errors);
                 if (mismatch) return py::make_tuple(mismatch->output, mismatch->extent);
                 return py::cast(errors);
               } catch (const FailedCheck&) {
                 if (atExample) throw;
                 return py::none();
               }
             });
}

}  // namespace oge::python
