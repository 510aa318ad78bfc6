// From an optimised program to the model that a file holds, for Python and for C++ alike.
#pragma once

#include "ir/onnx_model.h"
#include "pipeline/first_run.h"

namespace oge {

enum class Weights : uint8_t {
  Stored,       ///< The file holds them.
  Replaceable,  ///< It holds them, and a caller may feed others of the same names and layouts.
  Fed,          ///< It holds none, and no first values of state either.
};

struct FileModel {
  OnnxModel model;
  /// The names that its metadata lists as state.
  std::vector<std::string> state;
};

FileModel toOnnx(const Program& optimised, const Target& target, Weights weights = Weights::Stored,
                 const Sharing* sharing = nullptr);

}  // namespace oge
