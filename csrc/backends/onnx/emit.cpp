#include "backends/onnx/emit.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "backends/onnx/after.h"
#include "backends/onnx/cleanup.h"
#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/openvino.h"
#include "backends/onnx/order.h"
#include "backends/onnx/portable.h"
#include "backends/onnx/slopes.h"
#include "ir/estimate.h"
#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/sizes.h"
#include "ir/walk.h"
#include "primitives/control_nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Protobuf reads 100 levels of messages. Each subgraph takes three, and the rest of the file
/// eight.
constexpr size_t kDeepestSubgraph = 30;

/// What identifies a node's results, or "" if they may not be shared.
std::string sharingKey(const OnnxNode& node) {
  if (!node.domain.empty() || node.type.starts_with("Random") || node.type == "Dropout" ||
      node.type == "Bernoulli" || node.type == "Multinomial") {
    return "";
  }
  std::string key = node.type + '\0' + std::to_string(node.outputs.size());
  for (const std::string& input : node.inputs) key.append(1, '\0').append(input);
  for (const auto& [name, attribute] : node.attributes) {
    key.append(1, '\0').append(name).append("=");
    if (const auto* one = std::get_if<int64_t>(&attribute)) {
      key += std::to_string(*one);
    } else if (const auto* many = std::get_if<Ints>(&attribute)) {
      for (const int64_t each : *many) key.append(std::to_string(each)).append(",");
    } else {
      return "";
    }
  }
  return key;
}

/// Whether few elements come after an axis of size 1, and many before it.
bool hasManyShortRuns(Expr x, Estimate& estimate) {
  constexpr int64_t kLongestRun = 16, kFewestRuns = 128;
  int64_t run = 1;
  for (int64_t axis = x.rank() - 1; axis > 0 && run > 0 && run <= kLongestRun; --axis) {
    const int64_t size = std::min(x.size(axis).integer().value_or(0), kLongestRun + 1);
    if (size == 1)
      return !isStored(x) && estimate.elements(x) >= static_cast<double>(kFewestRuns * run);
    run *= size;
  }
  return false;
}

/// Emits every node that a value needs. A rule may look through its operands, so some of those
/// turn out to be unused, and are removed at the end.
class Emitter final : public OnnxEmitter {
 public:
  explicit Emitter(const Target& target) : target_(target) {}

  Emitted emitProgram(const Program& program) {
    OnnxModel model{target_.opset, {}};
    model.graph.name = "main_graph";
    scopes_.push_back({&model.graph, {}, {}});
    taken_.insert(program.outputNames.begin(), program.outputNames.end());
    for (const Expr x : program.inputs) declareInput(x);
    if (!program.inputs.empty()) anInput_ = program.inputs.front();
    emitNeeded(program.outputs);
    std::unordered_set<std::string> early;
    for (const Node* node : earlySlopes(program)) early.insert(name(node->result()));
    declareOutputs(program);
    removeUnused(model.graph);
    dropSummedAxes(model.graph);
    const double peakBytes = orderForMemory(
        model.graph,
        {.isGradient = [&](const OnnxNode& node) { return origins_.at(node.name)->gradient; },
         .isEarly = [&](const OnnxNode& node) { return early.contains(node.outputs[0]); },
         .bytes = [&](const std::string& value) { return bytes_[value]; }});
    if (!supports(target_, can::useAnyOperator)) {
      forEachOnnxNode(model.graph, [&](const OnnxNode& node) {
        const OriginScope origin(*origins_.at(node.name));
        requirePortable(node);
      });
    }
    listContents(model);
    return {std::move(model), peakBytes};
  }

  const Target& target() const override { return target_; }

  void needOpset(int64_t opset) const override {
    if (target_.opset >= opset) return;
    refuse("it needs opset " + std::to_string(opset) + ", and the export asks for opset " +
               std::to_string(target_.opset),
           "Pass opset_version=" + std::to_string(opset) + " or later.");
  }

  std::string name(Expr x) override {
    if (!x) return "";
    if (!names_.contains(x)) emitNeeded({x});
    return names_.at(x);
  }

  std::string vector(const Exprs& sizes) override {
    if (const auto fixed = staticSizes(sizes)) return name(integerVector(*fixed));
    Names pieces;
    for (auto first = sizes.begin(), last = first; first != sizes.end(); first = last) {
      last = std::find_if(first + 1, sizes.end(),
                          [&](Expr size) { return !first->integer() || !size.integer(); });
      pieces.push_back(first->integer() ? vector({first, last}) : sizeAsVector(*first));
    }
    return pieces.size() == 1 ? pieces[0] : hoisted("Concat", pieces, {{"axis", 0}});
  }

  Names nodeWithOutputs(const std::string& type, const std::vector<OnnxOperand>& inputs,
                        OnnxAttributes attributes, size_t outputs,
                        const std::string& domain) override {
    OnnxNode node{"", type, domain, {}, Names(outputs), std::move(attributes)};
    for (const OnnxOperand& input : inputs) {
      const auto* x = std::get_if<Expr>(&input);
      node.inputs.push_back(x != nullptr ? name(*x) : std::get<std::string>(input));
    }
    while (!node.inputs.empty() && node.inputs.back().empty()) node.inputs.pop_back();
    if (domain.empty() && supports(target_, can::tuneForCpu)) giveScalarsAllAxes(node, inputs);
    return add(std::move(node), scopes_.size() - 1);
  }

  std::shared_ptr<OnnxGraph> subgraph(const Block& block) override {
    if (scopes_.size() > kDeepestSubgraph) {
      refuse(
          "branches and loops nest more than " + std::to_string(kDeepestSubgraph) +
              " deep, which protobuf cannot read",
          "Each `elif` nests in the one before. Write a long chain as separate `if` statements.");
    }
    auto graph = std::make_shared<OnnxGraph>();
    graph->name = fresh("body");
    // Rules build values of their own, which the builder allows only while their block is open.
    Builder::current().makeBlock(parameterTypes(block), [&](const Exprs& parameters) {
      scopes_.push_back({graph.get(), {}, {}});
      for (size_t i = 0; i < parameters.size(); ++i) {
        parameters[i].value()->isSize = block.parameters[i].value()->isSize;
        graph->inputs.push_back(describe(fresh("t"), parameters[i]));
        graph->inputs.back().dtype = passedAs(parameters[i].dtype());
        depths_[graph->inputs.back().name] = scopes_.size() - 1;
        bind(parameters[i], received(graph->inputs.back().name, parameters[i].dtype()));
      }
      const Exprs results = Rewriter().inlineBlock(block, parameters);
      emitNeeded(results);
      std::unordered_set<std::string> returned;
      for (const Expr x : results) {
        // A subgraph's outputs must be its own, and distinct.
        std::string output = passed(name(x), x.dtype());
        if (depthOf(output) + 1 < scopes_.size() || x.is(prim::parameter) ||
            !returned.insert(output).second) {
          output = copy(output);
        }
        graph->outputs.emplace_back(describe(output, x)).dtype = passedAs(x.dtype());
      }
      for (const Expr x : scopes_.back().bound) names_.erase(x);
      scopes_.pop_back();
      return Exprs{};
    });
    return graph;
  }

 private:
  struct Scope {
    OnnxGraph* graph = nullptr;
    std::unordered_map<std::string, Names> shared;
    Exprs bound;
  };

  /// The checks and the weights that are left in the finished graph.
  void listContents(OnnxModel& model) const {
    std::unordered_set<std::string> listed;
    forEachOnnxNode(model.graph, [&](const OnnxNode& node) {
      const auto check = checks_.find(node.name);
      if (check != checks_.end() && listed.insert(check->second).second) {
        model.checks.push_back(check->second);
      }
    });
    for (const OnnxTensor& tensor : model.graph.initializers) {
      if (weights_.contains(tensor.name)) model.weights.push_back(tensor.name);
    }
  }

  OnnxGraph& root() { return *scopes_.front().graph; }

  std::string fresh(const std::string& stem) {
    std::string name;
    do name = stem + std::to_string(counter_++);
    while (!taken_.insert(name).second);
    return name;
  }

  size_t depthOf(const std::string& name) const {
    const auto found = depths_.find(name);
    return found == depths_.end() ? 0 : found->second;
  }

  void bind(Expr x, const std::string& name) {
    names_[x] = name;
    if (!isStored(x)) bytes_[name] = estimate_.bytes(x);
    scopes_[depthOf(name)].bound.push_back(x);
  }

  Names add(OnnxNode node, size_t depth, bool share = true) {
    const std::string key = share ? sharingKey(node) : "";
    for (size_t outer = 0; outer <= depth && !key.empty(); ++outer) {
      const auto found = scopes_[outer].shared.find(key);
      if (found != scopes_[outer].shared.end()) return found->second;
    }
    const Origin& origin = Builder::current().origin();
    node.name = (origin.scope.empty() ? "" : origin.scope + "/") +
                (origin.gradient ? "grad/" : "") + node.type + "_" +
                std::to_string(origins_.size());
    if (const auto label = node.attributes.extract(kNodeLabel)) {
      const std::string& message = std::get<std::string>(label.mapped());
      node.name += ": " + message;
      checks_[node.name] = message;
    }
    origins_[node.name] = &origin;
    for (std::string& output : node.outputs) {
      output = fresh("t");
      depths_[output] = depth;
    }
    if (node.type == "Reshape" && depths_.contains(node.inputs[1])) {
      reshapedAtRunTime_.insert(node.outputs[0]);
    }
    if (!key.empty()) scopes_[depth].shared[key] = node.outputs;
    return scopes_[depth].graph->nodes.emplace_back(std::move(node)).outputs;
  }

  /// With an operand of lower rank, ONNX Runtime's inner loop ends at an axis of size 1. A column
  /// times a scalar is then dozens of times slower than it need be.
  void giveScalarsAllAxes(OnnxNode& node, const std::vector<OnnxOperand>& inputs) {
    constexpr std::string_view kBroadcasting =
        " Add Sub Mul Div Pow Max Min Equal Less LessOrEqual Where ";
    if (kBroadcasting.find(" " + node.type + " ") == std::string_view::npos) return;
    int64_t rank = 0;
    for (const OnnxOperand& input : inputs) {
      const auto* x = std::get_if<Expr>(&input);
      if (x != nullptr && hasManyShortRuns(*x, estimate_)) rank = std::max(rank, x->rank());
    }
    for (size_t i = 0; rank > 0 && i < inputs.size(); ++i) {
      const auto* x = std::get_if<Expr>(&inputs[i]);
      if (x == nullptr || x->rank() > 0 || reshapedAtRunTime_.contains(node.inputs[i])) continue;
      node.inputs[i] = hoisted("Reshape", {node.inputs[i], name(integerVector(Ints(rank, 1)))});
    }
  }

  /// A node that cannot fail, placed outside as many loops as its inputs allow.
  std::string hoisted(const std::string& type, const Names& inputs,
                      OnnxAttributes attributes = {}) {
    size_t depth = 0;
    for (const std::string& input : inputs) depth = std::max(depth, depthOf(input));
    return add({"", type, "", inputs, Names(1), std::move(attributes)}, depth).front();
  }

  std::string copy(const std::string& value) {
    return add({"", "Identity", "", {value}, Names(1), {}}, scopes_.size() - 1, false).front();
  }

  void emitNeeded(const Exprs& roots) {
    for (const Node* node : nodesBehind(roots, [&](Expr x) { return !names_.contains(x); })) {
      if (names_.contains(node->result())) continue;
      const OriginScope origin(*node);
      const Names outputs = lower(*node);
      expect(outputs.size() >= node->outputs.size(), "a lowering gives every output");
      for (size_t i = 0; i < node->outputs.size(); ++i) bind(node->outputs[i], outputs[i]);
    }
  }

  /// With the Reshape before it. A Flatten between the two prevents that, and copies nothing.
  bool wouldBeFused(const Node& reshaping) {
    return avoids(target_, fault::fusedComputedReshape) &&
           numel(reshaping.result().shape()).integer().value_or(0) > 0 &&
           reshapedAtRunTime_.contains(name(reshaping[0]));
  }

  /// An If that the weights decide, which a runtime inlines at load. Inside another such If, its
  /// condition waits for an input, so that only the outer one is inlined.
  Names fixedBranch(const Node& branch) {
    const Expr condition = branch[0];
    const std::string plain = name(condition);
    if (fixedBranches_ > 0 && anInput_ && avoids(target_, fault::nestedFixedBranches) &&
        supports(target_, can::orderNodes)) {
      const std::string waiting = name(after(condition, {anInput_}));
      names_[condition] = waiting;
    }
    ++fixedBranches_;
    Names outputs = loweringOf(*branch.op).onnx(branch, *this);
    --fixedBranches_;
    names_[condition] = plain;
    return outputs;
  }

  Names lower(const Node& node) {
    const Primitive* op = node.op;
    const auto rule = loweringOf(*op).onnx;
    if (op == &prim::branch && (node[0].value()->varies & ~kWithWeights) == 0) {
      return safeForOpenVino(node, fixedBranch(node), *this);
    }
    if (!node.blocks.empty()) return safeForOpenVino(node, rule(node, *this), *this);
    if (op == &prim::reshape && wouldBeFused(node)) {
      const std::string flat = this->node("Flatten", {node[0]}, {{"axis", 0}});
      return {this->node("Reshape", {flat, vector(node.result().shape())})};
    }
    if (rule != nullptr) return rule(node, *this);
    if (op == &prim::constant) return {store(fresh("c"), node.result(), bytesOf(node))};
    if (op == &prim::weight) return {storeWeight(node)};
    if (op == &prim::size_of) return {sizeOf(node, Expr(node.integer("axis")))};
    if (op == &prim::polynomial) return {polynomial(node)};
    if (op == &prim::size_quotient) return {quotient(node[0], node[1])};
    if (op == &prim::size_relu) return {sizeRelu(name(node[0]))};
    if (op == &prim::size_broadcast) return {sizeBroadcast(node.inputs)};
    if (op == &prim::poison) raisePoison(node);
    if (op->expand == nullptr) refuse(std::string("ONNX has no operators for ") + op->name);
    Names outputs;
    for (const Expr x : op->expand(node)) outputs.push_back(name(x));
    return outputs;
  }

  std::string store(const std::string& name, Expr x, std::shared_ptr<const Bytes> bytes) {
    root().initializers.push_back(
        {name, x.dtype(), staticSizes(x.shape()).value_or(Ints{}), std::move(bytes)});
    return name;
  }

  std::string storeWeight(const Node& node) {
    std::string name = node.text("name");
    if (name.empty() || !taken_.insert(name).second) {
      name = fresh(name + "_");
    }
    weights_.insert(name);
    return store(name, node.result(), std::static_pointer_cast<const Bytes>(node.payload));
  }

  std::string sizeOf(const Node& node, Expr axis) {
    return hoisted("Gather", {hoisted("Shape", {name(node[0])}), name(axis)});
  }

  std::string sizeAsVector(Expr size) {
    if (size.is(prim::size_of))
      return sizeOf(size.node(), integerVector({size.node().integer("axis")}));
    if (opset() < 13) return hoisted("Unsqueeze", {name(size)}, {{"axes", Ints{0}}});
    return hoisted("Unsqueeze", {name(size), name(integerVector({0}))});
  }

  std::string polynomial(const Node& node) {
    std::string total;
    for (const Term& term : termsOf(node)) {
      std::string product =
          term.coefficient == 1 && !term.factors.empty() ? "" : name(term.coefficient);
      for (const Expr factor : term.factors) {
        product = product.empty() ? name(factor) : hoisted("Mul", {product, name(factor)});
      }
      total = total.empty() ? product : hoisted("Add", {total, product});
    }
    return total;
  }

  std::string quotient(Expr a, Expr b) {
    // Division by a size that may be 0 must stay in the branch that guards it.
    const bool wouldFuse = a.integer() == 1 && avoids(target_, fault::fusedReciprocal);
    const auto negated = [&](Expr x) { return hoisted("Neg", {name(x)}); };
    std::string truncated = b.integer() ? hoisted("Div", {name(a), name(b)})
                            : wouldFuse ? node("Div", {name(-1), negated(b)})
                                        : node("Div", {name(a), name(b)});
    if (provablyAtLeast(a, 0) && provablyAtLeast(b, 0)) return truncated;
    const std::string rest = hoisted("Sub", {name(a), hoisted("Mul", {truncated, name(b)})});
    const std::string tooHigh =
        hoisted("Less", {hoisted("Mul", {rest, hoisted("Sign", {name(b)})}), name(0)});
    return hoisted("Sub",
                   {truncated, hoisted("Cast", {tooHigh}, {{"to", onnxTypeCode(DType::Int64)}})});
  }

  std::string sizeRelu(const std::string& size) {
    if (supports(target_, can::integerMax)) return hoisted("Max", {size, name(0)});
    return hoisted("Where", {hoisted("Less", {size, name(0)}), name(0), size});
  }

  std::string sizeBroadcast(const Exprs& sizes) {
    std::string size = name(sizes[0]);
    for (size_t i = 1; i < sizes.size(); ++i) {
      size = hoisted("Where", {hoisted("Equal", {size, name(1)}), name(sizes[i]), size});
    }
    return size;
  }

  OnnxValueInfo describe(const std::string& name, Expr x) const {
    OnnxValueInfo info{name, x.dtype(), {}};
    for (const Expr size : x.shape()) {
      OnnxSize& entry = info.shape.emplace_back();
      if (const auto fixed = size.integer()) entry = *fixed;
      if (const auto found = axisNames_.find(size); found != axisNames_.end())
        entry = found->second;
    }
    return info;
  }

  void declareInput(Expr x) {
    const Node& node = x.node();
    OnnxValueInfo& info = root().inputs.emplace_back(describe(node.text("name"), x));
    for (size_t axis = 0; axis < info.shape.size(); ++axis) {
      const std::string key = "axis" + std::to_string(axis);
      if (!node.has(key.c_str())) continue;
      info.shape[axis] = node.text(key.c_str());
      if (!x.shape()[axis].integer()) axisNames_.emplace(x.shape()[axis], node.text(key.c_str()));
    }
    taken_.insert(info.name);
    inputNames_.insert(info.name);
    bind(x, info.name);
  }

  void declareOutputs(const Program& program) {
    std::unordered_map<std::string, std::string> renamed;
    for (size_t i = 0; i < program.outputs.size(); ++i) {
      const std::string value = name(program.outputs[i]);
      const std::string wanted =
          i < program.outputNames.size() ? program.outputNames[i] : fresh("output_");
      root().outputs.push_back(describe(wanted, program.outputs[i]));
      if (value == wanted) continue;
      if (inputNames_.contains(wanted)) {
        refuse("an input and an output are both called '" + wanted + "'", "Rename one of them.");
      }
      const bool isFree = depths_.contains(value) && !renamed.contains(value);
      renamed[isFree ? value : copy(value)] = wanted;
    }
    renameValues(root(), renamed);
  }

  Target target_;
  std::vector<Scope> scopes_;
  std::unordered_map<Expr, std::string> names_;
  std::unordered_map<Expr, std::string> axisNames_;
  /// For each value that a node produces, how deeply its graph is nested.
  std::unordered_map<std::string, size_t> depths_;
  std::unordered_map<std::string, const Origin*> origins_;
  Estimate estimate_;
  /// For each value that run time computes.
  std::unordered_map<std::string, double> bytes_;
  std::unordered_set<std::string> taken_;
  std::unordered_set<std::string> inputNames_;
  std::unordered_set<std::string> weights_;
  Expr anInput_;
  /// How many of the open subgraphs belong to an If that the weights decide.
  size_t fixedBranches_ = 0;
  /// The outputs of Reshape nodes whose shape a node computes.
  std::unordered_set<std::string> reshapedAtRunTime_;
  /// The message of each node that is a check, by its name.
  std::unordered_map<std::string, std::string> checks_;
  int64_t counter_ = 0;
};

}  // namespace

Emitted emitOnnx(const Program& program, const Target& target) {
  return Emitter(target).emitProgram(program);
}

}  // namespace oge
