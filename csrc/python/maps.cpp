#include <algorithm>
#include <memory>

#include "primitives/all.h"
#include "primitives/map.h"
#include "python/bindings.h"
#include "record/bindings.h"
#include "record/recorder.h"

namespace oge::python {
namespace {

Recorder& recorder() {
  Recorder* current = Recorder::current();
  if (current == nullptr) throw std::logic_error("no model is being recorded");
  return *current;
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
    bind(sample, enterMap(reshape(agreed, withSize(x.shape(), 0, count)), level_));
  }

  void exit(const at::Tensor& sample, const at::Tensor& whole) const {
    const OriginScope origin(recorder().originOf("torch.vmap"));
    bind(whole, exitMap(recorder().valueOf(sample), level_));
  }

  void close() { draws_.reset(); }

 private:
  static void bind(const at::Tensor& tensor, Expr value) {
    recorder().bind(tensor, tensor.requires_grad() ? value : stopGradient(value));
  }

  Expr level_;
  std::unique_ptr<SeparateDraws> draws_;
};

/// Whether the engine would call a hook on its way back from this tensor.
bool hasHooks(const at::Tensor& output) {
  if (!output.requires_grad()) return false;
  const auto nodes = reachableNodes({torch::autograd::impl::gradient_edge(output)});
  return std::ranges::any_of(nodes, [](torch::autograd::Node* node) {
    return !node->tensor_pre_hooks().empty() || !node->pre_hooks().empty() ||
           !node->post_hooks().empty();
  });
}

}  // namespace

void bindMaps(pybind11::module_& module) {
  pybind11::class_<Map>(module, "Map")
      .def(pybind11::init<const at::Tensor&, bool>())
      .def("enter", &Map::enter)
      .def("exit", &Map::exit)
      .def("close", &Map::close);
  module.def("has_hooks", &hasHooks);
  module.def("bind_like", [](const at::Tensor& copy, const at::Tensor& source) {
    recorder().bind(copy, recorder().valueOf(source));
  });
}

}  // namespace oge::python
