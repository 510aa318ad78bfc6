// Between libtorch's tensors and the graph's types and constants.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "ir/graph.h"

namespace oge {

/// Refuses the dtypes that the graph lacks, such as quantised ones.
DType toDType(at::ScalarType type);
at::ScalarType toScalarType(DType dtype);

/// The elements of a tensor on any device. Without `copy`, a contiguous CPU tensor is shared.
std::shared_ptr<Bytes> toBytes(const at::Tensor& tensor, bool copy);
/// Call this on shared bytes after code that may have resized the tensor, which moves its memory.
void followMemory(Bytes& bytes);
/// A constant with a copy of the tensor's present elements.
Expr toConstant(const at::Tensor& tensor);
/// A CPU tensor that shares the bytes. Do not write to it.
at::Tensor toTensor(const std::shared_ptr<const Bytes>& bytes, DType dtype, const Ints& sizes);

/// A weak constant.
Expr toNumber(c10::complex<double> number);

}  // namespace oge
