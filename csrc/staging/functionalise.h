// Turns PyTorch's mutable, aliasing tensors into values. The recorder and the TorchScript importer
// both hand each call to this pass as they meet it.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "ops/call.h"

namespace oge {

/// Computes a view from the value of the tensor that it looks at.
using ViewRule = std::function<Expr(Expr parent)>;

/// What stands for one tensor: its present value, its place in autograd, and what it is a view of.
class Variable {
 public:
  /// All that changes over time. Control flow saves and restores it.
  struct State {
    Expr value;
    /// The tap that gradients with respect to this tensor arrive at. Undefined unless it requires
    /// one.
    Expr edge;
    bool isLeaf = true;
    /// For a root, the number of writes. For a view, that number when `value` was computed.
    uint64_t version = 0;
    /// The same, counting only writes that autograd saw.
    uint64_t history = 0;
    Variable* grad = nullptr;
    bool retainsGrad = false;
  };

  State state;
  /// The tensor that this one is a view of, if any, and the first of that chain.
  Variable* parent = nullptr;
  Variable* root = this;
  ViewRule view;
  /// It shares its parent's memory but not its gradient, as after detach().
  bool detached = false;
  /// Its place in the order of creation.
  size_t serial = 0;

  bool requiresGrad() const { return static_cast<bool>(state.edge); }
};

class Functionaliser {
 public:
  /// A tensor with memory of its own. It requires a gradient if the value is active.
  Variable* create(Expr value);
  Variable* createView(Variable* parent, ViewRule view, bool detached);
  /// Shares the memory, but not the gradient.
  Variable* detach(Variable* tensor);

  /// The present value, through which gradients reach the tensor.
  Expr read(Variable* tensor);
  /// Changes a tensor, and with it all that share its memory. The value is cast and broadcast.
  /// Unless `tracked`, as under no_grad, gradients keep their old path.
  void write(Variable* tensor, Expr value, bool tracked);
  void setRequiresGrad(Variable* tensor, bool required);

  /// The .grad of a tensor before a backward pass adds to it.
  struct EarlierGrad {
    /// Null for None.
    Variable* grad = nullptr;
    /// If defined, it is None wherever this bool scalar is false.
    Expr present;
    /// The sum goes into its memory, where all that refer to it see it.
    bool inPlace = false;
  };
  /// Adds g, or zeros if that is undefined, for the tensor that has this edge. Returns its .grad.
  Variable* accumulate(const EarlierGrad& earlier, Expr edge, Expr g, bool createGraph);

  /// Says whether result `i` shares memory with the argument that the schema lets it alias.
  using SharesMemory = std::function<bool(size_t i)>;
  /// Runs a call whose tensor arguments have their `variable` set. Returns one entry for each
  /// result: a variable for a tensor, a weak value for a number, or None. Nothing is written if it
  /// refuses.
  std::vector<Argument> call(Call call, bool gradMode, const SharesMemory& sharesMemory);

  /// Called before a variable's state changes, if set.
  std::function<void(Variable*)> beforeChange;
  size_t variableCount() const { return variables_.size(); }

 private:
  Variable::State& change(Variable* tensor);
  void setValue(Variable* tensor, Expr value, bool tracked);
  void readArgument(Argument& argument, bool gradMode);

  std::deque<Variable> variables_;
};

}  // namespace oge
