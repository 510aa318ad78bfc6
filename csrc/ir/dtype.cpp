#include "ir/dtype.h"

#include <algorithm>
#include <array>
#include <limits>

namespace oge {
namespace {

struct Facts {
  const char* name;
  size_t bytes;
  int64_t code;
  double epsilon;
  double tiny;
  double largest;
};

template <class T>
constexpr Facts factsFor(const char* name, int64_t code, size_t parts = 1) {
  using Limits = std::numeric_limits<T>;
  return {name,
          parts * sizeof(T),
          code,
          static_cast<double>(Limits::epsilon()),
          static_cast<double>(Limits::min()),
          static_cast<double>(Limits::max())};
}

// In the order of DType.
constexpr std::array<Facts, 12> kFacts = {
    factsFor<bool>("bool", 11),
    factsFor<uint8_t>("uint8", 0),
    factsFor<int8_t>("int8", 1),
    factsFor<int16_t>("int16", 2),
    factsFor<int32_t>("int32", 3),
    factsFor<int64_t>("int64", 4),
    Facts{"float16", 2, 5, 0x1p-10, 0x1p-14, 0x1.ffcp15},
    Facts{"bfloat16", 2, 15, 0x1p-7, 0x1p-126, 0x1.fep127},
    factsFor<float>("float32", 6),
    factsFor<double>("float64", 7),
    factsFor<float>("complex64", 9, 2),
    factsFor<double>("complex128", 10, 2),
};

const Facts& facts(DType dtype) { return kFacts.at(static_cast<size_t>(dtype)); }

}  // namespace

size_t byteSize(DType dtype) { return facts(dtype).bytes; }
const char* nameOf(DType dtype) { return facts(dtype).name; }
double epsilonOf(DType dtype) { return facts(dtype).epsilon; }
double tinyOf(DType dtype) { return facts(dtype).tiny; }
double largestOf(DType dtype) { return facts(dtype).largest; }
int64_t scalarTypeCode(DType dtype) { return facts(dtype).code; }

DType partOf(DType dtype) {
  if (!isComplex(dtype)) return dtype;
  return dtype == DType::ComplexFloat ? DType::Float : DType::Double;
}

DType promote(DType a, DType b) {
  if (isComplex(a) || isComplex(b)) return complexOf(promote(partOf(a), partOf(b)));
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  if (low == DType::UInt8 && high == DType::Int8) return DType::Int16;
  if (low == DType::Half && high == DType::BFloat16) return DType::Float;
  return high;
}

std::optional<DType> fromScalarTypeCode(int64_t code) {
  for (size_t i = 0; i < kFacts.size(); ++i) {
    if (kFacts.at(i).code == code) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace oge
