#include "frontends/eager/engine.h"

#include <ATen/ATen.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/variable.h>

#include "frontends/eager/bindings.h"
#include "frontends/eager/blocks.h"
#include "frontends/eager/user_code.h"
#include "primitives/all.h"
#include "primitives/presence.h"

namespace oge {
namespace {

/// Each order of a derivative has some three times the nodes of the last.
constexpr size_t kMostAutogradNodes = 500'000;

/// A tensor whose .grad the engine may add to, and that .grad before it does.
struct Receiver {
  at::Tensor tensor;
  Expr tap;
  at::Tensor grad;
  int64_t version = 0;
  Variable* before = nullptr;
};

std::vector<Receiver> findReceivers(Recorder& recorder, const EngineRequest& request,
                                    const std::vector<torch::autograd::Node*>& nodes) {
  std::vector<at::Tensor> tensors;
  if (request.accumulate) tensors = request.inputs;
  for (torch::autograd::Node* node : nodes) {
    if (request.accumulate && request.inputs.empty()) tensors.push_back(leafOf(*node));
    for (const auto& hook : node->retains_grad_hooks()) {
      tensors.push_back(recorder.bindings().tensorOf(*node, static_cast<uint32_t>(hook.first)));
    }
  }
  std::vector<Receiver> receivers;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    Receiver receiver{
        tensor, recorder.variableOf(tensor)->state.edge, tensor.mutable_grad(), 0, {}};
    if (!receiver.tap) continue;
    if (receiver.grad.defined()) {
      receiver.version = static_cast<int64_t>(receiver.grad._version());
      receiver.before = recorder.variableOf(receiver.grad);
    }
    receivers.push_back(std::move(receiver));
  }
  return receivers;
}

void bindGrad(Recorder& recorder, const Receiver& receiver, Expr g, bool createGraph) {
  at::Tensor& grad = receiver.tensor.mutable_grad();
  const bool same = grad.is_same(receiver.grad);
  if (!grad.defined() || (same && static_cast<int64_t>(grad._version()) == receiver.version))
    return;
  const Variable* sum = recorder.functionaliser().accumulate({receiver.before, {}, same},
                                                             receiver.tap, g, createGraph);
  if (same) return;
  // The engine may have kept the memory of a tensor that something else still stands for.
  const at::AutoGradMode mode(createGraph);
  grad = grad.is_sparse() ? grad.to_dense() : grad.clone();
  recorder.bind(grad, sum->state.value);
}

/// Hooks and Functions must run on the recording thread, also for CUDA tensors.
class OnThisThread {
 public:
  OnThisThread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }
  ~OnThisThread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(before_); }
  OnThisThread(const OnThisThread&) = delete;
  OnThisThread& operator=(const OnThisThread&) = delete;

 private:
  bool before_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

}  // namespace

EngineResult recordEngine(Recorder& recorder, const EngineRequest& request,
                          const std::function<std::vector<at::Tensor>()>& run) {
  const Recorder::Pause pause(recorder);
  const OriginScope origin(
      recorder.originOf(request.accumulate ? "backward" : "torch.autograd.grad"));
  Exprs outputs;
  Exprs seeds;
  torch::autograd::edge_list roots;
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    const at::Tensor& output = request.outputs[i];
    if (!output.requires_grad()) return {run(), {}};  // PyTorch has its own message for this.
    outputs.push_back(recorder.variableOf(output)->state.edge);
    const bool given = i < request.seeds.size() && request.seeds[i].defined();
    seeds.push_back(given ? recorder.valueOf(request.seeds[i]) : fullLike(outputs.back(), 1));
    roots.push_back(torch::autograd::impl::gradient_edge(output));
  }
  const std::vector<torch::autograd::Node*> nodes = reachableNodes(roots);
  if (nodes.size() > kMostAutogradNodes) {
    refuse("it passes through more than " + std::to_string(kMostAutogradNodes) + " operators",
           "Take a derivative of lower order, or through fewer operators.");
  }
  const std::vector<Receiver> receivers = findReceivers(recorder, request, nodes);
  Exprs targets;
  for (const at::Tensor& input : request.inputs)
    targets.push_back(recorder.variableOf(input)->state.edge);
  for (const Receiver& receiver : receivers) targets.push_back(receiver.tap);

  if (script::Memory* memory = recorder.memoryOfBlocks()) {
    memory->checkComplete(outputs, targets, request.accumulate);
  }
  for (const Receiver& receiver : receivers) {
    Savepoint* savepoint = recorder.bindings().savepoint;
    if (savepoint != nullptr) savepoint->watch(receiver.tensor);
    if (savepoint != nullptr && receiver.grad.defined()) savepoint->willUse(receiver.grad, true);
  }

  const ZerosWatch zeros;
  const auto checked = [&](Expr g) {
    zeros.check(g, [&](Expr holds, const std::string& text) {
      recorder.assumptions().add(holds, text, zeros.isLikely());
    });
    return g;
  };
  Backward backward(outputs, seeds, targets);
  UserCode userCode(recorder, backward, nodes);
  std::vector<at::Tensor> results;
  {
    const OnThisThread onThisThread;
    results = run();
  }
  for (const Receiver& receiver : receivers) {
    const bool isLeaf = receiver.tensor.is_leaf();
    bindGrad(recorder, receiver,
             checked(isLeaf ? backward.gradientOf(receiver.tap)
                            : userCode.reportedGradient(receiver.tap)),
             request.createGraph);
  }
  const at::AutoGradMode mode(request.createGraph);
  std::vector<at::Tensor> presences(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) continue;
    const Expr g = checked(userCode.capturedGradient(targets[i], results[i]));
    if (g && !isAlwaysPresent(g)) {
      presences[i] = at::ones({}, at::TensorOptions(at::kBool).device(at::kCPU));
      recorder.bind(presences[i], presenceOf(g));
    }
    results[i] = results[i].is_sparse() ? results[i].to_dense() : results[i].clone();
    recorder.bind(results[i], !g                    ? zerosLike(targets[i])
                              : request.createGraph ? g
                                                    : stopGradient(g));
  }
  return {results, presences};
}

}  // namespace oge
