// Records the user code that the real engine calls: hooks, and the backward of autograd Functions.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <functional>
#include <unordered_map>
#include <vector>

#include "frontends/eager/recorder.h"
#include "frontends/eager/storage.h"
#include "primitives/differentiate.h"
#include "staging/undo.h"

namespace oge {

/// While it lives, hooks of our own stand before and after the user's code in the given nodes. The
/// first binds the real gradients to their values and starts the recorder. The second stops it, and
/// hands what the code returned to the backward pass.
class UserCode {
 public:
  using Gradients = torch::autograd::variable_list;

  UserCode(Recorder& recorder, Backward& backward,
           const std::vector<torch::autograd::Node*>& nodes);
  ~UserCode();
  UserCode(const UserCode&) = delete;
  UserCode& operator=(const UserCode&) = delete;

  /// The gradient that the engine reports for a tap: after the tensor's hooks, before its node's.
  Expr reportedGradient(Expr tap);
  /// The same for a result of grad(), which the engine may take even before the tensor's hooks.
  Expr capturedGradient(Expr tap, const at::Tensor& result);

 private:
  void surround(torch::autograd::Node& node);
  Gradients enter(torch::autograd::Node& node, const Gradients& gradients, bool materialise);
  void leave(torch::autograd::Node& node, const Gradients& gradients);
  Gradients enterAfterNode(torch::autograd::Node& node, const Gradients& results);
  void leaveAfterNode(torch::autograd::Node& node, const Gradients& results);
  Expr unreachable(const torch::autograd::Node& node, const at::Tensor& like) const;

  Recorder& recorder_;
  Backward& backward_;
  std::unordered_map<Expr, Expr> reported_;
  std::unordered_map<Expr, std::pair<WeakTensor, Expr>> beforeHooks_;
  /// What the user's code was given, to tell whether it changed anything.
  Exprs given_;
  UndoLog undo_;
};

}  // namespace oge
