#pragma once

#include <cstdint>

namespace oge {

/// What the user has asked of the file. capabilities.h and workarounds.h say what follows from it.
struct Target {
  int64_t opset = 20;
  /// Keep to what TensorRT, OpenVINO and ONNX Runtime Web all have.
  bool portable = false;
  /// Prefer what ONNX Runtime's CUDA provider has kernels for.
  bool gpu = false;
};

/// The kinds of file, as bits. A file may be both portable and for a GPU.
enum Files : uint8_t { kDefaultFiles = 1, kPortableFiles = 2, kGpuFiles = 4, kAllFiles = 7 };

inline int filesOf(const Target& target) {
  const int asked = (target.portable ? kPortableFiles : 0) | (target.gpu ? kGpuFiles : 0);
  return asked != 0 ? asked : kDefaultFiles;
}

}  // namespace oge
