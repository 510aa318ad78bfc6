// Lists, tuples, dicts and objects.
#include <algorithm>

#include "frontends/torchscript/interpreter.h"
#include "primitives/all.h"

namespace oge::script {
namespace {

using Kind = Item::Kind;

bool holds(const torch::jit::Node& node, size_t input, c10::TypeKind kind) {
  return input < node.inputs().size() && node.input(input)->type()->kind() == kind;
}

[[noreturn]] void refuseRunTimeLength() {
  refuse("it is not supported for a list whose length is only known at run time",
         "Pass the list to torch.stack or torch.cat, and work on the tensor.");
}

int64_t fixedNumber(Expr number) {
  const std::optional<int64_t> known = number.integer();
  if (!known)
    refuse("the position in a list is only known at run time", "Use a tensor instead of the list.");
  return *known;
}

size_t position(Expr index, size_t length) {
  const int64_t given = fixedNumber(index);
  const auto count = static_cast<int64_t>(length);
  if (given < -count || given >= count)
    refuse("a list's index is out of range", "Check the ranks of the inputs.");
  return static_cast<size_t>(given < 0 ? given + count : given);
}

Items sliced(const Items& items, const Items& bounds) {
  const auto count = static_cast<int64_t>(items.size());
  const int64_t step = fixedNumber(bounds[2].number);
  if (step == 0) refuse("the step of a slice is 0");
  const int64_t low = step > 0 ? 0 : -1;
  const auto bound = [&](const Item& item, int64_t ifNone) {
    if (item.is(Kind::None)) return ifNone;
    const int64_t given = fixedNumber(item.number);
    return std::clamp(given < 0 ? given + count : given, low, count + low);
  };
  const int64_t end = bound(bounds[1], step > 0 ? count : -1);
  Items part;
  for (int64_t i = bound(bounds[0], step > 0 ? 0 : count - 1); step > 0 ? i < end : i > end;
       i += step) {
    part.push_back(items[i]);
  }
  return part;
}

c10::IValue keyOf(const Item& item) {
  std::optional<c10::IValue> key = knownValue(item);
  if (!key) refuse("a dict's key is only known at run time", "Use a fixed string or number.");
  return std::move(*key);
}

size_t findKey(const Container::Contents& dict, const Item& key) {
  return std::ranges::find(dict.keys, keyOf(key)) - dict.keys.begin();
}

void setEntry(Container::Contents& dict, const c10::IValue& key, const Item& value) {
  const auto found = std::ranges::find(dict.keys, key);
  if (found != dict.keys.end()) {
    dict.items[found - dict.keys.begin()] = value;
    return;
  }
  dict.keys.push_back(key);
  dict.items.push_back(value);
}

}  // namespace

Container::Contents& Interpreter::toChange(const Item& container) {
  Container* target = known(container).container;
  if (target->maybeShared) {
    refuse("only run time knows which list, dict or object this changes",
           "Copy it before the branch or the loop that chooses among them.");
  }
  return memory_.change(target);
}

Items Interpreter::itemsOf(const Item& sequence) {
  Container* container = known(sequence).container;
  if (container == nullptr) refuse("it needs a list, and gets something else");
  const Items& items = memory_.look(container).items;
  if (container->hasSteps()) refuseRunTimeLength();
  return items;
}

Expr Interpreter::lengthOf(const Item& sequence) {
  Expr length = 0;
  for (const Item& item : memory_.look(sequence.container).items) {
    length = length + (item.is(Kind::Steps) ? memory_.read(item.tensor).size(0) : Expr(1));
  }
  return length;
}

Item Interpreter::itemAt(const Item& sequence, Expr index) {
  const Items items = memory_.look(sequence.container).items;
  const std::optional<int64_t> fixed = index.integer();
  if (fixed && !sequence.container->hasSteps()) return items[position(index, items.size())];
  if (fixed) {
    // Before the first run and after the last, positions are as in any list.
    const auto isRun = [](const Item& item) { return item.is(Kind::Steps); };
    const int64_t plain = *fixed < 0
                              ? std::find_if(items.rbegin(), items.rend(), isRun) - items.rbegin()
                              : std::ranges::find_if(items, isRun) - items.begin();
    if (*fixed < 0 ? -*fixed <= plain : *fixed < plain) return items[position(index, items.size())];
  }
  if (items.empty()) assume(false, "an empty list is indexed");
  if (items.size() > 1) ++detours_;
  const bool isUnbound = items.size() == 1 && items[0].tensor && items[0].tensor->parent;
  if (!isUnbound && items.front().tensor && !items.front().ofNumbers) memory_.noteReadByIndex();
  const Expr element = gather(stackPieces(memory_.piecesOf(items)), 0, index);
  if (items.front().number || items.front().ofNumbers) return Item::ofNumber(element);

  Variable* tensor = memory_.functionaliser().create(element);
  for (const Item& item : items) memory_.mayShare(tensor, item.tensor);
  if (tensor->requiresGrad()) memory_.ancestry[tensor->state.edge].lost = true;
  return Item::ofTensor(tensor);
}

Expr Interpreter::equal(const Item& a, const Item& b) {
  if (a.is(Kind::Container) && b.is(Kind::Container)) {
    const Items left = itemsOf(a);
    const Items right = itemsOf(b);
    Expr same = left.size() == right.size();
    for (size_t i = 0; i < left.size() && same.integer() != 0; ++i)
      same = same & equal(left[i], right[i]);
    return same;
  }
  if (a.is(Kind::Constant) || a.is(Kind::None) || b.is(Kind::None))
    return identical(known(a), known(b));
  return eq(numberOf(a), numberOf(b));
}

Interpreter::Outcome Interpreter::construct(const JitNode& node, const Items& inputs) {
  if (!node.kind().is_prim()) return {};
  const std::string name = nameOf(node);
  const auto make = [&](Container::Kind kind, Items items) {
    return Items{memory_.create(kind, node.output()->type(), std::move(items))};
  };
  if (name == "ListConstruct") return make(Container::Kind::List, inputs);
  if (name == "TupleConstruct") return make(Container::Kind::Tuple, inputs);
  if (name == "TupleUnpack") return itemsOf(inputs[0]);
  if (name == "TupleIndex") return Items{itemAt(known(inputs[0]), numberOf(inputs[1]))};
  if (name == "TupleSlice") {
    const Items items = itemsOf(inputs[0]);
    return make(Container::Kind::Tuple,
                {items.begin() + node.i(c10::attr::beg), items.begin() + node.i(c10::attr::end)});
  }
  if (name == "ListUnpack") {
    const Item list = known(inputs[0]);
    assume(eq(lengthOf(list), node.outputs().size()),
           "a list is unpacked into too many or too few names");
    Items items;
    for (size_t i = 0; i < node.outputs().size(); ++i) items.push_back(itemAt(list, i));
    return items;
  }
  if (name == "DictConstruct") {
    const Items dict = make(Container::Kind::Dict, {});
    for (size_t i = 0; i < inputs.size(); i += 2)
      setEntry(dict[0].container->contents, keyOf(inputs[i]), inputs[i + 1]);
    return dict;
  }
  if (name == "CreateObject") {
    const size_t slots = node.output()->type()->expectRef<c10::ClassType>().numAttributes();
    return make(Container::Kind::Object, Items(slots, {.kind = Kind::Unset}));
  }
  if (name != "GetAttr" && name != "SetAttr" && name != "ModuleContainerIndex") return {};

  Container* object = known(inputs[0]).container;
  if (object == nullptr) refuse("it looks into an object that is not written in TorchScript");
  const std::string attribute = name != "ModuleContainerIndex" ? node.s(c10::attr::name)
                                : inputs[1].number ? std::to_string(fixedNumber(inputs[1].number))
                                                   : keyOf(inputs[1]).toStringRef();
  const auto slot = object->type->expectRef<c10::ClassType>().findAttributeSlot(attribute);
  if (!slot) refuse("the module has no attribute " + attribute);
  if (name != "SetAttr") return Items{memory_.look(object).items[*slot]};
  toChange(inputs[0]).items[*slot] = inputs[1];
  return Items{};
}

Interpreter::Outcome Interpreter::readList(const JitNode& node, const Items& inputs) {
  const std::string name = nameOf(node);
  if (!holds(node, 0, c10::TypeKind::ListType)) return {};
  const Item& list = inputs[0];
  const auto number = [](Expr x) { return Items{Item::ofNumber(x)}; };
  if (name == "len") return number(lengthOf(list));
  if (name == "__getitem__" || name == "select") return Items{itemAt(list, numberOf(inputs[1]))};
  if (name == "list" || name == "copy")
    return Items{listOf(node, memory_.look(list.container).items)};
  if (name == "slice")
    return Items{listOf(node, sliced(itemsOf(list), {inputs.begin() + 1, inputs.end()}))};
  if (name == "eq") return number(equal(list, inputs[1]));
  if (name == "ne") return number(~equal(list, inputs[1]));
  if (name == "add" || name == "mul") {
    const Items first = memory_.look(list.container).items;
    const Items more = name == "add" ? memory_.look(inputs[1].container).items : first;
    Items all = name == "add" ? first : Items();
    for (int64_t n = name == "add" ? 1 : fixedNumber(numberOf(inputs[1])); n > 0; --n) {
      all.insert(all.end(), more.begin(), more.end());
    }
    return Items{listOf(node, all)};
  }
  if (name == "__contains__") {
    Expr found = false;
    for (const Item& item : itemsOf(list)) found = found | equal(item, inputs[1]);
    return number(found);
  }
  if (name == "_infer_size") {
    Shape left;
    Shape right;
    for (const Item& size : itemsOf(list)) left.push_back(numberOf(size));
    for (const Item& size : itemsOf(inputs[1])) right.push_back(numberOf(size));
    Items sizes;
    for (Expr size : broadcastShapes(left, right)) sizes.push_back(Item::ofNumber(size));
    return Items{listOf(node, sizes)};
  }
  const bool reduces =
      name == "sum" || name == "max" || name == "min" || name == "any" || name == "all";
  if (!reduces || inputs.size() != 1 || node.output()->type()->kind() == c10::TypeKind::TensorType)
    return {};
  const Items items = memory_.look(list.container).items;
  if (items.empty()) return number(name == "sum" ? Expr(0) : Expr(name == "all"));
  const Expr values = stackPieces(memory_.piecesOf(items));
  const Ints axes = allAxes(values);
  // The first number stays until another beats it, which a NaN never does.
  const auto beating = [&] {
    return isFloating(values.dtype()) ? where(isNan(values), select(values, 0, 0), values) : values;
  };
  return number(name == "sum"   ? sum(values, axes)
                : name == "max" ? amax(beating(), axes)
                : name == "min" ? amin(beating(), axes)
                : name == "any" ? any(values, axes)
                                : all(values, axes));
}

Interpreter::Outcome Interpreter::changeList(const JitNode& node, const Items& inputs) {
  static const std::vector<std::string> names = {
      "append", "extend", "add_", "_set_item", "insert", "pop", "reverse", "clear", "Delete"};
  const std::string name = nameOf(node);
  if (!holds(node, 0, c10::TypeKind::ListType) || std::ranges::count(names, name) == 0) return {};
  const Items self(node.outputs().size(), inputs[0]);
  if (name == "append") {
    toChange(inputs[0]).items.push_back(inputs[1]);
    return self;
  }
  if (name == "extend" || name == "add_") {
    const Items more = memory_.look(known(inputs[1]).container).items;
    Items& items = toChange(inputs[0]).items;
    items.insert(items.end(), more.begin(), more.end());
    return self;
  }
  Items& items = toChange(inputs[0]).items;
  memory_.look(inputs[0].container);
  if (name == "clear") {
    items.clear();
    return self;
  }
  if (name == "reverse") {
    std::ranges::reverse(items);
    for (Item& item : items) {
      if (item.is(Kind::Steps))
        item.tensor = memory_.functionaliser().createView(
            item.tensor, [](Expr x) { return flip(x, 0); }, false);
    }
    return self;
  }
  if (inputs[0].container->hasSteps()) refuseRunTimeLength();
  const Expr index = numberOf(inputs[1]);
  if (name == "insert") {
    const auto count = static_cast<int64_t>(items.size());
    const int64_t given = fixedNumber(index);
    items.insert(items.begin() + std::clamp<int64_t>(given < 0 ? given + count : given, 0, count),
                 inputs[2]);
    return self;
  }
  const auto place = items.begin() + static_cast<std::ptrdiff_t>(position(index, items.size()));
  if (name == "_set_item") {
    *place = inputs[2];
    return self;
  }
  const Items removed(node.outputs().size(), *place);
  items.erase(place);
  return removed;
}

Interpreter::Outcome Interpreter::useDict(const JitNode& node, const Items& inputs) {
  if (!node.kind().is_aten()) return {};
  const std::string name = nameOf(node);
  const auto makeDict = [&] {
    return memory_.create(Container::Kind::Dict, node.output()->type());
  };
  if (name == "dict" && inputs.empty()) return Items{makeDict()};
  if (!holds(node, 0, c10::TypeKind::DictType)) return {};
  const Container::Contents dict = memory_.look(known(inputs[0]).container);

  if (name == "len") return Items{Item::ofNumber(dict.items.size())};
  if (name == "values") return Items{listOf(node, dict.items)};
  if (name == "keys" || name == "items") {
    Items items;
    for (size_t i = 0; i < dict.keys.size(); ++i) {
      const Item key = lift(dict.keys[i], "", false);
      const c10::TypePtr pair = node.output()->type()->containedType(0);
      items.push_back(name == "keys"
                          ? key
                          : memory_.create(Container::Kind::Tuple, pair, {key, dict.items[i]}));
    }
    return Items{listOf(node, items)};
  }
  if (name == "copy" || name == "dict") {
    const Item copy = makeDict();
    copy.container->contents = dict;
    return Items{copy};
  }
  if (name == "clear") {
    toChange(inputs[0]) = {};
    return Items{};
  }
  if (name == "update") {
    const Container::Contents more = memory_.look(known(inputs[1]).container);
    for (size_t i = 0; i < more.keys.size(); ++i)
      setEntry(toChange(inputs[0]), more.keys[i], more.items[i]);
    return Items{};
  }
  if (inputs.size() < 2) return {};
  const size_t place = findKey(dict, inputs[1]);
  const bool found = place < dict.keys.size();
  if (name == "__contains__") return Items{Item::ofNumber(found)};
  if (name == "_set_item" || (name == "setdefault" && !found)) {
    setEntry(toChange(inputs[0]), keyOf(inputs[1]), inputs[2]);
    return Items(node.outputs().size(), inputs[2]);
  }
  if (!found && inputs.size() > 2) return Items{inputs[2]};
  if (!found && name == "get") return Items(1);
  if (!found) assume(false, c10::str("a dict has no key ", keyOf(inputs[1])));
  if (name == "pop" || name == "Delete") {
    Container::Contents& changed = toChange(inputs[0]);
    changed.keys.erase(changed.keys.begin() + static_cast<std::ptrdiff_t>(place));
    changed.items.erase(changed.items.begin() + static_cast<std::ptrdiff_t>(place));
  }
  return Items(node.outputs().size(), dict.items[place]);
}

}  // namespace oge::script
