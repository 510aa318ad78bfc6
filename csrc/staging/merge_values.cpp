// The second half of a merge: from items to a node's values, and back.
#include <algorithm>
#include <limits>

#include "primitives/all.h"
#include "staging/merge.h"

namespace oge::script {
namespace {

using Kind = Item::Kind;

/// A value of the right dtype and rank, for a path that has none.
Expr standIn(Type type) {
  for (Expr& size : type.shape) size = size ? size : Expr(0);
  return zeros(type.shape, type.dtype);
}

void flatten(const Memory& memory, const Form& form, const Frozen* sample,
             const Merger::Translate& translate, Exprs& values) {
  if (sample != nullptr && (sample->item.is(Kind::None) || sample->item.is(Kind::Unset)))
    sample = nullptr;
  if (form.optional) {
    values.push_back(sample != nullptr && sample->item.present ? translate(sample->item.present)
                                                               : Expr(sample != nullptr));
  }
  if (form.kind == Form::Kind::Steps) {
    std::vector<Piece> pieces;
    for (size_t i = 0; sample != nullptr && i < sample->parts.size(); ++i) {
      pieces.push_back(memory.pieceOf(sample->parts[i].item, translate(sample->parts[i].value)));
    }
    values.push_back(pieces.empty() ? standIn(form.type) : stackPieces(pieces));
  } else if (form.kind == Form::Kind::Tensor || form.kind == Form::Kind::Number) {
    const Expr value = sample != nullptr ? translate(sample->value) : standIn(form.type);
    values.push_back(cast(form.keepsEdge ? stopGradient(value) : value, form.type.dtype));
  }
  for (size_t i = 0; i < form.parts.size(); ++i) {
    flatten(memory, form.parts[i], sample != nullptr ? &sample->parts[i] : nullptr, translate,
            values);
  }
}

void collectTensors(const Form& form, std::vector<const Form*>& tensors) {
  if (form.kind == Form::Kind::Tensor || form.kind == Form::Kind::Steps) tensors.push_back(&form);
  for (const Form& part : form.parts) collectTensors(part, tensors);
}

Exprs valuesOf(const Form& form) {
  Exprs values;
  for (const Frozen* sample : form.samples) values.push_back(sample->value);
  return values;
}

/// Whether a relation holds between two samples that were taken at one moment.
bool ever(const Form& a, const Form& b, bool (*related)(const Frozen&, const Frozen&)) {
  return std::ranges::any_of(a.samples, [&](const Frozen* x) {
    return std::ranges::any_of(
        b.samples, [&](const Frozen* y) { return x->moment == y->moment && related(*x, *y); });
  });
}

bool descends(const Frozen& later, const Frozen& earlier) {
  if (!earlier.state.edge) return false;
  std::unordered_set<Expr> edges(earlier.ancestry.kin.begin(), earlier.ancestry.kin.end());
  edges.insert(earlier.state.edge);
  int64_t firstId = std::numeric_limits<int64_t>::max();
  for (Expr edge : edges) firstId = std::min(firstId, edge.node().id);
  bool found = false;
  walkGradientPaths({later.value}, [&](Expr x) {
    found = found || edges.contains(x);
    return !found && x.node().id >= firstId;
  });
  return found;
}

/// Whether `later` may be `earlier`, or may have been computed from it.
bool descends(const Form& later, const Form& earlier) {
  return later.requiresGrad && !later.keepsEdge && !earlier.keepsEdge &&
         ever(later, earlier, descends);
}

bool shareMemory(const Form& a, const Form& b) {
  return ever(a, b, [](const Frozen& x, const Frozen& y) {
    return std::ranges::find_first_of(x.roots, y.roots) != x.roots.end();
  });
}

void describeLayout(const Form& form, std::string& text) {
  text += c10::str("(", static_cast<int>(form.kind), static_cast<int>(form.item.kind),
                   static_cast<int>(form.type.dtype), form.optional, form.requiresGrad, form.isLeaf,
                   form.keepsEdge);
  for (const Form& part : form.parts) describeLayout(part, text);
  text += ")";
}

}  // namespace

struct Merger::Rebuilding {
  const Exprs& values;
  bool insideLoop = false;
  size_t next = 0;
  struct Made {
    const Form* form;
    Variable* tensor;
    bool inPlace;
  };
  std::vector<Made> tensors;
  /// For each container of a sample, the new one that stands for it.
  std::unordered_map<const Container*, Container*> copies;
};

Exprs Merger::flatten(const Snapshot& snapshot, const Translate& translate) const {
  Exprs values;
  for (const auto& [place, form] : places_) {
    script::flatten(memory_, form, &snapshot.places.at(place), translate, values);
  }
  for (size_t i = 0; i < items_.size(); ++i) {
    script::flatten(memory_, items_[i], &snapshot.items[i], translate, values);
  }
  return values;
}

Items Merger::rebuild(const Exprs& values, bool insideLoop) {
  Rebuilding work{.values = values, .insideLoop = insideLoop};
  for (const auto& [place, form] : places_) {
    const Item item = rebuild(form, work, place.kind == Place::Kind::Grad ? nullptr : &place);
    if (place.kind == Place::Kind::Grad) {
      memory_.setGrad(place.tensor, item);
    } else if (item.is(Kind::Unknown)) {
      expect(place.container != nullptr, "a write keeps a tensor's dtype and rank");
      memory_.change(place.container).lost = item.refusal;
    }
  }
  Items items;
  for (const Form& form : items_) items.push_back(rebuild(form, work, nullptr));
  relate(work);
  return items;
}

Item Merger::rebuild(const Form& form, Rebuilding& work, const Place* place) {
  const Expr present = form.optional ? work.values.at(work.next++) : Expr();
  Item item = form.item;
  if (form.kind == Form::Kind::Number) {
    item = Item::ofNumber(stopGradient(work.values.at(work.next++)));
  } else if (form.kind == Form::Kind::Tensor) {
    item.tensor = rebuildTensor(form, work, place);
  } else if (form.kind != Form::Kind::Same) {
    Container::Contents contents;
    if (form.kind == Form::Kind::Steps) {
      contents.items.push_back({.kind = Kind::Steps,
                                .tensor = rebuildTensor(form, work, nullptr),
                                .ofNumbers = form.item.ofNumbers});
    } else {
      contents.keys = form.samples.front()->keys;
      for (const Form& part : form.parts) contents.items.push_back(rebuild(part, work, nullptr));
    }
    if (place == nullptr) {
      item = memory_.create(form.item.container->kind, form.item.container->type);
      for (Container* source : form.containers) {
        ++source->reads;
        const auto [other, isFirst] = work.copies.emplace(source, item.container);
        if (!isFirst && other->second != item.container) {
          other->second->maybeShared = item.container->maybeShared = true;
        }
        if (memory_.alive(source) || source->maybeShared) {
          source->maybeShared = item.container->maybeShared = true;
        }
      }
    }
    memory_.change(item.container) = std::move(contents);
  }
  item.present = present;
  return item;
}

Variable* Merger::rebuildTensor(const Form& form, Rebuilding& work, const Place* place) {
  Expr value = work.values.at(work.next++);
  Variable* tensor =
      place != nullptr ? place->tensor : memory_.functionaliser().create(stopGradient(value));
  if (place != nullptr) value = reshape(value, memory_.read(tensor).shape());
  Variable::State& state = memory_.change(tensor);
  if (form.keepsEdge) {
    state.value = state.edge ? tap(value, state.edge) : stopGradient(value);
  } else {
    state.edge = form.requiresGrad ? tap(value) : Expr();
    state.value = form.requiresGrad ? state.edge : stopGradient(value);
    state.isLeaf = form.isLeaf;
  }
  if (place != nullptr && tensor->parent == nullptr) {
    ++state.version;
    state.history += form.keepsEdge ? 0 : 1;
  }
  if (place == nullptr) {
    state.retainsGrad =
        std::ranges::any_of(form.samples, [](auto* x) { return x->state.retainsGrad; });
  }
  if (state.edge && (state.isLeaf || state.retainsGrad)) memory_.gradHolders.push_back(tensor);
  work.tensors.push_back({&form, tensor, place != nullptr});
  if (!form.parts.empty()) memory_.setGrad(tensor, rebuild(form.parts.front(), work, nullptr));
  return tensor;
}

/// Notes what the new tensors may have to do with older ones, and with each other.
void Merger::relate(const Rebuilding& work) {
  const Builder& builder = Builder::current();
  for (const auto& [form, tensor, inPlace] : work.tensors) {
    Ancestry ancestry;
    // With repeats, each further branch or loop would multiply its length.
    std::unordered_set<Expr> seenKin;
    std::unordered_set<const Variable*> seenLeaves;
    for (const Frozen* sample : form->samples) {
      for (Variable* root : sample->roots) {
        if (!inPlace && memory_.alive(root)) memory_.mayShare(tensor, root);
      }
      Ancestry known = sample->ancestry;
      ancestry.lost = ancestry.lost || known.lost;
      if (sample->state.edge) known.kin.push_back(sample->state.edge);
      if (sample->state.edge && sample->state.isLeaf) known.leaves.push_back(sample->item.tensor);
      for (Expr edge : known.kin) {
        if (builder.visible(edge) && seenKin.insert(edge).second) ancestry.kin.push_back(edge);
      }
      for (Variable* leaf : known.leaves) {
        const bool counts = leaf != tensor && memory_.alive(leaf);
        if (counts && seenLeaves.insert(leaf).second) ancestry.leaves.push_back(leaf);
      }
    }
    for (const Rebuilding::Made& other : work.tensors) {
      if (other.tensor == tensor) continue;
      if (!inPlace && shareMemory(*form, *other.form)) memory_.mayShare(tensor, other.tensor);
      if (descends(*other.form, *form)) ancestry.kin.push_back(other.tensor->state.edge);
    }
    if (!form->requiresGrad || form->keepsEdge) continue;
    memory_.ancestry[tensor->state.edge] = std::move(ancestry);
    if (work.insideLoop) memory_.history[tensor->state.edge] = historyOf(*form);
  }
}

Exprs Merger::historyOf(const Form& form) const {
  std::unordered_set<Expr> outer;
  if (form.keepsEdge) return {};
  walkGradientPaths(valuesOf(form), [&](Expr x) {
    if (isOuter(x)) {
      outer.insert(x);
      return false;
    }
    if (const auto earlier = memory_.history.find(x); earlier != memory_.history.end()) {
      outer.insert(earlier->second.begin(), earlier->second.end());
    }
    return true;
  });
  return {outer.begin(), outer.end()};
}

/// All that a step of a loop is told about the step before. The loop is built again until this
/// stays the same.
std::string Merger::describe(const std::vector<const Form*>& forms) const {
  std::string text;
  std::vector<const Form*> tensors;
  for (const Form* form : forms) {
    describeLayout(*form, text);
    collectTensors(*form, tensors);
  }
  for (const Form* tensor : tensors) {
    std::unordered_set<const Variable*> roots;
    for (const Frozen* sample : tensor->samples) {
      std::ranges::copy_if(sample->roots, std::inserter(roots, roots.end()),
                           [&](const Variable* root) { return memory_.alive(root); });
    }
    text += c10::str(" ", roots.size(), " ", historyOf(*tensor).size(), " ");
    for (const Form* other : tensors) {
      if (other != tensor)
        text += c10::str(descends(*other, *tensor), shareMemory(*other, *tensor));
    }
  }
  return text;
}

}  // namespace oge::script
