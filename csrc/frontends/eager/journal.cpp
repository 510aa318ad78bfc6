#include "frontends/eager/journal.h"

#include <ATen/ATen.h>

#include <unordered_map>
#include <unordered_set>

#include "frontends/eager/storage.h"

namespace oge {
namespace {

template <class Visit>
void forEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && storageOf(value.toTensor()) != nullptr) visit(value.toTensor());
  if (!value.isTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) forEachTensor(item, visit);
}

bool isSparse(const at::Tensor& x) { return x.defined() && (x.is_sparse() || x.is_sparse_csr()); }

at::Tensor wholeStorage(const c10::Storage& storage) {
  return at::empty({0}, at::TensorOptions(at::kByte).device(storage.device())).set_(storage);
}

/// Keeps the journal's own calls out of sight of autograd, tracers and observers.
struct Unobserved {
  at::DisableRecordFunctionGuard observers;
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
  at::NoGradGuard gradients;
};

void restoreElements(const WeakStorage& weak, const at::Tensor& before) {
  auto storage = weak.lock();
  if (!storage) return;
  const Unobserved unobserved;
  const at::Tensor now = wholeStorage(c10::Storage(std::move(storage)));
  if (now.numel() >= before.numel()) now.narrow(0, 0, before.numel()).copy_(before);
}

void restoreLeaf(const at::Tensor& tensor, const at::Tensor& data, const at::Tensor& grad,
                 bool requiresGrad) {
  const Unobserved unobserved;
  if (!tensor.is_leaf() && !tensor.is_view()) tensor.detach_();
  if (!tensor.is_leaf()) return;
  if (storageOf(tensor) != storageOf(data) || tensor.sizes() != data.sizes()) tensor.set_data(data);
  if (tensor.requires_grad() != requiresGrad) tensor.set_requires_grad(requiresGrad);
  if (!tensor.grad().is_same(grad)) tensor.mutable_grad() = grad;
}

}  // namespace

struct Journal::State {
  struct Inputs : at::ObserverContext {
    State* journal = nullptr;
    size_t results = 0;
    std::vector<const c10::StorageImpl*> storages;
  };

  static thread_local State* innermost;
  State* outer = nullptr;
  at::CallbackHandle callback = 0;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> created;
  std::unordered_set<const void*> saved;
  std::unordered_set<const c10::StorageImpl*> written;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> olderSparse;
  UndoLog log;

  void save(const at::Tensor& tensor) {
    const c10::StorageImpl* storage = storageOf(tensor);
    if (storage == nullptr || created.contains(storage) || !saved.insert(storage).second) return;
    const Unobserved unobserved;
    log.add([weak = weakStorageOf(tensor), before = wholeStorage(tensor.storage()).clone()] {
      restoreElements(weak, before);
    });
  }

  void saveSparse(const at::Tensor& tensor) {
    const c10::TensorImpl* key = tensor.unsafeGetTensorImpl();
    if (!olderSparse.contains(key) || !saved.insert(key).second) return;
    const Unobserved unobserved;
    log.add([tensor, before = tensor.clone()] {
      const Unobserved restoring;
      if (!tensor.is_sparse()) tensor.resize_as_sparse_(before);
      tensor.copy_(before);
    });
  }

  static std::unique_ptr<at::ObserverContext> beforeCall(const at::RecordFunction& call) {
    // Not operator_schema(), which makes a copy.
    const auto name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    const c10::FunctionSchema* schema = op ? &op->schema() : nullptr;
    if (innermost == nullptr || schema == nullptr ||
        call.inputs().size() < schema->arguments().size()) {
      return nullptr;
    }
    auto context = std::make_unique<Inputs>();
    context->journal = innermost;
    context->results = schema->returns().size();
    const size_t first = call.inputs().size() - schema->arguments().size();
    for (size_t i = 0; i < schema->arguments().size(); ++i) {
      const c10::Argument& argument = schema->arguments()[i];
      const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      // Normalisation updates these without its schema saying so.
      const bool statistics = argument.name().starts_with("running_");
      const c10::IValue& input = call.inputs()[first + i];
      if (input.isTensor() && isSparse(input.toTensor())) {
        // A result may be its indices or its values, whose memory is then not new.
        context->results = 0;
        if (written) innermost->saveSparse(input.toTensor());
      }
      forEachTensor(input, [&](const at::Tensor& tensor) {
        context->storages.push_back(storageOf(tensor));
        if (written && !statistics) innermost->written.insert(storageOf(tensor));
        if (written || statistics) innermost->save(tensor);
      });
    }
    return context;
  }

  static void afterCall(const at::RecordFunction& call, at::ObserverContext* context) {
    if (context == nullptr) return;
    const auto& inputs = static_cast<const Inputs&>(*context);
    // From a script, the outputs come with all else that is on the interpreter's stack.
    const auto& outputs = call.outputs();
    for (size_t i = outputs.size() - std::min(outputs.size(), inputs.results); i < outputs.size();
         ++i) {
      forEachTensor(outputs[i], [&](const at::Tensor& tensor) {
        const c10::StorageImpl* storage = storageOf(tensor);
        if (std::find(inputs.storages.begin(), inputs.storages.end(), storage) ==
            inputs.storages.end()) {
          inputs.journal->created.try_emplace(storage, weakStorageOf(tensor));
        }
      });
    }
  }
};

thread_local Journal::State* Journal::State::innermost = nullptr;

Journal::Journal() : state_(std::make_unique<State>()) {
  state_->outer = std::exchange(State::innermost, state_.get());
  if (state_->outer != nullptr) return;  // That one's callback serves the innermost.
  state_->callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(State::beforeCall, State::afterCall)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
}

Journal::~Journal() {
  if (state_->outer == nullptr) at::removeCallback(state_->callback);
  State::innermost = state_->outer;
}

void Journal::willWrite(const at::Tensor& tensor) { state_->save(tensor); }

void Journal::watch(const at::Tensor& tensor) {
  if (isSparse(tensor) && tensor.is_leaf()) {
    state_->olderSparse.emplace(tensor.unsafeGetTensorImpl(), tensor);
    state_->log.add([tensor, grad = tensor.grad(), required = tensor.requires_grad()] {
      tensor.set_requires_grad(required).mutable_grad() = grad;
    });
  }
  if (storageOf(tensor) == nullptr || !tensor.is_leaf() ||
      state_->created.contains(storageOf(tensor)) ||
      !state_->saved.insert(tensor.unsafeGetTensorImpl()).second) {
    return;
  }
  state_->log.add(
      [tensor, data = tensor.variable_data(), grad = tensor.grad(),
       required = tensor.requires_grad()] { restoreLeaf(tensor, data, grad, required); });
}

bool Journal::wasWritten(const at::Tensor& tensor) const {
  return state_->written.contains(storageOf(tensor)) && state_->saved.contains(storageOf(tensor));
}

bool Journal::wasMade(const at::Tensor& tensor) const {
  return state_->created.contains(storageOf(tensor));
}

UndoLog& Journal::log() { return state_->log; }

void Journal::rollBack() {
  state_->log.rollBack();
  state_->saved.clear();
}

}  // namespace oge
