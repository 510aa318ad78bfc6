// The first half of a merge: snapshots, and what they have in common.
#include <algorithm>

#include "primitives/all.h"
#include "staging/merge.h"

namespace oge::script {
namespace {

using Kind = Item::Kind;

/// Objects can refer to themselves.
constexpr int kDeepest = 16;

void freezeTensor(Memory& memory, Frozen& frozen) {
  Variable* tensor = frozen.item.tensor = memory.current(frozen.item.tensor);
  frozen.value = memory.read(tensor);
  frozen.state = tensor->state;
  frozen.roots = memory.rootsOf(tensor);
  if (const auto found = memory.ancestry.find(frozen.state.edge); found != memory.ancestry.end()) {
    frozen.ancestry = found->second;
  }
}

Frozen freeze(Memory& memory, const Item& item, int depth) {
  Frozen frozen{.item = item, .value = item.number};
  if (item.tensor != nullptr) {
    freezeTensor(memory, frozen);
    const Item grad = depth < kDeepest ? memory.gradOf(frozen.item.tensor) : Item();
    frozen.parts.push_back(grad.is(Kind::None) ? Frozen() : freeze(memory, grad, kDeepest));
  } else if (item.container != nullptr) {
    const Container::Contents& contents = item.container->contents;
    if (contents.lost) return {.item = Item::unknown(*contents.lost)};
    frozen.keys = contents.keys;
    for (const Item& part : contents.items) {
      // A submodule is only ever the same one.
      const bool opaque =
          part.container != nullptr && (depth >= kDeepest || part.container->type->is_module());
      frozen.parts.push_back(opaque ? Frozen{.item = part} : freeze(memory, part, depth + 1));
    }
  }
  return frozen;
}

void stamp(Frozen& frozen, size_t moment) {
  frozen.moment = moment;
  for (Frozen& part : frozen.parts) stamp(part, moment);
}

}  // namespace

Frozen freeze(Memory& memory, const Place& place) {
  if (place.kind == Place::Kind::Grad) return freeze(memory, memory.gradOf(place.tensor), kDeepest);
  if (place.kind == Place::Kind::Value)
    return freeze(memory, Item::ofTensor(place.tensor), kDeepest);
  return freeze(memory, {.kind = Kind::Container, .container = place.container}, 0);
}

Snapshot takeSnapshot(Memory& memory, const Items& items, const std::vector<Place>& places) {
  Snapshot snapshot;
  for (const Item& item : items) snapshot.items.push_back(freeze(memory, item, 0));
  for (const Place& place : places) snapshot.places.emplace(place, freeze(memory, place));
  return snapshot;
}

bool Merger::settle() {
  for (const Snapshot& snapshot : snapshots_) {
    for (const auto& entry : snapshot.places) places_.try_emplace(entry.first);
  }
  size_t moment = 0;
  for (Snapshot& snapshot : snapshots_) {
    for (const auto& [place, form] : places_) {
      if (!snapshot.places.contains(place)) snapshot.places.emplace(place, freeze(memory_, place));
      stamp(snapshot.places.at(place), moment);
    }
    for (Frozen& item : snapshot.items) stamp(item, moment);
    ++moment;
  }

  failures_ = 0;
  items_.resize(snapshots_.front().items.size());
  std::vector<const Form*> forms;
  for (size_t i = 0; i < items_.size(); ++i) {
    Samples samples;
    for (const Snapshot& snapshot : snapshots_) samples.push_back(&snapshot.items[i]);
    items_[i] = unify(samples, nullptr);
    forms.push_back(&items_[i]);
  }
  for (auto& [place, form] : places_) {
    Samples samples;
    for (const Snapshot& snapshot : snapshots_) samples.push_back(&snapshot.places.at(place));
    form = unify(samples, place.kind == Place::Kind::Grad ? nullptr : &place);
    forms.push_back(&form);
  }
  const std::string before = std::exchange(description_, describe(forms));
  return before != description_;
}

std::set<Place> Merger::places() const {
  std::set<Place> places;
  for (const auto& entry : places_) places.insert(entry.first);
  return places;
}

/// Keeps the sizes that can be seen outside the blocks, and that `shape` does not yet have.
void Merger::learnSizes(Shape& shape, const Shape& sample, size_t skip) const {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Expr size = sample[axis + skip];
    if (!shape[axis] && isOuter(size)) shape[axis] = size;
  }
}

bool Merger::isOuter(Expr x) const {
  return x.node().block->depth <= depth_ && Builder::current().visible(x);
}

bool Merger::outlives(const Item& item) const {
  if (item.tensor != nullptr) return memory_.alive(item.tensor);
  if (item.container != nullptr) return memory_.alive(item.container);
  return !item.number || isOuter(item.number);
}

void Merger::giveUp(Form& form, const std::string& problem) {
  ++failures_;
  form = {.item = Item::unknown(Refusal(Builder::current().origin(),
                                        problem + ", depending on what happens at run time",
                                        "Give it one type, dtype and rank on every path, also "
                                        "before a loop's first iteration."))};
}

Form Merger::unify(const Samples& all, const Place* place) {
  Form form;
  bool anyNone = false;
  for (const Frozen* sample : all) {
    if (sample->item.is(Kind::Unknown)) return {.item = sample->item};
    anyNone = anyNone || sample->item.is(Kind::None);
    form.optional = form.optional || sample->item.is(Kind::None) || sample->item.present;
    if (!sample->item.is(Kind::None) && !sample->item.is(Kind::Unset))
      form.samples.push_back(sample);
  }
  if (form.samples.empty()) return {.item = {.kind = anyNone ? Kind::None : Kind::Unset}};

  const auto bare = [](const Frozen* sample) {
    Item item = sample->item;
    item.present = Expr();
    return item;
  };
  form.item = bare(form.samples.front());
  const auto same = [&](const Frozen* sample) { return identical(bare(sample), form.item); };
  if (place == nullptr && outlives(form.item) && std::ranges::all_of(form.samples, same))
    return form;

  const auto alike = [&](const Frozen* sample) { return sample->item.is(form.item.kind); };
  if (!std::ranges::all_of(form.samples, alike) || form.item.is(Kind::Constant)) {
    giveUp(form, "a value that is no tensor or number differs");
  } else if (form.item.is(Kind::Container)) {
    unifyContainers(form, place);
  } else if (form.item.is(Kind::Number)) {
    form.kind = Form::Kind::Number;
    form.type.dtype = form.item.number.dtype();
    for (const Frozen* x : form.samples)
      form.type.dtype = promote(form.type.dtype, x->value.dtype());
  } else {
    unifyTensors(form, place);
  }
  return form;
}

void Merger::unifyTensors(Form& form, const Place* place) {
  const Frozen& first = *form.samples.front();
  form.kind = Form::Kind::Tensor;
  form.type = {first.value.dtype(), Shape(first.value.shape().size())};
  form.keepsEdge = place != nullptr;
  Samples grads;
  for (const Frozen* sample : form.samples) {
    if (sample->value.dtype() != form.type.dtype || sample->value.rank() != first.value.rank()) {
      return giveUp(form, "a tensor has different dtypes or ranks");
    }
    learnSizes(form.type.shape, sample->value.shape(), 0);
    form.requiresGrad = form.requiresGrad || sample->state.edge;
    form.isLeaf = form.isLeaf && sample->state.isLeaf;
    form.keepsEdge = form.keepsEdge && sample->state.edge == first.state.edge;
    grads.push_back(&sample->parts.front());
  }
  if (place == nullptr && form.requiresGrad) form.parts.push_back(unify(grads, nullptr));
}

void Merger::unifyContainers(Form& form, const Place* place) {
  const Frozen& first = *form.samples.front();
  const Container& model = *first.item.container;
  bool sameLayout = true;
  for (const Frozen* sample : form.samples) {
    const Container& container = *sample->item.container;
    if (container.kind != model.kind || (place == nullptr && container.type->is_module()) ||
        (model.kind == Container::Kind::Object && container.type != model.type)) {
      return giveUp(form, "a variable holds different objects");
    }
    form.containers.push_back(sample->item.container);
    const auto alike = [](const Frozen& a, const Frozen& b) {
      return a.item.is(Kind::Steps) == b.item.is(Kind::Steps);
    };
    sameLayout = sameLayout && sample->keys == first.keys &&
                 std::ranges::equal(sample->parts, first.parts, alike);
  }
  if (!sameLayout) {
    if (model.kind == Container::Kind::List) return unifyRuns(form);
    return giveUp(form, "a dict has different keys");
  }
  form.kind = Form::Kind::Container;
  for (size_t i = 0; i < first.parts.size(); ++i) {
    Samples parts;
    for (const Frozen* sample : form.samples) parts.push_back(&sample->parts[i]);
    form.parts.push_back(unify(parts, nullptr));
  }
}

/// Lists of different lengths become one tensor each.
void Merger::unifyRuns(Form& form) {
  form.kind = Form::Kind::Steps;
  form.isLeaf = false;
  carriesLists_ = true;
  Samples elements;
  std::vector<Piece> pieces;
  for (const Frozen* sample : form.samples) {
    for (const Frozen& part : sample->parts) {
      if (!part.value || part.item.present) return giveUp(form, "a list has different lengths");
      elements.push_back(&part);
      pieces.push_back({part.value, part.item.is(Kind::Steps)});
      form.requiresGrad = form.requiresGrad || part.state.edge;
      form.item.ofNumbers = part.item.is(Kind::Number) || part.item.ofNumbers;
    }
  }
  if (!canStack(pieces)) return giveUp(form, "a list of unlike tensors has different lengths");
  const Piece& first = pieces.front();
  form.type = {first.value.dtype(), Shape(first.value.shape().size() - (first.isRun ? 1 : 0))};
  for (const Piece& piece : pieces)
    learnSizes(form.type.shape, piece.value.shape(), piece.isRun ? 1 : 0);
  form.type.shape.insert(form.type.shape.begin(), Expr(0));
  form.samples = std::move(elements);
}

}  // namespace oge::script
