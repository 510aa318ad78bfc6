#include "passes/algorithms/choose.h"

#include <algorithm>
#include <set>

#include "ir/walk.h"
#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/body.h"
#include "passes/algorithms/shortcut.h"
#include "passes/pass.h"
#include "primitives/map.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

constexpr double kMostWorkLeft = 0.85;

bool hasMaps(const Program& program) {
  const auto isMap = [](const Node* node) { return node->op == &prim::map_level; };
  return std::ranges::any_of(reachableNodes(program.outputs), isMap);
}

bool wasChangedBy(const Program& program, const Pass& pass) {
  return std::ranges::count(program.changedBy, pass.name) != 0;
}

using Checks = std::set<std::pair<std::string, std::string>>;

Checks checksOf(const Program& program) {
  Checks checks;
  for (const Node* node : allLiveNodes(program)) {
    if (node->op == &prim::check) checks.emplace(node->text("message"), node->origin->location);
  }
  return checks;
}

double workOf(const Program& program) { return Work().behind(program.outputs); }

}  // namespace

Program withBestAlgorithm(const Program& program,
                          const std::function<Program(const Program&)>& finish) {
  const Pass seeds = {"seeds", inEveryBlock<findSeeds>};
  const Pass directions = {"directions", inEveryBlock<chooseDirections>, true};
  const Pass colours = {"colours", inEveryBlock<colourDirections>, true};
  Program best = runPasses(program, {{"roll", inEveryBlock<rollLoops>, true}});
  if (!hasMaps(best)) return finish(program);
  best = runPasses(best, {seeds});
  const Program moved =
      runPasses(best, {{"uses", inEveryBlock<moveUsesIntoMaps>, true},
                       {"outer products", inEveryBlock<factorOuterProducts>, true},
                       {"diagonals", inEveryBlock<foldDiagonals>, true}});
  // Colours found first are no longer transposed, and a transposed matrix is restored in full.
  best = runPasses(moved, {directions, colours});
  if (wasChangedBy(best, directions)) {
    const Program other = runPasses(moved, {colours, directions});
    if (workOf(other) < workOf(best)) best = other;
  }
  const size_t prepared = program.changedBy.size() + (wasChangedBy(best, seeds) ? 1 : 0);
  if (best.changedBy.size() == prepared) return finish(program);

  best = finish(runPasses(best, {{"seeds", inEveryBlock<spellOutSeeds>}}));
  Program plain = finish(program);
  if (workOf(best) > kMostWorkLeft * workOf(plain) || checksOf(best) != checksOf(plain)) {
    return logged("choosing the plain algorithm", std::move(plain));
  }
  return runPasses(best, {{"fallbacks", guardShortcuts}});
}

}  // namespace oge
