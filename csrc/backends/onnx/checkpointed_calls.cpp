#include "backends/onnx/checkpointed_calls.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "backends/onnx/after.h"
#include "ir/rewriter.h"
#include "ir/sizes.h"
#include "ir/walk.h"
#include "passes/algorithms/body.h"
#include "primitives/movement.h"
#include "primitives/rules.h"

namespace oge {
namespace {

bool isActivation(Expr x) {
  return x.rank() > 0 && (x.value()->varies & (kWithData | kAtRandom)) != 0;
}

/// Whether a second computation gives the same values, under the same sizes.
bool isRepeatable(const Node& node) {
  if (node.op->unique || node.dependencies().empty()) return false;
  for (const Expr x : node.outputs) {
    const auto isOwn = [&](Expr size) { return size.node().id > node.id; };
    if (!isActivation(x) || std::ranges::any_of(x.shape(), isOwn)) return false;
  }
  for (const Block* block : node.blocks) {
    const auto isInside = [&](Expr x) { return x.node().block->depth >= block->depth; };
    for (const Node* inner : nodesBehind(block->results, isInside)) {
      const bool draws = inner->op->varies == kAtRandom;
      if (draws || (!inner->blocks.empty() && (inner->result().value()->varies & kAtRandom) != 0)) {
        return false;
      }
    }
  }
  // The mask of a dropout is kept, since it is smaller than the numbers that were drawn for it.
  return node.result().dtype() != DType::Bool || (node.result().value()->varies & kWithData) != 0;
}

/// For the nodes of the current block.
class Recomputer {
 public:
  explicit Recomputer(const Exprs& outputs)
      : outputs_(outputs), nodes_(schedule(outputs, Builder::current().block())) {
    for (const Node* node : nodes_) {
      const Origin& origin = *node->origin;
      const auto isOwn = [&](Expr x) {
        return repeatable_.contains(&x.node()) && x.node().origin->checkpoint == origin.checkpoint;
      };
      if (origin.checkpoint != 0 && !origin.gradient && isRepeatable(*node) &&
          (node->op != &prim::reshape || isOwn((*node)[0]))) {
        repeatable_.insert(node);
      }
      for (const Expr x : node->dependencies()) {
        if (!origin.gradient && origin.checkpoint != x.node().origin->checkpoint)
          results_.insert(x);
      }
    }
  }

  Exprs run() {
    if (repeatable_.empty()) return outputs_;
    findStages();
    rebuilt({}, main_);  // From here on it keeps the values of enclosing blocks.
    std::ranges::stable_sort(nodes_, {}, [&](const Node* node) { return stages_.at(node); });
    for (const Node* node : nodes_) {
      const auto isCopied = [&](Expr x) { return readsCopy(*node, x); };
      if (std::ranges::any_of(node->dependencies(), isCopied)) {
        const Exprs outputs =
            rebuild(*node, [&](Expr x) { return isCopied(x) ? copyOf(x) : main_(x); });
        for (size_t i = 0; i < outputs.size(); ++i) main_.substitute(node->outputs[i], outputs[i]);
      }
      main_(node->result());  // Now, so that the nodes keep this order.
    }
    return main_(outputs_);
  }

 private:
  struct Region {
    /// The backward pass gets to the calls one after another. This counts them from 1.
    size_t stage = 0;
    std::unordered_map<Expr, Expr> copies;
  };

  /// A node's stage is that of the last call that it depends on a copy of. A call is computed again
  /// when the stage before has given its gradients, also those of weights. Its copies are then
  /// free.
  void findStages() {
    earlier_.emplace_back();
    std::unordered_set<Expr> noted;
    const auto note = [&](Expr x) {
      if (x.node().origin->gradient && isActivation(x) && isFloating(x.dtype()) &&
          noted.insert(x).second) {
        earlier_[stageOf(x)].push_back(x);
      }
    };
    for (const Node* node : nodes_) {
      size_t& stage = stages_[node];
      for (const Expr x : node->dependencies()) {
        stage = std::max(stage, stageOf(x));
        if (!readsCopy(*node, x)) continue;
        Region& region = regions_[x.node().origin->checkpoint];
        if (region.stage == 0) {
          region.stage = earlier_.size();
          earlier_.emplace_back();
        }
        stage = std::max(stage, region.stage);
      }
      for (const Expr x : node->dependencies()) {
        const size_t from = stageOf(x);
        if (from + 1 == stage || (from > 0 && (from < stage || !node->origin->gradient))) note(x);
      }
    }
    for (const Expr x : outputs_) {
      if (stageOf(x) > 0) note(x);
    }
  }

  size_t stageOf(Expr x) const {
    const auto found = stages_.find(&x.node());
    return found == stages_.end() ? 0 : found->second;
  }

  /// A result of the call is kept for what follows it. The call's own gradient reads a copy even of
  /// that, so that it never compares values that were rounded differently.
  bool readsCopy(const Node& reader, Expr x) const {
    return reader.origin->gradient && repeatable_.contains(&x.node()) &&
           (!results_.contains(x) || reader.origin->checkpoint == x.node().origin->checkpoint);
  }

  /// The node on other operands, as part of the backward pass.
  Exprs rebuild(const Node& node, const std::function<Expr(Expr)>& operand) {
    Rewriter local([&](const Node& old, const Exprs& inputs) -> Exprs {
      if (&old != &node) return old.block == node.block ? main_(old.outputs) : Exprs{};
      if (!old.blocks.empty()) return {};
      Origin backwards = *old.origin;
      backwards.gradient = true;
      const OriginScope origin(std::move(backwards));
      return emitLike(old, inputs);
    });
    for (const Expr x : node.dependencies()) local.substitute(x, operand(x));
    return rebuilt(node.outputs, local);
  }

  Expr copyOf(Expr x) {
    const int64_t number = x.node().origin->checkpoint;
    Region& region = regions_.at(number);
    // The gradient of a sum waits for nothing, and then the copy waits for the first computation.
    Exprs& earlier = earlier_[region.stage - 1];
    if (earlier.empty()) earlier = {x};
    const auto isMissing = [&](Expr y) {
      return repeatable_.contains(&y.node()) && y.node().origin->checkpoint == number &&
             !region.copies.contains(y);
    };
    Origin backwards = *x.node().origin;
    backwards.gradient = true;
    const OriginScope origin(std::move(backwards));
    for (const Node* node : nodesBehind({x}, isMissing)) {
      const Exprs outputs = rebuild(*node, [&](Expr y) {
        if (const auto found = region.copies.find(y); found != region.copies.end())
          return found->second;
        return isActivation(y) ? after(main_(y), main_(earlier)) : main_(y);
      });
      for (size_t i = 0; i < outputs.size(); ++i) region.copies[node->outputs[i]] = outputs[i];
    }
    return region.copies.at(x);
  }

  Exprs outputs_;
  std::vector<const Node*> nodes_;
  std::unordered_set<const Node*> repeatable_;
  /// The values that the forward pass reads outside the call that made them.
  std::unordered_set<Expr> results_;
  std::unordered_map<const Node*, size_t> stages_;
  /// For each stage, the gradients that leave it.
  std::vector<Exprs> earlier_;
  Rewriter main_;
  std::map<int64_t, Region> regions_;
};

Exprs recomputeInBlock(const Exprs& results) { return Recomputer(results).run(); }

}  // namespace

Program recomputeCheckpointedCalls(const Program& legalised) {
  const auto isMarked = [](const Node* node) { return node->origin->checkpoint != 0; };
  if (std::ranges::none_of(reachableNodes(legalised.outputs), isMarked)) return legalised;
  return inEveryBlock<recomputeInBlock>(legalised);
}

}  // namespace oge
