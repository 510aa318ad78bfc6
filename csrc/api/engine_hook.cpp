#include "api/engine_hook.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

#include <atomic>

#include "frontends/eager/bindings.h"
#include "frontends/eager/engine.h"

namespace oge {
namespace {

namespace autograd = torch::autograd;

thread_local const CallLog* hookedLog = nullptr;
std::atomic<autograd::Engine*> realEngine = nullptr;

/// The tensor that the caller named, of which the engine is told only the edge.
at::Tensor tensorAt(const autograd::Edge& edge, Recorder& recorder) {
  const Recorder::Pause pause(recorder);
  const auto isAt = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.requires_grad() && tensor.grad_fn() == edge.function &&
           tensor.output_nr() == edge.input_nr;
  };
  if (at::Tensor leaf = leafOf(*edge.function); leaf.defined()) return leaf;
  at::Tensor noted = recorder.bindings().tensorOf(*edge.function, edge.input_nr);
  if (isAt(noted)) return noted;
  // The result of an autograd Function gets its edge after the call that computed it.
  for (const at::Tensor& tensor : hookedLog->liveResults()) {
    if (isAt(tensor)) return tensor;
  }
  throw Refusal({}, "a gradient is taken of, or for, a tensor that was computed before the call",
                "Compute it inside the exported function.");
}

/// The parameters of execute() differ among releases, so the last ones are deduced.
template <class Execute>
class RecordingEngine;

template <class... Rest>
class RecordingEngine<autograd::variable_list (autograd::Engine::*)(
    const autograd::edge_list&, const autograd::variable_list&, bool, bool, bool,
    const autograd::edge_list&, Rest...)> : public autograd::Engine {
 public:
  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& seeds, bool keepGraph,
                                  bool createGraph, bool accumulate,
                                  const autograd::edge_list& targets, Rest... rest) override {
    Recorder& recorder = *Recorder::current();
    EngineRequest request{{}, seeds, {}, createGraph, accumulate};
    for (const autograd::Edge& root : roots) request.outputs.push_back(tensorAt(root, recorder));
    std::vector<size_t> places;
    for (size_t i = 0; i < targets.size(); ++i) {
      // This stands for a leaf that nothing was computed from. Its gradient stays undefined.
      if (dynamic_cast<autograd::Identity*>(targets[i].function.get()) != nullptr) continue;
      request.inputs.push_back(tensorAt(targets[i], recorder));
      places.push_back(i);
    }

    autograd::variable_list results;
    const auto [recorded, presences] = recordEngine(recorder, request, [&] {
      results = realEngine.load()->execute(roots, seeds, keepGraph, createGraph, accumulate,
                                           targets, rest...);
      std::vector<at::Tensor> asked;
      for (size_t i = 0; i < places.size() && !accumulate; ++i) asked.push_back(results[places[i]]);
      return asked;
    });
    for (size_t i = 0; i < recorded.size(); ++i) results[places[i]] = recorded[i];
    return results;
  }
};

autograd::Engine& chooseEngine() {
  if (hookedLog == nullptr || Recorder::listening() == nullptr) return *realEngine.load();
  // It starts no threads. It is never destroyed, since libtorch may be gone by then.
  static auto* const recording = new RecordingEngine<decltype(&autograd::Engine::execute)>();
  return *recording;
}

}  // namespace

// libtorch does not tell which stub it had, so ours stays and leads to the engine that it gave.
// It is set each time, because importing torch into an embedded Python replaces it.
EngineHook::EngineHook(const CallLog& log) : outer_(std::exchange(hookedLog, nullptr)) {
  realEngine = &autograd::Engine::get_default_engine();
  autograd::set_default_engine_stub(chooseEngine);
  hookedLog = &log;
}

EngineHook::~EngineHook() { hookedLog = outer_; }

}  // namespace oge
