#include "backends/aten/script_module.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir_views.h>
#include <torch/csrc/jit/passes/constant_pooling.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>

#include <algorithm>
#include <cctype>
#include <limits>
#include <set>

#include "backends/aten/plan.h"
#include "ir/leaves.h"

namespace oge {
namespace {

namespace jit = torch::jit;
using JitValues = std::vector<jit::Value*>;
using Kind = Instruction::Kind;

c10::TypePtr typeOf(const Nesting& nesting);

/// The type that all items of a list or a dict have.
c10::TypePtr itemType(const Nesting& nesting) {
  c10::TypePtr common = nesting.items.empty() ? c10::TensorType::get() : typeOf(nesting.items[0]);
  for (const Nesting& item : nesting.items) {
    common = c10::unifyTypes(common, typeOf(item)).value_or(c10::AnyType::get());
  }
  return common;
}

c10::TypePtr typeOf(const Nesting& nesting) {
  if (nesting.kind == Nesting::Kind::Tensor) return c10::TensorType::get();
  if (nesting.kind == Nesting::Kind::Constant || nesting.kind == Nesting::Kind::Number)
    return nesting.constant.type();
  if (nesting.kind == Nesting::Kind::List) return c10::ListType::create(itemType(nesting));
  if (nesting.kind == Nesting::Kind::Dict) {
    const c10::TypePtr key = nesting.keys.empty() ? c10::StringType::get() : nesting.keys[0].type();
    return c10::DictType::create(key, itemType(nesting));
  }
  std::vector<c10::TypePtr> items;
  std::vector<std::string> fields;
  std::string name = "Fields";
  for (const Nesting& item : nesting.items) items.push_back(typeOf(item));
  if (nesting.keys.empty()) return c10::TupleType::create(items);
  for (const c10::IValue& key : nesting.keys) fields.push_back(key.toStringRef());
  // A saved module tells its types apart by their names.
  name += std::to_string(std::hash<std::string>()(c10::Join(",", fields) +
                                                  c10::TupleType::create(items)->annotation_str()));
  return c10::TupleType::createNamed(c10::QualifiedName("__torch__.onnx_grad_ext", name), fields,
                                     items);
}

/// Python's keywords, and the names that the source of a saved module uses itself.
constexpr std::string_view kReservedNames =
    " False None True and as assert async await break class continue def del elif else except"
    " finally for from global if import in is lambda nonlocal not or pass raise return try while"
    " with yield self torch ops range annotate unchecked_cast uninitialized getattr bool int float"
    " inf nan CONSTANTS Tensor List Tuple Dict Optional __torch__ ";

/// A name that TorchScript takes, and that is not yet among `taken`.
std::string identifier(std::string name, std::set<std::string>& taken) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  if (name.empty() || std::isdigit(static_cast<unsigned char>(name[0])) != 0) name.insert(0, "_");
  if (kReservedNames.find(" " + name + " ") != std::string_view::npos) name += "_";
  std::string unique = name;
  for (size_t suffix = taken.size(); !taken.insert(unique).second; ++suffix) {
    unique = name + "_" + std::to_string(suffix);
  }
  return unique;
}

/// A module is saved as Python source, where a loop has a count or a condition, but not both. This
/// turns such a loop into `while proceed and step < count`, with the step as a carried value.
void countInCondition(jit::LoopView loop) {
  jit::Graph& graph = *loop.node()->owningGraph();
  jit::Value* count = loop.maxTripCount();
  const auto continues = [&](jit::Value* proceed, jit::Value* step) {
    return graph.insert(c10::aten::__and__, {proceed, graph.insert(c10::aten::lt, {step, count})});
  };
  const jit::WithInsertPoint before(loop.node());
  jit::Value* zero = graph.insertConstant(0);
  loop.replaceInputCondition(continues(loop.inputCond(), zero));
  loop.replaceMaxTripCount(graph.insertConstant(std::numeric_limits<int64_t>::max()));
  loop.node()->addInput(zero);
  loop.node()->addOutput()->setType(c10::IntType::get());

  jit::Block& body = *loop.bodyBlock();
  jit::Value* step = body.addInput()->setType(c10::IntType::get());
  loop.currentTripCount()->replaceAllUsesWith(step);
  const jit::WithInsertPoint atEnd(&body);
  jit::Value* next = graph.insert(c10::aten::add, {step, 1});
  body.registerOutput(next);
  body.replaceOutput(0, continues(loop.nextCond(), next));
}

/// Writes a plan into a graph.
class Scribe {
 public:
  explicit Scribe(const Program& program)
      : program_(program), plan_(makePlan(program)), values_(plan_.types.size()) {}

  const Plan& plan() const { return plan_; }
  const std::shared_ptr<jit::Graph>& graph() const { return graph_; }
  void fill(Register where, jit::Value* value) { values_[where] = value; }

  /// Adds the arguments to the graph. The device is the first input's, unless it has been filled.
  void begin(const Nesting& arguments) {
    std::set<std::string> taken;
    for (size_t i = 0; i < arguments.items.size(); ++i) {
      const std::string name = identifier(arguments.keys.at(i).toStringRef(), taken);
      unpack(arguments.items[i], graph_->addInput(name)->setType(typeOf(arguments.items[i])), name);
    }
    expect(inputsSeen_ == program_.inputs.size(), "an interface has every input");
    if (values_[plan_.device] != nullptr) return;
    fill(plan_.device,
         program_.inputs.empty()
             ? graph_->insertConstant(at::Device(at::kCPU))
             : graph_->insert(c10::prim::device, {values_[plan_.main.parameters[0]]}));
  }

  void finish(const Nesting& result) {
    const JitValues outputs = write(plan_.main);
    size_t next = 0;
    graph_->registerOutput(pack(result, outputs, next));
    jit::EliminateDeadCode(graph_);
    jit::ConstantPooling(graph_);
  }

 private:
  jit::Value* output(jit::Node* node) { return graph_->insertNode(node)->output(); }

  void check(jit::Value* holds, const std::string& message) {
    jit::Node* test = graph_->insertNode(graph_->create(c10::prim::If, {holds}, 0));
    test->addBlock();
    const jit::WithInsertPoint otherwise(test->addBlock());
    graph_->insertNode(graph_->create(
        c10::prim::RaiseException,
        {graph_->insertConstant(message), graph_->insertConstant("builtins.ValueError")}, 0));
  }

  void checkEqual(jit::Value* value, const c10::IValue& expected, const std::string& what) {
    check(graph_->insert(c10::aten::eq, {value, graph_->insertConstant(expected)}),
          c10::str(what, " must be ", expected, ", as it was when the model was traced"));
  }

  void unpack(const Nesting& nesting, jit::Value* value, const std::string& name) {
    if (nesting.kind == Nesting::Kind::Tensor) return takeInput(value, name);
    if (nesting.kind == Nesting::Kind::Constant) {
      if (!nesting.constant.isNone()) checkEqual(value, nesting.constant, name);
      return;
    }
    JitValues items;
    if (nesting.kind == Nesting::Kind::Dict) {
      for (const c10::IValue& key : nesting.keys) {
        items.push_back(
            graph_->insert(c10::aten::__getitem__, {value, graph_->insertConstant(key)}));
      }
    } else {
      jit::Node* split = nesting.kind == Nesting::Kind::Tuple
                             ? graph_->createTupleUnpack(value)
                             : graph_->createListUnpack(value, nesting.items.size());
      items = graph_->insertNode(split)->outputs().vec();
    }
    for (size_t i = 0; i < items.size(); ++i) {
      const c10::TypePtr type = typeOf(nesting.items[i]);
      if (*items[i]->type() != *type && type->kind() != c10::TypeKind::NoneType) {
        items[i] = graph_->insertUncheckedCast(items[i], type);
      }
      unpack(nesting.items[i], items[i], c10::str(name, "[", i, "]"));
    }
  }

  void takeInput(jit::Value* tensor, const std::string& name) {
    const Expr input = program_.inputs.at(inputsSeen_);
    const int64_t rank = input.rank() - (holdsPairs(input) ? 1 : 0);
    checkEqual(graph_->insert(c10::aten::dim, {tensor}), rank, "the rank of " + name);
    for (int64_t axis = 0; axis < rank; ++axis) {
      if (const auto fixed = input.size(axis).integer()) {
        checkEqual(graph_->insert(c10::aten::size, {tensor, axis}), *fixed,
                   c10::str("size ", axis, " of ", name));
      }
    }
    // The graph no longer says where gradients stop, so autograd must not look into it.
    fill(plan_.main.parameters[inputsSeen_++], graph_->insert(c10::aten::detach, {tensor}));
  }

  jit::Value* pack(const Nesting& nesting, const JitValues& outputs, size_t& next) {
    if (nesting.kind == Nesting::Kind::Constant) return graph_->insertConstant(nesting.constant);
    if (nesting.kind == Nesting::Kind::Number) {
      const c10::IValue& sample = nesting.constant;
      return graph_->insert(sample.isBool()  ? c10::aten::Bool
                            : sample.isInt() ? c10::aten::Int
                                             : c10::aten::Float,
                            {outputs.at(next++)});
    }
    if (nesting.kind == Nesting::Kind::Tensor) {
      // An output must be no view of a weight, and no expansion.
      const bool stored = (program_.outputs.at(next).value()->varies & kWithData) == 0;
      jit::Value* tensor = outputs[next++];
      if (stored) tensor = graph_->insert(c10::aten::clone, {tensor});
      return graph_->insert(c10::aten::contiguous, {tensor});
    }
    JitValues items;
    for (const Nesting& item : nesting.items) items.push_back(pack(item, outputs, next));
    if (nesting.kind == Nesting::Kind::List)
      return output(graph_->createList(itemType(nesting), items));
    const c10::TypePtr type = typeOf(nesting);
    if (nesting.kind == Nesting::Kind::Tuple) {
      return output(graph_->createTuple(
          items, nesting.keys.empty() ? nullptr : type->cast<c10::TupleType>()));
    }
    JitValues keys;
    for (const c10::IValue& key : nesting.keys) keys.push_back(graph_->insertConstant(key));
    return output(graph_->createDict(type->containedType(0), type->containedType(1), keys, items));
  }

  JitValues read(const Registers& registers) const {
    JitValues values;
    for (Register where : registers) values.push_back(values_[where]);
    return values;
  }

  JitValues write(const Routine& routine) {
    for (const Instruction& instruction : routine.instructions) write(instruction);
    return read(routine.results);
  }

  void write(const Instruction& instruction) {
    const JitValues inputs = read(instruction.inputs);
    if (instruction.kind == Kind::Literal) {
      return fill(instruction.outputs[0], graph_->insertConstant(instruction.literal));
    }
    if (instruction.kind == Kind::Check) return check(inputs[0], instruction.literal.toStringRef());
    const c10::Symbol kind = instruction.kind == Kind::List ? c10::prim::ListConstruct
                             : instruction.kind == Kind::If ? c10::prim::If
                             : instruction.kind == Kind::Loop
                                 ? c10::prim::Loop
                                 : c10::Symbol::fromQualString(instruction.op->schema().name());
    jit::Node* node = graph_->insertNode(graph_->create(kind, inputs, 0));
    for (const Routine& routine : instruction.routines) {
      jit::Block* block = node->addBlock();
      const jit::WithInsertPoint inside(block);
      for (Register where : routine.parameters) {
        fill(where, block->addInput()->setType(plan_.types[where]));
      }
      for (jit::Value* result : write(routine)) block->registerOutput(result);
    }
    for (Register where : instruction.outputs) {
      fill(where, node->addOutput()->setType(plan_.types[where]));
    }
    if (kind == c10::prim::Loop && jit::LoopView(node).loopType() == jit::LoopView::ModifiedLoop) {
      countInCondition(jit::LoopView(node));
    }
  }

  const Program& program_;
  Plan plan_;
  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  JitValues values_;
  size_t inputsSeen_ = 0;
};

}  // namespace

Interface flatInterface(const Program& program) {
  Interface interface;
  interface.arguments.kind = Nesting::Kind::Tuple;
  for (Expr input : program.inputs) {
    interface.arguments.items.emplace_back();
    interface.arguments.keys.emplace_back(input.node().text("name"));
  }
  if (program.outputs.size() != 1) {
    interface.result.kind = Nesting::Kind::Tuple;
    interface.result.items.resize(program.outputs.size());
  }
  return interface;
}

std::shared_ptr<jit::Graph> toGraph(const Program& optimised, at::Device device) {
  Scribe scribe(optimised);
  for (const StoredTensor& stored : scribe.plan().stored) {
    scribe.fill(stored.where, scribe.graph()->insertConstant(stored.tensor.to(device).clone()));
  }
  if (!scribe.plan().stored.empty()) {
    scribe.fill(scribe.plan().device, scribe.graph()->insertConstant(device));
  }
  const Interface interface = flatInterface(optimised);
  scribe.begin(interface.arguments);
  scribe.finish(interface.result);
  return scribe.graph();
}

jit::Module toModule(const Program& optimised, const Interface& interface, at::Device device,
                     const std::string& method) {
  jit::Module module(c10::QualifiedName("__torch__.onnx_grad_ext.Traced"));
  module.register_attribute("training", c10::BoolType::get(), false);
  Scribe scribe(optimised);
  jit::Graph& graph = *scribe.graph();
  jit::Value* self = graph.addInput("self")->setType(module.type());
  std::set<std::string> taken{"training", method};
  for (const StoredTensor& stored : scribe.plan().stored) {
    const std::string name = identifier(stored.name.empty() ? "constant" : stored.name, taken);
    module.register_buffer(name,
                           stored.tensor.to(device, stored.tensor.scalar_type(), false, true));
    jit::Value* buffer = graph.insertGetAttr(self, name);
    scribe.fill(stored.where, buffer);
    if (&stored == &scribe.plan().stored.front()) {
      scribe.fill(scribe.plan().device, graph.insert(c10::prim::device, {buffer}));
    }
  }
  scribe.begin(interface.arguments);
  scribe.finish(interface.result);

  const c10::QualifiedName name(module.type()->name().value_or(c10::QualifiedName()), method);
  module.type()->addMethod(
      module._ivalue()->compilation_unit()->create_function(name, scribe.graph()));
  return module;
}

}  // namespace oge
