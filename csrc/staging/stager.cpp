#include "staging/stager.h"

#include <algorithm>
#include <array>
#include <set>

#include "ir/rewriter.h"
#include "ir/sizes.h"
#include "primitives/all.h"
#include "primitives/control_gradients.h"
#include "primitives/nodes.h"
#include "staging/merge.h"

namespace oge::script {
namespace {

/// A step has shown something new about what the loop carries.
struct StartAgain : std::exception {};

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

/// The same value, built here, if it is a short formula in sizes and values from outside the block.
Expr outsideOf(const Block& block, Expr x, int depth = 0) {
  const Node& node = x.node();
  if (node.block != &block) return x;
  const std::array formulas{&prim::constant,   &prim::size_of,     &prim::polynomial,
                            &prim::size_relu,  &prim::equal,       &prim::less,
                            &prim::less_equal, &prim::logical_and, &prim::logical_or,
                            &prim::logical_not};
  const bool cannotFail = std::ranges::count(formulas, node.op) > 0 ||
                          (node.op == &prim::size_quotient && node[1].integer());
  if (!cannotFail || x.rank() > 0 || depth > 8) return {};
  Exprs inputs;
  for (const Expr input : node.inputs) {
    inputs.push_back(outsideOf(block, input, depth + 1));
    if (!inputs.back()) return {};
  }
  return emitLike(node, inputs).front();
}

}  // namespace

void Stager::assume(Expr holds, const std::string& message) {
  if (holds.integer() == 1) return;
  if (holds.integer() == 0) throw Raised(Refusal(Builder::current().origin(), message, ""));
  if (checks_.empty()) return assumeOutside_(holds.asWeak(false), message);
  Checks& checks = *checks_.back();
  checks.holds = checks.holds & holds;
  checks.each.emplace_back(holds, message);
  if (std::ranges::count(checks.messages, message) == 0) checks.messages.push_back(message);
}

/// Runs the body of a block. After its items comes one that says whether its checks held.
Items Stager::guarded(Expr holds, Checks& checks, const std::function<Items()>& body) {
  checks.holds = holds;
  checks_.push_back(&checks);
  const bool gradMode = gradMode_;
  const auto leave = [&](Stager* self) {
    self->checks_.pop_back();
    self->gradMode_ = gradMode;
  };
  const std::unique_ptr<Stager, decltype(leave)> leaver(this, leave);
  Items items = body();
  if (gradMode_ != gradMode) {
    refuse("only run time knows whether gradients are enabled after it",
           "Use `with torch.no_grad():` inside it, or set the mode outside.");
  }
  items.push_back(Item::ofNumber(checks.holds));
  return items;
}

Items Stager::discharge(Items items, const Checks& checks) {
  assume(items.back().number, c10::Join(" Or: ", checks.messages));
  items.pop_back();
  return items;
}

Items Stager::choose(Expr condition, const std::function<Items()>& whenTrue,
                     const std::function<Items()>& whenFalse, bool firstSide) {
  if (const auto known = condition.integer()) return *known != 0 ? whenTrue() : whenFalse();

  // What the node must give is known only after both sides. Each is built once, then copied.
  Merger merger(memory_);
  Checks checks;
  std::array<std::function<Exprs()>, 2> copies;
  const size_t failuresBefore = failures_;
  // A side may fail on its shapes where a check does not hold, so the If waits for those it can.
  Expr waiting = condition;
  for (const bool side : {firstSide, !firstSide}) {
    const Snapshot* snapshot = nullptr;
    const Block* draft = nullptr;
    try {
      draft = Builder::current().makeBlock({}, [&](const Exprs& /*none*/) {
        const Trial trial(memory_);
        const Items items = guarded(true, checks, side ? whenTrue : whenFalse);
        snapshot = &merger.add(takeSnapshot(memory_, items, trial.changes()));
        return Exprs{};
      });
    } catch (const Raised& raised) {
      failures_ = failuresBefore;
      assume(side ? ~condition : condition, raised.refusal.summary());
      return side ? whenFalse() : whenTrue();
    }
    for (const auto& [holds, message] : std::exchange(checks.each, {})) {
      const Expr early = outsideOf(*draft, holds);
      if (early) waiting = checked(waiting, (side ? ~condition : condition) | early, message);
    }
    copies.at(side ? 0 : 1) = [&merger, snapshot, draft] {
      Rewriter rewriter;
      rewriter.inlineBlock(*draft, {});
      return merger.flatten(*snapshot, [&](Expr x) { return rewriter(x); });
    };
  }
  merger.settle();
  failures_ += merger.failures();
  return discharge(merger.rebuild(branch(waiting, copies[0], copies[1]), false), checks);
}

Items Stager::repeat(Expr count, const Progress& progress, const Body& step) {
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
  const auto body = [&](Expr index, const Exprs& values) {
    std::tie(failures_, detours_) = before;
    Step next;
    std::set<Place> places = merger.places();
    const Snapshot* snapshot = nullptr;
    {
      const Trial trial(memory_);
      const Items given = merger.rebuild(values, true);
      Items arguments{Item::ofNumber(index + progress.step)};
      arguments.insert(arguments.end(), given.begin(), given.end() - 1);
      Items results = guarded(given.back().number, checks, [&] { return step(arguments); });
      if (results.front().refusal) throw Refusal(*results.front().refusal);
      next.proceed = results.front().number;
      results.erase(results.begin());
      // Where the model would have raised, a while loop might never end.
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
