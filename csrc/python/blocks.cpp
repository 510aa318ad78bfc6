#include "frontends/eager/blocks.h"

#include <ATen/SequenceNumber.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <unordered_set>

#include "backends/aten/tensors.h"
#include "frontends/eager/bindings.h"
#include "frontends/eager/facts.h"
#include "frontends/eager/integers.h"
#include "frontends/eager/observer.h"
#include "primitives/all.h"
#include "python/bindings.h"

namespace oge::python {
namespace {

namespace py = pybind11;
using script::Container;
using script::Item;
using script::Items;
using script::Stager;
using Tensors = std::vector<at::Tensor>;

script::Memory& memory() { return recorder().stager().memory(); }

Expr scalarOf(const at::Tensor& x) { return reshape(stopGradient(recorder().valueOf(x)), {}); }

/// Python's own objects, keys among them, are known here only by a number that Python gives them.
Item containerOf(Items items, const std::optional<Ints>& keys) {
  Item made = memory().create(keys ? Container::Kind::Dict : Container::Kind::List,
                              c10::AnyType::get(), std::move(items));
  if (keys) made.container->contents.keys.assign(keys->begin(), keys->end());
  return made;
}

/// All the elements of a list as one run.
Item runOf(const Items& items) {
  const Expr stacked = script::stackPieces(memory().piecesOf(items));
  Variable* rows = recorder().functionaliser().create(stacked);
  // The rows are copies, while in eager PyTorch a write to an item shows in the list.
  for (const Item& item : items) {
    if (item.tensor != nullptr) memory().mayShare(rows, item.tensor);
  }
  return {.kind = Item::Kind::Steps,
          .tensor = rows,
          .ofNumbers = items.front().number || items.front().ofNumbers};
}

/// Those of the tensors that a gradient of the item may reach.
Tensors sourcesOf(const Item& item, const Tensors& candidates) {
  std::unordered_set<Expr> sought, found;
  for (const at::Tensor& x : candidates) sought.insert(recorder().variableOf(x)->state.edge);
  script::walkGradientPaths({memory().read(item.tensor)}, [&](Expr x) {
    if (memory().history.contains(x)) found = sought;
    if (sought.contains(x)) found.insert(x);
    return !sought.contains(x);
  });
  Tensors sources;
  std::ranges::copy_if(candidates, std::back_inserter(sources), [&](const at::Tensor& x) {
    return found.contains(recorder().variableOf(x)->state.edge);
  });
  return sources;
}

void bindMakers(py::class_<Item>& item) {
  item.def_static("of_nothing",
                  [](bool unset) { return Item{unset ? Item::Kind::Unset : Item::Kind::None}; })
      .def_static("of_tensor",
                  [](const at::Tensor& x) { return Item::ofTensor(recorder().variableOf(x)); })
      .def_static("of_run",
                  [](const at::Tensor& x, bool ofNumbers) {
                    return Item{.kind = Item::Kind::Steps,
                                .tensor = recorder().variableOf(x),
                                .ofNumbers = ofNumbers};
                  })
      .def_static("of_scalar", [](const at::Tensor& x) { return Item::ofNumber(scalarOf(x)); })
      .def_static(
          "of_truth",
          [](const at::Tensor& x) { return Item::ofNumber(cast(scalarOf(x), DType::Bool)); })
      .def_static("of_number",
                  [](std::variant<bool, int64_t, double> number) {
                    return std::visit([](auto value) { return Item::ofNumber(value); }, number);
                  })
      .def_static("of_complex",
                  [](double re, double im) {
                    return Item::ofNumber(toNumber(c10::complex<double>(re, im)));
                  })
      .def_static("of_object", [](int64_t handle) { return Item::ofConstant(handle); })
      .def_static("of_parts", &containerOf)
      .def("only_if", [](Item self, const Item& condition) {
        self.present = condition.number.asWeak(false);
        return self;
      });
}

void bindItem(py::module_& module) {
  py::enum_<Item::Kind>(module, "Kind")
      .value("NONE", Item::Kind::None)
      .value("TENSOR", Item::Kind::Tensor)
      .value("NUMBER", Item::Kind::Number)
      .value("OBJECT", Item::Kind::Constant)
      .value("CONTAINER", Item::Kind::Container)
      .value("RUN", Item::Kind::Steps)
      .value("UNSET", Item::Kind::Unset)
      .value("UNKNOWN", Item::Kind::Unknown);
  py::class_<Item> item(module, "Item");
  bindMakers(item);
  item.def_readonly("kind", &Item::kind)
      .def_readonly("of_numbers", &Item::ofNumbers)
      .def("condition",
           [](const Item& self) -> std::optional<Item> {
             return self.present ? std::optional(Item::ofNumber(self.present)) : std::nullopt;
           })
      // Equal for equal numbers, for one tensor, and for one object.
      .def("identity",
           [](const Item& self) -> int64_t {
             if (self.number) return reinterpret_cast<intptr_t>(stripped(self.number).value());
             return self.tensor != nullptr ? static_cast<int64_t>(self.tensor->serial)
                                           : self.constant.toInt();
           })
      .def("parts",
           [](const Item& self) -> std::optional<Items> {
             const Container::Contents& contents = self.container->contents;
             return contents.lost ? std::nullopt : std::optional(contents.items);
           })
      .def("keys",
           [](const Item& self) -> std::optional<Ints> {
             if (self.container->kind == Container::Kind::List) return std::nullopt;
             Ints keys;
             for (const c10::IValue& key : self.container->contents.keys)
               keys.push_back(key.toInt());
             return keys;
           })
      .def("extend",
           [](const Item& self, const Items& more) {
             Items& items = memory().change(self.container).items;
             items.insert(items.end(), more.begin(), more.end());
           })
      .def("as_run", [](const Item& self) { return runOf(self.container->contents.items); })
      .def("number_type",
           [](const Item& self) {
             const DType dtype = self.number.dtype();
             if (isComplex(dtype))
               return py::reinterpret_steal<py::object>(PyComplex_FromDoubles(0, 0));
             return dtype == DType::Bool ? py::object(py::bool_())
                    : isFloating(dtype)  ? py::object(py::float_())
                                         : py::int_();
           })
      .def("is_random",
           [](const Item& self) { return (self.number.value()->varies & kAtRandom) != 0; })
      // Whether it requires a gradient, and whether it is a leaf.
      .def("autograd",
           [](const Item& self) {
             memory().read(self.tensor);
             return std::pair(self.tensor->requiresGrad(), self.tensor->state.isLeaf);
           })
      // Of a tensor or of a run's items. A size that may differ from step to step is 0.
      .def("size_identities",
           [](const Item& self) {
             const Shape shape = memory().read(self.tensor).shape();
             Ints identities;
             for (size_t i = self.is(Item::Kind::Steps) ? 1 : 0; i < shape.size(); ++i) {
               const Block* home = shape[i].node().block;
               const bool varies = home == Builder::current().block() && !home->parameters.empty();
               identities.push_back(varies ? 0 : reinterpret_cast<intptr_t>(shape[i].value()));
             }
             return identities;
           })
      .def("sources", &sourcesOf)
      .def("bind",
           [](const Item& self, const at::Tensor& real) {
             if (self.number)
               return recorder().bind(
                   real, recorder().functionaliser().create(self.number.asWeak(false)));
             recorder().bind(real, self.tensor);
             recorder().variableOf(real);
           })
      .def_static("known_for", [](const at::Tensor& x) -> std::optional<Item> {
        Variable* variable = recorder().bindings().find(x);
        return variable == nullptr ? std::nullopt : std::optional(Item::ofTensor(variable));
      });
}

/// Text stands for a side or a step that raises, and says what must hold instead.
using Outcome = std::variant<Items, std::string>;

Items orRaised(Outcome outcome) {
  if (Items* items = std::get_if<Items>(&outcome)) return std::move(*items);
  throw Stager::Raised(Refusal(Builder::current().origin(), std::get<std::string>(outcome), ""));
}

Outcome caught(const char* what, const std::function<Items()>& construct) {
  const OriginScope origin(recorder().originOf(what));
  try {
    return construct();
  } catch (const Stager::Raised&) {
    return "the model raises no error";
  }
}

void bindConstructs(py::module_& module) {
  using Side = std::function<Outcome()>;
  module.def("choose", [](const Item& condition, const Side& whenTrue, const Side& whenFalse,
                          bool firstSide) {
    return caught("a Python branch", [&] {
      return recorder().stager().choose(
          condition.number, [&] { return orRaised(whenTrue()); },
          [&] { return orRaised(whenFalse()); }, firstSide);
    });
  });
  module.def("repeat", [](const std::optional<Item>& count, const Item& proceed,
                          const Items& carried, const std::function<Outcome(const Items&)>& step) {
    return caught("a Python loop", [&] {
      return recorder().stager().repeat(count ? count->number : Expr(script::kEndless),
                                        {0, proceed.number, carried},
                                        [&](const Items& given) { return orRaised(step(given)); });
    });
  });
  py::class_<Facts>(module, "Facts")
      .def(py::init())
      .def("copy", [](const Facts& self) { return self; })
      .def("learn", [](Facts& self, const Item& x, bool truth) { self.learn(x.number, truth); })
      .def("truth_of", [](const Facts& self, const Item& x) { return self.truthOf(x.number); });
  module.def("carried_lists", [] { return recorder().stager().detourCount(); });
  module.def("note_read_by_index", [] { memory().noteReadByIndex(); });
  module.def("memories_of", [](const at::Tensor& x) {
    std::vector<size_t> serials;
    for (const Variable* root : memory().rootsOf(recorder().variableOf(x))) {
      serials.push_back(root->serial);
    }
    return serials;
  });
  module.def("is_read_by_index", [] { return memory().isReadByIndex(); });
  module.def("placeholders", [](const std::string& op) {
    std::vector<std::pair<Item, at::Tensor>> found;
    for (const auto& [variable, zeros] : recorder().placeholders(op)) {
      found.emplace_back(Item::ofTensor(variable), zeros);
    }
    return found;
  });
  module.def("may_share", [](const at::Tensor& copy, const at::Tensor& source) {
    memory().mayShare(recorder().variableOf(copy), recorder().variableOf(source));
  });
  module.def("local_guards", [] { return recorder().assumptions().localCount; });
  module.def("note_guard", [](const std::string& text) {
    recorder().assumptions().note(text, recorder().originOf(""));
  });
}

void bindIntegers(py::module_& module) {
  py::enum_<IntegerKind>(module, "IntegerKind")
      .value("SIZE", IntegerKind::Size)
      .value("NARROW", IntegerKind::Narrow)
      .value("CARRIED", IntegerKind::Carried)
      .value("ANY", IntegerKind::Any);
  module.def("integer_kind",
             [](const at::Tensor& x) { return integerKind(recorder().valueOf(x)); });
  module.def("growing_integers", &growingIntegers);
  module.def("checked", [](const at::Tensor& x, const at::Tensor& holds, const std::string& text) {
    const Origin origin = recorder().originOf("");
    const OriginScope scope(origin);
    const Expr value = checked(scalarOf(x), scalarOf(holds), Refusal(origin, text, "").summary());
    const Recorder::Pause pause(recorder());
    at::Tensor result = x.clone();
    recorder().bind(result, value);
    return result;
  });
}

}  // namespace

void bindBlocks(py::module_& module) {
  bindIntegers(module);
  bindItem(module);
  bindConstructs(module);
  using Open = Closable<Savepoint>;
  py::class_<Open>(module, "Savepoint")
      .def(py::init([] { return Open{std::make_shared<Savepoint>(recorder())}; }))
      .def("keep_variables", [](Open& self) { self->keepVariables(); })
      .def("older_tensors",
           [](Open& self) { return std::tuple(self->sources, self->written, self->adopted); })
      .def("close", [](Open& self) { self.object.reset(); });
  module.def("will_write", [](const at::Tensor& x) {
    if (Savepoint* savepoint = recorder().bindings().savepoint) savepoint->willUse(x, true);
  });
  module.def("draw_count", [] { return Observer::current()->draws().size(); });
  module.def("next_node_number", [] { return at::sequence_number::peek(); });
  module.def("note_unseen",
             [](uint64_t first, uint64_t end) { recorder().bindings().noteUnseen(first, end); });
  using Optionals = std::vector<std::optional<at::Tensor>>;
  module.def("attach_backward", [](const Tensors& inputs, const Tensors& outputs,
                                   const std::function<Optionals(const Tensors&)>& backward) {
    const OriginScope origin(recorder().originOf("a Function's backward"));
    attachBackward(recorder(), inputs, outputs, [&](const Tensors& seeds) {
      Tensors gradients;
      for (const auto& g : backward(seeds)) gradients.push_back(g.value_or(at::Tensor()));
      return gradients;
    });
  });
}

}  // namespace oge::python
