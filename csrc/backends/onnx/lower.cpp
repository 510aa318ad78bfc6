#include "backends/onnx/lower.h"

#include "backends/onnx/capabilities.h"
#include "backends/onnx/caveats.h"
#include "backends/onnx/checkpointed_calls.h"
#include "backends/onnx/draws.h"
#include "backends/onnx/emit.h"
#include "backends/onnx/failures.h"
#include "backends/onnx/forms.h"
#include "backends/onnx/legalise.h"
#include "backends/onnx/narrow_weights.h"
#include "backends/onnx/products.h"
#include "backends/onnx/recompute.h"
#include "backends/onnx/shared_axes.h"
#include "backends/onnx/short_axes.h"
#include "backends/onnx/small_tensors.h"
#include "backends/onnx/tiles.h"
#include "backends/onnx/workarounds.h"
#include "passes/algorithms/body.h"
#include "passes/hoist.h"
#include "passes/pass.h"
#include "passes/simplify/simplify.h"
#include "primitives/complex.h"
#include "primitives/control_nodes.h"

namespace oge {
namespace {

constexpr int64_t kOldestOpset = 9;
/// Recomputing costs time, and may free memory only where there is no peak.
constexpr double kMostPeakAfterRecomputing = 0.9;

Program inLegalForms(Program program, const Target& target, const EvaluateStored& evaluate) {
  for (Expr& x : program.outputs) x = isComplex(x.dtype()) ? asPairs(x) : x;
  Builder::current().forgetAllBut(program.outputs);
  const auto chooseForms = [&](const Program& p) {
    const Program chosen = checkSharedAxes(separateDraws(sharpenSigmoids(p), target));
    return supports(target, can::failInGather) ? chosen : showFailures(chosen);
  };
  const auto hoist = [&](Program p) {
    p = pruneControl(p);
    return hoistInvariants(avoids(target, fault::unroundedHalf) ? roundBeforeComparing(p) : p);
  };
  std::vector<Pass> passes = {
      {"choose forms", chooseForms},
      {"legalise", [&](const Program& p) { return legalise(p, target); }},
      {"simplify", [&](const Program& p) { return legalise(simplify(p, true), target); }},
      {"exact products",
       [&](const Program& p) {
         return supports(target, can::multiplyExactly) ? p : splitExactProducts(p);
       }},
      {"hoist", hoist},
  };
  if (supports(target, can::tuneForCpu)) {
    passes.insert(passes.begin(), {"small tensors", inEveryBlock<joinSmallTensors>, true});
    passes.insert(passes.begin(), {"short axes", inEveryBlock<putShortAxesFirst>, true});
  }
  // On a GPU, Where is fast, and If and Loop are slow.
  if (supports(target, can::branchForSpeed)) {
    passes.insert(passes.begin(), {"tiles", inEveryBlock<computeInTiles>, true});
    passes.push_back({"masks", multiplyByMasks});
  }
  if (evaluate && !hasGradients(program)) {
    passes.insert(passes.begin(), {"lstms", markLargeLstms, true});
    passes.push_back(
        {"rearrange", [&](const Program& p) { return storeWeightsAsUsed(p, evaluate); }, true});
  }
  if (supports(target, can::orderNodes)) {
    passes.push_back({"checkpointed calls", recomputeCheckpointedCalls, true});
    passes.push_back({"narrow weights", keepWeightsNarrow, true});
  }
  return runPasses(std::move(program), passes);
}

OnnxModel emitLeanest(const Program& legal, const Target& target) {
  Emitted plain = emitOnnx(legal, target);
  plain.model.passes = legal.changedBy;
  const Program lean = recomputeCheapValues(legal);
  if (lean.outputs == legal.outputs) return std::move(plain.model);
  Emitted recomputing = emitOnnx(logged("recompute", lean), target);
  recomputing.model.passes = legal.changedBy;
  recomputing.model.passes.emplace_back("recompute");
  const bool pays = recomputing.peakBytes < kMostPeakAfterRecomputing * plain.peakBytes;
  return std::move(pays ? recomputing.model : plain.model);
}

}  // namespace

OnnxModel lowerToOnnx(const Program& optimised, const Target& target,
                      const EvaluateStored& evaluate) {
  if (target.opset < kOldestOpset) {
    refuse("opset " + std::to_string(target.opset) + " is too old",
           "Pass opset_version=" + std::to_string(kOldestOpset) + " or later.");
  }
  OnnxModel model = emitLeanest(inLegalForms(optimised, target, evaluate), target);
  model.warnings = caveatsOf(optimised, model, target);
  return model;
}

}  // namespace oge
