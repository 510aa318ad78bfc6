#include "primitives/control_gradients.h"

#include <algorithm>
#include <array>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewriter.h"
#include "primitives/all.h"
#include "primitives/differentiate.h"
#include "primitives/nodes.h"
#include "primitives/presence.h"

namespace oge {
namespace {

bool drawsAnywhere(const Block& block);

bool drawsInNestedBlocks(const Block& block) {
  return std::ranges::any_of(schedule(block.results, &block), [](const Node* node) {
    return std::ranges::any_of(node->blocks, [](const Block* b) { return drawsAnywhere(*b); });
  });
}

bool drawsAnywhere(const Block& block) {
  return !drawsOf(block.results, block).empty() || drawsInNestedBlocks(block);
}

[[noreturn]] void refuseLostDraws() {
  refuse("it draws random numbers in a nested loop, or of a size that changes inside it",
         "Draw them before the loop or the branch, and index them inside.");
}

/// The captures that need a gradient, each once.
Exprs wantedCaptures(const Node& node, const std::vector<bool>& wanted) {
  const Exprs dependencies = node.dependencies();
  std::unordered_set<Expr> seen;
  Exprs captures;
  for (size_t i = node.inputs.size(); i < dependencies.size(); ++i) {
    if (wanted[i] && seen.insert(dependencies[i]).second) captures.push_back(dependencies[i]);
  }
  return captures;
}

/// One cotangent for each dependency. A value that both branches capture gets its own once.
Exprs byDependency(const Node& node, const Exprs& captures, const Exprs& gradients) {
  std::unordered_map<Expr, Expr> unplaced;
  for (size_t i = 0; i < captures.size(); ++i) unplaced[captures[i]] = gradients[i];
  const Exprs dependencies = node.dependencies();
  Exprs all(dependencies.size());
  for (size_t i = node.inputs.size(); i < all.size(); ++i) {
    std::swap(all[i], unplaced[dependencies[i]]);
  }
  return all;
}

/// Gives each capture an identity of its own in the copy of a block. Gradients with respect to
/// those are partial ones, even where one capture was computed from another.
Exprs isolate(Rewriter& rewriter, const Exprs& captures) {
  Exprs taps;
  for (Expr capture : captures) rewriter.substitute(capture, taps.emplace_back(tap(capture)));
  return taps;
}

/// The outputs and seeds of a reverse pass over the copy of a block.
struct Seeds {
  Exprs outputs;
  Exprs cotangents;

  /// The two have the same sizes at run time, though they may be known by different names.
  void add(Expr output, Expr g) {
    outputs.push_back(output);
    cotangents.push_back(keepingPresence(g, [&](Expr x) { return reshape(x, output.shape()); }));
  }

  /// Undefined where no cotangent arrives.
  Exprs pullBackTo(const Exprs& targets) const {
    return Backward(outputs, cotangents, targets).gradientsOf(targets);
  }
};

Expr orZeros(Expr g, Expr x) { return g ? g : zerosLike(x); }

/// The values that a loop had at each of its steps.
class Tape {
 public:
  explicit Tape(const LoopView& loop) : loop_(loop) {
    const Block& body = loop.body();
    for (size_t i = 0; i < loop.scannedCount(); ++i) stacked_[loop.scanned(i)] = loop.stacked(i);
    draws_ = drawsOf(body.results, body);
    const auto kept = [&](Expr x) { return stacked_.contains(x); };
    if (drawsInNestedBlocks(body) || !std::ranges::all_of(draws_, kept)) refuseLostDraws();
    expect(kept(body.parameters[0]), "a loop is differentiated before it is pruned");
    steps_ = stacked_[body.parameters[0]].size(0);
    for (size_t i = 0; i < loop.carriedCount(); ++i) {
      if (!kept(loop.parameter(i))) ragged_.push_back(i);
    }
    if (!ragged_.empty()) keepRagged();
  }

  Expr steps() const { return steps_; }

  Expr carriedAt(size_t i, Expr step) const {
    const Expr parameter = loop_.parameter(i);
    Expr value = select(stacked_.at(parameter), 0, step);
    for (int64_t axis = 0; axis < value.rank(); ++axis) {
      const auto sizes = raggedSizes_.find(parameter.size(axis));
      if (sizes != raggedSizes_.end())
        value = slice(value, axis, 0, select(sizes->second, 0, step));
    }
    return value;
  }

  /// Builds one step again, with the random numbers that it drew. Returns the block's results.
  Exprs replay(Rewriter& rewriter, Expr step, const Exprs& carried) const {
    for (Expr draw : draws_) rewriter.substitute(draw, select(stacked_.at(draw), 0, step));
    Exprs arguments{step, Expr(true)};
    arguments.insert(arguments.end(), carried.begin(), carried.end());
    return rewriter.inlineBlock(loop_.body(), arguments);
  }

 private:
  /// Values whose sizes change cannot be stacked. Run the loop again to find their largest sizes,
  /// and once more to keep them, padded to those.
  void keepRagged() {
    std::vector<std::pair<size_t, int64_t>> axes;
    for (size_t i : ragged_) {
      for (int64_t axis = 0; axis < loop_.parameter(i).rank(); ++axis) {
        if (isInside(loop_.parameter(i).size(axis), loop_.body())) axes.emplace_back(i, axis);
      }
    }
    const Exprs sizes = scan([&](const Exprs& carried) {
      Exprs present;
      for (const auto& [i, axis] : axes) present.push_back(carried[i].size(axis));
      return present;
    });
    Exprs largest;
    for (size_t k = 0; k < axes.size(); ++k) {
      raggedSizes_[loop_.parameter(axes[k].first).size(axes[k].second)] = sizes[k];
      largest.push_back(amax(pad(sizes[k], 0, 1, 0), Ints{0}));
    }
    const Exprs padded = scan([&](Exprs carried) {
      for (size_t k = 0; k < axes.size(); ++k) {
        const auto [i, axis] = axes[k];
        const Expr x = pad(carried[i], axis, 0, largest[k] - carried[i].size(axis));
        carried[i] = reshape(x, withSize(x.shape(), axis, largest[k]));
      }
      Exprs kept;
      for (size_t i : ragged_) kept.push_back(carried[i]);
      return kept;
    });
    for (size_t k = 0; k < ragged_.size(); ++k) stacked_[loop_.parameter(ragged_[k])] = padded[k];
  }

  /// Runs the loop again, and stacks what `observe` makes of the carried values.
  Exprs scan(const std::function<Exprs(const Exprs&)>& observe) const {
    const auto count = static_cast<std::ptrdiff_t>(loop_.carriedCount());
    Exprs initial;
    for (size_t i = 0; i < loop_.carriedCount(); ++i) initial.push_back(loop_.initial(i));
    const Exprs outputs = loop(steps_, initial, [&](Expr step, const Exprs& carried) {
      Rewriter rewriter;
      const Exprs results = replay(rewriter, step, carried);
      return Step{Exprs(results.begin() + 1, results.begin() + 1 + count), observe(carried), {}};
    });
    return {outputs.begin() + count, outputs.end()};
  }

  LoopView loop_;
  Expr steps_;
  Exprs draws_;
  std::vector<size_t> ragged_;
  std::unordered_map<Expr, Expr> stacked_;
  std::unordered_map<Expr, Expr> raggedSizes_;
};

/// The carried values that a cotangent can reach, in any step.
std::vector<size_t> reachedCarried(const LoopView& loop, const Exprs& g) {
  std::unordered_map<Expr, Expr> nextOf;
  Exprs pending;
  for (size_t i = 0; i < loop.carriedCount(); ++i) {
    nextOf[loop.parameter(i)] = loop.next(i);
    if (g[i]) pending.push_back(loop.parameter(i));
  }
  for (size_t i = 0; i < loop.scannedCount(); ++i) {
    if (g[loop.carriedCount() + i]) pending.push_back(loop.scanned(i));
  }
  std::unordered_set<Expr> seen;
  while (!pending.empty()) {
    const Expr x = pending.back();
    pending.pop_back();
    if (!isInexact(x.dtype()) || !isInside(x, loop.body()) || !seen.insert(x).second) continue;
    if (x.is(prim::parameter)) pending.push_back(nextOf.at(x));
    if (!x.active()) continue;
    for (Expr dependency : x.node().dependencies()) pending.push_back(dependency);
  }
  std::vector<size_t> reached;
  for (size_t i = 0; i < loop.carriedCount(); ++i) {
    if (seen.contains(loop.parameter(i))) reached.push_back(i);
  }
  return reached;
}

/// A step that reads a few rows of a capture, as in x[t], must not add to the cotangent of all of
/// it: that would be quadratic. The rows' cotangents are stacked, and scattered after the loop.
struct RowRead {
  size_t capture = 0;
  int64_t axis = 0;
  Expr rows;
  Expr positions;
};

Rewriter::Rule findRowReads(const Block& body, const Exprs& captures, std::vector<RowRead>& reads) {
  return [&](const Node& old, const Exprs& inputs) -> Exprs {
    const bool slices = old.op == &prim::slice;
    if (!slices && old.op != &prim::gather) return {};
    if (old.block != &body || !hasOuterShape(old.result(), body)) return {};
    Expr source = old[0];
    while (isInside(source, body) && source.is(prim::tap) && source.node().inputs.size() == 1) {
      source = source.node()[0];
    }
    const auto found = std::ranges::find(captures, source);
    if (found == captures.end()) return {};
    Exprs direct = inputs;
    direct[0] = source;
    const Expr rows = tap(emitLike(old, direct).front());
    reads.push_back({static_cast<size_t>(found - captures.begin()), old.integer("axis"), rows,
                     slices ? inputs[1] + iota(inputs[2]) * old.integer("step") : inputs[1]});
    return {rows};
  };
}

}  // namespace

Exprs drawsOf(const Exprs& results, const Block& block) {
  Exprs draws;
  for (const Node* node : schedule(results, &block)) {
    if ((node->op->varies & kAtRandom) != 0) draws.push_back(node->result());
  }
  return draws;
}

bool hasOuterShape(Expr x, const Block& block) {
  return std::ranges::none_of(x.shape(), [&](Expr size) { return isInside(size, block); });
}

Exprs pullBackBranch(const Node& node, const Exprs& g, const std::vector<bool>& wanted) {
  const Exprs captures = wantedCaptures(node, wanted);
  std::array<Exprs, 2> presences;
  // A side gives the captures' cotangents, and then whether each is present.
  const auto side = [&](size_t which) {
    if (drawsAnywhere(*node.blocks[which])) refuseLostDraws();
    return [&, which] {
      Rewriter rewriter;
      const Exprs targets = isolate(rewriter, captures);
      const Exprs results = rewriter.inlineBlock(*node.blocks[which], {});
      Seeds seeds;
      for (size_t i = 0; i < g.size(); ++i) {
        if (g[i]) seeds.add(results[i], g[i]);
      }
      Exprs gradients = seeds.pullBackTo(targets);
      for (size_t i = 0; i < captures.size(); ++i) {
        gradients.push_back(presences[which].emplace_back(presenceOf(gradients[i])));
        gradients[i] = orZeros(gradients[i], captures[i]);
      }
      return gradients;
    };
  };
  Exprs gradients = branch(node[0], side(0), side(1));
  for (size_t i = 0; i < captures.size(); ++i) {
    const auto first = presences[0][i].integer(), second = presences[1][i].integer();
    Expr present = gradients[captures.size() + i];
    if (first && second) present = first == second ? Expr(*first != 0) : eq(node[0], *first != 0);
    gradients[i] = onlyIf(present, gradients[i], true);
  }
  return byDependency(node, captures, gradients);
}

Exprs pullBackLoop(const Node& node, const Exprs& g, const std::vector<bool>& wanted) {
  const LoopView forward(node);
  const Tape tape(forward);
  const Exprs captures = wantedCaptures(node, wanted);
  const std::vector<size_t> reached = reachedCarried(forward, g);

  // The reverse loop carries the cotangents of the carried values, then the sums for the captures,
  // and then whether each of those is present.
  const size_t flags = reached.size() + captures.size();
  Exprs initial;
  for (size_t i : reached) initial.push_back(orZeros(g[i], forward.last(i)));
  for (Expr capture : captures) initial.push_back(zerosLike(capture));
  for (size_t i : reached) initial.push_back(presenceOf(g[i]));
  initial.resize(2 * flags, Expr(false));
  std::vector<RowRead> reads;
  // What a step is known to give. A carried one counts as always present until a step lacks it.
  std::vector<std::optional<int64_t>> given(flags);
  std::vector<bool> always;
  for (size_t k = 0; k < reached.size(); ++k) always.push_back(initial[flags + k].integer() == 1);

  const auto reverseStep = [&](Expr back, const Exprs& sums) {
    const Expr step = tape.steps() - 1 - back;
    Exprs carried;
    for (size_t i = 0; i < forward.carriedCount(); ++i) carried.push_back(tape.carriedAt(i, step));
    Exprs targets;
    for (size_t i : reached) targets.push_back(carried[i] = tap(carried[i]));
    reads.clear();
    Rewriter rewriter(findRowReads(forward.body(), captures, reads));
    for (Expr isolated : isolate(rewriter, captures)) targets.push_back(isolated);
    const Exprs results = tape.replay(rewriter, step, carried);
    for (const RowRead& read : reads) targets.push_back(read.rows);

    Seeds seeds;
    for (size_t k = 0; k < reached.size(); ++k) {
      const Expr present = always[k] ? Expr(true) : sums[flags + k];
      seeds.add(results[1 + reached[k]], onlyIf(present, sums[k], true));
    }
    const auto ofThisStep = [&](Expr x) { return select(x, 0, step); };
    for (size_t i = forward.carriedCount(); i < g.size(); ++i) {
      if (g[i]) seeds.add(results[1 + i], keepingPresence(g[i], ofThisStep));
    }
    const Exprs gradients = seeds.pullBackTo(targets);

    Step next{.carried = sums};
    for (size_t k = 0; k < flags; ++k) {
      const Expr present = presenceOf(gradients[k]);
      given[k] = present.integer();
      if (k < reached.size()) {
        next.carried[k] = orZeros(gradients[k], targets[k]);
        next.carried[flags + k] = present;
      } else if (gradients[k]) {
        next.carried[k] = sums[k] + gradients[k];
        next.carried[flags + k] = sums[flags + k] | present;
      }
    }
    for (size_t k = 0; k < reads.size(); ++k) {
      next.scanned.push_back(orZeros(gradients[flags + k], reads[k].rows));
      next.scanned.push_back(reads[k].positions);
    }
    return next;
  };
  Exprs outputs;
  std::vector<bool> assumed;
  do {
    assumed = always;
    outputs = loop(tape.steps(), initial, reverseStep);
    for (size_t k = 0; k < reached.size(); ++k) always[k] = always[k] && given[k] == 1;
  } while (assumed != always);

  Exprs totals(captures.size());
  for (size_t i = 0; i < captures.size(); ++i) {
    const size_t k = reached.size() + i;
    if (given[k] == 0) continue;
    totals[i] = onlyIf(given[k] == 1 ? tape.steps() > 0 : outputs[flags + k], outputs[k], true);
  }
  for (size_t k = 0; k < reads.size(); ++k) {
    const int64_t axis = reads[k].axis;
    const Expr rows = moveAxis(outputs[initial.size() + 2 * k], 0, axis);
    const Expr positions = outputs[initial.size() + 2 * k + 1];
    const Expr part = scatterAdd(rows, axis, positions, captures[reads[k].capture].size(axis));
    Expr& total = totals[reads[k].capture];
    total = addCotangents(total, onlyIf(tape.steps() > 0, part, true));
  }
  Exprs gradients = byDependency(node, captures, totals);
  for (size_t k = 0; k < reached.size(); ++k) {
    const Expr gradient = reshape(outputs[k], forward.initial(reached[k]).shape());
    gradients[2 + reached[k]] = always[k] ? gradient : onlyIf(outputs[flags + k], gradient, true);
  }
  return gradients;
}

}  // namespace oge
