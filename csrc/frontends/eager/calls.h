// Turns each outermost ATen call of the recording thread into a call of the functionaliser.
#pragma once

#include <ATen/record_function.h>

#include <string>
#include <vector>

#include "frontends/eager/recorder.h"
#include "frontends/eager/stash.h"

namespace oge {

class CallListener {
 public:
  CallListener(Recorder& recorder, Stash& stash);
  ~CallListener();
  CallListener(const CallListener&) = delete;
  CallListener& operator=(const CallListener&) = delete;

  bool listening() const { return listening_; }
  void setListening(bool on);
  /// Fails the recording if a computed value has gone to the caller as a plain number.
  void reportEscapes();

 private:
  struct OpenCall;
  /// A tensor that was read as a number. That is harmless if the call that follows was given it.
  struct Escape {
    at::Tensor tensor;
    Expr value;
    Origin origin;
    uint64_t instruction;
  };

  static std::unique_ptr<at::ObserverContext> beforeCall(const at::RecordFunction& function);
  static void afterCall(const at::RecordFunction& function, at::ObserverContext* context);
  void open(OpenCall& call, c10::ArrayRef<const c10::IValue> inputs);
  void close(OpenCall& call, c10::ArrayRef<c10::IValue> outputs);
  Argument convert(const c10::IValue& value, OpenCall& call);
  void restoreNumbers(const std::string& name, Argument& argument);
  void restoreNumber(const at::Tensor& tensor, Argument& argument);
  std::vector<Argument> follow(OpenCall& call, const std::vector<at::Tensor>& results);
  void poisonResults(const OpenCall& call, const std::vector<at::Tensor>& results,
                     const Refusal& refusal);

  Recorder& recorder_;
  Stash& stash_;
  CallListener* outer_;
  at::CallbackHandle callback_;
  bool listening_ = false;
  std::vector<Escape> escapes_;
  /// The tensors that the present call was given for numbers.
  std::vector<at::Tensor> taken_;
};

/// Refuses a value whose type contradicts the real tensor's, and notes the example's sizes.
void matchExample(Expr value, const at::Tensor& tensor);
/// The type of a tensor, with every size unknown.
Type unknownTypeOf(const at::Tensor& tensor);

}  // namespace oge
