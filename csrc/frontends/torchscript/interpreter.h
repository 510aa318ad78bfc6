// Runs TorchScript on abstract values. ATen calls go to the functionaliser; all else is done here,
// in one file for each kind of node: interpret_*.cpp.
#pragma once

#include <ATen/core/function.h>
#include <torch/csrc/jit/ir/ir.h>

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "staging/stager.h"

namespace oge::script {

/// What a script needs from whoever calls it.
struct Host {
  /// The variable for a tensor in an argument or an attribute.
  std::function<Variable*(const at::Tensor&)> variableOf;
  /// The graph is right only while this bool scalar is true.
  std::function<void(Expr holds, const std::string& message)> assume;
  /// Told of a tensor whose gradient is asked for, though it requires none. Optional.
  std::function<void(Variable*)> missesGradient;
  at::Device device = at::kCPU;
  bool gradMode = true;
};

class Interpreter : public Stager {
 public:
  Interpreter(Functionaliser& functionaliser, Host host)
      : Stager(functionaliser, host.assume, host.gradMode), host_(std::move(host)) {}

  /// The item for a real value. A list, a dict or an object always gets the same one.
  Item lift(const c10::IValue& value, const std::string& path = "");
  /// The real lists, dicts and objects that were lifted.
  const std::vector<std::pair<c10::IValue, Container*>>& lifted() const { return lifted_; }
  /// Refuses a script that always raises an exception.
  Items run(const torch::jit::Graph& graph, const Items& arguments);

 private:
  using JitNode = torch::jit::Node;
  /// A rule gives nothing if the node is not of its kind.
  using Outcome = std::optional<Items>;

  struct Frame {
    std::unordered_map<const torch::jit::Value*, Item> values;
    const JitNode* caller = nullptr;
    std::string scope;
  };

  // interpreter.cpp
  Items runBlock(const torch::jit::Block& block, const Items& arguments);
  Items call(const torch::jit::Graph& graph, const Items& arguments, const JitNode* caller);
  Items callMethod(const JitNode& node, const std::string& name, const Items& arguments);
  Item valueOf(const torch::jit::Value* value);
  Origin originOf(const JitNode& node);
  Items execute(const JitNode& node, const Items& inputs);
  Items operate(const JitNode& node, Items inputs);
  Items abandon(const JitNode& node, const Items& inputs, const Refusal& refusal);
  Item constant(const JitNode& node);
  Outcome inspect(const JitNode& node, const Items& inputs);
  Outcome computeNow(const JitNode& node, const Items& inputs);
  Item lift(const c10::IValue& value, const std::string& path, bool fromHost);
  /// Raises what made an item unknown, and checks that an optional one is there.
  Item known(Item item);
  Expr numberOf(const Item& item);
  Variable* tensorOf(const Item& item);
  Item listOf(const JitNode& node, Items items);

  // interpret_control.cpp
  Items runIf(const JitNode& node, Expr condition);
  Items runLoop(const JitNode& node, const Items& inputs);
  Progress advance(const JitNode& node, const Progress& progress);
  bool unroll(const JitNode& node, int64_t count, Progress& progress, int64_t most);
  Items repeatAtRunTime(const JitNode& node, Expr count, const Progress& progress);
  Items repeat(const JitNode& node, Expr count, const Progress& progress);

  // interpret_containers.cpp
  Outcome construct(const JitNode& node, const Items& inputs);
  Outcome readList(const JitNode& node, const Items& inputs);
  Outcome changeList(const JitNode& node, const Items& inputs);
  Outcome useDict(const JitNode& node, const Items& inputs);
  /// The items of a list or a tuple of fixed length.
  Items itemsOf(const Item& sequence);
  Expr lengthOf(const Item& sequence);
  Item itemAt(const Item& sequence, Expr index);
  Expr equal(const Item& a, const Item& b);
  Container::Contents& toChange(const Item& container);

  // interpret_numbers.cpp
  Outcome calculate(const JitNode& node, const Items& inputs);

  // interpret_tensors.cpp
  Outcome describeTensor(const JitNode& node, const Items& inputs);
  Outcome convertTensor(const JitNode& node, const Items& inputs);
  Outcome joinSteps(const JitNode& node, const Items& inputs);
  Items callAten(const JitNode& node, const Items& inputs);
  Argument toArgument(const Item& item);
  Expr tensorFrom(const Item& data);
  Item toList(Expr x, const c10::TypePtr& type);
  Item newTensor(Expr value);

  // interpret_gradients.cpp
  Outcome useAutograd(const JitNode& node, const Items& inputs);
  Item readGrad(Variable* tensor);
  bool gatherRoots(const Items& outputs, const Item& given, Exprs& edges, Exprs& seeds);
  Item takeGradients(const JitNode& node, const Items& inputs);
  void runBackward(const Items& outputs, const Item& given, bool createGraph);
  std::vector<Variable*> holders(bool leaves);
  void accumulate(Variable* tensor, Expr g, bool createGraph);

  Host host_;
  std::vector<Frame> frames_;
  std::vector<std::pair<c10::IValue, Container*>> lifted_;
  std::unordered_map<const void*, Item> liftedByAddress_;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, Expr>> constants_;
  /// An error that waits for the end, so that the host hears of every missing gradient first.
  std::optional<Refusal> deferred_;
};

/// The name of a node's operator, without its namespace.
inline std::string nameOf(const torch::jit::Node& node) { return node.kind().toUnqualString(); }

}  // namespace oge::script
