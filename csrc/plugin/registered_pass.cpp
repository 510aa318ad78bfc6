// What loading the library registers with libtorch: a pass of the graph executor, and the operator
// that the pass puts in the place of a graph.
#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include <algorithm>
#include <map>

#include "api/common.h"
#include "plugin/inference_call.h"

namespace oge {
namespace {

namespace jit = torch::jit;

c10::Symbol bodyAttribute() { return c10::Symbol::attr("body"); }
c10::Symbol argumentsAttribute() { return c10::Symbol::attr("arguments"); }

/// An effect that a rewritten graph would not have, other than a write to a tensor.
bool hasEffect(const jit::Node& node) {
  if (node.kind() == c10::prim::Print) return true;
  if (node.kind() == c10::prim::SetAttr)
    return node.input(0)->node()->kind() != c10::prim::CreateObject;
  const c10::FunctionSchema* schema = node.maybeSchema();
  if (schema == nullptr || !schema->is_mutable() || node.inputs().empty() ||
      node.input(0)->type()->kind() != c10::TypeKind::ListType) {
    return false;
  }
  const c10::Symbol maker = node.input(0)->node()->kind();
  return maker != c10::prim::ListConstruct && maker != c10::aten::list && maker != c10::aten::size;
}

/// Such a graph may have a way of its own for InferenceMode, which a rewritten one would not take.
bool asksAboutAutograd(const jit::Node& node) {
  const std::string_view name = node.kind().toQualString();
  if (name != "aten::is_grad_enabled" && name != "prim::requires_grad") return false;
  return std::ranges::any_of(node.output()->uses(), [](const jit::Use& use) {
    return use.user->kind() != c10::Symbol::aten("set_grad_enabled");
  });
}

/// A graph that has been profiled has run under this mode as it is, and so needs nothing.
bool needsThePass(jit::Graph& graph) {
  if (!c10::InferenceMode::is_enabled()) return false;
  bool differentiates = false;
  for (const jit::Node* node : nodesOf(*graph.block())) {
    const std::string_view name = node->kind().toQualString();
    if (node->kind() == c10::prim::profile || hasEffect(*node) || asksAboutAutograd(*node)) {
      return false;
    }
    differentiates = differentiates || name == "aten::grad" || name == "aten::backward";
  }
  return differentiates;
}

bool isTensor(const c10::TypePtr& type) { return type->kind() == c10::TypeKind::TensorType; }

/// An attribute of the graph's input at `owner`, which may be an earlier attribute.
using Attribute = std::pair<size_t, std::string>;

/// Gives the graph an input for each attribute that it reads, and returns those in order.
std::vector<Attribute> liftAttributes(jit::Graph& graph) {
  std::vector<Attribute> lifted;
  std::map<Attribute, jit::Value*> inputs;
  for (jit::Node* node : nodesOf(*graph.block())) {
    if (node->kind() != c10::prim::GetAttr || node->input()->node() != graph.param_node()) continue;
    const Attribute attribute{node->input()->offset(), node->s(c10::attr::name)};
    jit::Value*& input = inputs[attribute];
    if (input == nullptr) {
      input = graph.addInput()->setType(node->output()->type());
      lifted.push_back(attribute);
    }
    node->output()->replaceAllUsesWith(input);
    node->destroy();
  }
  return lifted;
}

void wrapGradients(std::shared_ptr<jit::Graph>& graph) {
  if (!needsThePass(*graph) || graph->outputs().size() != 1) return;
  const c10::TypePtr type = graph->outputs()[0]->type();
  const bool isTuple = type->kind() == c10::TypeKind::TupleType;
  const auto types = isTuple ? type->containedTypes().vec() : std::vector{type};
  if (types.empty() || !std::ranges::all_of(types, isTensor)) return;

  const std::shared_ptr<jit::Graph> body = graph->copy();
  if (isTuple) {
    jit::Node* unpack = body->appendNode(body->createTupleUnpack(body->outputs()[0]));
    body->eraseOutput(0);
    for (jit::Value* item : unpack->outputs()) body->registerOutput(item);
  }
  const std::vector<Attribute> attributes = liftAttributes(*body);

  graph->eraseOutput(0);
  for (auto node = graph->nodes().rbegin(); node != graph->nodes().rend(); ++node) {
    node.destroyCurrent();
  }
  const jit::WithInsertPoint atEnd(graph->block());
  std::vector<jit::Value*> operands = graph->inputs().vec();
  for (const auto& [owner, name] : attributes) {
    operands.push_back(graph->insertGetAttr(operands[owner], name));
  }
  const auto kind = c10::Symbol::fromQualString("onnx_grad_ext::_call");
  jit::Node* call = graph->insertNode(graph->create(kind, operands, types.size()));
  call->g_(bodyAttribute(), body)->i_(argumentsAttribute(), std::ssize(graph->inputs()));
  if (isTuple) {
    // Only a named tuple's type may be given.
    const auto tuple = type->expect<c10::TupleType>();
    call =
        graph->insertNode(graph->createTuple(call->outputs(), tuple->schema() ? tuple : nullptr));
  }
  graph->registerOutput(call->output());
}

jit::Operation operationOf(const jit::Node* node) {
  const auto call =
      std::make_shared<InferenceCall>(node->g(bodyAttribute()), node->i(argumentsAttribute()));
  return [call](jit::Stack& stack) { (*call)(stack); };
}

class Registration {
 public:
  Registration() : pass_(jit::registerPrePass(wrapGradients)) {
    jit::registerOperator(jit::Operator("onnx_grad_ext::_call(...) -> ...", operationOf,
                                        c10::AliasAnalysisKind::CONSERVATIVE));
  }
  ~Registration() { jit::clearPrePass(pass_); }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

 private:
  jit::GraphPassNameType pass_;
};

const Registration registration;

}  // namespace
}  // namespace oge
