#include "frontends/eager/recorder.h"

#include <ATen/ATen.h>

#include "backends/aten/tensors.h"
#include "frontends/eager/bindings.h"
#include "frontends/eager/calls.h"
#include "frontends/eager/samples.h"
#include "frontends/eager/user_operators.h"
#include "pipeline/state.h"
#include "primitives/all.h"
#include "primitives/complex.h"

namespace oge {
namespace {

thread_local Recorder* innermostRecorder = nullptr;

}  // namespace

struct Recorder::State {
  State(Recorder& recorder, std::shared_ptr<Journal> given)
      : outer(innermostRecorder), journal(std::move(given)), listener(recorder) {}

  /// An optimizer's moments start as zeros, and are twice as large as the weights. So all such
  /// tensors show the same memory.
  at::Tensor zerosLike(const at::Tensor& x) {
    const auto bytes = static_cast<int64_t>(x.nbytes());
    if (!zeros.defined() || zeros.numel() < bytes)
      zeros = at::zeros({bytes}, x.options().dtype(at::kByte));
    return zeros.narrow(0, 0, bytes).view(x.scalar_type()).view(x.sizes());
  }

  Recorder* outer;
  Builder builder;
  Builder::Use use{builder};
  Functionaliser functionaliser;
  std::shared_ptr<Journal> journal;
  Bindings bindings{functionaliser, *journal};
  CallListener listener;

  InputList inputs;
  std::vector<at::Tensor> examples;
  at::Tensor zeros;
  std::vector<std::shared_ptr<Bytes>> shared;
  Assumptions assumptions;
  Samples samples;
  Program unsettled;
  std::optional<Refusal> failure;
  std::optional<script::Stager> stager;
};

Recorder::Recorder() : Recorder(std::make_shared<Journal>()) {}

Recorder::Recorder(std::shared_ptr<Journal> journal)
    : state_(std::make_unique<State>(*this, std::move(journal))) {
  prepareOperators();
  innermostRecorder = this;
}
Recorder::~Recorder() { innermostRecorder = state_->outer; }

Recorder* Recorder::current() { return innermostRecorder; }

Recorder* Recorder::listening() {
  return innermostRecorder != nullptr && innermostRecorder->state_->listener.listening()
             ? innermostRecorder
             : nullptr;
}

void Recorder::start() { state_->listener.setListening(true); }
void Recorder::stop() { state_->listener.setListening(false); }

Recorder::Pause::Pause(Recorder& recorder)
    : recorder_(recorder), wasListening_(recorder.state_->listener.listening()) {
  recorder_.stop();
}

Recorder::Pause::~Pause() { recorder_.state_->listener.setListening(wasListening_); }

void Recorder::addInput(const at::Tensor& tensor, const std::string& name, std::vector<Axis> axes,
                        InputList::OnClash onClash) {
  const Pause pause(*this);
  const Expr x = state_->inputs.add(name, toDType(tensor.scalar_type()), std::move(axes), onClash);
  state_->examples.push_back(tensor.detach().clone());
  state_->bindings.bindExisting(tensor, state_->functionaliser.create(shownBy(x)));
}

void Recorder::addState(const at::Tensor& tensor, const std::string& name, std::vector<Axis> axes,
                        bool staysAsItIs) {
  const Pause pause(*this);
  at::Tensor initial = tensor.detach();
  if (initial.is_cpu() && initial.numel() > 1 && initial.storage().nbytes() == initial.itemsize() &&
      isZeros(*toBytes(initial.as_strided({}, {}), false))) {
    initial = state_->zerosLike(initial);
  } else if (!staysAsItIs) {
    initial = initial.clone();
  }
  state_->examples.push_back(initial);
  state_->shared.push_back(toBytes(initial, false));
  const Expr x = state_->inputs.add(name, toDType(tensor.scalar_type()), std::move(axes),
                                    InputList::OnClash::Rename, state_->shared.back());
  // State that does not exist yet takes its example from the first call that has it.
  for (const Expr size : x.shape()) {
    if (!size.integer() && exampleOf(size) == 0) size.value()->example.reset();
  }
  state_->bindings.bindExisting(tensor, state_->functionaliser.create(shownBy(x)));
}

void Recorder::addWeight(const at::Tensor& tensor, const std::string& name) {
  const Pause pause(*this);
  // Tied weights keep their first name. One that cannot be stored is refused where it is used.
  const auto dtype = fromScalarTypeCode(static_cast<int64_t>(tensor.scalar_type()));
  if (state_->bindings.find(tensor) != nullptr || !dtype || storageOf(tensor) == nullptr) return;
  // The bytes are shared. If the model writes to them, rollBack() restores them before any use.
  state_->shared.push_back(toBytes(tensor, false));
  const Expr x = weight(name, *dtype, tensor.sizes().vec(), state_->shared.back());
  state_->bindings.bindExisting(tensor, state_->functionaliser.create(shownBy(x)));
}

Variable* Recorder::variableOf(const at::Tensor& tensor) {
  const Pause pause(*this);
  Variable* variable = state_->bindings.variableOf(tensor);
  state_->listener.willUse(variable);
  return variable;
}

Expr Recorder::valueOf(const at::Tensor& tensor) {
  return state_->functionaliser.read(variableOf(tensor));
}

void Recorder::bind(const at::Tensor& tensor, Variable* variable) {
  state_->bindings.bind(tensor, variable);
}

void Recorder::bind(const at::Tensor& tensor, Expr value) {
  try {
    matchExample(value, tensor);
  } catch (const Refusal& refusal) {
    value = poison(refusal, {unknownTypeOf(tensor)}, {value}).front();
  }
  bind(tensor, state_->functionaliser.create(value.asWeak(false)));
}

void Recorder::willWrite(const at::Tensor& tensor) {
  state_->journal->watch(tensor);
  state_->journal->willWrite(tensor);
}

bool Recorder::announce(std::optional<Places> places) {
  return std::exchange(state_->listener.announced, std::move(places)).has_value();
}

std::vector<std::pair<Variable*, at::Tensor>> Recorder::placeholders(const std::string& op) {
  const Pause pause(*this);
  auto found = state_->listener.placeholders(op);
  hasPlaceholders = hasPlaceholders || !found.empty();
  return found;
}

void Recorder::fail(const Refusal& refusal) {
  if (!state_->failure) state_->failure = refusal;
}

void Recorder::raiseFailure() const {
  if (state_->failure) throw Refusal(*state_->failure);
}

Program Recorder::finish(const std::vector<at::Tensor>& outputs,
                         const std::vector<std::string>& names) {
  stop();
  raiseFailure();
  Exprs values;
  for (const at::Tensor& tensor : outputs) {
    state_->assumptions.willUse(variableOf(tensor));
    values.push_back(valueOf(tensor).asWeak(false));
  }
  state_->unsettled = {state_->inputs.values(), state_->assumptions.guard(values), names};
  const Observer* observer = Observer::current();
  if (observer == nullptr) return state_->unsettled;
  return state_->samples.settle(state_->unsettled, observer->draws());
}

Program Recorder::pinned(const std::vector<Draw>& draws, bool atExample) {
  return state_->samples.pinned(state_->unsettled, draws, atExample);
}

const std::vector<at::Tensor>& Recorder::exampleInputs() const { return state_->examples; }

void Recorder::rollBack() {
  stop();
  state_->journal->rollBack();
  for (const auto& bytes : state_->shared) followMemory(*bytes);
}

Origin Recorder::originOf(const std::string& op) const {
  Origin origin = locate ? locate() : Origin{};
  origin.op = op;
  return origin;
}

Functionaliser& Recorder::functionaliser() { return state_->functionaliser; }
Bindings& Recorder::bindings() { return state_->bindings; }
Journal& Recorder::journal() { return *state_->journal; }
Assumptions& Recorder::assumptions() { return state_->assumptions; }
Samples& Recorder::samples() { return state_->samples; }

script::Stager& Recorder::stager() {
  if (state_->stager) return *state_->stager;
  state_->assumptions.checkInBlock = [this](Expr holds, const std::string& message) {
    state_->stager->assume(holds, message);
  };
  const auto outside = [this](Expr holds, const std::string& message) {
    state_->assumptions.add(holds, message, false);
  };
  return state_->stager.emplace(state_->functionaliser, outside, true);
}

script::Memory* Recorder::memoryOfBlocks() {
  return state_->stager ? &state_->stager->memory() : nullptr;
}

}  // namespace oge
