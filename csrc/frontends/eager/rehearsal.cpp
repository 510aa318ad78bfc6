#include "frontends/eager/rehearsal.h"

#include <ATen/record_function.h>
#include <torch/library.h>

#include <cmath>
#include <stdexcept>

namespace oge {
namespace {

/// It comes before autograd and every decomposition, and nothing else in a process uses it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
/// Far apart, so that what a binding computes from one mark is not another.
constexpr int64_t kFirstMark = 0x1357'9bdf'2468, kMarkSpacing = 100'003;

struct Rehearsal {
  const std::vector<at::Tensor>& numbers;
  Places found;

  void note(const c10::IValue& value, size_t argument, std::optional<size_t> item) {
    if (value.isList()) {
      for (size_t i = 0; i < value.toListRef().size(); ++i) note(value.toListRef()[i], argument, i);
      return;
    }
    std::optional<double> plain;
    if (value.isInt() || value.isDouble()) plain = value.toScalar().toDouble();
    if (value.isComplexDouble()) plain = value.toComplexDouble().real();
    const bool isTensor = value.isTensor() && value.toTensor().defined();
    if (isTensor && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
      const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
      plain = value.toTensor().item<c10::complex<double>>().real();
    }
    for (size_t i = 0; i < numbers.size(); ++i) {
      const bool marked = plain && std::floor(*plain) == static_cast<double>(markFor(i));
      if (marked) found.places.push_back({argument, item, numbers[i]});
      if (marked || (isTensor && value.toTensor().is_same(numbers[i]))) found.arrived[i] = true;
    }
  }
};

thread_local Rehearsal* present = nullptr;

void intercept(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (present == nullptr) throw std::runtime_error("the run has made too many calls");
  const std::string& name = op.schema().name();
  if (name == "aten::item" || name == "aten::_local_scalar_dense") {
    for (size_t i = 0; i < present->numbers.size(); ++i) {
      const at::Tensor& number = present->numbers[i];
      if (!number.is_same(stack->back().toTensor())) continue;
      present->found.read[i] = true;
      const int64_t mark = markFor(i);
      const double inexact = static_cast<double>(mark) + 0.5;
      stack->back() = number.is_complex()          ? c10::IValue(c10::complex<double>(inexact, 1))
                      : number.is_floating_point() ? c10::IValue(inexact)
                                                   : c10::IValue(mark);
      return;
    }
    const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
    return op.callBoxed(stack);
  }
  present->found.op = name;
  const size_t count = op.schema().arguments().size();
  for (size_t i = 0; i < count; ++i) present->note((*stack)[stack->size() - count + i], i, {});
  throw std::runtime_error("this call was only rehearsed");
}

void registerIntercept() {
  static const torch::Library library = [] {
    torch::Library made(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    made.fallback(torch::CppFunction::makeFromBoxedFunction<intercept>());
    return made;
  }();
}

}  // namespace

void haltCalls(bool on) {
  registerIntercept();
  c10::impl::tls_set_dispatch_key_included(kKey, on);
}

int64_t markFor(size_t index) { return kFirstMark + static_cast<int64_t>(index) * kMarkSpacing; }

Places rehearse(const std::vector<at::Tensor>& numbers, const std::function<void()>& call) {
  registerIntercept();
  const std::vector<bool> none(numbers.size());
  Rehearsal rehearsal{numbers, {"", {}, none, none}};
  const at::DisableRecordFunctionGuard unobserved;
  const c10::impl::IncludeDispatchKeyGuard intercepted(kKey);
  const std::unique_ptr<Rehearsal, void (*)(Rehearsal*)> open(
      present = &rehearsal, [](Rehearsal*) { present = nullptr; });
  call();
  return std::move(rehearsal.found);
}

}  // namespace oge
