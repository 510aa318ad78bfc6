// What each kind of file may use. A lowering asks this table, and never for the kind of file:
//
//     if (supports(target, can::round)) return {};  // Otherwise it builds round from floor.
#pragma once

#include "backends/onnx/target.h"

namespace oge {

struct Capability {
  /// The first opset that has it.
  int64_t opset = 0;
  /// The kinds of file that must do without it.
  int lackedBy = 0;
};

inline bool supports(const Target& target, Capability what) {
  return target.opset >= what.opset && (filesOf(target) & what.lackedBy) == 0;
}

namespace can {

inline constexpr int kAllButDefault = kPortableFiles | kGpuFiles;

// How the runtime behaves.

/// An If, a Loop or a NonZero that only saves time. Each makes a GPU wait, and rules out CUDA
/// graphs, so other files have them only where the model branches or the algorithm iterates.
inline constexpr Capability branchForSpeed{0, kAllButDefault};
/// Forms that are tuned to the kernels of ONNX Runtime's CPU provider.
inline constexpr Capability tuneForCpu{0, kAllButDefault};
/// A Gather out of range fails. OpenVINO and the CUDA provider read 0 instead.
inline constexpr Capability failInGather{0, kAllButDefault};
/// A float32 MatMul keeps all digits. The CUDA provider rounds to TensorFloat-32.
inline constexpr Capability multiplyExactly{0, kGpuFiles};
/// Every device that the file may run on has float64.
inline constexpr Capability relyOnFloat64{0, kPortableFiles};
/// after(). OpenVINO and TensorRT plan their memory alone, and need the fixed sizes that it hides.
inline constexpr Capability orderNodes{10, kPortableFiles};
/// Any standard operator. Other files keep to the list in portable.cpp.
inline constexpr Capability useAnyOperator{0, kPortableFiles};

// Operators that ONNX added late, or that some runtimes lack.

inline constexpr Capability dynamicSlice{10};
inline constexpr Capability dilatedPool{10};
inline constexpr Capability integerMod{10, kPortableFiles};
inline constexpr Capability cumSum{11};
inline constexpr Capability dynamicPad{11};
inline constexpr Capability float64Gemm{11, kAllButDefault};
inline constexpr Capability floatEqual{11};
inline constexpr Capability gatherElements{11};
inline constexpr Capability integerTopK{11};
inline constexpr Capability range{11};
inline constexpr Capability round{11, kPortableFiles};
inline constexpr Capability scan{11, kAllButDefault};
/// Subgraphs as we write them: with values whose sizes change, or with no carried value.
inline constexpr Capability anySubgraph{11};
inline constexpr Capability integerMax{12};
inline constexpr Capability lessOrEqual{12};
inline constexpr Capability softmaxAlongAnyAxis{13};
inline constexpr Capability resizeToSizes{13};
inline constexpr Capability scatterSum{16};
inline constexpr Capability layerNormalization{17, kPortableFiles};
inline constexpr Capability scatterExtreme{18};
inline constexpr Capability bitwise{18, kPortableFiles};
inline constexpr Capability constantOfShape{0, kPortableFiles};
inline constexpr Capability convTranspose3d{0, kPortableFiles};
inline constexpr Capability isNan{0, kPortableFiles};
inline constexpr Capability logSoftmax{0, kPortableFiles};
inline constexpr Capability sequenceLengths{0, kPortableFiles};
inline constexpr Capability atan{0, kGpuFiles};
inline constexpr Capability integerArgMax{0, kGpuFiles};
inline constexpr Capability unevenConvTranspose{0, kGpuFiles};

}  // namespace can
}  // namespace oge
