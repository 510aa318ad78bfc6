#include "backends/onnx/lower.h"

#include "backends/onnx/draws.h"
#include "backends/onnx/emit.h"
#include "backends/onnx/forms.h"
#include "backends/onnx/legalise.h"
#include "backends/onnx/recompute.h"
#include "backends/onnx/shared_axes.h"
#include "passes/simplify/simplify.h"
#include "primitives/complex.h"

namespace oge {
namespace {

constexpr int64_t kOldestOpset = 9;
/// Recomputing costs time, and may free memory only where there is no peak.
constexpr double kMostPeakAfterRecomputing = 0.9;

}  // namespace

OnnxModel lowerToOnnx(const Program& optimised, const Target& target) {
  if (target.opset < kOldestOpset) {
    refuse("opset " + std::to_string(target.opset) + " is too old",
           "Pass opset_version=" + std::to_string(kOldestOpset) + " or later.");
  }
  Program program = optimised;
  for (Expr& x : program.outputs) x = isComplex(x.dtype()) ? asPairs(x) : x;
  program = logged("choose forms", checkSharedAxes(separateDraws(sharpenSigmoids(program))));
  program = logged("legalise", legalise(program, target));
  program = logged("simplify", legalise(simplify(program, true), target));
  program = roundBeforeComparing(program);
  // Where is fast on the GPUs that portable files are for, and If is slow there.
  program = logged("masks", target.portable ? program : multiplyByMasks(program));
  Emitted plain = emitOnnx(program, target);
  const Program lean = recomputeCheapValues(program);
  if (lean.outputs == program.outputs) return std::move(plain.model);
  Emitted recomputing = emitOnnx(logged("recompute", lean), target);
  const bool pays = recomputing.peakBytes < kMostPeakAfterRecomputing * plain.peakBytes;
  return std::move(pays ? recomputing.model : plain.model);
}

}  // namespace oge
