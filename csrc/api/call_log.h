#pragma once

#include <ATen/record_function.h>

#include <string>
#include <vector>

#include "frontends/eager/storage.h"

namespace oge {

/// Notes the calls that a Recorder on this thread hears. Make it before the Recorder, so that its
/// callback comes first.
class CallLog {
 public:
  CallLog();
  ~CallLog();
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;

  /// Each call with its plain arguments, as in "aten::view(Tensor, [4, -1])".
  const std::vector<std::string>& calls() const { return calls_; }
  /// The size of all their results together.
  double bytes() const { return bytes_; }
  /// The results of those calls that are still alive, the latest first.
  std::vector<at::Tensor> liveResults() const;

 private:
  static std::unique_ptr<at::ObserverContext> beforeCall(const at::RecordFunction& function);
  static void afterCall(const at::RecordFunction& function, at::ObserverContext* context);

  CallLog* outer_;
  at::CallbackHandle callback_;
  std::vector<std::string> calls_;
  std::vector<WeakTensor> results_;
  double bytes_ = 0;
};

}  // namespace oge
