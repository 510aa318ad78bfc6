// Turns each outermost ATen call of the recording thread into a call of the functionaliser.
#pragma once

#include <ATen/record_function.h>

#include <string>
#include <vector>

#include "frontends/eager/recorder.h"
#include "frontends/eager/squeezes.h"

namespace oge {

class CallListener {
 public:
  explicit CallListener(Recorder& recorder);
  ~CallListener();
  CallListener(const CallListener&) = delete;
  CallListener& operator=(const CallListener&) = delete;

  bool listening() const { return listening_; }
  void setListening(bool on) { listening_ = on; }

  /// Whatever asks for a tensor, other than a call, may depend on its rank.
  void willUse(const Variable* tensor) const;

  /// See Recorder::placeholders.
  std::vector<std::pair<Variable*, at::Tensor>> placeholders(const std::string& op);

  /// The numbers among the arguments of the next call.
  std::optional<Places> announced;

 private:
  struct OpenCall;

  static std::unique_ptr<at::ObserverContext> beforeCall(const at::RecordFunction& function);
  static void afterCall(const at::RecordFunction& function, at::ObserverContext* context);
  void open(OpenCall& call, c10::ArrayRef<const c10::IValue> inputs);
  void close(OpenCall& call, c10::ArrayRef<c10::IValue> outputs);
  Argument convert(const c10::IValue& value, OpenCall& call);
  void refuseReading(c10::ArrayRef<const c10::IValue> inputs);
  void placeNumbers(OpenCall& call, const Places& places);
  std::vector<Argument> follow(OpenCall& call, const std::vector<at::Tensor>& results);
  std::vector<Argument> followOrFixNumbers(OpenCall& call, const std::vector<at::Tensor>& results);
  void noteSharing(const OpenCall& call, const at::Tensor& result, const Variable* made);
  void noteRandomness(const OpenCall& call, const std::vector<Argument>& made);
  void noteCut(const OpenCall& call, const std::vector<Argument>& made);
  void poisonResults(const OpenCall& call, const std::vector<at::Tensor>& results,
                     const Refusal& refusal);

  Recorder& recorder_;
  CallListener* outer_;
  at::CallbackHandle callback_;
  bool listening_ = false;
  int openCalls_ = 0;
  Squeezes squeezes_;
  /// The latest call, if its kernel has failed inside a branch or a loop.
  std::unique_ptr<OpenCall> failed_;
};

/// Refuses a value whose type contradicts the real tensor's, and notes the example's sizes.
void matchExample(Expr value, const at::Tensor& tensor);
/// The type of a tensor, with every size unknown.
Type unknownTypeOf(const at::Tensor& tensor);

}  // namespace oge
