#include "backends/aten/plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "backends/aten/plan_writer.h"
#include "backends/aten/tensors.h"
#include "ir/aten_emitter.h"
#include "ir/rewriter.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/nodes.h"
#include "primitives/recurrent.h"

namespace oge {
namespace {

using Kind = Instruction::Kind;

bool isScalarConstant(Expr x) { return x.is(prim::constant) && x.rank() == 0; }

/// PyTorch traces its recurrent layers step by step.
bool fixesSizes(const Node& node) { return node.op == &prim::recurrent; }

Register registerOf(AtenValue value) { return static_cast<Register>(value.id); }

AtenValues toValues(const Registers& registers) {
  AtenValues values;
  for (Register where : registers) values.push_back({static_cast<int64_t>(where)});
  return values;
}

class Planner final : public AtenEmitter {
 public:
  explicit Planner(PlanOptions options) : options_(options) {}

  Plan plan(const Program& program) {
    Registers parameters;
    while (parameters.size() < program.inputs.size())
      parameters.push_back(out_.fresh(tensorType()));
    return out_.finish(out_.routine(parameters, [&] {
      for (size_t i = 0; i < parameters.size(); ++i) defineLeaf(program.inputs[i], parameters[i]);
      return tensors(program.outputs);
    }));
  }

  AtenValues call(const std::string& overload, const std::vector<AtenArgument>& args) override {
    // TorchScript would drop an assertion, as it has no result.
    if (overload.starts_with("aten::_assert_async") ||
        overload.starts_with("aten::_assert_scalar")) {
      const auto* message = args.size() > 1 ? std::get_if<std::string>(&args[1]) : nullptr;
      out_.check(argument(args.at(0), c10::BoolType::get()), message ? *message : "a check failed");
      return {};
    }
    const std::vector<c10::Argument>& formals = out_.find(overload)->schema().arguments();
    expect(args.size() <= formals.size(), "an ATen call has no more arguments than its schema");
    Registers inputs;
    for (size_t i = 0; i < args.size(); ++i) inputs.push_back(argument(args[i], formals[i].type()));
    return toValues(out_.callAll(overload, inputs));
  }

  AtenValue tensor(Expr x) override { return {static_cast<int64_t>(tensorOf(x))}; }

  AtenValues branch(const Node& node) override {
    const Register condition = numberOf(node[0]);
    std::vector<Routine> sides;
    for (const Block* side : node.blocks) {
      sides.push_back(out_.routine({}, [&] {
        Registers results;
        enter(*side, [&](const Exprs&, const Exprs& values) { results = tensors(values); });
        return results;
      }));
    }
    return toValues(out_.control(Kind::If, {condition}, std::move(sides)));
  }

  AtenValues loop(const Node& node) override {
    const LoopView view(node);
    Registers inputs{numberOf(view.count()), numberOf(view.proceed())};
    Registers parameters{out_.fresh(c10::IntType::get())};
    for (size_t i = 0; i < view.carriedCount(); ++i) {
      inputs.push_back(tensorOf(view.initial(i)));
      parameters.push_back(out_.fresh(tensorType()));
    }
    Registers lists;
    for (size_t i = 0; i < view.scannedCount(); ++i) lists.push_back(out_.list(tensorType(), {}));

    Routine body = out_.routine(parameters, [&] {
      Registers results;
      enter(view.body(), [&](const Exprs& given, const Exprs& values) {
        define(given[0], parameters[0]);
        define(given[1], out_.literal(true));
        for (size_t i = 2; i < given.size(); ++i) define(given[i], parameters[i - 1]);
        require(values);
        results.push_back(numberOf(values[0]));
        for (size_t i = 1; i < parameters.size(); ++i) results.push_back(tensorOf(values[i]));
        for (size_t i = 0; i < lists.size(); ++i) {
          out_.call("aten::append.t", {lists[i], tensorOf(values[parameters.size() + i])});
        }
      });
      return results;
    });
    std::vector<Routine> routines;
    routines.push_back(std::move(body));
    Registers results = out_.control(Kind::Loop, inputs, std::move(routines));
    for (size_t i = 0; i < lists.size(); ++i) {
      results.push_back(stackSteps(lists[i], view.stacked(i)));
    }
    return toValues(results);
  }

 private:
  /// A value is held as a tensor or, if it is a scalar, as a number, or as both.
  struct Forms {
    std::optional<Register> tensor;
    std::optional<Register> number;
  };

  static c10::TypePtr tensorType() { return c10::TensorType::get(); }

  at::ScalarType scalarType(DType dtype) const {
    return options_.inDouble && isFloating(dtype) ? at::kDouble : toScalarType(dtype);
  }

  Register define(Expr x, Register where) {
    Forms& forms = known_[x];
    undo_.emplace_back(x, forms);
    (out_.isTensor(where) ? forms.tensor : forms.number) = where;
    return where;
  }

  /// Callers give complex inputs, and keep complex weights, as they are.
  void defineLeaf(Expr x, Register given) {
    if (holdsPairs(x))
      given = out_.call("aten::view_as_real", {out_.call("aten::resolve_conj", {given})});
    define(x, given);
  }

  Forms formsOf(Expr x) const {
    const auto found = known_.find(x);
    return found == known_.end() ? Forms{} : found->second;
  }

  bool planned(Expr x) const {
    const Forms forms = formsOf(x);
    return forms.tensor || forms.number || isScalarConstant(x);
  }

  /// Plans a copy of a block while that copy is open, so that rules can build values inside it.
  void enter(const Block& block, const std::function<void(const Exprs&, const Exprs&)>& planBody) {
    const size_t mark = undo_.size();
    Builder::current().makeBlock(parameterTypes(block), [&](const Exprs& parameters) {
      Exprs results = Rewriter().inlineBlock(block, parameters);
      planBody(parameters, results);
      return results;
    });
    for (; undo_.size() > mark; undo_.pop_back()) known_[undo_.back().first] = undo_.back().second;
  }

  void require(const Exprs& roots) {
    std::vector<const Node*> missing;
    std::unordered_set<const Node*> seen;
    for (Exprs pending = roots; !pending.empty();) {
      const Expr x = pending.back();
      pending.pop_back();
      if (!x || planned(x) || !seen.insert(&x.node()).second) continue;
      missing.push_back(&x.node());
      for (Expr dependency : x.node().dependencies()) pending.push_back(dependency);
    }
    std::ranges::sort(missing, {}, &Node::id);
    for (const Node* node : missing) {
      if (!planned(node->outputs.back())) planNode(*node);
    }
  }

  Registers tensors(const Exprs& values) {
    require(values);
    Registers registers;
    for (Expr x : values) registers.push_back(tensorOf(x));
    return registers;
  }

  Register tensorOf(Expr x) {
    if (!planned(x)) require({x});
    if (const auto held = formsOf(x).tensor) return *held;
    return define(x, out_.scalarTensor(numberOf(x), scalarType(x.dtype())));
  }

  Register numberOf(Expr x) {
    if (isScalarConstant(x)) {
      if (isFloating(x.dtype())) return out_.literal(x.number().value_or(0));
      const int64_t value = x.integer().value_or(0);
      return x.dtype() == DType::Bool ? out_.literal(value != 0) : out_.literal(value);
    }
    if (!planned(x)) require({x});
    if (const auto held = formsOf(x).number) return *held;
    const char* read = isFloating(x.dtype())      ? "aten::Float.Tensor"
                       : x.dtype() == DType::Bool ? "aten::Bool.Tensor"
                                                  : "aten::Int.Tensor";
    return define(x, out_.call(read, {tensorOf(x)}));
  }

  void planNode(const Node& node) {
    const OriginScope scope(node);
    const Primitive* op = node.op;
    if (op == &prim::poison) raisePoison(node);
    expect(op != &prim::input && op != &prim::parameter, "a program declares all of its inputs");
    if (op == &prim::weight || op == &prim::constant) {
      defineLeaf(node.result(), store(node));
    } else if (const auto size = planSize(node)) {
      define(node.result(), *size);
    } else if (const auto test = planTest(node)) {
      define(node.result(), *test);
    } else if (isForAutograd(node)) {
      alias(node, node.inputs);
    } else if (op->aten != nullptr && !(options_.forExport && fixesSizes(node))) {
      const AtenValues values = op->aten(node, *this);
      if (values.empty()) return planExpansion(node);
      expect(values.size() >= node.outputs.size(), "an ATen rule gives every output");
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        define(node.outputs[i], registerOf(values[i]));
      }
    } else {
      planExpansion(node);
    }
  }

  void planExpansion(const Node& node) {
    const Exprs values = node.op->expand != nullptr ? node.op->expand(node) : Exprs{};
    if (values.empty())
      refuse(std::string("the primitive ") + node.op->name +
             " cannot be written in ATen operators");
    alias(node, values);
  }

  void alias(const Node& node, const Exprs& values) {
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      require({values.at(i)});
      const Forms forms = formsOf(values[i]);
      define(node.outputs[i], forms.tensor ? *forms.tensor : numberOf(values[i]));
    }
  }

  Register store(const Node& node) {
    const DType dtype = node.result().dtype();
    const at::Tensor elements = toTensor(bytesOf(node), dtype, node.integers("sizes"));
    return out_.store(node.op == &prim::weight ? node.text("name") : "",
                      holdsPairs(node.result()) ? at::view_as_complex(elements) : elements);
  }

  /// Arithmetic on sizes stays in ints, which keeps it off the device and symbolic in torch.export.
  std::optional<Register> planSize(const Node& node) {
    const auto apply = [&](const char* name, Register a, Register b) {
      return out_.call(name, {a, b});
    };
    if (node.op == &prim::size_of) {
      return apply("aten::size.int", tensorOf(node[0]), out_.literal(node.integer("axis")));
    }
    if (node.op == &prim::size_quotient) {
      return apply("aten::floordiv.int", numberOf(node[0]), numberOf(node[1]));
    }
    if (node.op == &prim::size_relu) {
      return apply("prim::max.int", numberOf(node[0]), out_.literal(0));
    }
    std::optional<Register> total;
    if (node.op == &prim::size_broadcast) {
      for (Expr operand : node.inputs) {
        const Register size = numberOf(operand);
        total = total ? broadcast(*total, size) : size;
      }
    } else if (node.op == &prim::polynomial) {
      for (const Term& term : termsOf(node)) {
        Register product = term.factors.empty() ? out_.literal(1) : numberOf(term.factors[0]);
        for (size_t i = 1; i < term.factors.size(); ++i) {
          product = apply("aten::mul.int", product, numberOf(term.factors[i]));
        }
        if (term.coefficient != 1) {
          product = apply("aten::mul.int", product, out_.literal(term.coefficient));
        }
        total = total ? apply("aten::add.int", *total, product) : product;
      }
    }
    return total;
  }

  /// So do comparisons of sizes, and the choices that they decide.
  std::optional<Register> planTest(const Node& node) {
    static const std::map<const Primitive*, const char*> overloads = {
        {&prim::equal, "aten::eq.int"},
        {&prim::less, "aten::lt.int"},
        {&prim::less_equal, "aten::le.int"},
        {&prim::logical_and, "aten::__and__.bool"},
        {&prim::logical_or, "aten::__or__.bool"},
        {&prim::logical_not, "aten::__not__"},
        {&prim::where, nullptr}};
    const auto found = overloads.find(node.op);
    if (found == overloads.end()) return {};
    const bool logical = isOneOf(node, {&prim::logical_and, &prim::logical_or, &prim::logical_not});
    const DType wanted = logical ? DType::Bool : DType::Int64;
    const auto isNumber = [&](Expr x) { return isScalarConstant(x) || formsOf(x).number; };
    if (node.inputs.back().dtype() != wanted || !std::ranges::all_of(node.inputs, isNumber))
      return {};
    Registers operands;
    for (Expr x : node.inputs) operands.push_back(numberOf(x));
    if (found->second != nullptr) return out_.call(found->second, operands);
    std::vector<Routine> sides{{.results = {operands[1]}}, {.results = {operands[2]}}};
    return out_.control(Kind::If, {operands[0]}, std::move(sides)).front();
  }

  /// The larger size, unless one is 0.
  Register broadcast(Register a, Register b) {
    const Register smaller = out_.call("prim::min.int", {a, b});
    return out_.call("aten::mul.int", {out_.call("prim::max.int", {a, b}),
                                       out_.call("prim::min.int", {smaller, out_.literal(1)})});
  }

  /// torch.stack takes no empty list.
  Register stackSteps(Register list, Expr stacked) {
    Shape empty = withSize(stacked.shape(), 0, 0);
    for (Expr& size : empty) {
      if (size.node().id > stacked.node().id) size = 0;
    }
    const Register any =
        out_.call("aten::gt.int", {out_.call("aten::len.t", {list}), out_.literal(0)});
    const Register sizes = argument(empty, c10::ListType::ofInts());
    std::vector<Routine> sides;
    sides.push_back(out_.routine({}, [&] { return out_.callAll("aten::stack", {list}); }));
    sides.push_back(out_.routine({}, [&] {
      return out_.callAll("aten::zeros", {sizes, out_.literal(scalarType(stacked.dtype()))});
    }));
    return out_.control(Kind::If, {any}, std::move(sides)).front();
  }

  Register argument(const AtenArgument& given, const c10::TypePtr& type) {
    return std::visit([&](const auto& value) { return convert(value, type); }, given);
  }

  Register convert(Expr x, const c10::TypePtr& type) {
    if (!x) return out_.literal(c10::IValue());
    const bool wantsTensor = withoutOptional(type)->kind() == c10::TypeKind::TensorType;
    return out_.coerce(wantsTensor ? tensorOf(x) : numberOf(x), type);
  }
  Register convert(AtenValue value, const c10::TypePtr& type) {
    return out_.coerce(registerOf(value), type);
  }
  Register convert(DType dtype, const c10::TypePtr&) { return out_.literal(scalarType(dtype)); }
  Register convert(const std::string& text, const c10::TypePtr&) { return out_.literal(text); }
  template <class T>
  requires std::is_arithmetic_v<T> Register convert(T number, const c10::TypePtr& type) {
    return out_.coerce(out_.literal(number), type);
  }
  template <class T>
  Register convert(const std::vector<T>& values, const c10::TypePtr& type) {
    const c10::TypePtr element = withoutOptional(type)->containedType(0);
    Registers items;
    for (const T& value : values) items.push_back(convert(value, element));
    return out_.list(element, items);
  }

  PlanOptions options_;
  PlanWriter out_;
  std::unordered_map<Expr, Forms> known_;
  /// What `known_` held before each change, to forget a block's registers at its end.
  std::vector<std::pair<Expr, Forms>> undo_;
};

}  // namespace

Plan makePlan(const Program& program, PlanOptions options) {
  return Planner(options).plan(program);
}

}  // namespace oge
