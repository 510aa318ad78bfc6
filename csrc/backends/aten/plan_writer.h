#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "backends/aten/plan.h"

namespace oge {

c10::TypePtr withoutOptional(const c10::TypePtr& type);

/// Appends instructions to a plan, and keeps the types of their registers.
class PlanWriter {
 public:
  PlanWriter();

  Register fresh(c10::TypePtr type);
  bool isTensor(Register where) const;
  /// The operator with a name such as "aten::sum.dim_IntList".
  const std::shared_ptr<torch::jit::Operator>& find(const std::string& overload);

  Register literal(const c10::IValue& value);
  Register store(const std::string& name, const at::Tensor& tensor);
  Register list(const c10::TypePtr& element, const Registers& items);
  /// Arguments that are left off take their defaults. A factory gets the plan's device.
  Registers callAll(const std::string& overload, Registers inputs);
  Register call(const std::string& overload, const Registers& inputs);
  Register scalarTensor(Register number, at::ScalarType dtype);
  /// Converts between tensors, ints, floats and bools, as an argument of this type needs.
  Register coerce(Register given, const c10::TypePtr& type);
  void check(Register holds, const std::string& message);

  /// Collects what `body` writes. It returns the routine's results.
  Routine routine(const Registers& parameters, const std::function<Registers()>& body);
  /// An If or a Loop.
  Registers control(Instruction::Kind kind, const Registers& inputs, std::vector<Routine> routines);

  Plan finish(Routine main);

 private:
  Registers append(Instruction instruction, const std::vector<c10::TypePtr>& outputs);

  Plan plan_;
  Routine* open_ = nullptr;
  std::unordered_map<std::string, std::shared_ptr<torch::jit::Operator>> operators_;
  std::unordered_map<Register, c10::IValue> literals_;
};

}  // namespace oge
