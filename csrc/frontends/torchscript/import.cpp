#include "frontends/torchscript/import.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "backends/aten/tensors.h"
#include "frontends/eager/user_operators.h"
#include "frontends/torchscript/arguments.h"
#include "frontends/torchscript/attributes.h"
#include "frontends/torchscript/interpreter.h"
#include "primitives/all.h"
#include "primitives/complex.h"

namespace oge {
namespace {

namespace jit = torch::jit;
using script::Container;
using script::Item;
using script::Items;

jit::Function* calleeOf(const jit::Node& node) {
  if (node.kind() == c10::prim::CallFunction) {
    return node.input(0)->type()->expectRef<c10::FunctionType>().function();
  }
  const auto type = node.kind() == c10::prim::CallMethod
                        ? node.input(0)->type()->cast<c10::ClassType>()
                        : nullptr;
  return type ? type->findMethod(node.s(c10::attr::name)) : nullptr;
}

bool blockNeedsRewriting(const jit::Block& block, std::set<const jit::Function*>& seen) {
  static const std::set<std::string> names = {"aten::grad", "aten::backward", "prim::grad",
                                              "aten::_pack_padded_sequence",
                                              "aten::_pad_packed_sequence"};
  // What toModule wrote uses ATen's operators in ways that PyTorch's exporter gets wrong.
  const auto self =
      block.inputs().empty() ? nullptr : block.inputs()[0]->type()->cast<c10::ClassType>();
  if (self && self->annotation_str().starts_with("__torch__.onnx_grad_ext.")) return true;
  return std::ranges::any_of(block.nodes(), [&](const jit::Node* node) {
    if (names.contains(node->kind().toQualString())) return true;
    const auto inside = [&](const jit::Block* inner) { return blockNeedsRewriting(*inner, seen); };
    if (node->hasAttribute(c10::attr::Subgraph))
      return inside(node->g(c10::attr::Subgraph)->block());
    jit::Function* callee = calleeOf(*node);
    if (callee != nullptr && callee->isGraphFunction() && seen.insert(callee).second) {
      return inside(jit::toGraphFunction(*callee).graph()->block());
    }
    return std::ranges::any_of(node->blocks(), inside);
  });
}

/// One attempt to import a function from the types of its inputs.
class Import {
 public:
  /// `requiring` are the inputs that require a gradient. It gains those that turn out to need to.
  Import(const Exprs& inputs, std::unordered_set<Expr>& requiring)
      : inputs_(inputs),
        requiring_(requiring),
        interpreter_(functionaliser_,
                     {.variableOf = [this](const at::Tensor& tensor) { return weightOf(tensor); },
                      .assume =
                          [this](Expr holds, const std::string& message) {
                            assumptions_.push_back({holds, message, Builder::current().origin()});
                          },
                      .missesGradient = [this](Variable* tensor) { require(tensor); }}) {}

  /// Without `attributes`, what the module changes is dropped. Gives nothing if those have learnt.
  std::optional<Stateful> run(const jit::Graph& graph, const std::vector<c10::Argument>& formals,
                              const jit::Module* module, script::Attributes* attributes) {
    Items arguments;
    if (module != nullptr) {
      const auto nameAll = [&](const auto& weights) {
        for (const auto& [name, value] : weights) names_.emplace(value.unsafeGetTensorImpl(), name);
      };
      nameAll(module->named_parameters());
      nameAll(module->named_buffers());
      arguments.push_back(interpreter_.lift(module->_ivalue()));
      if (attributes != nullptr) attributes->enter(interpreter_.memory(), arguments[0], reals_);
    }
    std::vector<GivenInput> given;
    for (const Expr x : inputs_) given.push_back({shownBy(x).dtype(), shownBy(x).rank()});
    for (const Dealt& dealt : dealInputs(c10::ArrayRef(formals).slice(arguments.size()), given)) {
      arguments.push_back(toItem(dealt));
    }

    Stateful made{{inputs_, {}, {}}};
    Program& program = made.program;
    for (const Item& result : interpreter_.run(graph, arguments)) collect(result, program.outputs);
    program.outputNames.resize(program.outputs.size());
    if (attributes != nullptr && !attributes->leave(interpreter_.memory(), made)) return {};
    for (Expr& output : program.outputs) {
      for (const auto& [holds, message, origin] : assumptions_) {
        const OriginScope scope(origin);
        output = checked(output, holds, message);
      }
    }
    return made;
  }

 private:
  struct Assumption {
    Expr holds;
    std::string message;
    Origin origin;
  };

  Variable* weightOf(const at::Tensor& tensor) {
    Variable*& variable = weights_[tensor.unsafeGetTensorImpl()];
    if (variable != nullptr) return variable;
    const auto name = names_.find(tensor.unsafeGetTensorImpl());
    variable = functionaliser_.create(
        name == names_.end() ? toConstant(tensor)
                             : shownBy(weight(name->second, toDType(tensor.scalar_type()),
                                              tensor.sizes().vec(), toBytes(tensor, false))));
    functionaliser_.setRequiresGrad(variable, tensor.requires_grad());
    reals_[variable] = tensor;
    return variable;
  }

  void require(Variable* tensor) {
    const auto found = inputOf_.find(tensor);
    if (found != inputOf_.end() && isInexact(found->second.dtype()))
      requiring_.insert(found->second);
  }

  Item toItem(const Dealt& dealt) {
    using Kind = Dealt::Kind;
    if (dealt.kind == Kind::Fixed) return interpreter_.lift(dealt.value);
    if (dealt.kind == Kind::Number) return Item::ofNumber(cast(inputs_[dealt.input], dealt.dtype));
    script::Memory& memory = interpreter_.memory();
    if (dealt.kind == Kind::Tensor) {
      const Expr input = inputs_[dealt.input];
      Variable* tensor = functionaliser_.create(shownBy(input));
      functionaliser_.setRequiresGrad(tensor, requiring_.contains(input));
      inputOf_[tensor] = input;
      memory.gradHolders.push_back(tensor);
      memory.contiguous.insert(tensor);
      return Item::ofTensor(tensor);
    }
    Items items;
    for (const Dealt& item : dealt.items) items.push_back(toItem(item));
    return memory.create(dealt.kind == Kind::List ? Container::Kind::List : Container::Kind::Tuple,
                         dealt.type, items);
  }

  void collect(const Item& item, Exprs& outputs) {
    if (item.refusal) throw Refusal(*item.refusal);
    if (item.is(Item::Kind::Steps)) {
      refuse("it returns a list whose length is only known at run time",
             "Return torch.stack of it.");
    }
    if (item.present)
      assumptions_.push_back(
          {item.present, "an optional result is None", Builder::current().origin()});
    if (item.tensor != nullptr)
      outputs.push_back(interpreter_.memory().read(item.tensor).asWeak(false));
    if (item.number) outputs.push_back(item.number.asWeak(false));
    if (item.container == nullptr || item.container->type->is_module()) return;
    for (const Item& part : interpreter_.memory().look(item.container).items)
      collect(part, outputs);
  }

  const Exprs& inputs_;
  std::unordered_set<Expr>& requiring_;
  Functionaliser functionaliser_;
  script::Interpreter interpreter_;
  std::unordered_map<const c10::TensorImpl*, std::string> names_;
  std::unordered_map<const c10::TensorImpl*, Variable*> weights_;
  std::map<Variable*, at::Tensor> reals_;
  std::unordered_map<Variable*, Expr> inputOf_;
  std::vector<Assumption> assumptions_;
};

Stateful importFunction(const jit::Graph& graph, const std::vector<c10::Argument>& formals,
                        const jit::Module* module, const Exprs& inputs,
                        script::Attributes* attributes) {
  prepareOperators();
  std::unordered_set<Expr> requiring;
  while (true) {
    const size_t before = requiring.size();
    try {
      auto made = Import(inputs, requiring).run(graph, formals, module, attributes);
      if (made && requiring.size() == before) return std::move(*made);
    } catch (const Refusal&) {
      if (requiring.size() == before) throw;
    }
  }
}

}  // namespace

bool needsRewriting(const jit::Graph& graph) {
  std::set<const jit::Function*> seen;
  return blockNeedsRewriting(*graph.block(), seen);
}

Stateful importMethod(const jit::Module& module, const std::string& method, const Exprs& inputs,
                      script::Attributes* attributes) {
  const OriginScope scope(Origin{.op = "the method " + method});
  const std::optional<jit::Method> found = module.find_method(method);
  if (!found) {
    std::vector<std::string> names;
    for (const jit::Method& other : module.get_methods()) names.push_back(other.name());
    refuse("the module has no such method", "Its methods are: " + c10::Join(", ", names) + ".");
  }
  return importFunction(*found->graph(), found->function().getSchema().arguments(), &module, inputs,
                        attributes);
}

Program importGraph(const std::shared_ptr<jit::Graph>& graph, const Exprs& inputs) {
  const OriginScope scope(Origin{.op = "the graph"});
  std::vector<c10::Argument> formals;
  for (const jit::Value* input : graph->inputs())
    formals.emplace_back(input->debugName(), input->type());
  return importFunction(*graph, formals, nullptr, inputs, nullptr).program;
}

}  // namespace oge
