// Levels are removed a few at a time, so that no value has more than one new axis in a sweep and
// the rules need to know of only one map.
#include "passes/batch.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/control_nodes.h"
#include "primitives/convolution.h"
#include "primitives/map.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

using Levels = std::set<int64_t>;

/// The levels that never share a value with a later one.
Levels innermostLevels(const Program& program) {
  Levels levels;
  Levels outer;
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::map_level) levels.insert(node->id);
    const Ints& over = node->outputs.front().value()->levels;
    if (!over.empty()) outer.insert(over.begin(), over.end() - 1);
  }
  for (const int64_t level : outer) levels.erase(level);
  return levels;
}

/// If all entries along the first axis of x are the same, one of them.
Expr repeatedEntry(Expr x) {
  if (!x.is(prim::expand)) return {};
  const Expr source = x.node()[0];
  const Shape sample(x.shape().begin() + 1, x.shape().end());
  if (source.rank() < x.rank()) return expand(source, sample);
  return source.size(0).integer() == 1 ? expand(squeeze(source, 0), sample) : Expr();
}

/// An int64 scalar is a size to the builder, even if it is a label or a position.
Exprs batchSize(const Batch& b) {
  if (b.node.op == &prim::size_quotient) return {floorDivide(b[0], b[1])};
  if (b.node.op == &prim::size_relu) return {maximum(b[0], 0)};
  if (b.node.op != &prim::polynomial) return {};
  Expr total = 0;
  for (const Term& term : termsOf(b.node)) {
    Expr product = term.coefficient;
    for (const Expr factor : term.factors) product = product * b.renewed(factor);
    total = total + product;
  }
  return {total.asWeak(false)};
}

/// One pass over a program. What it cannot do at once, it writes for one sample again, between new
/// map nodes: the body of a loop, or the expansion of a primitive that has no rule.
class Sweep {
 public:
  explicit Sweep(Levels levels)
      : levels_(std::move(levels)),
        rewriter_([this](const Node& old, const Exprs& inputs) { return rewrite(old, inputs); }) {}

  Program run(const Program& program) {
    Program result = rewriter_(program);
    for (const Expr x : program.outputs) {
      if (levelOf(x)) refuseUnderVmap("a value left the mapped function other than by `return`");
    }
    return result;
  }
  /// The levels, in the new program, that need another sweep.
  const Levels& unfinished() const { return unfinished_; }

 private:
  /// The new token of the level whose axis an old value has been given, if any.
  Expr levelOf(Expr old) const {
    const auto found = axisOf_.find(old);
    return found == axisOf_.end() ? Expr() : found->second;
  }

  Batch batchOf(const Node& old, Expr level) {
    Batch b{old, rewriter_(old.inputs), {}, sampleCount(level), rewriter_};
    for (const Expr x : old.inputs) b.mapped.push_back(static_cast<bool>(levelOf(x)));
    return b;
  }

  /// The new value, with the type of one sample.
  Expr sampleOf(Expr old) {
    const Expr level = levelOf(old);
    return level ? enterMap(rewriter_(old), level).asWeak(old.weak()) : rewriter_(old);
  }

  Exprs rewrite(const Node& old, const Exprs& inputs) {
    // Loops and expansions, as an earlier sweep built them, bring these back.
    if (isForAutograd(old)) {
      if (const Expr own = levelOf(old[0])) axisOf_[old.result()] = own;
      return {inputs[0]};
    }
    const bool boundary = old.op == &prim::enter_map || old.op == &prim::exit_map;
    if (boundary && levels_.contains(old[1].node().id)) {
      const Expr own = levelOf(old[0]);
      if (!own || own == inputs[1]) return {cross(old, inputs[0], inputs[1])};
      unfinished_.insert(inputs[1].node().id);
    }
    Expr level;
    for (const Expr x : old.dependencies()) {
      if (const Expr own = levelOf(x)) level = own;
    }
    if (!level) return {};
    if (old.op == &prim::size_of) return {inputs[0].size(old.integer("axis") + 1)};
    if (old.op == &prim::poison) return {};
    if (old.op == &prim::loop) return batchLoop(old, level);

    Exprs outputs = old.op == &prim::branch ? batchBranch(old, level) : batchNode(old, level);
    for (const Expr x : old.outputs) axisOf_[x] = level;
    return outputs;
  }

  Expr cross(const Node& old, Expr x, Expr level) {
    if (old.op == &prim::enter_map) {
      if (const Expr same = repeatedEntry(x)) return same;
      axisOf_[old.result()] = level;
      return x;
    }
    if (old.integer("sum") != 0) return sumOverSamples(old[0], level);
    return batchOf(old, level).whole(0);
  }

  Expr sumOverSamples(Expr old, Expr level) {
    if (!levelOf(old)) return rewriter_(old) * cast(sampleCount(level), old.dtype());
    const Node& node = old.node();
    Batch b = batchOf(node, level);
    if (node.op == &prim::reshape || node.op == &prim::permute || node.op == &prim::sum) {
      b.inputs[0] = sumOverSamples(node[0], level);
      return emitLike(node, b.inputs).front();
    }
    Expr total;
    if (node.op == &prim::matmul) total = sumMatrixProducts(b);
    if (node.op == &prim::conv_weight) total = sumKernelGradients(b);
    return total ? total : sum(rewriter_(old), Ints{0});
  }

  Exprs batchNode(const Node& old, Expr level) {
    const Batch b = batchOf(old, level);
    const auto rule = old.op->batch != nullptr ? old.op->batch : batchSize;
    if (Exprs outputs = rule(b); !outputs.empty()) return outputs;
    if (old.op->elementwise) return batchElementwise(b);
    if (old.op->expand == nullptr) {
      refuseUnderVmap(std::string("its inner operation `") + old.op->name + "` cannot be batched");
    }
    Exprs samples;
    for (const Expr x : old.inputs) samples.push_back(sampleOf(x));
    Exprs outputs = emitLike(old, samples);
    if (outputs.front().is(*old.op)) outputs = old.op->expand(outputs.front().node());
    return exitLater(outputs, level);
  }

  Exprs exitLater(Exprs samples, Expr level) {
    unfinished_.insert(level.node().id);
    for (Expr& x : samples) x = exitMap(x, level);
    return samples;
  }

  Exprs inlineForSample(const Block& block, const Exprs& arguments) {
    Rewriter inliner;
    for (const Expr x : block.captures) inliner.substitute(x, sampleOf(x));
    return inliner.inlineBlock(block, arguments);
  }

  Exprs batchBranch(const Node& old, Expr level) {
    if (levelOf(old[0])) refuseUnderVmap("the samples may take different branches");
    const auto side = [&](size_t i) {
      return [&, i] { return exitLater(inlineForSample(*old.blocks[i], {}), level); };
    };
    return branch(rewriter_(old[0]), side(0), side(1));
  }

  /// The values in a loop's body that differ between samples, at any step.
  std::unordered_set<Expr> mappedInBody(const LoopView& view) const {
    std::unordered_set<Expr> mapped;
    for (const Expr x : view.body().captures) {
      if (levelOf(x)) mapped.insert(x);
    }
    const auto isMapped = [&](Expr x) { return mapped.contains(x); };
    const std::vector<const Node*> nodes = schedule(view.body().results, &view.body());
    size_t known = 0;
    do {
      known = mapped.size();
      for (size_t i = 0; i < view.carriedCount(); ++i) {
        if (levelOf(view.initial(i)) || isMapped(view.next(i))) mapped.insert(view.parameter(i));
      }
      for (const Node* node : nodes) {
        if (node->op != &prim::size_of && std::ranges::any_of(node->dependencies(), isMapped)) {
          mapped.insert(node->outputs.begin(), node->outputs.end());
        }
      }
    } while (mapped.size() != known);
    return mapped;
  }

  Exprs batchLoop(const Node& old, Expr level) {
    const LoopView view(old);
    const std::unordered_set<Expr> mapped = mappedInBody(view);
    if (levelOf(view.count()) || levelOf(view.proceed()) ||
        mapped.contains(view.body().results.front())) {
      refuseUnderVmap("the samples may take different numbers of iterations of a loop");
    }
    const auto carriesAxis = [&](size_t i) { return mapped.contains(view.parameter(i)); };
    const Batch b = batchOf(old, level);
    Exprs initial;
    for (size_t i = 0; i < view.carriedCount(); ++i) {
      initial.push_back(carriesAxis(i) ? b.whole(2 + i) : b[2 + i]);
    }
    const auto body = [&](Expr step, const Exprs& carried) {
      Exprs arguments{step, Expr(true).asWeak(false)};
      for (size_t i = 0; i < carried.size(); ++i) {
        arguments.push_back(carriesAxis(i) ? enterMap(carried[i], level) : carried[i]);
      }
      const Exprs results = inlineForSample(view.body(), arguments);
      Step next{.carried = {}, .scanned = {}, .proceed = results.front()};
      for (size_t i = 0; i + 1 < results.size(); ++i) {
        const bool isCarried = i < carried.size();
        const bool hasAxis =
            isCarried ? carriesAxis(i) : mapped.contains(view.body().results[i + 1]);
        (isCarried ? next.carried : next.scanned)
            .push_back(hasAxis ? exitMap(results[i + 1], level) : results[i + 1]);
      }
      return next;
    };
    unfinished_.insert(level.node().id);
    Exprs outputs = loop(b[0], initial, body, b[1]);
    for (size_t i = 0; i < view.carriedCount(); ++i) {
      if (carriesAxis(i)) axisOf_[view.last(i)] = level;
    }
    for (size_t i = 0; i < view.scannedCount(); ++i) {
      if (!mapped.contains(view.scanned(i))) continue;
      Expr& stacked = outputs[view.carriedCount() + i];
      stacked = transpose(stacked, 0, 1);
      axisOf_[view.stacked(i)] = level;
    }
    return outputs;
  }

  Levels levels_;
  Levels unfinished_;
  std::unordered_map<Expr, Expr> axisOf_;
  Rewriter rewriter_;
};

}  // namespace

Program batchMaps(const Program& program) {
  Program result = program;
  for (Levels levels = innermostLevels(result); !levels.empty();) {
    Sweep sweep(std::move(levels));
    result = sweep.run(result);
    levels = sweep.unfinished().empty() ? innermostLevels(result) : sweep.unfinished();
  }
  return result;
}

}  // namespace oge
