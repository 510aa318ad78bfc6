// An OnnxModel as a protobuf.
#pragma once

#include <onnx/onnx_pb.h>

#include <functional>

#include "ir/onnx_model.h"

namespace oge {

/// Gives a tensor its elements, or says where they are.
using StoreTensor = std::function<void(const OnnxTensor&, onnx::TensorProto&)>;

void storeInline(const OnnxTensor& tensor, onnx::TensorProto& proto);
size_t byteCount(const OnnxTensor& tensor);

/// `store` gets the initializers of the main graph. Other tensors are small, and are held inline.
onnx::ModelProto toProto(const OnnxModel& model, const StoreTensor& store);

}  // namespace oge
