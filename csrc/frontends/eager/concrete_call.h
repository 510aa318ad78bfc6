// A call with real tensors, on which code that needs them can run.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <vector>

#include "onnx_grad_ext/operators.h"
#include "ops/call.h"

namespace oge {

using onnx_grad_ext::Arguments;
using Tensors = std::vector<at::Tensor>;

/// The defined tensors among values, with lists flattened.
Tensors tensorsIn(const Arguments& values);
/// The same values around other tensors.
Arguments withTensors(const Arguments& values, const Tensors& tensors);

/// The operator of a call, if the dispatcher has it and it returns new tensors and changes none.
std::optional<c10::OperatorHandle> pureOperator(const Call& call);
Tensors run(const c10::OperatorHandle& op, Arguments arguments);

/// A tensor of this value's type at the example's sizes, with arbitrary elements.
at::Tensor standIn(Expr value);

struct ConcreteCall {
  c10::OperatorHandle op;
  Arguments arguments;
  /// The values of tensorsIn(arguments).
  Exprs operands;
  /// What eager PyTorch gave. Empty if it has not run, as in a script: the tensors are stand-ins.
  Tensors results;
};

/// While it lives, concreteCall uses these real arguments and results for the next call.
class RealCall {
 public:
  RealCall(const Call& call, const Arguments& arguments, const Tensors& results);
  ~RealCall();
  RealCall(const RealCall&) = delete;
  RealCall& operator=(const RealCall&) = delete;

 private:
  friend ConcreteCall concreteCall(const c10::OperatorHandle& op, const Call& call);
  const Call& call_;
  const Arguments& arguments_;
  const Tensors& results_;
  const RealCall* outer_;
};

/// Refuses a number among the arguments that is known only at run time.
ConcreteCall concreteCall(const c10::OperatorHandle& op, const Call& call);

}  // namespace oge
