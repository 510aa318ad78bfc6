#include "frontends/eager/stash.h"

#include <torch/csrc/jit/ir/ir.h>

namespace oge {
namespace {

namespace tracer = torch::jit::tracer;

constexpr size_t kLongestList = 64;

/// Sets the tracer's state, but not the dispatch key that makes it build a graph.
void setStateAlone(std::shared_ptr<tracer::TracingState> state) {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  // The tracer asserts that its key is not excluded, as it is inside torch.tensor().
  c10::impl::tls_set_dispatch_key_excluded(c10::DispatchKey::Tracer, false);
  tracer::setTracingState(std::move(state));
  c10::impl::_force_tls_local_dispatch_key_set(keys);
}

/// The tracer's functions read the thread's state, even those that are given one, and it is null
/// whenever the recorder is paused.
class WithState {
 public:
  explicit WithState(std::shared_ptr<tracer::TracingState> state) {
    setStateAlone(std::move(state));
  }
  ~WithState() { setStateAlone(before_); }
  WithState(const WithState&) = delete;
  WithState& operator=(const WithState&) = delete;

 private:
  std::shared_ptr<tracer::TracingState> before_ = tracer::getTracingState();
};

/// The notes are private. The tracer's own way to add an argument to a node reads them for us.
template <class T>
const torch::jit::Value* take(const std::shared_ptr<tracer::TracingState>& state,
                              const std::string& argument, const T& placeholder) {
  torch::jit::Node* node = state->graph->create(c10::prim::Print, 0);
  const WithState present(state);
  tracer::addInputs(node, argument.c_str(), placeholder);
  const torch::jit::Value* value = node->input();
  node->destroy();
  return value;
}

}  // namespace

Stash::Stash()
    : state_(std::make_shared<tracer::TracingState>()), outer_(tracer::getTracingState()) {
  state_->warn = false;
  state_->graph->addInput();
}

Stash::~Stash() {
  clear();
  tracer::setTracingState(outer_);
}

void Stash::setTracing(bool on) {
  setStateAlone(on ? state_ : nullptr);
  c10::impl::tls_set_dispatch_key_included(c10::DispatchKey::Tracer, false);
}

at::Tensor Stash::takeNumber(const std::string& argument) {
  return tensorBehind(take(state_, argument, at::Scalar(0)));
}

std::vector<at::Tensor> Stash::takeList(const std::string& argument, size_t length) {
  // A note may be longer than the list, and its gaps are filled from here.
  const std::vector<int64_t> zeros(std::max(length, kLongestList));
  const torch::jit::Node* list =
      take(state_, argument, at::IntArrayRef(zeros.data(), length))->node();
  std::vector<at::Tensor> tensors;
  for (const torch::jit::Value* item : list->inputs()) tensors.push_back(tensorBehind(item));
  tensors.resize(length);
  return tensors;
}

void Stash::clear() {
  // Python's signatures name these differently from the schemas, or use them without any call.
  for (const char* name :
       {"input", "self", "other", "value", "alpha", "beta", "dim", "start", "end", "step", "index",
        "exponent", "length", "n", "k", "seed", "fill_value"}) {
    takeNumber(name);
  }
  for (const char* name : {"size", "shape", "dim", "dims", "sizes", "repeats"}) takeList(name, 1);
}

void Stash::introduce(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) return;
  // Only a scalar can be given for a number, so the others need no value of their own.
  torch::jit::Value* value = state_->graph->inputs().front();
  if (tensor.dim() == 0) {
    value = state_->graph->addInput();
    scalars_.emplace(value, WeakTensor(tensor.getIntrusivePtr()));
  }
  state_->setValue(tensor, value);
}

bool Stash::isTracedSize(const at::Tensor& tensor) const {
  if (tensor.dim() != 0 || tensor.scalar_type() != at::kLong || !state_->hasValue(tensor))
    return false;
  const WithState present(state_);
  return state_->getValue(tensor)->node()->kind() == c10::prim::NumToTensor;
}

at::Tensor Stash::tensorBehind(const torch::jit::Value* number) const {
  const torch::jit::Node* conversion = number->node();
  if (conversion->inputs().size() == 1) number = conversion->input();
  if (const auto found = scalars_.find(number); found != scalars_.end()) {
    return at::Tensor(found->second.lock());
  }
  // The tracer holds a tensor that it does not know as a constant.
  const torch::jit::Node* node = number->node();
  const bool holdsTensor = node->kind() == c10::prim::Constant &&
                           node->hasAttribute(c10::attr::value) &&
                           node->kindOf(c10::attr::value) == torch::jit::AttributeKind::t;
  return holdsTensor ? node->t(c10::attr::value) : at::Tensor();
}

}  // namespace oge
