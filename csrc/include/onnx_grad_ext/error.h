#pragma once

#include <stdexcept>

namespace onnx_grad_ext {

/// The model cannot be exported. The message names the operator, the line and a way out.
class ExportError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace onnx_grad_ext
