#include <pybind11/stl.h>

#include <algorithm>
#include <memory>

#include "frontends/eager/bindings.h"
#include "frontends/eager/recorder.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/differentiate.h"
#include "primitives/map.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

using Tensors = std::vector<at::Tensor>;

void adopt(const at::Tensor& tensor, Expr value) {
  recorder().bind(tensor, tensor.requires_grad() ? value : stopGradient(value));
}

/// One call of vmap. The tensors that it binds were computed while the recorder was paused.
class Map {
 public:
  /// It has one sample for each entry along the first axis of `mapped`.
  Map(const at::Tensor& mapped, bool separateDraws)
      : level_(mapLevel(recorder().valueOf(mapped).size(0))) {
    if (separateDraws) draws_ = std::make_unique<SeparateDraws>(level_);
  }

  void enter(const at::Tensor& whole, const at::Tensor& sample) const {
    const OriginScope origin(recorder().originOf("torch.vmap"));
    const Expr x = recorder().valueOf(whole);
    const Expr count = sampleCount(level_);
    const Expr agreed = checked(x, eq(x.size(0), count),
                                "the inputs of vmap differ in the size of the mapped axis");
    adopt(sample, enterMap(reshape(agreed, withSize(x.shape(), 0, count)), level_));
  }

  void exit(const at::Tensor& sample, const at::Tensor& whole) const {
    const OriginScope origin(recorder().originOf("torch.vmap"));
    adopt(whole, exitMap(recorder().valueOf(sample), level_));
  }

  void close() { draws_.reset(); }

 private:
  Expr level_;
  std::unique_ptr<SeparateDraws> draws_;
};

/// The nodes that the engine would pass on its way back from these tensors.
std::vector<torch::autograd::Node*> nodesBehind(const Tensors& outputs) {
  torch::autograd::edge_list roots;
  for (const at::Tensor& output : outputs) {
    if (output.grad_fn()) roots.push_back(torch::autograd::impl::gradient_edge(output));
  }
  return reachableNodes(roots);
}

/// With `since`, only the nodes from that sequence number on count, which leaves' nodes are not.
bool hasHooks(const Tensors& outputs, std::optional<uint64_t> since) {
  return std::ranges::any_of(nodesBehind(outputs), [&](torch::autograd::Node* node) {
    if (since && (node->sequence_nr() < *since || leafOf(*node).defined())) return false;
    return !node->tensor_pre_hooks().empty() || !node->pre_hooks().empty() ||
           !node->post_hooks().empty();
  });
}

bool hasFunctions(const Tensors& outputs) {
  return std::ranges::any_of(nodesBehind(outputs), [](torch::autograd::Node* node) {
    return isUserFunction(*node) && !recorder().bindings().isUnseen(*node);
  });
}

/// Forward mode ignores no_grad, and the derivative of the pullback cannot.
void refuseCuts(const Tensors& outputs, const Tensors& inputs) {
  if (recorder().cuts.empty()) return;
  Exprs roots;
  for (const at::Tensor& output : outputs) roots.push_back(recorder().valueOf(output));
  std::unordered_set<Expr> needed, moving;
  for (const at::Tensor& x : inputs) moving.insert(recorder().variableOf(x)->state.edge);
  const auto isFloat = [](Expr x) { return isInexact(x.dtype()); };
  const auto moves = [&](Expr x) { return moving.contains(x); };
  for (const Node* node : oge::nodesBehind(roots, isFloat)) {
    const bool passes = std::ranges::any_of(node->dependencies(), moves);
    for (const Expr x : node->outputs) {
      needed.insert(x);
      if (passes && x.active()) moving.insert(x);
    }
  }
  for (const auto& [result, operands] : recorder().cuts) {
    if (!needed.contains(result) || std::ranges::none_of(operands, moves)) continue;
    throw Refusal(*result.node().origin, "forward mode passes through no_grad here",
                  "Use detach() to stop a derivative, or take this out of no_grad.");
  }
}

/// Forward mode without the engine. Binds `results`, which hold the example's values.
void pushForward(const Tensors& outputs, const Tensors& inputs, const Tensors& tangents,
                 const Tensors& results) {
  const OriginScope origin(recorder().originOf("torch.func.jvp"));
  Exprs values, seeds, variables, directions;
  for (const at::Tensor& output : outputs) {
    values.push_back(recorder().valueOf(output));
    seeds.push_back(leaf(zerosLike(values.back())));
  }
  for (const at::Tensor& x : inputs) variables.push_back(recorder().variableOf(x)->state.edge);
  Exprs pulled;
  const Exprs gradients = differentiate(values, seeds, variables);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i]) continue;
    pulled.push_back(gradients[i]);
    directions.push_back(recorder().valueOf(tangents.at(i)));
  }
  const Exprs pushed = differentiate(pulled, directions, seeds);
  for (size_t i = 0; i < pushed.size(); ++i) {
    adopt(results.at(i), pushed[i] ? pushed[i] : zerosLike(values[i]));
  }
}

}  // namespace

void bindMaps(pybind11::module_& module) {
  pybind11::class_<Map>(module, "Map")
      .def(pybind11::init<const at::Tensor&, bool>())
      .def("enter", &Map::enter)
      .def("exit", &Map::exit)
      .def("close", &Map::close);
  // Tensor._version is missing under inference mode.
  module.def("write_count",
             [](const at::Tensor& x) { return recorder().variableOf(x)->root->state.version; });
  module.def("has_hooks", &hasHooks);
  module.def("has_functions", &hasFunctions);
  module.def("refuse_cuts", &refuseCuts);
  module.def("push_forward", &pushForward);
  module.def("bind_like", [](const at::Tensor& copy, const at::Tensor& source) {
    recorder().bind(copy, recorder().valueOf(source));
  });
}

}  // namespace oge::python
