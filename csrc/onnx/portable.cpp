#include "onnx/portable.h"

namespace oge {

void requirePortable(const OnnxNode&) {}

}  // namespace oge
