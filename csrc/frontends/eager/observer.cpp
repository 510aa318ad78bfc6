#include "frontends/eager/observer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "frontends/eager/concrete_call.h"
#include "frontends/eager/rehearsal.h"
#include "frontends/eager/storage.h"
#include "frontends/eager/user_operators.h"
#include "frontends/eager/vector_signs.h"

namespace oge {
namespace {

thread_local Observer* innermostObserver = nullptr;

Draw beginDraw(const std::string& name, const Arguments& inputs) {
  std::optional<at::Generator> generator;
  std::optional<at::Device> device;
  for (const c10::IValue& input : inputs) {
    if (input.isGenerator()) generator = input.toGenerator();
    if (input.isDevice()) device = input.toDevice();
    if (input.isTensor() && input.toTensor().defined() && !device) {
      device = input.toTensor().device();
    }
  }
  if (!generator) generator = at::globalContext().defaultGenerator(device.value_or(at::kCPU));
  const at::Tensor state = generator->get_state();
  const std::string_view bytes(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  const bool seeded = generator->current_seed() - kFirstFreeSeed >= kFreeSeeds;
  return {name, {}, seeded, std::hash<std::string_view>()(bytes)};
}

bool sorts(const std::string& name) {
  return name == "aten::sort" || name == "aten::argsort" || name == "aten::topk" ||
         name == "aten::kthvalue";
}

void settleTies(const c10::FunctionSchema& schema, const Arguments& inputs,
                const at::Tensor& indices) {
  const auto given = [&](const char* name, const c10::IValue& otherwise) {
    const auto place = schema.argumentIndexWithName(name);
    return place ? inputs[*place] : otherwise;
  };
  const at::Tensor& x = inputs[0].toTensor();
  if (x.dim() == 0 || storageOf(x) == nullptr || storageOf(indices) == nullptr) return;
  const int64_t axis = given("dim", -1).toInt();
  const bool descending = given("descending", given("largest", false)).toBool();
  at::Tensor order = x.argsort(/*stable=*/true, axis, descending);
  if (schema.name() == "aten::topk") order = order.narrow(axis, 0, indices.size(axis));
  if (schema.name() == "aten::kthvalue") order = order.select(axis, given("k", 1).toInt() - 1);
  // As a new tensor, since autograd has already saved the indices.
  indices.variable_data().copy_(order.reshape_as(indices));
}

/// grouped_mm leaves fresh memory beyond its last group, where the graph has zeros.
void clearUngrouped(const Arguments& inputs, const at::Tensor& result) {
  if (!inputs[2].isTensor() || result.dim() != 2 || storageOf(result) == nullptr) return;
  const int64_t axis = inputs[0].toTensor().dim() == 2 ? 0 : 1;
  result.variable_data().slice(axis, inputs[2].toTensor()[-1].item<int64_t>()).zero_();
}

}  // namespace

bool drawsItself(const c10::OperatorHandle& op) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const std::string& name = op.schema().name();
  for (const char* layer : {"dropout", "attention", "lstm", "gru", "rnn"}) {
    if (name.find(layer) != std::string::npos) return name == "aten::native_dropout";
  }
  return true;
}

struct Observer::OpenCall : at::ObserverContext {
  OpenCall(Observer* watching, const c10::OperatorHandle& called)
      : observer(watching), op(called) {}

  Observer* observer;
  c10::OperatorHandle op;
  Arguments inputs;
  std::optional<Draw> draw;
  int exceptions = std::uncaught_exceptions();
};

Observer::Observer(bool applyRules)
    : outer_(std::exchange(innermostObserver, this)),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(beforeCall, afterCall)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))),
      applyRules_(applyRules) {}

Observer::~Observer() {
  if (calls_ > mostCalls) haltCalls(false);
  at::removeCallback(callback_);
  innermostObserver = outer_;
}

Observer* Observer::current() { return innermostObserver; }

std::unique_ptr<at::ObserverContext> Observer::beforeCall(const at::RecordFunction& function) {
  Observer* self = innermostObserver;
  const auto name = self == nullptr || self->drawing_ ? std::nullopt : function.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op) return nullptr;
  const bool draws = drawsItself(*op);
  if (self->depth_ > 0 && !draws) return nullptr;
  const at::DisableRecordFunctionGuard unobserved;
  if (self->depth_ == 0 && ++self->calls_ > self->mostCalls) haltCalls(true);
  if (self->depth_ == 0 && self->beforeEach) self->beforeEach();
  auto call = std::make_unique<OpenCall>(self, *op);
  // A boxed call shows its whole stack.
  const auto inputs = function.inputs();
  call->inputs.assign(inputs.end() - op->schema().arguments().size(), inputs.end());
  if (draws) call->draw = beginDraw(name->name, call->inputs);
  self->drawing_ = draws;
  ++self->depth_;
  return call;
}

void Observer::afterCall(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& call = static_cast<OpenCall&>(*context);
  --call.observer->depth_;
  call.observer->drawing_ = false;
  if (std::uncaught_exceptions() != call.exceptions) return;
  const c10::ArrayRef<c10::IValue> outputs = function.outputs();
  const size_t count = std::min(outputs.size(), call.op.schema().returns().size());
  call.observer->close(call, outputs.slice(outputs.size() - count));
}

void Observer::close(OpenCall& call, c10::ArrayRef<c10::IValue> outputs) {
  const Tensors results = tensorsIn(outputs.vec());
  if (results.empty()) return;
  if (depth_ == 0 && applyRules_) applyRegisteredRules(call.op, call.inputs, results);

  const at::DisableRecordFunctionGuard unobserved;
  const at::NoGradGuard noGrad;
  const std::string& name = call.op.schema().name();
  if (call.draw) {
    const bool visible = name.find("rrelu") == std::string::npos;
    if (visible && storageOf(results.back()) != nullptr) {
      call.draw->values = results.back().variable_data().cpu().clone();
    }
    draws_.push_back(std::move(*call.draw));
  }
  if (depth_ != 0) return;
  const bool reportsChange =
      afterAligning && (sorts(name) || givesVectors(name)) && storageOf(results.back()) != nullptr;
  Tensors before;
  for (const at::Tensor& x : reportsChange ? results : Tensors()) before.push_back(x.clone());
  if (sorts(name)) settleTies(call.op.schema(), call.inputs, results.back());
  if (name == "aten::_grouped_mm") clearUngrouped(call.inputs, results[0]);
  if (spoilsFailures && name == "aten::linalg_cholesky_ex" && storageOf(results[0]) != nullptr) {
    results[0].variable_data().masked_fill_(results[1].ne(0).unsqueeze(-1).unsqueeze(-1), NAN);
  }
  if (givesVectors(name)) {
    hasSeenVectors = true;
    settleSigns(name, results, signPattern);
  }
  const auto same = [](const at::Tensor& a, const at::Tensor& b) {
    return at::allclose(a, b, 0, 0, /*equal_nan=*/true);
  };
  if (reportsChange && !std::ranges::equal(before, results, same)) {
    afterAligning(sorts(name) ? "ties" : "signs");
  }
  if (afterEach && storageOf(results.front()) != nullptr) afterEach(results.front());
}

}  // namespace oge
