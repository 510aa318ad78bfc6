#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>

#include "backends/aten/plan.h"
#include "backends/aten/script_module.h"
#include "frontends/torchscript/import.h"
#include "frontends/torchscript/script_call.h"
#include "onnx_grad_ext/onnx_grad_ext.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

namespace py = pybind11;
namespace jit = torch::jit;

bool isNumberTensor(py::handle object) {
  return THPVariable_Check(object.ptr()) &&
         THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl()->is_wrapped_number();
}

bool holdsNumberTensors(py::handle object) {
  if (!PyTuple_Check(object.ptr()) && !PyList_Check(object.ptr())) return isNumberTensor(object);
  return std::any_of(object.begin(), object.end(), holdsNumberTensors);
}

/// As PyTorch converts an argument, but a tensor that stands for a number stays a tensor.
c10::IValue toArgument(py::handle object, const c10::TypePtr& declared) {
  if (!holdsNumberTensors(object)) return jit::toIValue(object, declared);
  if (isNumberTensor(object)) return THPVariable_Unpack(object.ptr());
  const c10::TypePtr type =
      declared->kind() == c10::TypeKind::OptionalType ? declared->containedType(0) : declared;
  const bool isTuple = type->kind() == c10::TypeKind::TupleType;
  c10::impl::GenericList items(c10::AnyType::get());
  for (const py::handle item : object)
    items.push_back(toArgument(item, type->containedType(isTuple ? items.size() : 0)));
  return isTuple ? c10::IValue(c10::ivalue::Tuple::createNamed(items.vec(), type))
                 : c10::IValue(items);
}

jit::Function& functionOf(const py::object& callee) {
  if (py::isinstance<jit::Method>(callee)) return callee.cast<jit::Method&>().function();
  return *callee.cast<jit::StrongFunctionPtr&>().function_;
}

py::tuple call(const py::object& callee, const py::tuple& args, const py::dict& kwargs) {
  jit::Function& function = functionOf(callee);
  std::vector<c10::IValue> arguments;
  if (py::isinstance<jit::Method>(callee))
    arguments.emplace_back(callee.cast<jit::Method&>().owner()._ivalue());
  const std::vector<c10::Argument>& formals = function.getSchema().arguments();
  size_t used = 0;
  for (size_t i = arguments.size(), place = 0; i < formals.size(); ++i, ++place) {
    const c10::Argument& formal = formals[i];
    const char* name = formal.name().c_str();
    if (place < args.size() || kwargs.contains(name)) {
      ++used;
      arguments.push_back(toArgument(
          place < args.size() ? py::object(args[place]) : py::object(kwargs[name]), formal.type()));
    } else if (const auto& fallback = formal.default_value()) {
      arguments.push_back(*fallback);
    }
  }
  if (arguments.size() != formals.size() || used != args.size() + kwargs.size()) {
    throw py::type_error(c10::str("the arguments do not fit ", function.getSchema()));
  }
  ScriptResult result;
  {
    const py::gil_scoped_release released;  // The autograd engine insists.
    result = callScript(*Recorder::current(), function, arguments);
  }
  return py::make_tuple(jit::toPyObject(result.value), result.numbers);
}

/// jit::tryToInferType would do, but calls a function that libtorch_python does not export.
c10::IValue toConstant(py::handle value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  throw py::type_error("TorchScript cannot hold the constant " + std::string(py::repr(value)));
}

/// From (kind, constant, items, keys).
Nesting toNesting(const py::tuple& given) {
  Nesting nesting{given[0].cast<Nesting::Kind>(), toConstant(given[1])};
  for (const py::handle item : given[2]) nesting.items.push_back(toNesting(item.cast<py::tuple>()));
  for (const py::handle key : given[3]) nesting.keys.push_back(toConstant(key));
  return nesting;
}

/// (parameters, instructions, results). An instruction is (kind, inputs, outputs, detail).
py::tuple toPython(const Routine& routine) {
  py::list instructions;
  for (const Instruction& each : routine.instructions) {
    py::object detail = jit::toPyObject(each.literal);
    if (each.op)
      detail = py::make_tuple(each.op->schema().name(), each.op->schema().overload_name());
    if (!each.routines.empty()) {
      py::list routines;
      for (const Routine& inner : each.routines) routines.append(toPython(inner));
      detail = routines;
    }
    instructions.append(py::make_tuple(each.kind, each.inputs, each.outputs, detail,
                                       py::make_tuple(each.origin->op, each.origin->location)));
  }
  return py::make_tuple(routine.parameters, instructions, routine.results);
}

}  // namespace

void bindTorchScript(py::module_& module) {
  module.def("call_script", &call);
  // Its tensors and numbers, less the parameters. A tensor that stands for a number is in a tuple.
  module.def("script_attributes", [](const jit::Module& script) {
    py::dict found;
    for (const auto& [name, value] : script.named_attributes(false)) {
      if (script.type()->is_parameter(script.type()->getAttributeSlot(name))) continue;
      if (value.isTensor() && value.toTensor().defined()) {
        const py::object tensor = py::cast(value.toTensor());
        found[name.c_str()] = isNumberTensor(tensor) ? py::object(py::make_tuple(tensor)) : tensor;
      } else if (value.isScalar()) {
        found[name.c_str()] = jit::toPyObject(value);
      }
    }
    return found;
  });
  module.def("set_script_attribute", [](const jit::Module& script, const std::string& name,
                                        const py::object& value) {
    const size_t slot = script.type()->getAttributeSlot(name);
    script._ivalue()->setSlot(slot, toArgument(value, script.type()->getAttribute(slot)));
  });
  module.def("script_needs_rewriting",
             [](const std::shared_ptr<jit::Graph>& graph) { return needsRewriting(*graph); });

  using Declared = std::tuple<std::string, at::Tensor, std::map<int64_t, std::string>>;
  module.def("rewrite_graph", [](const std::shared_ptr<jit::Graph>& graph,
                                 const std::vector<Declared>& declared, bool check) {
    onnx_grad_ext::Inputs inputs;
    for (const auto& [name, example, axes] : declared) inputs.push_back({name, example, axes});
    const py::gil_scoped_release forTheEngine;
    return onnx_grad_ext::rewrite(graph, inputs, {.check = check});
  });

  py::enum_<Nesting::Kind>(module, "Nesting")
      .value("TENSOR", Nesting::Kind::Tensor)
      .value("NUMBER", Nesting::Kind::Number)
      .value("CONSTANT", Nesting::Kind::Constant)
      .value("TUPLE", Nesting::Kind::Tuple)
      .value("LIST", Nesting::Kind::List)
      .value("DICT", Nesting::Kind::Dict);
  module.def("to_script_module", [](const Program& program, const py::tuple& arguments,
                                    const py::tuple& result, at::Device device) {
    return toModule(program, {toNesting(arguments), toNesting(result)}, device);
  });

  py::enum_<Instruction::Kind>(module, "Instruction")
      .value("LITERAL", Instruction::Kind::Literal)
      .value("CALL", Instruction::Kind::Call)
      .value("LIST", Instruction::Kind::List)
      .value("CHECK", Instruction::Kind::Check)
      .value("IF", Instruction::Kind::If)
      .value("LOOP", Instruction::Kind::Loop);
  module.def("plan", [](const Program& program) {
    const Plan plan = makePlan(program, {.forExport = true});
    py::list stored;
    for (const StoredTensor& each : plan.stored)
      stored.append(py::make_tuple(each.where, each.name, each.tensor));
    return py::make_tuple(toPython(plan.main), stored, plan.device);
  });
}

}  // namespace oge::python
