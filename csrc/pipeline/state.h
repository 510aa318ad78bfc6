// State that goes from one call to the next. In a program it is the last inputs, and as many last
// outputs, which are their next values.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "ir/graph.h"

namespace oge {

bool isZeros(const Bytes& bytes);
/// Whether an output of an optimised program is this input, on every path.
bool isUnchanged(Expr output, Expr input);

/// For each piece of state, whether it is `wanted`, or what is wanted or one of the program's own
/// outputs depends on it, in this call or in any later one.
std::vector<bool> liveState(const Program& recorded, std::vector<bool> wanted);

/// A warning if the program holds a .grad from before the export, which gives away the data that it
/// came from. Otherwise nothing.
std::vector<std::string> earlierGradients(const Program& program);

struct Stateful {
  Program program;
  /// The first value of each piece of state, and whether that is a parameter or a buffer.
  std::vector<at::Tensor> initial = {};
  std::vector<bool> isWeight = {};

  /// Keeps the weights and what is live. Unless `always`, it keeps nothing where no output of the
  /// program's own depends on any state.
  void prune(bool always);
  /// Drops each piece that is not marked.
  void keepOnly(const std::vector<bool>& keep);
  /// The program's own outputs alone.
  Program withoutNext() const;
  /// The program's inputs for a first call, and for a second with the same arguments. For the
  /// second, the program must be optimised.
  std::vector<at::Tensor> firstInputs(std::vector<at::Tensor> arguments) const;
  std::vector<at::Tensor> secondInputs(std::vector<at::Tensor> arguments) const;
};

}  // namespace oge
