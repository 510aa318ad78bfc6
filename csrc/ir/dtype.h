#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace oge {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Half,
  BFloat16,
  Float,
  Double,
  ComplexFloat,
  ComplexDouble
};

inline bool isComplex(DType dtype) { return dtype >= DType::ComplexFloat; }
/// Floating or complex: the dtypes that have gradients.
inline bool isInexact(DType dtype) { return dtype >= DType::Half; }
inline bool isFloating(DType dtype) { return isInexact(dtype) && !isComplex(dtype); }
inline bool isInteger(DType dtype) { return dtype != DType::Bool && !isInexact(dtype); }
inline bool isReducedFloat(DType dtype) { return dtype == DType::Half || dtype == DType::BFloat16; }

/// The dtype of a complex number's parts. A real dtype stays.
DType partOf(DType dtype);
/// The smallest complex dtype that holds this one.
inline DType complexOf(DType dtype) {
  return partOf(dtype) == DType::Double ? DType::ComplexDouble : DType::ComplexFloat;
}

size_t byteSize(DType dtype);
/// PyTorch's name, such as "float32".
const char* nameOf(DType dtype);
/// torch.promote_types.
DType promote(DType a, DType b);

/// The eps, tiny and max of torch.finfo.
double epsilonOf(DType dtype);
double tinyOf(DType dtype);
double largestOf(DType dtype);

/// Conversions from and to the number of a c10::ScalarType. Quantised types have none.
std::optional<DType> fromScalarTypeCode(int64_t code);
int64_t scalarTypeCode(DType dtype);

}  // namespace oge
