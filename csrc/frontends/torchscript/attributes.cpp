#include "frontends/torchscript/attributes.h"

#include <ATen/ATen.h>
#include <ATen/core/class_type.h>

#include <algorithm>

#include "backends/aten/tensors.h"
#include "primitives/all.h"
#include "primitives/complex.h"

namespace oge::script {
namespace {

using Kind = Item::Kind;

Refusal cannotCarry(const std::string& name) {
  return {Builder::current().origin(),
          "it reads '" + name + "', which changes from call to call, and which no tensor can hold",
          "Keep it in a tensor, or export one call with the state dropped."};
}

std::string labelOf(const Container& container, size_t i) {
  if (container.kind == Container::Kind::Object) {
    return container.type->expectRef<c10::ClassType>().getAttributeName(i);
  }
  if (container.kind != Container::Kind::Dict) return std::to_string(i);
  const c10::IValue& key = container.contents.keys.at(i);
  return key.isString() ? key.toStringRef() : c10::str(key);
}

bool holdsWeight(const Container& container, size_t i) {
  const auto type = container.type->cast<c10::ClassType>();
  return type && type->is_module() && (type->is_parameter(i) || type->is_buffer(i));
}

Expr valueOf(Memory& memory, const Item& item) {
  return item.number ? item.number.asWeak(false) : stopGradient(memory.read(item.tensor));
}

}  // namespace

void Attributes::findSlots(Memory& memory, const Item& item, const std::string& name) {
  Container* container = item.container;
  const size_t count = container->contents.items.size();
  if (!containers_.emplace(container, std::pair(name, count)).second) return;
  for (size_t i = 0; i < count; ++i) {
    const Item part = container->contents.items[i];
    const std::string path = (name.empty() ? "" : name + ".") + labelOf(*container, i);
    const auto get = [container, i] {
      const Items& items = container->contents.items;
      return i < items.size() ? items[i] : Item();
    };
    const auto set = [container, i](const Item& value) { container->contents.items[i] = value; };
    const auto isTied = [&](const Slot& slot) { return slot.before.tensor == part.tensor; };
    if (part.tensor != nullptr && std::ranges::any_of(slots_, isTied)) continue;
    slots_.push_back({path, get, set, holdsWeight(*container, i), part});
    if (part.container != nullptr) findSlots(memory, part, path);
    if (Variable* tensor = part.tensor; tensor != nullptr && tensor->requiresGrad()) {
      slots_.push_back({path + ".grad", [&memory, tensor] { return memory.gradOf(tensor); },
                        [&memory, tensor](const Item& grad) { memory.setGrad(tensor, grad); }});
    }
  }
}

void Attributes::widen(Memory& memory, Form& form, const Item& item) {
  form.optional = form.optional || item.is(Kind::None) || item.present;
  if (item.is(Kind::None) || form.kind == Kind::Unknown) return;
  if (!item.is(Kind::Tensor) && !item.is(Kind::Number)) {
    form.kind = Kind::Unknown;
    return;
  }
  const Expr value = valueOf(memory, item);
  Ints sizes;
  for (const Expr size : value.shape()) sizes.push_back(size.integer().value_or(-1));
  if (form.kind == Kind::None) form = {item.kind, value.dtype(), sizes, form.optional};
  if (form.kind != item.kind || form.dtype != value.dtype() || form.sizes.size() != sizes.size()) {
    form.kind = Kind::Unknown;
    return;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (form.sizes[i] != sizes[i]) form.sizes[i] = -1;
  }
}

void Attributes::declare(Memory& memory, const Slot& slot, const Form& form, at::Tensor initial) {
  const auto add = [&](const std::string& name, const at::Tensor& value, const Ints& sizes) {
    std::vector<Axis> axes;
    for (size_t i = 0; i < sizes.size(); ++i) {
      axes.push_back({value.sizes()[i], sizes[i] < 0 ? c10::str(name, "_dim", i) : "", {}});
    }
    initial_.push_back(value.detach());
    return inputs_.add(name, toDType(value.scalar_type()), axes, InputList::OnClash::Rename,
                       toBytes(value, false));
  };
  Item item = slot.before;
  const at::ScalarType dtype = toScalarType(form.dtype);
  if (item.number) initial = at::scalar_tensor(knownValue(item).value().toScalar(), dtype);
  if (!initial.defined()) {
    Ints sizes = form.sizes;
    std::ranges::replace(sizes, -1, 0);
    initial = at::zeros(sizes, dtype);
  }
  const Expr x = shownBy(add(slot.name, initial, form.sizes));
  if (form.kind == Kind::Number) {
    item = Item::ofNumber(x);
  } else if (item.tensor == nullptr) {
    item = Item::ofTensor(memory.functionaliser().create(x));
  } else {
    // The same variable, so that tied attributes stay tied.
    Variable::State& state = memory.change(item.tensor);
    state.value = state.edge ? (state.edge = leaf(x)) : x;
  }
  if (form.optional) {
    const at::Tensor exists = at::scalar_tensor(!slot.before.is(Kind::None), at::kBool);
    item.present = add(slot.name + ".exists", exists, {});
  }
  slot.set(item);
}

void Attributes::enter(Memory& memory, const Item& module,
                       const std::map<Variable*, at::Tensor>& tensors) {
  slots_.clear();
  containers_.clear();
  initial_.clear();
  inputs_ = {};
  findSlots(memory, module, "");
  std::stable_partition(slots_.begin(), slots_.end(), [](const Slot& x) { return x.isWeight; });
  for (const Slot& slot : slots_) {
    const auto form = forms_.find(slot.name);
    if (form == forms_.end()) continue;
    if (form->second.kind == Kind::Unknown) {
      slot.set(Item::unknown(cannotCarry(slot.name)));
    } else {
      const auto real = tensors.find(slot.before.tensor);
      declare(memory, slot, form->second, real == tensors.end() ? at::Tensor() : real->second);
    }
  }
  for (const auto& [container, was] : containers_) {
    if (resized_.contains(was.first)) {
      container->contents.lost = std::make_shared<Refusal>(cannotCarry(was.first));
    }
  }
}

bool Attributes::leave(Memory& memory, Stateful& result) {
  const auto known = std::pair(forms_, resized_);
  for (const auto& [container, was] : containers_) {
    const Container::Contents& now = container->contents;
    if (now.lost || now.items.size() != was.second) resized_.insert(was.first);
  }
  for (const Slot& slot : slots_) {
    const Item now = slot.get();
    const bool isWritten = now.tensor != nullptr && now.tensor->root->state.version != 0;
    if (identical(now, slot.before) && !isWritten && !forms_.contains(slot.name)) continue;
    widen(memory, forms_[slot.name], slot.before);
    widen(memory, forms_[slot.name], now);
  }
  if (known != std::pair(forms_, resized_)) {
    ++findings_;
    return false;
  }

  Program& program = result.program;
  for (const Slot& slot : slots_) {
    const auto form = forms_.find(slot.name);
    if (form == forms_.end() || form->second.kind == Kind::Unknown) continue;
    const auto add = [&](const std::string& name, Expr next) {
      program.outputs.push_back(next ? next : inputs_.values().at(result.isWeight.size()));
      program.outputNames.push_back(name + ".next");
      result.isWeight.push_back(slot.isWeight);
    };
    const Item now = slot.get();
    add(slot.name, now.is(Kind::None) ? Expr() : valueOf(memory, now));
    if (form->second.optional) {
      const Expr exists = now.present ? now.present : Expr(!now.is(Kind::None));
      add(slot.name + ".exists", exists.asWeak(false));
    }
  }
  program.inputs.insert(program.inputs.end(), inputs_.values().begin(), inputs_.values().end());
  result.initial = initial_;
  return true;
}

}  // namespace oge::script
