#include "record/stash.h"

#include <torch/csrc/jit/ir/ir.h>

namespace oge {
namespace {

namespace tracer = torch::jit::tracer;

constexpr size_t kLongestList = 64;

/// The tracer has seen no tensor, so it holds each as a constant, and converts that to a number.
at::Tensor tensorBehind(const torch::jit::Value* number) {
  const torch::jit::Node* node = number->node();
  if (node->kind() != c10::prim::Constant && node->inputs().size() == 1)
    node = node->input()->node();
  const bool holdsTensor = node->kind() == c10::prim::Constant &&
                           node->hasAttribute(c10::attr::value) &&
                           node->kindOf(c10::attr::value) == torch::jit::AttributeKind::t;
  return holdsTensor ? node->t(c10::attr::value) : at::Tensor();
}

/// The notes are private. The tracer's own way to add an argument to a node reads them for us.
template <class T>
const torch::jit::Value* take(const std::shared_ptr<tracer::TracingState>& state,
                              const std::string& argument, const T& placeholder) {
  torch::jit::Node* node = state->graph->create(c10::prim::Print, 0);
  tracer::addInputs(node, argument.c_str(), placeholder);
  const torch::jit::Value* value = node->input();
  node->destroy();
  return value;
}

}  // namespace

Stash::Stash()
    : state_(std::make_shared<tracer::TracingState>()), outer_(tracer::getTracingState()) {
  state_->warn = false;
}

Stash::~Stash() {
  clear();
  tracer::setTracingState(outer_);
}

void Stash::setTracing(bool on) {
  tracer::setTracingState(on ? state_ : nullptr);
  c10::impl::tls_set_dispatch_key_included(c10::DispatchKey::Tracer, false);
}

at::Tensor Stash::takeNumber(const std::string& argument) {
  return tensorBehind(take(state_, argument, at::Scalar(0)));
}

std::vector<at::Tensor> Stash::takeList(const std::string& argument, size_t length) {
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
  if (tensor.requires_grad()) state_->setValue(tensor, state_->graph->addInput());
}

void Stash::forget(const at::Tensor& tensor) { state_->delValue(tensor); }

}  // namespace oge
