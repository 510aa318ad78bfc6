#include "pipeline/pipeline.h"

#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "passes/algorithms/body.h"
#include "passes/algorithms/choose.h"
#include "passes/batch.h"
#include "passes/checkpoints.h"
#include "passes/contract.h"
#include "passes/factors.h"
#include "passes/narrow_transforms.h"
#include "passes/pass.h"
#include "passes/simplify/simplify.h"
#include "passes/split_complex.h"
#include "pipeline/summaries.h"
#include "primitives/autograd.h"
#include "primitives/complex.h"
#include "primitives/control_nodes.h"
#include "primitives/presence.h"
#include "primitives/recurrent.h"

namespace oge {
namespace {

Program stripAutograd(const Program& program) {
  return Rewriter([](const Node& old, const Exprs& inputs) -> Exprs {
    if (old.op == &prim::by_order) return {inputs[settledOperand(old)]};
    if (!isForAutograd(old)) return {};
    return {inputs.begin(), inputs.begin() + static_cast<ptrdiff_t>(old.outputs.size())};
  })(program);
}

Program prune(const Program& recorded) {
  Program program = neededPart(recorded);
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::poison) raisePoison(*node);
  }
  return program;
}

/// Batching builds with functions that attach gradient rules.
Program batchSamples(const Program& program) { return stripAutograd(batchMaps(program)); }

Program splitIntoParts(const Program& program, Runner runner) {
  const Program parts = splitComplex(program, runner == Runner::Libtorch);
  return parts.outputs == program.outputs ? program : neededPart(parts);
}

Program contractProducts(const Program& program) {
  const Program shared = shareAdjointProducts(program);
  return shared.outputs == program.outputs ? program : simplify(shared);
}

Program checkpoint(const Program& program) {
  if (!hasBlocks(program)) return program;
  return neededPart(inEveryBlock<keepCheckpoints>(program));
}

}  // namespace

Program neededPart(const Program& recorded) { return pruneControl(stripAutograd(recorded)); }

Program optimise(const Program& recorded, Runner runner) {
  const std::vector<Pass> passes = {
      {"batch", batchSamples},
      {"narrow", [](const Program& p) { return narrowTransforms(shareLstmSteps(p)); }},
      {"split", [&](const Program& p) { return splitIntoParts(p, runner); }},
      {"summarise", storeSummaries},
      {"simplify", [](const Program& p) { return simplify(p); }},
      {"contract", contractProducts},
      {"factors", deferFactors},
      {"checkpoints", checkpoint, true},
  };
  const auto finish = [&](const Program& p) { return runPasses(p, passes); };
  Program program = runPasses(logged("record", recorded), {{"prune", prune}});
  program = withBestAlgorithm(program, finish);
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (isComplex(recorded.outputs[i].dtype())) program.outputs[i] = fromPairs(program.outputs[i]);
  }
  return program;
}

}  // namespace oge
