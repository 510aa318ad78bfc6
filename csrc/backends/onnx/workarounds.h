// The faults of runtimes and optimisers that files are written around. The code for each stands
// behind `avoids(target, fault::name)`, and can be deleted once that software is out of use.
#pragma once

#include "backends/onnx/target.h"

namespace oge {

struct Fault {
  /// The software, and the last version in which the fault was seen.
  const char* seenIn = nullptr;
  /// The kinds of file that avoid it. That is all of them, unless avoiding it costs time.
  int avoidedBy = kAllFiles;
};

inline bool avoids(const Target& target, Fault what) {
  return (filesOf(target) & what.avoidedBy) != 0;
}

namespace fault {

inline constexpr const char* kOnnxRuntime = "ONNX Runtime 1.32";
inline constexpr const char* kOpenVino = "OpenVINO 2026.5";

/// It turns (1 / x) * y into y / x. It does so for integers too, and it loses y if it then removes
/// the node that makes it.
inline constexpr Fault fusedReciprocal{kOnnxRuntime};
/// An integer divisor of 0 fails even where there is nothing to divide. The lowest int32 or int64
/// divided by -1 ends the process.
inline constexpr Fault trappingDivision{kOnnxRuntime};
/// A factor that it fuses into a float64 MatMul is rounded to float32.
inline constexpr Fault roundedProductFactor{kOnnxRuntime};
/// It ends the process, while it loads the file, at a Transpose of the batch axis that reaches a
/// MatMul through a Cast. It adds such a Cast to float16 by itself.
inline constexpr Fault castOfTransposedBatch{kOnnxRuntime};
/// A recurrent operator ends the process on an empty batch.
inline constexpr Fault emptyRecurrentBatch{kOnnxRuntime};
/// The random numbers of neighbouring nodes are correlated.
inline constexpr Fault correlatedDraws{kOnnxRuntime};
/// It keeps float32 between float16 operators, but rounds a value that it only moves.
inline constexpr Fault unroundedHalf{kOnnxRuntime};
/// It fails to load an If with a constant condition that holds another, whose output it reads.
inline constexpr Fault nestedFixedBranches{kOnnxRuntime};
/// It fuses a Reshape to a computed shape with a following one to a fixed shape, and then fails to
/// load the file.
inline constexpr Fault fusedComputedReshape{"ONNX Runtime 1.30"};
/// It fuses an Add and a LayerNormalization into a kernel that leaves the last output unwritten.
inline constexpr Fault fusedLayerNormalization{"ONNX Runtime 1.29"};
/// It fuses a Transpose into a product that it has no float64 kernel for.
inline constexpr Fault fusedFloat64Transpose{"ONNX Runtime 1.23"};
/// From opset 19 on, an AveragePool miscounts its padding unless that is the same on all sides. It
/// also fuses a Pad into one.
inline constexpr Fault unevenlyPaddedAverage{"ONNX Runtime 1.24"};
/// It reads 6, 9, 15, ... channels of a Conv three at a time, and gets that wrong.
inline constexpr Fault channelsInThrees{"ONNX Runtime's WebGPU provider 0.4", kPortableFiles};

/// ONNXProgram.optimize() takes a term up to 1e-8 for 0, and a factor within 1e-5 of 1 for 1.
inline constexpr Fault droppedConstant{"onnxscript 0.7"};
/// It divides numbers that come from sizes as if they were integers.
inline constexpr Fault integerRatioOfSizes{"onnxslim 0.1"};

/// It caches a weight by its address and shape, and so takes a square one and its transpose for
/// the same.
inline constexpr Fault cachedSquareWeight{kOpenVino};
/// It pads with zeros if the fill is not a constant.
inline constexpr Fault ignoredPadValue{kOpenVino};
/// It loads no Scan that reads anything but constants from outside.
inline constexpr Fault scanWithCaptures{kOpenVino};
/// It may give the memory of an If's output to a later tensor, and enlarge it before that output
/// has been read.
inline constexpr Fault reusedBranchOutput{kOpenVino};
/// After no step at all, a Loop gives garbage for a carried value that its body does not read.
inline constexpr Fault staleCarriedValue{kOpenVino};
/// After no step at all, a Loop gives the rows of an earlier run for a scanned value.
inline constexpr Fault staleScannedValue{kOpenVino, kPortableFiles};
/// It takes a draw of a fixed size for a constant where that is subtracted or divided by, and so
/// repeats one draw or mixes two.
inline constexpr Fault constantDraw{kOpenVino};

}  // namespace fault
}  // namespace oge
