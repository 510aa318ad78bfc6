#include "backends/aten/tensors.h"

#include <ATen/ATen.h>

#include "ir/leaves.h"
#include "primitives/all.h"

namespace oge {

DType toDType(at::ScalarType type) {
  if (const auto dtype = fromScalarTypeCode(static_cast<int64_t>(type))) return *dtype;
  refuse(std::string("the dtype ") + c10::toString(type) + " is not supported",
         "Convert it to float32 or complex64.");
}

at::ScalarType toScalarType(DType dtype) {
  return static_cast<at::ScalarType>(scalarTypeCode(dtype));
}

std::shared_ptr<Bytes> toBytes(const at::Tensor& tensor, bool copy) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta()) {
    refuse("it uses a sparse, nested or meta tensor", "Use dense tensors that hold data.");
  }
  auto host = std::make_shared<at::Tensor>(tensor.detach()
                                               .resolve_conj()
                                               .resolve_neg()
                                               .to(at::kCPU, tensor.scalar_type(), false, copy)
                                               .contiguous());
  auto bytes = std::make_shared<Bytes>();
  bytes->data = host->const_data_ptr();
  bytes->size = host->nbytes();
  bytes->owner = std::move(host);
  return bytes;
}

void followMemory(Bytes& bytes) {
  const auto& host = *static_cast<const at::Tensor*>(bytes.owner.get());
  if (host.storage().nbytes() < host.storage_offset() * host.element_size() + bytes.size) {
    refuse("it frees the memory of one of its weights", "Keep the weights during the export.");
  }
  bytes.data = host.const_data_ptr();
}

Expr toNumber(c10::complex<double> number) { return complex(number.real(), number.imag()); }

Expr toConstant(const at::Tensor& tensor) {
  const DType dtype = toDType(tensor.scalar_type());
  // An expanded tensor is stored without its repeats, of which there may be too many for memory.
  for (int64_t axis = 0;
       tensor.layout() == at::kStrided && !tensor.is_nested() && axis < tensor.dim(); ++axis) {
    if (tensor.stride(axis) != 0 || tensor.size(axis) < 2) continue;
    return expand(toConstant(tensor.narrow(axis, 0, 1)), toShape(tensor.sizes().vec()));
  }
  if (tensor.dim() != 0)
    return shownBy(constant(dtype, tensor.sizes().vec(), toBytes(tensor, true)));
  if (isComplex(dtype)) return cast(toNumber(tensor.item<c10::complex<double>>()), dtype);
  return isFloating(dtype) ? scalar(tensor.item<double>(), dtype)
                           : integerScalar(tensor.item<int64_t>(), dtype);
}

at::Tensor toTensor(const std::shared_ptr<const Bytes>& bytes, DType dtype, const Ints& sizes) {
  const auto options = at::TensorOptions(toScalarType(dtype));
  if (bytes->size == 0) return at::empty(sizes, options);
  return at::from_blob(
      const_cast<void*>(bytes->data), sizes, [bytes](void* /*data*/) {}, options);
}

}  // namespace oge
