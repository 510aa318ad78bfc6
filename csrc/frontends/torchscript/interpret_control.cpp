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
#include <set>

#include "frontends/torchscript/interpreter.h"
#include "ir/rewriter.h"
#include "primitives/all.h"
#include "primitives/control_gradients.h"
#include "staging/merge.h"

namespace oge::script {
namespace {

/// The count of a while loop.
constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();
/// A loop of so few steps is unrolled, which lets each step be simplified with the next.
constexpr int64_t kShortLoop = 16;
/// A longer one is unrolled only if it cannot be a loop in the graph.
constexpr int64_t kLongestUnrolling = 10000;

/// A step has shown something new about what the loop carries.
struct StartAgain : std::exception {};

bool alwaysRaises(const torch::jit::Block& block) {
  return std::ranges::any_of(block.nodes(), [](const torch::jit::Node* node) {
    return node->kind() == c10::prim::RaiseException;
  });
}

/// What a loop appends to a list in each step.
struct Scan {
  Container* list = nullptr;
  Expr appended;
  bool ofNumbers = false;
  /// The older tensors, and the carried values, that may share memory with an item.
  std::vector<Variable*> olderSharers;
  std::vector<size_t> carriedSharers;
};

/// Carrying a list from step to step takes quadratic time. A scan is linear, but only serves a list
/// that is not looked into, and whose items have one shape and are not written later.
std::optional<Scan> findScan(Memory& memory, const Trial& trial, Container* list,
                             const Items& given, const Items& results) {
  const std::optional<Items> added = trial.appended(list);
  const auto stackable = [](const Item& x) {
    return (x.tensor != nullptr || x.number) && !x.present;
  };
  if (!added || !std::ranges::all_of(*added, stackable)) return {};
  const std::vector<Piece> pieces = memory.piecesOf(*added);
  if (!canStack(pieces)) return {};
  Scan scan{list, stackPieces(pieces), added->front().number || added->front().ofNumbers};
  if (!hasOuterShape(scan.appended, *Builder::current().block())) return {};

  for (const Item& item : *added) {
    if (item.tensor == nullptr) continue;
    for (Variable* root : memory.rootsOf(item.tensor)) {
      if (trial.isOld(root) && trial.wrote(root)) return {};
      if (trial.isOld(root)) scan.olderSharers.push_back(root);
      for (size_t i = 0; i < results.size(); ++i) {
        if (results[i].tensor == nullptr || results[i].tensor->root != root) continue;
        if (given[i].tensor != nullptr && trial.wrote(given[i].tensor->root)) return {};
        scan.carriedSharers.push_back(i);
      }
    }
  }
  return scan;
}

void finishScan(Memory& memory, const Scan& scan, Expr stacked, const Items& results) {
  Variable* run = memory.functionaliser().create(flatten(stacked, 0, 1));
  // The loop may have made its own leaves, and then nothing outside it is active.
  if (scan.appended.active()) memory.functionaliser().setRequiresGrad(run, true);
  for (Variable* other : scan.olderSharers) memory.mayShare(run, other);
  for (size_t i : scan.carriedSharers) {
    if (results[i].tensor != nullptr) memory.mayShare(run, results[i].tensor);
  }
  memory.change(scan.list).items.push_back(
      {.kind = Item::Kind::Steps, .tensor = run, .ofNumbers = scan.ofNumbers});
}

}  // namespace

void Interpreter::assume(Expr holds, const std::string& message) {
  if (holds.integer() == 1) return;
  if (holds.integer() == 0) throw Raised(Refusal(Builder::current().origin(), message, ""));
  if (checks_.empty()) return host_.assume(holds.asWeak(false), message);
  Checks& checks = *checks_.back();
  checks.holds = checks.holds & holds;
  if (std::ranges::count(checks.messages, message) == 0) checks.messages.push_back(message);
}

/// Runs the body of a block. After its items comes one that says whether its checks held.
Items Interpreter::guarded(Expr holds, Checks& checks, const std::function<Items()>& body) {
  checks.holds = holds;
  checks_.push_back(&checks);
  const bool gradMode = gradMode_;
  const auto leave = [&](Interpreter* self) {
    self->checks_.pop_back();
    self->gradMode_ = gradMode;
  };
  const std::unique_ptr<Interpreter, decltype(leave)> leaver(this, leave);
  Items items = body();
  if (gradMode_ != gradMode) {
    refuse("only run time knows whether gradients are enabled after it",
           "Use `with torch.no_grad():` inside it, or set the mode outside.");
  }
  items.push_back(Item::ofNumber(checks.holds));
  return items;
}

Items Interpreter::discharge(Items items, const Checks& checks) {
  assume(items.back().number, c10::Join(" Or: ", checks.messages));
  items.pop_back();
  return items;
}

Items Interpreter::runIf(const JitNode& node, Expr condition) {
  const auto side = [&](size_t i) { return [&, i] { return runBlock(*node.blocks()[i], {}); }; };
  // The side that raises goes first, so that the other is interpreted only once.
  if (alwaysRaises(*node.blocks()[1])) return choose(~condition, side(1), side(0));
  return choose(condition, side(0), side(1));
}

Items Interpreter::choose(Expr condition, const std::function<Items()>& whenTrue,
                          const std::function<Items()>& whenFalse) {
  if (const auto known = condition.integer()) return *known != 0 ? whenTrue() : whenFalse();

  // What the node must give is known only after both sides. Each is built once, then copied.
  Merger merger(memory_);
  Checks checks;
  std::vector<std::function<Exprs()>> copies;
  const size_t failuresBefore = failures_;
  for (const bool first : {true, false}) {
    const Snapshot* snapshot = nullptr;
    const Block* draft = nullptr;
    try {
      draft = Builder::current().makeBlock({}, [&](const Exprs& /*none*/) {
        const Trial trial(memory_);
        const Items items = guarded(true, checks, first ? whenTrue : whenFalse);
        snapshot = &merger.add(takeSnapshot(memory_, items, trial.changes()));
        return Exprs{};
      });
    } catch (const Raised& raised) {
      failures_ = failuresBefore;
      assume(first ? ~condition : condition, raised.refusal.summary());
      return first ? whenFalse() : whenTrue();
    }
    copies.emplace_back([&merger, snapshot, draft] {
      Rewriter rewriter;
      rewriter.inlineBlock(*draft, {});
      return merger.flatten(*snapshot, [&](Expr x) { return rewriter(x); });
    });
  }
  merger.settle();
  failures_ += merger.failures();
  return discharge(merger.rebuild(branch(condition, copies[0], copies[1]), false), checks);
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
    assume(starts, "a loop whose first step changes a type makes no step");
    return afterFirst();
  };
  std::optional<Refusal> firstRefusal;
  bool plainRefused = false;
  const std::function<Items(const Progress&)> stepByStep = [&](const Progress& at) {
    const auto step = [&] {
      if (!plainRefused || at.step > progress.step + kShortLoop) refuse("it has too many steps");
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
  if (progress.proceed.integer() == 0) return progress.carried;
  const bool endless = count.integer() == kEndless;
  Merger merger(memory_);
  Items start = progress.carried;
  start.push_back(Item::ofNumber(true));
  const Snapshot& initial = merger.add(takeSnapshot(memory_, start, {}));

  const auto same = [](Expr x) { return x; };
  const std::pair before(failures_, detours_);
  Checks checks;
  std::vector<Scan> scans;
  const auto body = [&](Expr step, const Exprs& values) {
    std::tie(failures_, detours_) = before;
    Step next;
    std::set<Place> places = merger.places();
    const Snapshot* snapshot = nullptr;
    {
      const Trial trial(memory_);
      const Items given = merger.rebuild(values, true);
      Items arguments{Item::ofNumber(step + progress.step)};
      arguments.insert(arguments.end(), given.begin(), given.end() - 1);
      Items results = guarded(given.back().number, checks,
                              [&] { return runBlock(*node.blocks()[0], arguments); });
      next.proceed = numberOf(results.front());
      results.erase(results.begin());
      // Where the script would have raised, a while loop might never end.
      if (endless) next.proceed = next.proceed & results.back().number;

      scans.clear();
      for (const Place& place : trial.changes()) {
        const bool candidate = place.container != nullptr && !places.contains(place);
        if (auto scan = candidate ? findScan(memory_, trial, place.container, given, results)
                                  : std::nullopt) {
          next.scanned.push_back(scan->appended);
          scans.push_back(std::move(*scan));
        } else {
          places.insert(place);
        }
      }
      snapshot = &merger.add(takeSnapshot(memory_, results, {places.begin(), places.end()}));
    }
    if (places.size() != merger.places().size() || merger.settle()) throw StartAgain();
    next.carried = merger.flatten(*snapshot, same);
    return next;
  };

  Exprs outputs;
  for (bool settled = false; !settled;) {
    merger.settle();
    try {
      outputs = loop(endless ? count : count - progress.step, merger.flatten(initial, same), body,
                     progress.proceed);
      settled = true;
    } catch (const StartAgain&) {  // NOLINT(bugprone-empty-catch)
    } catch (const Raised& raised) {
      assume(~(progress.proceed & (count > progress.step)), raised.refusal.summary());
      return progress.carried;
    }
  }
  failures_ += merger.failures();
  detours_ += merger.carriesLists() ? 1 : 0;
  const Items results = merger.rebuild(outputs, false);
  for (size_t i = 0; i < scans.size(); ++i) {
    finishScan(memory_, scans[i], outputs[outputs.size() - scans.size() + i], results);
  }
  return discharge(results, checks);
}

}  // namespace oge::script
