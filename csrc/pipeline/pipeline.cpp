#include "pipeline/pipeline.h"

#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "passes/batch.h"
#include "passes/contract.h"
#include "passes/factors.h"
#include "passes/narrow_transforms.h"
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

void raiseLivePoison(const Program& program) {
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::poison) raisePoison(*node);
  }
}

}  // namespace

Program neededPart(const Program& recorded) { return pruneControl(stripAutograd(recorded)); }

Program optimise(const Program& recorded) {
  Program program = logged("prune", neededPart(logged("record", recorded)));
  raiseLivePoison(program);
  // Batching builds with functions that attach gradient rules.
  program = logged("batch", stripAutograd(batchMaps(program)));
  program = logged("narrow", narrowTransforms(shareLstmSteps(program)));
  const Exprs batched = program.outputs;
  if (const Program split = splitComplex(program); split.outputs != batched) {
    program = logged("split", neededPart(split));
  }
  program = logged("simplify", simplify(logged("summarise", storeSummaries(program))));
  const Program shared = shareAdjointProducts(program);
  if (shared.outputs != program.outputs) program = logged("contract", simplify(shared));
  program = logged("factors", deferFactors(program));
  for (size_t i = 0; i < batched.size(); ++i) {
    if (isComplex(batched[i].dtype())) program.outputs[i] = fromPairs(program.outputs[i]);
  }
  return program;
}

}  // namespace oge
