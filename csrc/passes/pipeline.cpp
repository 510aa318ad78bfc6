#include "passes/pipeline.h"

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "onnx/emit.h"
#include "passes/batch.h"
#include "passes/contract.h"
#include "passes/forms.h"
#include "passes/legalise.h"
#include "passes/recompute.h"
#include "passes/simplify.h"
#include "primitives/autograd.h"
#include "primitives/control_nodes.h"

namespace oge {
namespace {

constexpr int64_t kOldestOpset = 9;
/// Recomputing costs time, and may free memory only where there is no peak.
constexpr double kMostPeakAfterRecomputing = 0.9;

Program logged(const char* pass, Program program) {
  const char* setting = std::getenv("ONNX_GRAD_EXT_LOG");  // NOLINT(concurrency-mt-unsafe)
  if (setting != nullptr && *setting != '\0' && std::string_view(setting) != "0") {
    std::cerr << "onnx_grad_ext: after " << pass << '\n' << toString(program) << '\n';
  }
  return program;
}

Program stripAutograd(const Program& program) {
  return Rewriter([](const Node& old, const Exprs& inputs) -> Exprs {
    const Primitive* op = old.op;
    if (op != &prim::tap && op != &prim::stop && op != &prim::custom && op != &prim::opaque)
      return {};
    return {inputs.begin(), inputs.begin() + static_cast<ptrdiff_t>(old.outputs.size())};
  })(program);
}

void raiseLivePoison(const Program& program) {
  for (const Node* node : reachableNodes(program.outputs)) {
    if (node->op == &prim::poison) raisePoison(*node);
  }
}

}  // namespace

Program optimise(const Program& recorded) {
  Program program = logged("strip", stripAutograd(logged("record", recorded)));
  program = logged("prune", pruneControl(program));
  raiseLivePoison(program);
  // Batching builds with functions that attach gradient rules.
  program = logged("batch", stripAutograd(batchMaps(program)));
  program = logged("simplify", simplify(program));
  const Program shared = shareAdjointProducts(program);
  return shared.outputs == program.outputs ? program : logged("contract", simplify(shared));
}

OnnxModel lowerToOnnx(const Program& optimised, const Target& target) {
  if (target.opset < kOldestOpset) {
    refuse("opset " + std::to_string(target.opset) + " is too old",
           "Pass opset_version=" + std::to_string(kOldestOpset) + " or later.");
  }
  Program program = logged("choose forms", sharpenSigmoids(multiplyByMasks(maskTiles(optimised))));
  program = logged("legalise", legalise(program, target));
  program = logged("simplify", legalise(simplify(program, true), target));
  Emitted plain = emitOnnx(program, target);
  const Program lean = recomputeCheapValues(program);
  if (lean.outputs == program.outputs) return std::move(plain.model);
  Emitted recomputing = emitOnnx(logged("recompute", lean), target);
  const bool pays = recomputing.peakBytes < kMostPeakAfterRecomputing * plain.peakBytes;
  return std::move(pays ? recomputing.model : plain.model);
}

}  // namespace oge
