#include "frontends/eager/bindings.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <string_view>
#include <typeinfo>
#include <unordered_set>

#include "backends/aten/tensors.h"
#include "frontends/eager/blocks.h"
#include "primitives/all.h"
#include "primitives/complex.h"

namespace oge {
namespace {

constexpr uint64_t kNoHistory = UINT64_MAX;

uint64_t historyOf(const at::Tensor& tensor) {
  // Asking a view from under no_grad for its history throws once it has been written to.
  const auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
  if (view != nullptr && view->has_bw_view() && !view->grad_fn_ &&
      view->get_creation_meta() == torch::autograd::CreationMeta::NO_GRAD_MODE) {
    return kNoHistory;
  }
  return tensor.requires_grad() && tensor.grad_fn() ? tensor.grad_fn()->sequence_nr() : kNoHistory;
}

int signsOf(const at::Tensor& tensor) {
  return (tensor.is_conj() ? 1 : 0) + (tensor.is_neg() ? 2 : 0);
}

bool isStoredConstant(Expr x) {
  x = stripped(x);
  if (x.is(prim::from_pairs)) x = x.node()[0];
  return x.is(prim::constant) && x.node().payload;
}

/// The bytes of its storage that a tensor spans.
std::pair<int64_t, int64_t> span(int64_t offset, at::IntArrayRef sizes, at::IntArrayRef strides,
                                 at::ScalarType dtype) {
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  return {offset * width, (last + 1) * width};
}

}  // namespace

bool isUserFunction(const torch::autograd::Node& node) {
  const std::string_view type = typeid(node).name();
  return type.find("PyNode") != std::string_view::npos ||
         type.find("CppNode") != std::string_view::npos;
}

std::vector<torch::autograd::Node*> reachableNodes(const torch::autograd::edge_list& roots) {
  std::vector<torch::autograd::Node*> nodes;
  std::unordered_set<torch::autograd::Node*> seen;
  const auto visit = [&](const torch::autograd::edge_list& edges) {
    for (const auto& edge : edges) {
      if (edge.function && seen.insert(edge.function.get()).second)
        nodes.push_back(edge.function.get());
    }
  };
  visit(roots);
  // NOLINTNEXTLINE(modernize-loop-convert): it grows.
  for (size_t next = 0; next < nodes.size(); ++next) visit(nodes[next]->next_edges());
  return nodes;
}

at::Tensor leafOf(torch::autograd::Node& node) {
  const auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(&node);
  return accumulator == nullptr ? at::Tensor() : accumulator->variable;
}

bool Bindings::Window::shows(const at::Tensor& tensor) const {
  return tensor.storage_offset() == offset && tensor.sizes() == at::IntArrayRef(sizes) &&
         tensor.strides() == at::IntArrayRef(strides) && tensor.scalar_type() == dtype &&
         signsOf(tensor) == signs;
}

Variable* Bindings::find(const at::Tensor& tensor) const {
  const auto found = tensors_.find(tensor.unsafeGetTensorImpl());
  return found == tensors_.end() ? nullptr : found->second.variable;
}

template <class Map>
void Bindings::willChange(Map& map, const typename Map::key_type& key) {
  if (savepoint == nullptr) return;
  const auto found = map.find(key);
  if (found == map.end()) return savepoint->log().add([&map, key] { map.erase(key); });
  savepoint->log().add([&map, key, old = found->second] { map.insert_or_assign(key, old); });
}

void Bindings::noteUnseen(uint64_t first, uint64_t end) {
  if (first == end) return;
  unseen_.erase(unseen_.upper_bound(first), unseen_.upper_bound(end));
  unseen_[end] = first;
}

bool Bindings::isUnseen(const torch::autograd::Node& node) const {
  const auto range = unseen_.upper_bound(node.sequence_nr());
  return range != unseen_.end() && range->second <= node.sequence_nr();
}

void Bindings::bind(const at::Tensor& tensor, Variable* variable) {
  willChange(tensors_, tensor.unsafeGetTensorImpl());
  tensors_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            Bound{WeakTensor(tensor.getIntrusivePtr()), variable, kNoHistory});
  const c10::StorageImpl* storage = storageOf(tensor);
  if (storage == nullptr) return;
  willChange(memories_, storage);
  Memory& memory = memories_.try_emplace(storage, Memory{weakStorageOf(tensor), {}}).first->second;
  if (memory.windows.empty() || memory.windows.back().variable != variable) {
    memory.windows.push_back({tensor.storage_offset(), tensor.sizes().vec(), tensor.strides().vec(),
                              tensor.scalar_type(), signsOf(tensor), variable});
  }
}

void Bindings::bindExisting(const at::Tensor& tensor, Variable* variable) {
  journal_.watch(tensor);
  older_.emplace_back(tensor.getIntrusivePtr());
  if (tensor.is_leaf() && tensor.grad().defined()) {
    earlierGrads_.try_emplace(tensor.grad().unsafeGetTensorImpl(), tensor.grad().getIntrusivePtr());
  }
  if (const auto found = memories_.find(storageOf(tensor)); found != memories_.end()) {
    const auto [first, end] =
        span(tensor.storage_offset(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
    for (const Window& other : found->second.windows) {
      const auto [otherFirst, otherEnd] =
          span(other.offset, other.sizes, other.strides, other.dtype);
      found->second.entangled |= first < otherEnd && otherFirst < end;
    }
  }
  bind(tensor, variable);
}

std::vector<at::Tensor> Bindings::olderTensors() const {
  std::vector<at::Tensor> tensors;
  for (const WeakTensor& weak : older_) {
    if (auto alive = weak.lock()) tensors.emplace_back(std::move(alive));
  }
  return tensors;
}

void Bindings::checkWritable(const at::Tensor& tensor) const {
  const auto found = memories_.find(storageOf(tensor));
  if (found != memories_.end() && found->second.entangled) {
    refuse("it writes to memory that another tensor from outside the model's call also shows",
           "Make such views inside forward, or clone() them.");
  }
}

std::vector<Variable*> Bindings::ownersOf(const at::Tensor& tensor) const {
  std::vector<Variable*> owners;
  const auto found = memories_.find(storageOf(tensor));
  if (found == memories_.end()) return owners;
  for (const Window& window : found->second.windows) {
    Variable* root = window.variable->root;
    if (std::ranges::find(owners, root) == owners.end()) owners.push_back(root);
  }
  return owners;
}

void Bindings::noteWrite(const at::Tensor& tensor) {
  const auto found = memories_.find(storageOf(tensor));
  if (found == memories_.end()) return;
  willChange(memories_, found->first);
  found->second.lastWrite = at::sequence_number::peek();
  if (savepoint != nullptr) savepoint->willUse(tensor, true);
}

uint64_t Bindings::lastWrite(const at::Tensor& tensor) const {
  const auto found = memories_.find(storageOf(tensor));
  return found == memories_.end() ? 0 : found->second.lastWrite;
}

// A saved output comes back from autograd, and `.data` from PyTorch, as a new tensor on old memory.
Variable* Bindings::adoptAlias(const at::Tensor& tensor, const Memory& memory) {
  const auto edge = edges_.find({historyOf(tensor), tensor.output_nr()});
  if (edge != edges_.end()) {
    Variable* alias = functionaliser_.detach(edge->second.variable);
    alias->state.edge = edge->second.tap;
    alias->state.value = tap(alias->state.value, alias->state.edge);
    alias->state.isLeaf = false;
    return alias;
  }
  for (const Window& window : memory.windows) {
    if (window.shows(tensor)) return functionaliser_.detach(window.variable);
  }
  Variable* first = memory.windows.front().variable;
  const bool unchanged = first->root->state.version == 0;
  if (unchanged && (functionaliser_.read(first).value()->varies & ~unsigned{kWithWeights}) == 0) {
    return nullptr;
  }
  refuse("it reads a computed tensor through a view that no operator made",
         "Make the view with view(), reshape() or indexing.");
}

Variable* Bindings::adopt(const at::Tensor& tensor) {
  if (tensor.key_set().has_any(
          c10::DispatchKeySet({c10::DispatchKey::FuncTorchGradWrapper,
                               c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched,
                               c10::DispatchKey::Functionalize, c10::DispatchKey::Python}))) {
    refuse("it gets a wrapper tensor whose origin cannot be followed", "Use plain tensors.");
  }
  const auto memory = memories_.find(storageOf(tensor));
  if (Variable* alias = memory == memories_.end() ? nullptr : adoptAlias(tensor, memory->second)) {
    bind(tensor, alias);
    if (alias->requiresGrad())
      tensors_.at(tensor.unsafeGetTensorImpl()).history = historyOf(tensor);
    return alias;
  }
  // As a weight, an earlier gradient is not folded away, and the export can warn of it.
  Variable* variable =
      functionaliser_.create(earlierGrads_.contains(tensor.unsafeGetTensorImpl())
                                 ? shownBy(weight("tensor.grad", toDType(tensor.scalar_type()),
                                                  tensor.sizes().vec(), toBytes(tensor, true)))
                                 : toConstant(tensor));
  bindExisting(tensor, variable);
  return variable;
}

void Bindings::becomeOpaque(Variable* variable, const Exprs& inputs, const std::string& name) {
  Origin origin = Builder::current().origin();
  origin.op = name;
  const OriginScope scope(std::move(origin));
  if (functionaliser_.beforeChange) functionaliser_.beforeChange(variable);
  const Expr value = tap(opaque({functionaliser_.read(variable)}, inputs).front());
  variable->state.value = variable->state.edge = value;
  variable->state.isLeaf = false;
}

void Bindings::followHistory(const at::Tensor& tensor, Bound& bound) {
  Variable* variable = bound.variable;
  const uint64_t history = historyOf(tensor);
  if (history != bound.history) willChange(tensors_, tensor.unsafeGetTensorImpl());
  if (history == kNoHistory) {
    if (tensor.requires_grad() && !variable->state.isLeaf)
      functionaliser_.setRequiresGrad(variable, false);
    functionaliser_.setRequiresGrad(variable, tensor.requires_grad());
    bound.history = history;
    return;
  }
  functionaliser_.read(variable);
  if (history != bound.history) {
    bound.history = history;
    torch::autograd::Node& node = *tensor.grad_fn();
    Exprs inputs;
    if (isUserFunction(node) && !isUnseen(node)) {
      for (const auto& edge : node.next_edges()) {
        if (const Expr x = edge.function ? tapOf(*edge.function, edge.input_nr) : Expr())
          inputs.push_back(x);
      }
      becomeOpaque(variable, inputs, node.name());
    } else if (!variable->requiresGrad() && isStoredConstant(variable->state.value)) {
      // It was computed before the recording, from leaves that the model may differentiate for.
      for (torch::autograd::Node* earlier : reachableNodes({{tensor.grad_fn(), 0}})) {
        if (leafOf(*earlier).defined()) inputs.push_back(tapOf(*earlier, 0));
      }
      std::erase(inputs, Expr());
      becomeOpaque(variable, inputs, "a tensor that was computed before the model was called");
    } else if (!variable->requiresGrad()) {
      functionaliser_.setRequiresGrad(variable, true);
      variable->state.isLeaf = false;
    }
  }
  if (!edges_.contains({history, tensor.output_nr()})) {
    willChange(edges_, {history, tensor.output_nr()});
  }
  edges_.try_emplace({history, tensor.output_nr()},
                     Edge{variable->state.edge, bound.tensor, variable});
}

Variable* Bindings::variableOf(const at::Tensor& tensor) {
  if (savepoint != nullptr) savepoint->willUse(tensor, false);
  if (find(tensor) == nullptr) adopt(tensor);
  Bound& bound = tensors_.at(tensor.unsafeGetTensorImpl());
  followHistory(tensor, bound);
  return bound.variable;
}

bool Bindings::releaseFor(const at::Tensor& tensor, const c10::Storage& storage) {
  const Variable* variable = find(tensor);
  if (variable == nullptr || variable->state.value.shape() != Shape(1, 0)) return false;
  const auto memory = memories_.find(storage.unsafeGetStorageImpl());
  const auto isConstant = [&](const Window& window) {
    return functionaliser_.read(window.variable).value()->varies == 0;
  };
  if (memory != memories_.end() && !std::ranges::all_of(memory->second.windows, isConstant)) {
    return false;
  }
  const auto isThis = [&](const WeakTensor& each) {
    return each._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  };
  if (std::ranges::any_of(older_, isThis)) return false;
  willChange(tensors_, tensor.unsafeGetTensorImpl());
  tensors_.erase(tensor.unsafeGetTensorImpl());
  return true;
}

void Bindings::renewEdge(const at::Tensor& tensor) {
  const auto found = edges_.find({historyOf(tensor), tensor.output_nr()});
  if (found == edges_.end()) return;
  willChange(edges_, found->first);
  found->second.tap = find(tensor)->state.edge;
}

Expr Bindings::tapOf(torch::autograd::Node& node, uint32_t input) {
  if (const at::Tensor tensor = leafOf(node); tensor.defined())
    return variableOf(tensor)->state.edge;
  const auto found = edges_.find({node.sequence_nr(), input});
  return found == edges_.end() ? Expr() : found->second.tap;
}

at::Tensor Bindings::tensorOf(const torch::autograd::Node& node, uint32_t input) const {
  const auto found = edges_.find({node.sequence_nr(), input});
  return found == edges_.end() ? at::Tensor() : at::Tensor(found->second.tensor.lock());
}

}  // namespace oge
