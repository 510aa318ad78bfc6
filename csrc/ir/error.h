#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "onnx_grad_ext/error.h"

namespace oge {

/// The call in the user's program that a node stems from.
struct Origin {
  std::string op;         ///< "aten::linear"
  std::string location;   ///< "model.py:41 in forward:  y = self.head(x)"
  std::string scope;      ///< The module's path, as in "encoder.layers.0".
  bool gradient = false;  ///< The node belongs to the gradient of that call.
  /// Counts from 1 the calls of torch.utils.checkpoint. It is 0 for a call outside of any.
  int64_t checkpoint = 0;
};

/// "cannot export [the gradient of] OP: PROBLEM.", then the location, then the advice.
class Refusal : public onnx_grad_ext::ExportError {
 public:
  Refusal(const Origin& origin, const std::string& problem, const std::string& advice);

  /// The problem, and the name and line of the source file: what an exported file may repeat. It
  /// has no folder and no source text.
  const std::string& summary() const { return *summary_; }

 private:
  /// Shared, since copying an exception must not throw.
  std::shared_ptr<const std::string> summary_;
};

/// Throws a Refusal for the call that is being built. `problem` is a clause with no full stop.
/// `advice` is a sentence; without one, the user is told to move the call out of the model.
[[noreturn]] void refuse(const std::string& problem, const std::string& advice = "");

[[noreturn]] inline void refuseComplex() {
  refuse("it is not supported for complex numbers", "Compute it from `.real` and `.imag`.");
}
/// Refuses unless a condition holds that only a faulty rule or an invalid program can break.
void expect(bool holds, const char* what);

}  // namespace oge
