// The primitives behind the vocabulary of primitives/all.h, for passes that look at nodes.
// Axes in attributes are non-negative, and indices are int64.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "ir/primitive.h"

namespace oge {

inline bool isOneOf(const Node& node, std::initializer_list<const Primitive*> ops) {
  return std::find(ops.begin(), ops.end(), node.op) != ops.end();
}

}  // namespace oge

namespace oge::prim {

// Element by element. The operands have one dtype.

/// (x), "dtype"
extern const Primitive cast;
/// (a, b). `divide` truncates integers; `remainder` is Python's, for integers; `fmod` is for
/// floats.
extern const Primitive add, subtract, multiply, divide, remainder, fmod, pow, maximum, minimum;
/// (a, b), with a bool result.
extern const Primitive equal, less, less_equal, logical_and, logical_or;
/// (x)
extern const Primitive negate, abs, sign, floor, round, logical_not, is_nan;
/// (x), floating.
extern const Primitive sqrt, exp, log, expm1, log1p, sin, cos, atan, tanh, erf, sigmoid, relu,
    softplus;
/// (condition, a, b)
extern const Primitive where;

// Movement. See also reshape, expand, permute and slice in primitives/movement.h.

/// (x), "axis"
extern const Primitive flip;
/// (parts...), "axis"
extern const Primitive concat;
/// (x, before, after, fill), "axis"
extern const Primitive pad;
/// (count)
extern const Primitive iota;

// Indexing.

/// (x, index), "axis"
extern const Primitive gather;
/// (updates, index, size), "axis": the index is a vector, as long as that axis of the updates.
extern const Primitive scatter_add;
/// (x, index), "axis"
extern const Primitive gather_elements;
/// (x, index, updates), "axis", "combine"
extern const Primitive scatter_elements;
/// (bool vector)
extern const Primitive nonzero;
/// (x, count), "axis", "largest"
extern const Primitive top_indices;

// Reductions. The reduced axes stay, with size 1.

/// (x), "axes": ascending, and not empty. With "rough", the runtime's own sum is good enough.
extern const Primitive sum, prod, amax, amin;
/// (x), "axis"
extern const Primitive argmax, argmin, softmax, log_softmax;
/// (x), "axis", "reverse"
extern const Primitive cumsum;
/// (a, b): both have rank 2 or more, and their batches broadcast.
extern const Primitive matmul;

// Effects.

/// (sizes...), "dtype"
extern const Primitive random_uniform, random_normal;
/// (x, holds) or (positions, holds, size), "message". The second also says with "wraps" whether a
/// position may count from the end.
extern const Primitive check;
/// (positions, iota(size)), "message": counted from the start. It fails if one is out of range.
extern const Primitive look_up;

}  // namespace oge::prim
