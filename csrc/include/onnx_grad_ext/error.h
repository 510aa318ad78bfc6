#pragma once

#include <stdexcept>

#include "onnx_grad_ext/macros.h"

namespace onnx_grad_ext {

/// The model cannot be exported. The message names the operator, the line and a way out.
class ONNX_GRAD_EXT_TYPE ExportError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace onnx_grad_ext
