#include "ir/onnx_model.h"

#include <array>

namespace oge {

int64_t onnxTypeCode(DType dtype) {
  constexpr std::array<int64_t, 10> kInOrderOfDType{9, 2, 3, 5, 6, 7, 10, 16, 1, 11};
  return kInOrderOfDType.at(static_cast<size_t>(dtype));
}

}  // namespace oge
