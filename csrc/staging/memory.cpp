#include "staging/memory.h"

#include <algorithm>
#include <utility>

#include "primitives/all.h"
#include "primitives/presence.h"

namespace oge::script {

Memory::Memory(Functionaliser& functionaliser)
    : functionaliser_(functionaliser), outerObserver_(functionaliser.beforeChange) {
  functionaliser.beforeChange = [this](Variable* tensor) { change(tensor); };
}

Memory::~Memory() { functionaliser_.beforeChange = std::move(outerObserver_); }

Variable::State& Memory::change(Variable* tensor) {
  if (outerObserver_) outerObserver_(tensor);
  for (Trial* trial : trials_) {
    if (trial->isOld(tensor) && trial->tensors_.emplace(tensor, tensor->state).second) {
      trial->undo_.add([trial, tensor] { tensor->state = trial->tensors_.at(tensor); });
    }
  }
  return tensor->state;
}

void Memory::forward(Variable* old, Variable* fresh) { forwards_[old] = fresh; }

Variable* Memory::current(Variable* tensor) const {
  for (auto next = forwards_.find(tensor); next != forwards_.end(); next = forwards_.find(tensor)) {
    tensor = next->second;
  }
  return tensor;
}

Item Memory::gradOf(Variable* tensor) const {
  if (tensor->state.grad == nullptr) return {};
  Item grad = Item::ofTensor(tensor->state.grad);
  if (const auto found = gradPresent_.find(grad.tensor); found != gradPresent_.end()) {
    grad.present = found->second;
  }
  return grad;
}

void Memory::setGrad(Variable* tensor, const Item& grad) {
  Variable* held = grad.tensor;
  if (grad.is(Item::Kind::Unknown)) {
    const Expr value = read(tensor);
    held = functionaliser_.create(poison(*grad.refusal, {typeOf(value)}).front());
  } else if (grad.present) {
    held = functionaliser_.createView(
        held, [](Expr x) { return x; }, false);
    gradPresent_[held] = grad.present;
  }
  change(tensor).grad = held;
}

Item Memory::create(Container::Kind kind, c10::TypePtr type, Items items) {
  containers_.push_back({.kind = kind,
                         .contents = {.items = std::move(items)},
                         .type = std::move(type),
                         .serial = containers_.size()});
  return {.kind = Item::Kind::Container, .container = &containers_.back()};
}

std::vector<Piece> Memory::piecesOf(const Items& items) {
  std::vector<Piece> pieces;
  for (const Item& item : items) {
    if (item.is(Item::Kind::Unknown)) throw Refusal(*item.refusal);
    if (item.present || (item.tensor == nullptr && !item.number)) {
      refuse("only a list of tensors or of numbers can have a length or an index that is not fixed",
             "Use one list for each tensor.");
    }
    pieces.push_back(pieceOf(item, item.number ? item.number.asWeak(false) : read(item.tensor)));
  }
  return pieces;
}

Piece Memory::pieceOf(const Item& item, Expr value) const {
  if (!item.is(Item::Kind::Tensor)) return {value, item.is(Item::Kind::Steps)};
  const auto rule = [isReadByIndex = isReadByIndex_](const Exprs& in, Expr, Expr g) {
    if (!*isReadByIndex) return Exprs{g};
    return Exprs{absentIfZeros(g, in[0])};
  };
  return {withGradient(value, {value}, rule), false};
}

const Container::Contents& Memory::look(Container* container) {
  ++container->reads;
  if (container->contents.lost) throw Refusal(*container->contents.lost);
  return container->contents;
}

Container::Contents& Memory::change(Container* container) {
  for (Trial* trial : trials_) {
    if (container->serial < trial->firstContainer_ &&
        trial->containers_.try_emplace(container, container->contents).second) {
      trial->undo_.add([trial, container] {
        container->contents = std::move(trial->containers_.at(container));
      });
    }
  }
  return container->contents;
}

void Memory::mayShare(Variable* a, Variable* b) {
  for (Variable* other : rootsOf(b)) {
    if (other == a->root || std::ranges::count(sharers_[other], a->root) != 0) continue;
    sharers_[other].push_back(a->root);
    sharers_[a->root].push_back(other);
  }
}

std::vector<Variable*> Memory::rootsOf(const Variable* tensor) const {
  std::vector<Variable*> roots{tensor->root};
  if (const auto found = sharers_.find(tensor->root); found != sharers_.end()) {
    std::ranges::copy_if(found->second, std::back_inserter(roots),
                         [&](const Variable* other) { return alive(other); });
  }
  return roots;
}

void Memory::didWrite(Variable* tensor, bool tracked) {
  for (Variable* other : rootsOf(tensor)) {
    if (other == tensor->root) continue;
    const Refusal refusal(
        Builder::current().origin(),
        "only run time knows whether this write also changes another tensor that is used later, "
        "as after reshape(), contiguous(), to(), a branch or a loop",
        "Write to a clone(), or use view() or the operator that is not in place.");
    const Expr unsure = poison(refusal, {typeOf(read(other))}, {read(tensor)}).front();
    functionaliser_.write(other, unsure, tracked && !other->state.isLeaf);
  }
}

void Memory::checkComplete(const Exprs& outputs, const Exprs& targets, bool intoLeaves) const {
  if (ancestry.empty()) return;
  const std::unordered_set<Expr> sought(targets.begin(), targets.end());
  Exprs earlier;
  walkGradientPaths(outputs, [&](Expr x) {
    const auto steps = history.find(x);
    if (steps != history.end() && !(intoLeaves && sought.contains(x))) {
      earlier.insert(earlier.end(), steps->second.begin(), steps->second.end());
    }
    return true;
  });
  while (!earlier.empty()) {
    walkGradientPaths(std::exchange(earlier, {}), [&](Expr x) {
      if (sought.contains(x)) {
        refuse("inside a loop, this gradient would pass back through the steps before",
               "Take it after the loop, or detach() what the loop carries.");
      }
      if (const auto steps = history.find(x); steps != history.end()) {
        earlier.insert(earlier.end(), steps->second.begin(), steps->second.end());
      }
      return true;
    });
  }

  for (Expr target : targets) {
    const auto found = ancestry.find(target);
    if (found == ancestry.end()) continue;
    const std::unordered_set<Expr> kin(found->second.kin.begin(), found->second.kin.end());
    bool missed = found->second.lost;
    walkGradientPaths(outputs, [&](Expr x) {
      missed = missed || kin.contains(x);
      return x != target && !missed;
    });
    if (missed) {
      refuse(
          "it is taken with respect to a tensor from a branch, a loop or a list of run-time "
          "length, and the output may also depend on that tensor through another result of that "
          "block",
          "Take the gradient in the block that makes the tensor, or make the tensor before it, "
          "or clone() it afterwards and compute the output from the clone.");
    }
  }
}

Trial::Trial(Memory& memory)
    : memory_(memory),
      firstTensor_(memory.functionaliser_.variableCount()),
      firstContainer_(memory.containers_.size()),
      forwards_(memory.forwards_) {
  for (const Container& container : memory.containers_) reads_.push_back(container.reads);
  memory.trials_.push_back(this);
}

Trial::~Trial() {
  memory_.trials_.pop_back();
  if (kept_) return;
  undo_.rollBack();
  memory_.forwards_ = std::move(forwards_);
  for (size_t i = firstTensor_; i < memory_.functionaliser_.variableCount(); ++i) {
    memory_.deadTensors_.insert(i);
  }
  for (size_t i = firstContainer_; i < memory_.containers_.size(); ++i) memory_.dead_.insert(i);
}

std::vector<Place> Trial::changes() const {
  for (const auto& [old, fresh] : memory_.forwards_) {
    if (isOld(old) && !forwards_.contains(old)) {
      refuse("a tensor's shape is changed in place, under a condition that only run time knows",
             "Use the operator that is not in place.");
    }
  }
  std::vector<Place> places;
  for (const auto& [tensor, before] : tensors_) {
    const Variable::State& now = tensor->state;
    // A view follows its root, unless it has a place of its own in autograd.
    const bool ownsEdge =
        tensor->detached || (now.isLeaf && now.edge) || (before.isLeaf && before.edge);
    if (tensor->parent == nullptr ? now.value != before.value || now.version != before.version
                                  : ownsEdge && now.edge != before.edge) {
      places.push_back({Place::Kind::Value, tensor->serial, tensor});
    }
    if (now.grad != before.grad) places.push_back({Place::Kind::Grad, tensor->serial, tensor});
    if (now.retainsGrad != before.retainsGrad) {
      refuse("retain_grad() is called under a condition that only run time knows",
             "Call it before the branch or the loop.");
    }
  }
  for (const auto& [container, before] : containers_) {
    const Container::Contents& now = container->contents;
    if (now.lost != before.lost || now.keys != before.keys ||
        !std::ranges::equal(now.items, before.items, identical)) {
      places.push_back({Place::Kind::Contents, container->serial, nullptr, container});
    }
  }
  std::sort(places.begin(), places.end());
  return places;
}

std::optional<Items> Trial::appended(Container* list) const {
  const Items& before = containers_.at(list).items;
  const Items& now = list->contents.items;
  if (list->kind != Container::Kind::List || list->contents.lost ||
      list->reads != reads_[list->serial] || now.size() <= before.size() ||
      !std::equal(before.begin(), before.end(), now.begin(), identical)) {
    return {};
  }
  return Items(now.begin() + static_cast<std::ptrdiff_t>(before.size()), now.end());
}

bool Trial::wrote(const Variable* root) const {
  if (!isOld(root)) return root->state.version != 0;
  return std::ranges::any_of(tensors_, [&](const auto& entry) {
    return entry.first == root && entry.second.version != root->state.version;
  });
}

void walkGradientPaths(Exprs roots, const std::function<bool(Expr)>& visit) {
  std::unordered_set<Expr> seen;
  while (!roots.empty()) {
    const Expr x = roots.back();
    roots.pop_back();
    if (!x || !x.active() || !seen.insert(x).second || !visit(x)) continue;
    for (Expr dependency : x.node().dependencies()) roots.push_back(dependency);
  }
}

}  // namespace oge::script
