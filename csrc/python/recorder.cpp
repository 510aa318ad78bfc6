#include "frontends/eager/recorder.h"

#include <ATen/ExpandUtils.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/api/module.h>

#include "frontends/eager/bindings.h"
#include "frontends/eager/blocks.h"
#include "frontends/eager/calls.h"
#include "frontends/eager/engine.h"
#include "frontends/eager/ranges.h"
#include "frontends/eager/samples.h"
#include "frontends/torchscript/script_call.h"
#include "ops/table.h"
#include "pipeline/pipeline.h"
#include "pipeline/state.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;
using OptionalTensors = std::vector<std::optional<at::Tensor>>;
using Names = std::map<int64_t, std::string>;

/// Calls of torch.utils.checkpoint: how many are open, and how many outermost ones there have been.
thread_local int64_t openCheckpoints = 0, checkpoints = 0;

std::vector<Axis> axesOf(const at::Tensor& x, const Names& dynamic) {
  std::vector<Axis> axes;
  for (const int64_t size : x.sizes()) axes.push_back({size, "", {}});
  for (const auto& [axis, name] : dynamic) axes.at(axis).name = name;
  return axes;
}

Tensors toTensors(const OptionalTensors& optional) {
  Tensors tensors;
  for (const auto& tensor : optional) tensors.push_back(tensor.value_or(at::Tensor()));
  return tensors;
}

/// A Python int, or with it a scalar tensor that stands for the size.
py::object sizeObject(Expr size, int64_t example) {
  if (size.integer()) return py::int_(example);
  const Recorder::Pause pause(recorder());
  const at::Tensor number = at::scalar_tensor(example, at::kLong);
  recorder().bind(number, size);
  return py::make_tuple(number, example);
}

void bindProgram(py::module_& module) {
  py::class_<Program>(module, "Program")
      .def("__str__", [](const Program& program) { return toString(program); })
      .def("drop_unused_inputs",
           [](Program& program, const std::set<std::string>& names) {
             const auto used = schedule(program.outputs, Builder::current().root());
             std::erase_if(program.inputs, [&](Expr x) {
               return names.contains(x.node().text("name")) &&
                      std::find(used.begin(), used.end(), &x.node()) == used.end();
             });
           })
      .def_property_readonly("weight_names", [](const Program& program) {
        std::vector<std::string> names;
        for (const Node* node : schedule(program.outputs, Builder::current().root())) {
          if (node->op == &prim::weight) names.push_back(node->text("name"));
        }
        return names;
      });
  module.def("finish", [](const Tensors& outputs, const std::vector<std::string>& names) {
    return recorder().finish(outputs, names);
  });
  module.def(
      "optimise",
      [](const Program& program, bool forLibtorch) {
        return optimise(program, forLibtorch ? Runner::Libtorch : Runner::Any);
      },
      py::arg("program"), py::arg("for_libtorch") = false);
  module.def("live_state", &liveState);
  module.def("earlier_gradients", &earlierGradients);
}

void bindSession(py::module_& module) {
  using OpenJournal = Closable<Journal>;
  py::class_<OpenJournal>(module, "Journal")
      .def(py::init([] { return OpenJournal{std::make_shared<Journal>()}; }))
      .def("watch", [](OpenJournal& self, const at::Tensor& x) { self->watch(x); })
      .def("save_attributes",
           [](OpenJournal& self, const torch::jit::Module& script) {
             saveAttributes(script._ivalue(), self->log());
           })
      .def("add", [](OpenJournal& self, const py::function& step) { self->log().add(step); })
      .def("was_written",
           [](OpenJournal& self, const at::Tensor& x) { return self->wasWritten(x); })
      .def("was_made", [](OpenJournal& self, const at::Tensor& x) { return self->wasMade(x); })
      .def("roll_back", [](OpenJournal& self) { self->rollBack(); })
      .def("close", [](OpenJournal& self) { self.object.reset(); });
  py::class_<Closable<Recorder>>(module, "Recorder")
      .def(py::init([](const OpenJournal& journal,
                       std::function<std::pair<std::string, std::string>()> locate) {
        Closable<Recorder> made{std::make_shared<Recorder>(journal.object)};
        openCheckpoints = 0;
        made->locate = [locate = std::move(locate)] {
          auto [location, scope] = locate();
          return Origin{"", std::move(location), std::move(scope), false,
                        openCheckpoints > 0 ? checkpoints : 0};
        };
        return made;
      }))
      .def("close", [](Closable<Recorder>& self) { self.object.reset(); });

  module.def("listening", [] { return Recorder::listening() != nullptr; });
  module.def("start", [] { recorder().start(); });
  module.def("stop", [] { recorder().stop(); });
  module.def("roll_back", [] { recorder().rollBack(); });
  module.def("watch", [](const at::Tensor& x) {
    recorder().journal().watch(x);
    if (Savepoint* savepoint = recorder().bindings().savepoint) savepoint->watch(x);
  });
  module.def("enter_checkpoint", [] { checkpoints += openCheckpoints++ == 0 ? 1 : 0; });
  // After an error, a generator may get here only in a later recording.
  module.def("leave_checkpoint", [] { openCheckpoints -= openCheckpoints > 0 ? 1 : 0; });
  module.def("raise_failure", [] { recorder().raiseFailure(); });
  module.def("add_input", [](const at::Tensor& x, const std::string& name, const Names& dynamic) {
    recorder().addInput(x, name, axesOf(x, dynamic), InputList::OnClash::Rename);
  });
  module.def("add_state", [](const at::Tensor& x, const std::string& name, const Names& dynamic) {
    recorder().addState(x, name, axesOf(x, dynamic), /*staysAsItIs=*/true);
  });
  module.def("add_weight",
             [](const at::Tensor& x, const std::string& name) { recorder().addWeight(x, name); });
}

void bindValues(py::module_& module) {
  module.attr("WITH_DATA") = static_cast<int>(kWithData);
  module.attr("WITH_SIZES") = static_cast<int>(kWithSizes);
  module.attr("WITH_WEIGHTS") = static_cast<int>(kWithWeights);
  module.attr("AT_RANDOM") = static_cast<int>(kAtRandom);
  module.def("varies", [](const at::Tensor& x) -> int {
    if (recorder().bindings().find(x) == nullptr && storageOf(x) == nullptr) return 0;
    return recorder().valueOf(x).value()->varies;
  });
  module.def("is_written", [](const at::Tensor& x) {
    const Variable* variable = recorder().bindings().find(x);
    return variable != nullptr && variable->root->state.version != 0;
  });
  module.def("sizes", [](const at::Tensor& x) {
    py::list sizes;
    const bool known = recorder().bindings().find(x) != nullptr || storageOf(x) != nullptr;
    const Shape shape = known ? recorder().valueOf(x).shape() : toShape(x.sizes().vec());
    expect(static_cast<int64_t>(shape.size()) == x.dim(), "a tensor's rank changes only by a call");
    for (size_t i = 0; i < shape.size(); ++i) sizes.append(sizeObject(shape[i], x.sizes()[i]));
    return sizes;
  });
  module.def("broadcast_sizes", [](const Tensors& tensors) {
    Shape shape;
    std::vector<int64_t> example;
    for (const at::Tensor& x : tensors) {
      example = at::infer_size(example, x.sizes());
      shape = broadcastShapes(shape, recorder().valueOf(x).shape());
    }
    py::list sizes;
    for (size_t i = 0; i < shape.size(); ++i) sizes.append(sizeObject(shape[i], example[i]));
    return sizes;
  });
  module.def("has_fixed_sizes", [](const at::Tensor& x) {
    Variable* variable = recorder().bindings().find(x);
    if (variable == nullptr && storageOf(x) == nullptr) return true;
    if (variable == nullptr) variable = recorder().variableOf(x);
    return staticSizes(variable->state.value.shape()).has_value();
  });
  module.def("mark_as_number",
             [](const at::Tensor& x) { x.unsafeGetTensorImpl()->set_wrapped_number(true); });
  module.def("set_in_builtin_type",
             [](const py::type& type, const py::str& name, const py::object& value) {
               auto* builtin = reinterpret_cast<PyTypeObject*>(type.ptr());
               py::handle(builtin->tp_dict)[name] = value;
               PyType_Modified(builtin);
             });
  module.def("fix_rank", [](const at::Tensor& x) {
    if (recorder().bindings().find(x) != nullptr) recorder().variableOf(x);
  });
  module.def("follow", [](const at::Tensor& x) { recorder().variableOf(x); });
  module.def("note_write", [](const at::Tensor& x) { recorder().bindings().noteWrite(x); });
  module.def("last_write", [](const at::Tensor& x) { return recorder().bindings().lastWrite(x); });
  module.def("bind_detached", [](const at::Tensor& alias, const at::Tensor& x) {
    recorder().bind(alias, recorder().functionaliser().detach(recorder().variableOf(x)));
  });
  module.def("set_data", [](const at::Tensor& x, const at::Tensor& data) {
    // The tensor keeps its place in autograd, and shares the memory of `data` from here on.
    const Variable::State old = recorder().variableOf(x)->state;
    Variable* variable = recorder().functionaliser().detach(recorder().variableOf(data));
    if (old.edge && old.edge.shape() == variable->state.value.shape() &&
        old.edge.dtype() == variable->state.value.dtype()) {
      variable->state.value = tap(variable->state.value, old.edge);
      variable->state.edge = old.edge;
      variable->state.isLeaf = old.isLeaf;
    }
    const Recorder::Pause pause(recorder());
    x.set_data(data);
    recorder().bind(x, variable);
    recorder().bindings().noteWrite(x);
  });
  module.def("refusal",
             [](const std::string& op, const std::string& problem, const std::string& advice) {
               const Refusal refusal(recorder().originOf(op), problem, advice);
               recorder().fail(refusal);
               return std::string(refusal.what());
             });
  module.def("poison", [](const at::Tensor& x, const std::string& op, const std::string& problem,
                          const std::string& advice) {
    const Refusal refusal(recorder().originOf(op), problem, advice);
    recorder().bind(
        x, recorder().functionaliser().create(poison(refusal, {unknownTypeOf(x)}).front()));
  });
}

void bindNumbers(py::module_& module) {
  module.def("mark_for", &markFor);
  module.def("rehearse", [](const Tensors& numbers, const py::function& call) {
    Places places = rehearse(numbers, call);
    auto found = std::pair(places.arrived, places.read);
    recorder().announce(std::move(places));
    return found;
  });
  module.def("withdraw", [] { return recorder().announce(std::nullopt); });
  module.def("assume", [](const at::Tensor& x, std::variant<bool, int64_t> expected,
                          const std::string& reason, bool narrows) {
    const OriginScope origin(recorder().originOf(""));
    const Expr value = reshape(stopGradient(recorder().valueOf(x)), {});
    const bool* truth = std::get_if<bool>(&expected);
    const Expr holds = truth == nullptr ? eq(value, std::get<int64_t>(expected))
                       : *truth         ? cast(value, DType::Bool)
                                        : ~cast(value, DType::Bool);
    recorder().assumptions().add(holds, reason, narrows);
  });
  module.def("assumptions", [] {
    py::list found;
    for (const auto& [holds, text, origin, narrows] : recorder().assumptions().all()) {
      const bool fixes = (holds.value()->varies & kWithData) == 0 && holds.is(prim::equal);
      if (narrows) {
        found.append(py::make_tuple(text, origin.location, fixes, axesBehind(holds)));
      }
    }
    return found;
  });
  module.def("axes_behind", [](const at::Tensor& x) {
    return axesBehind(reshape(stopGradient(recorder().valueOf(x)), {}));
  });
  py::class_<Ranges>(module, "Ranges")
      .def(py::init())
      .def("bound", [](Ranges& self, const at::Tensor& x, int64_t axis, double low,
                       double high) { self.bound(recorder().valueOf(x).size(axis), low, high); })
      .def("derive",
           [](Ranges& self, const at::Tensor& x, int64_t axis,
              const std::optional<std::pair<at::Tensor, int64_t>>& root, int64_t factor,
              int64_t offset) {
             self.derive(recorder().valueOf(x).size(axis),
                         root ? recorder().valueOf(root->first).size(root->second) : Expr(), factor,
                         offset);
           })
      .def("truth_of",
           [](const Ranges& self, const at::Tensor& x) {
             const Expr value = reshape(stopGradient(recorder().valueOf(x)), {});
             return self.truthOf(cast(value, DType::Bool));
           })
      .def("settle", [](const Ranges& self, const at::Tensor& x) {
        const OriginScope origin(recorder().originOf(""));
        const Expr value = reshape(stopGradient(recorder().valueOf(x)), {});
        return self.settle(cast(value, DType::Bool), recorder().assumptions());
      });
  module.def("bind_draw",
             [](const at::Tensor& x, const OptionalTensors& sizes, bool normal, bool repeatable) {
               const OriginScope origin(recorder().originOf("a random number"));
               Shape shape = toShape(x.sizes().vec());
               for (size_t i = 0; i < sizes.size(); ++i) {
                 if (sizes[i]) shape.at(i) = recorder().valueOf(*sizes[i]).asWeak();
               }
               const Expr sample = (normal ? randomNormal : randomUniform)(shape, DType::Double);
               recorder().bind(x, sample);
               if (repeatable) recorder().samples().noteOutside(sample, x);
             });
  module.def("bind_gamma_draw",
             [](const at::Tensor& x, const at::Tensor& alpha, bool normalised, bool repeatable) {
               const OriginScope origin(recorder().originOf("a random number"));
               Call call;
               call.name = normalised ? "aten::_sample_dirichlet" : "aten::_standard_gamma";
               call.arguments.emplace_back("self", Argument()).second.value =
                   stopGradient(recorder().valueOf(alpha));
               const Expr sample = applyRule(call).front();
               recorder().bind(x, sample);
               if (repeatable) recorder().samples().noteOutside(sample, x);
             });
}

void bindAutograd(py::module_& module) {
  module.def("record_engine", [](const Tensors& outputs, const OptionalTensors& seeds,
                                 const Tensors& inputs, bool createGraph, bool accumulate,
                                 const std::function<OptionalTensors()>& run) {
    const EngineResult result =
        recordEngine(recorder(), {outputs, toTensors(seeds), inputs, createGraph, accumulate},
                     [&] { return toTensors(run()); });
    return std::pair(result.gradients, result.presences);
  });
}

}  // namespace

void bindRecorder(py::module_& module) {
  bindProgram(module);
  bindSession(module);
  bindValues(module);
  bindNumbers(module);
  bindAutograd(module);
}

}  // namespace oge::python
