// prim::If and prim::Loop. What is known now is resolved; the rest becomes a node with blocks.
//
// A loop of a few fixed steps is unrolled. Any other is tried in four ways, in this order, and the
// first that can follow all of its values is kept. For `while c(x): x = f(x)`:
//
//   plain         Loop(x) { f(x) }
//                 It serves if x is the same kind of thing at every step.
//   peeled        If(c(x)) { Loop(f(x)) { f(x) } } else { x }
//                 The first step is unlike the others: x is still the input itself, say.
//   step by step  If(c(x)) { If(c(f(x))) { ... } else { f(x) } } else { x }
//                 A short loop that may break, and whose steps Loop cannot hold.
//   at least once check(c(x)); Loop(f(x)) { f(x) }
//                 The first step changes a rank or a dtype, so no If can give both results. The
//                 file fails at run time if the loop makes no step.
#include <algorithm>
#include <limits>

#include "frontends/torchscript/interpreter.h"
#include "primitives/all.h"

namespace oge::script {
namespace {

/// A loop of so few steps is unrolled, which lets each step be simplified with the next.
constexpr int64_t kShortLoop = 16;
/// A longer one is unrolled only if it cannot be a loop in the graph.
constexpr int64_t kLongestUnrolling = 10000;

bool alwaysRaises(const torch::jit::Block& block) {
  return std::ranges::any_of(block.nodes(), [](const torch::jit::Node* node) {
    return node->kind() == c10::prim::RaiseException;
  });
}

}  // namespace

Items Interpreter::runIf(const JitNode& node, Expr condition) {
  const auto side = [&](size_t i) { return [&, i] { return runBlock(*node.blocks()[i], {}); }; };
  // The side that raises goes first, so that the other is interpreted only once.
  if (alwaysRaises(*node.blocks()[1])) return choose(~condition, side(1), side(0));
  return choose(condition, side(0), side(1));
}

Interpreter::Progress Interpreter::advance(const JitNode& node, const Progress& progress) {
  Items arguments = progress.carried;
  arguments.insert(arguments.begin(), Item::ofNumber(progress.step));
  const Items results = runBlock(*node.blocks()[0], arguments);
  return {progress.step + 1, numberOf(results[0]), {results.begin() + 1, results.end()}};
}

/// Makes the steps that are certain. If those are more than `most`, it makes none and says so.
bool Interpreter::unroll(const JitNode& node, int64_t count, Progress& progress, int64_t most) {
  if (count != kEndless && count - progress.step > most) return false;
  Trial trial(memory_);
  Checks checks;
  Progress reached = progress;
  bool tooMany = false;
  const Items held = guarded(true, checks, [&] {
    while (reached.step < count && reached.proceed.integer() == 1 && !tooMany) {
      tooMany = reached.step - progress.step == most;
      if (!tooMany) reached = advance(node, reached);
    }
    return Items{};
  });
  if (tooMany) return false;
  trial.keep();
  discharge(held, checks);
  progress = std::move(reached);
  return true;
}

Items Interpreter::runLoop(const JitNode& node, const Items& inputs) {
  const Expr count = numberOf(inputs[0]);
  Progress progress{0, numberOf(inputs[1]), {inputs.begin() + 2, inputs.end()}};
  const std::optional<int64_t> fixed = count.integer();
  if (fixed && !unroll(node, *fixed, progress, kShortLoop)) {
    const std::pair before(failures_, detours_);
    try {
      Trial trial(memory_);
      Checks checks;
      const Items results = guarded(true, checks, [&] { return repeat(node, count, progress); });
      if (before == std::pair(failures_, detours_)) {
        trial.keep();
        return discharge(results, checks);
      }
    } catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): unrolled, it may well work.
    }
    std::tie(failures_, detours_) = before;
    unroll(node, *fixed, progress, kLongestUnrolling);
  }
  if (progress.proceed.integer() == 0 || (fixed && progress.step >= *fixed))
    return progress.carried;
  return repeatAtRunTime(node, count, progress);
}

Items Interpreter::repeatAtRunTime(const JitNode& node, Expr count, const Progress& progress) {
  const Expr starts = progress.proceed & (count > progress.step);
  const auto plain = [&] { return repeat(node, count, progress); };
  const auto afterFirst = [&] { return repeat(node, count, advance(node, progress)); };
  const auto peeled = [&] { return choose(starts, afterFirst, [&] { return progress.carried; }); };
  const auto atLeastOnce = [&] {
    assume(starts, "a loop whose first iteration changes a type runs zero times");
    return afterFirst();
  };
  std::optional<Refusal> firstRefusal;
  bool plainRefused = false;
  const std::function<Items(const Progress&)> stepByStep = [&](const Progress& at) {
    const auto step = [&] {
      if (!plainRefused || at.step > progress.step + kShortLoop)
        refuse("it has too many iterations");
      return stepByStep(advance(node, at));
    };
    const Expr goesOn = count.integer() == kEndless ? at.proceed : at.proceed & (count > at.step);
    return choose(goesOn, step, [&] { return at.carried; });
  };
  const std::vector<std::function<Items()>> ways = {
      plain, peeled, [&] { return stepByStep(progress); }, atLeastOnce};
  const size_t before = failures_;
  const std::function<Items()>* best = nullptr;
  size_t fewest = std::numeric_limits<size_t>::max();
  for (const auto& way : ways) {
    try {
      Trial trial(memory_);
      Checks checks;
      const Items results = guarded(true, checks, way);
      if (failures_ == before) {
        trial.keep();
        return discharge(results, checks);
      }
      if (failures_ < fewest) std::tie(best, fewest) = std::pair(&way, failures_);
    } catch (const Refusal& refusal) {
      if (!firstRefusal) firstRefusal = refusal;
      plainRefused = plainRefused || &way == &ways.front();
    }
    failures_ = before;
  }
  if (best == nullptr && firstRefusal) throw Refusal(*firstRefusal);
  return (*best)();
}

Items Interpreter::repeat(const JitNode& node, Expr count, const Progress& progress) {
  return Stager::repeat(count, progress, [&](const Items& given) {
    Items results = runBlock(*node.blocks()[0], given);
    results.front() = Item::ofNumber(numberOf(results.front()));
    return results;
  });
}

}  // namespace oge::script
