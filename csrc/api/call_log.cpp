#include "api/call_log.h"

#include <algorithm>
#include <sstream>

#include "frontends/eager/recorder.h"

namespace oge {
namespace {

thread_local CallLog* innermostLog = nullptr;

struct Heard : at::ObserverContext {};

template <class Values>
void describeArguments(std::ostream& out, const Values& values) {
  const char* separator = "";
  for (const c10::IValue& value : values) {
    out << std::exchange(separator, ", ");
    if (value.isList()) {
      describeArguments(out << '[', value.toListRef());
      out << ']';
    } else if (value.isNone() || value.isScalar() || value.isString()) {
      out << value;
    } else {
      out << value.tagKind();
    }
  }
}

}  // namespace

CallLog::CallLog()
    : outer_(std::exchange(innermostLog, this)),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(beforeCall, afterCall)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {}

CallLog::~CallLog() {
  at::removeCallback(callback_);
  innermostLog = outer_;
}

std::unique_ptr<at::ObserverContext> CallLog::beforeCall(const at::RecordFunction& function) {
  if (innermostLog == nullptr || Recorder::listening() == nullptr) return nullptr;
  std::ostringstream call;
  call << function.name() << '(';
  describeArguments(call, function.inputs());
  // Tensor::contiguous() makes this call or not, by the strides that the sizes lead to.
  if (std::string_view(function.name()) != "aten::contiguous") {
    innermostLog->calls_.push_back(call.str() + ')');
  }
  return std::make_unique<Heard>();
}

void CallLog::afterCall(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  for (const c10::IValue& result : function.outputs()) {
    if (result.isTensor() && result.toTensor().defined()) {
      innermostLog->results_.emplace_back(result.toTensor().getIntrusivePtr());
      innermostLog->bytes_ +=
          static_cast<double>(result.toTensor().numel() * result.toTensor().element_size());
    }
  }
}

std::vector<at::Tensor> CallLog::liveResults() const {
  std::vector<at::Tensor> tensors;
  for (const WeakTensor& result : results_) {
    if (auto alive = result.lock()) tensors.emplace_back(std::move(alive));
  }
  std::reverse(tensors.begin(), tensors.end());
  return tensors;
}

}  // namespace oge
