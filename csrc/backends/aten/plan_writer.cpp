#include "backends/aten/plan_writer.h"

#include <algorithm>
#include <utility>

#include "ir/builder.h"

namespace oge {

using Kind = Instruction::Kind;
using c10::TypeKind;

c10::TypePtr withoutOptional(const c10::TypePtr& type) {
  return type->kind() == TypeKind::OptionalType ? type->containedType(0) : type;
}

PlanWriter::PlanWriter() { plan_.device = fresh(c10::DeviceObjType::get()); }

Register PlanWriter::fresh(c10::TypePtr type) {
  plan_.types.push_back(std::move(type));
  return plan_.types.size() - 1;
}

bool PlanWriter::isTensor(Register where) const {
  return plan_.types.at(where)->kind() == TypeKind::TensorType;
}

const std::shared_ptr<torch::jit::Operator>& PlanWriter::find(const std::string& overload) {
  std::shared_ptr<torch::jit::Operator>& op = operators_[overload];
  if (!op) {
    const size_t dot = overload.find('.');
    const std::string suffix = dot == std::string::npos ? "" : overload.substr(dot + 1);
    op = torch::jit::findOperatorFor({overload.substr(0, dot), suffix == "default" ? "" : suffix});
  }
  if (!op) refuse("this version of libtorch has no operator " + overload);
  return op;
}

Registers PlanWriter::append(Instruction instruction, const std::vector<c10::TypePtr>& outputs) {
  for (const c10::TypePtr& type : outputs) instruction.outputs.push_back(fresh(type));
  instruction.origin = &Builder::current().origin();
  return open_->instructions.emplace_back(std::move(instruction)).outputs;
}

Register PlanWriter::literal(const c10::IValue& value) {
  const Register where = append({.kind = Kind::Literal, .literal = value}, {value.type()}).front();
  literals_.emplace(where, value);
  return where;
}

Register PlanWriter::store(const std::string& name, const at::Tensor& tensor) {
  plan_.stored.push_back({fresh(c10::TensorType::get()), name, tensor});
  return plan_.stored.back().where;
}

Register PlanWriter::list(const c10::TypePtr& element, const Registers& items) {
  return append({.kind = Kind::List, .inputs = items}, {c10::ListType::create(element)}).front();
}

Registers PlanWriter::callAll(const std::string& overload, Registers inputs) {
  const std::shared_ptr<torch::jit::Operator> op = find(overload);
  const std::vector<c10::Argument>& formals = op->schema().arguments();
  const bool factory = std::ranges::none_of(inputs, [&](Register r) { return isTensor(r); });
  for (size_t i = 0; i < formals.size(); ++i) {
    if (i == inputs.size()) {
      const std::optional<c10::IValue>& fallback = formals[i].default_value();
      if (!fallback) refuse("the call of " + overload + " lacks " + formals[i].name());
      inputs.push_back(literal(*fallback));
    }
    if (factory && formals[i].name() == "device") inputs[i] = plan_.device;
  }
  std::vector<c10::TypePtr> outputs;
  for (const c10::Argument& result : op->schema().returns()) {
    outputs.push_back(result.type()->hasFreeVariables() ? plan_.types[inputs[0]] : result.type());
  }
  return append({.kind = Kind::Call, .inputs = std::move(inputs), .op = op}, outputs);
}

Register PlanWriter::call(const std::string& overload, const Registers& inputs) {
  return callAll(overload, inputs).at(0);
}

Register PlanWriter::scalarTensor(Register number, at::ScalarType dtype) {
  return call("aten::scalar_tensor", {coerce(number, c10::NumberType::get()), literal(dtype)});
}

Register PlanWriter::coerce(Register given, const c10::TypePtr& type) {
  const c10::TypePtr target = withoutOptional(type);
  const TypeKind from = plan_.types.at(given)->kind();
  const TypeKind to = target->kind();
  if (from == to) return given;
  if (to == TypeKind::ListType) {
    return list(target->containedType(0), {coerce(given, target->containedType(0))});
  }
  if (to == TypeKind::TensorType) {
    return scalarTensor(given, from == TypeKind::FloatType  ? at::kDouble
                               : from == TypeKind::BoolType ? at::kBool
                                                            : at::kLong);
  }
  if (to == TypeKind::NumberType) {
    if (from == TypeKind::TensorType) return call("aten::item", {given});
    // TorchScript's compiler, which reads a saved module, takes no bool for a Scalar.
    return from == TypeKind::BoolType ? coerce(given, c10::IntType::get()) : given;
  }
  if (const auto known = literals_.find(given); known != literals_.end()) {
    const c10::Scalar number = known->second.toScalar();
    if (to == TypeKind::FloatType) return literal(number.toDouble());
    return to == TypeKind::BoolType ? literal(number.toBool()) : literal(number.toLong());
  }
  const std::string conversion = to == TypeKind::FloatType  ? "aten::Float."
                                 : to == TypeKind::BoolType ? "aten::Bool."
                                                            : "aten::Int.";
  return call(conversion + plan_.types[given]->str(), {given});
}

void PlanWriter::check(Register holds, const std::string& message) {
  append({.kind = Kind::Check, .inputs = {holds}, .literal = message}, {});
}

Routine PlanWriter::routine(const Registers& parameters, const std::function<Registers()>& body) {
  Routine made{.parameters = parameters};
  Routine* const outer = std::exchange(open_, &made);
  made.results = body();
  open_ = outer;
  return made;
}

Registers PlanWriter::control(Kind kind, const Registers& inputs, std::vector<Routine> routines) {
  std::vector<c10::TypePtr> types;
  for (Register result : routines.front().results) types.push_back(plan_.types[result]);
  // A loop's first result is its condition.
  if (kind == Kind::Loop) types.erase(types.begin());
  return append({.kind = kind, .inputs = inputs, .routines = std::move(routines)}, types);
}

Plan PlanWriter::finish(Routine main) {
  plan_.main = std::move(main);
  return std::move(plan_);
}

}  // namespace oge
