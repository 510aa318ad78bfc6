// The bits of integers, in two's complement. Operands broadcast and promote; bools are one bit.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (a, b), "kind": a BitOperation.
extern const Primitive bitwise;
}  // namespace prim

enum class BitOperation : uint8_t { And, Or, Xor };

Expr bitwise(BitOperation kind, Expr a, Expr b);

}  // namespace oge
