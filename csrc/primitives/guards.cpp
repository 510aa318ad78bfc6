#include "primitives/guards.h"

#include <cstring>

#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// Infinities and NaNs are the numbers whose exponent has all of its bits set.
template <class Word>
bool noneHasAllOf(const Bytes& bytes, Word exponent) {
  const auto* data = static_cast<const char*>(bytes.data);
  for (size_t offset = 0; offset < bytes.size; offset += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, data + offset, sizeof(Word));
    if ((word & exponent) == exponent) return false;
  }
  return true;
}

}  // namespace

Expr allFinite(Expr x) {
  const Expr total = roughSum(cast(x, promote(x.dtype(), DType::Float)), allAxes(x));
  return abs(total) < largestOf(total.dtype());
}

bool isStoredAndFinite(Expr x) {
  while (isOneOf(x.node(), {&prim::reshape, &prim::permute, &prim::expand, &prim::slice})) {
    x = x.node()[0];
  }
  if (!x.is(prim::constant) && !x.is(prim::weight)) return false;
  const auto bytes = bytesOf(x.node());
  switch (x.dtype()) {
    case DType::Half:
      return noneHasAllOf<uint16_t>(*bytes, 0x7c00U);
    case DType::BFloat16:
      return noneHasAllOf<uint16_t>(*bytes, 0x7f80U);
    case DType::Float:
      return noneHasAllOf<uint32_t>(*bytes, 0x7f800000U);
    case DType::Double:
      return noneHasAllOf<uint64_t>(*bytes, uint64_t{0x7ff} << 52U);
    default:
      return true;
  }
}

}  // namespace oge
