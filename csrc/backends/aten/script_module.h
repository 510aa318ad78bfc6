// Optimised programs as TorchScript that plain libtorch runs, with no call of autograd left.
// The program's builder must be the current one.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace oge {

/// How the tensors of a program are nested in a method's arguments, or in its result.
struct Nesting {
  enum class Kind : uint8_t { Tensor, Number, Constant, Tuple, List, Dict };
  Kind kind = Kind::Tensor;
  /// A number, a string or None. An argument is checked to have this value. For a Number, which
  /// is a scalar output of the program, it only gives the type.
  c10::IValue constant;
  std::vector<Nesting> items;
  /// A dict's keys. For a tuple, none, or the names of its fields.
  std::vector<c10::IValue> keys;
};

struct Interface {
  /// A tuple of the arguments, with their names. Its tensors are the program's inputs, in order.
  Nesting arguments;
  /// Its tensors are the program's outputs, in order.
  Nesting result;
};

/// One argument for each input. The result is the only output, or else a tuple of all.
Interface flatInterface(const Program& program);

/// A graph with the flat interface, which holds the weights as constants on `device`.
std::shared_ptr<torch::jit::Graph> toGraph(const Program& optimised, at::Device device = at::kCPU);

/// A module that holds the weights as buffers on `device`, and follows them when it is moved.
/// Its method checks the rank and the fixed sizes of each input.
torch::jit::Module toModule(const Program& optimised, const Interface& interface,
                            at::Device device = at::kCPU, const std::string& method = "forward");
inline torch::jit::Module toModule(const Program& optimised) {
  return toModule(optimised, flatInterface(optimised));
}

}  // namespace oge
