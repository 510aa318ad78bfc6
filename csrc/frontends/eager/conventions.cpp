#include "frontends/eager/conventions.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>

#include <mutex>
#include <thread>

#include "ops/conventions.h"

namespace oge {
namespace {

void probe() {
  const at::Tensor x = at::zeros({}, at::kFloat).requires_grad_();
  // The node is called directly, since the engine may be one that records.
  const auto gradients = (*at::clamp_min(x, 0).grad_fn())({at::ones_like(x)});
  conventions().clampPassesAtBounds = gradients.at(0).item<float>() == 1;
  const auto tie = (*at::fmax(x, x.detach()).grad_fn())({at::ones_like(x)});
  conventions().firstWinsTies = tie.at(0).item<float>() == 1;
}

}  // namespace

void adoptConventions() {
  static std::once_flag once;
  // A new thread has none of the caller's modes: no_grad, inference, tracing or autocast.
  std::call_once(once, [] { std::thread(probe).join(); });
}

}  // namespace oge
