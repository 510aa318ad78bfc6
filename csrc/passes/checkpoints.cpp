// The gradient of a loop is a second loop, which reads the first one's values from last to first:
//
//     last, tape = for i < n: x = step(x), keeping x
//     g          = for i < n: g = back(tape[n - 1 - i], g)
//
// Where that tape is large, only the start of each segment of sqrt(n) steps is kept. The second
// loop runs a segment forwards again before it goes back through it, which costs one more forward
// pass:
//
//     last, starts = for each segment: run its steps, keeping its first x
//     g            = for each segment, from the last: tape = its steps from starts[segment]; go
//     back
#include "passes/checkpoints.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "passes/algorithms/body.h"
#include "passes/segments.h"
#include "primitives/all.h"
#include "primitives/control_gradients.h"
#include "primitives/control_nodes.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// A smaller tape is not worth the time.
constexpr double kSmallestTape = 32 << 20;
constexpr double kFewestSteps = 64;

bool drawsAtRandom(const Block& body) {
  return std::ranges::any_of(schedule(body.results, &body), [](const Node* node) {
    return (node->op->varies & kAtRandom) != 0 ||
           std::ranges::any_of(node->blocks, [](const Block* b) { return drawsAtRandom(*b); });
  });
}

/// It takes all its steps, and each gives values of the same sizes.
bool isRegular(const Node& node) {
  if (node.op != &prim::loop) return false;
  const LoopView loop(node);
  const auto isSteady = [&](Expr x) { return hasOuterShape(x, loop.body()); };
  return !loop.mayStopEarly() && std::ranges::all_of(loop.body().parameters, isSteady) &&
         std::ranges::all_of(loop.body().results, isSteady);
}

/// Whether the loop reads nothing of the stack but one row in each step, from the last.
bool readsBackwards(const LoopView& loop, Expr stack) {
  const Block& body = loop.body();
  if (largerSize(loop.count(), 0) != stack.size(0) ||
      std::ranges::count(body.results, stack) != 0) {
    return false;
  }
  return std::ranges::all_of(schedule(body.results, &body), [&](const Node* node) {
    if (std::ranges::count(node->dependencies(), stack) == 0) return true;
    const Node& n = *node;
    if (n.op != &prim::slice || n.integer("axis") != 0 || !isAll(n[2], 1) ||
        !n[1].is(prim::polynomial)) {
      return false;
    }
    // The body is closed, so its step cannot be part of a new size.
    Expr rest = 0;
    int64_t slope = 0;
    for (const Term& term : termsOf(n[1].node())) {
      const auto isOwn = [&](Expr x) { return isInside(x, body); };
      if (term.factors == Exprs{body.parameters[0]}) {
        slope = term.coefficient;
      } else if (std::ranges::any_of(term.factors, isOwn)) {
        return false;
      } else {
        rest = rest + term.coefficient * numel(term.factors);
      }
    }
    return slope == -1 && rest == stack.size(0) - 1;
  });
}

Exprs initialOf(const LoopView& loop) {
  Exprs initial;
  for (size_t i = 0; i < loop.carriedCount(); ++i) initial.push_back(loop.initial(i));
  return initial;
}

/// Steps `first` to `first + count` of a loop. It gives the last values, and the `kept` stacks.
Exprs someSteps(const LoopView& view, Expr first, Expr count, const Exprs& initial,
                const std::vector<size_t>& kept, const Rewriter::Rule& rule = nullptr) {
  return loop(count, initial, [&](Expr step, const Exprs& carried) {
    Exprs arguments{first + step, Expr(true)};
    arguments.insert(arguments.end(), carried.begin(), carried.end());
    const Exprs results = Rewriter(rule).inlineBlock(view.body(), arguments);
    Step next{.carried = {results.begin() + 1, results.begin() + 1 + std::ssize(carried)}};
    for (const size_t i : kept) next.scanned.push_back(results[1 + carried.size() + i]);
    return next;
  });
}

/// A loop, the loop of its gradient, and the stacks that only the second reads.
struct Pair {
  const Node* forward = nullptr;
  const Node* reverse = nullptr;
  std::vector<size_t> tape, others;
};

std::optional<Pair> pairAt(const Node& node, const Body& body) {
  if (!isRegular(node) || drawsAtRandom(*node.blocks[0])) return std::nullopt;
  const LoopView forward(node);
  Pair pair{.forward = &node};
  Estimate estimate;
  double tapeBytes = 0, carriedBytes = 0;
  for (size_t i = 0; i < forward.scannedCount(); ++i) {
    const Expr stack = forward.stacked(i);
    const Nodes& users = body.usersOf(stack);
    const Node* user = users.size() == 1 ? users[0] : nullptr;
    const bool isTape = user != nullptr && (pair.reverse == nullptr || pair.reverse == user) &&
                        isRegular(*user) && std::ranges::count(user->inputs, stack) == 0 &&
                        readsBackwards(LoopView(*user), stack);
    (isTape ? pair.tape : pair.others).push_back(i);
    if (!isTape) continue;
    pair.reverse = user;
    tapeBytes += estimate.bytes(stack);
  }
  for (const Expr x : initialOf(forward)) carriedBytes += estimate.bytes(x);
  const double steps = estimate.size(forward.count());
  const bool pays = tapeBytes >= kSmallestTape && steps >= kFewestSteps &&
                    4 * std::sqrt(steps) * carriedBytes < tapeBytes;
  return pays ? std::optional(pair) : std::nullopt;
}

Forms withCheckpoints(const Pair& pair) {
  const LoopView forward(*pair.forward), reverse(*pair.reverse);
  const Expr steps = largerSize(forward.count(), 0);
  const Segments segments(steps, cast(sqrt(cast(steps, DType::Float)), DType::Int64) + 1);
  const Expr spare = segments.count * segments.length - steps;
  Forms forms;

  const size_t carried = forward.carriedCount();
  const Exprs ahead = loop(segments.count, initialOf(forward), [&](Expr k, const Exprs& start) {
    const Expr length = segments.lengthOf(k);
    const Exprs own = someSteps(forward, segments.startOf(k), length, start, pair.others);
    Step next{.carried = {own.begin(), own.begin() + std::ssize(start)}, .scanned = start};
    for (size_t i = carried; i < own.size(); ++i) {
      next.scanned.push_back(pad(own[i], 0, 0, segments.length - length));
    }
    return next;
  });
  for (size_t i = 0; i < carried; ++i) forms[forward.last(i)] = ahead[i];
  for (size_t i = 0; i < pair.others.size(); ++i) {
    forms[forward.stacked(pair.others[i])] =
        slice(flatten(ahead[2 * carried + i], 0, 1), 0, 0, steps);
  }

  std::vector<size_t> all(reverse.scannedCount());
  std::iota(all.begin(), all.end(), 0);
  const Exprs back = loop(segments.count, initialOf(reverse), [&](Expr k, const Exprs& sums) {
    const Expr segment = segments.count - 1 - k;
    const Expr first = segments.startOf(segment), length = segments.lengthOf(segment);
    Exprs start;
    for (size_t i = 0; i < carried; ++i) start.push_back(select(ahead[carried + i], 0, segment));
    const Exprs tape = someSteps(forward, first, length, start, pair.tape);
    const auto fromTape = [&](const Node& old, const Exprs& inputs) -> Exprs {
      for (size_t i = 0; i < pair.tape.size() && old.op == &prim::slice; ++i) {
        if (old[0] != forward.stacked(pair.tape[i])) continue;
        return {slice(tape[carried + i], 0, inputs[1] - first, 1)};
      }
      return {};
    };
    const Exprs own = someSteps(reverse, steps - first - length, length, sums, all, fromTape);
    Step next{.carried = {own.begin(), own.begin() + std::ssize(sums)}};
    for (size_t i = sums.size(); i < own.size(); ++i) {
      next.scanned.push_back(pad(own[i], 0, segments.length - length, 0));
    }
    return next;
  });
  for (size_t i = 0; i < back.size(); ++i) {
    const bool isStack = i >= reverse.carriedCount();
    forms[pair.reverse->outputs[i]] =
        isStack ? slice(flatten(back[i], 0, 1), 0, spare, steps) : back[i];
  }
  return forms;
}

}  // namespace

Exprs keepCheckpoints(const Exprs& results) {
  const Body body(results);
  Forms forms;
  std::unordered_set<const Node*> used;
  for (const Node* node : body.nodes()) {
    const std::optional<Pair> pair = used.contains(node) ? std::nullopt : pairAt(*node, body);
    if (!pair || !used.insert(pair->reverse).second) continue;
    const OriginScope origin(*pair->reverse);
    forms.merge(withCheckpoints(*pair));
  }
  return body.resultsWith(std::move(forms));
}

}  // namespace oge
