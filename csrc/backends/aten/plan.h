// A program as a list of ATen calls. It is run at once (evaluate.h), or written as TorchScript
// (emit.h), or traced by torch.export.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace oge {

/// The number of a value in a plan. Each is assigned in one place.
using Register = size_t;
using Registers = std::vector<Register>;

struct Instruction;

struct Routine {
  Registers parameters;
  std::vector<Instruction> instructions;
  Registers results;
};

struct Instruction {
  enum class Kind : uint8_t {
    Literal,  ///< Gives `literal`, which is no tensor.
    Call,     ///< Calls `op` with all of its arguments.
    List,     ///< Makes a list of the inputs.
    Check,    ///< Fails with the message `literal` unless its input is true.
    If,       ///< As prim::If.
    Loop,     ///< As prim::Loop.
  };
  Kind kind = Kind::Literal;
  Registers inputs;
  Registers outputs;
  c10::IValue literal;
  std::shared_ptr<torch::jit::Operator> op;
  std::vector<Routine> routines;
  const Origin* origin = nullptr;
};

/// A weight, or a constant that is no scalar. The tensor is on the CPU, and must not be written.
struct StoredTensor {
  Register where = 0;
  std::string name;  ///< Empty for a constant.
  at::Tensor tensor;
};

struct Plan {
  /// Takes the program's inputs, and gives its outputs.
  Routine main;
  /// These registers are to be filled before it runs.
  std::vector<StoredTensor> stored;
  Register device = 0;
  /// The type of each register.
  std::vector<c10::TypePtr> types;
};

struct PlanOptions {
  /// All floating values are float64. The caller converts the inputs and the stored tensors.
  bool inDouble = false;
  /// Avoid the operators that torch.export can only trace at fixed sizes.
  bool forExport = false;
};

/// Plans an optimised program, whose builder must be the current one.
Plan makePlan(const Program& program, PlanOptions options = {});

}  // namespace oge
