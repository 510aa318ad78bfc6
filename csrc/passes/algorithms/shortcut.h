// Reordering a chain of products is exact only for finite numbers. For sqrt(relu(x)) at x < 0,
// reverse mode masks an infinity and gives 0, while forward mode masks first, and gives 0 * inf.
// So the file tests the fast result, which costs one sum, and falls back on the user's order:
//
//     y = fast()
//     y = If(y is finite) { y } else { plain() }
//
// A portable file has only the user's order, since OpenVINO's If is not reliable. So has a file for
// a GPU, where an If rules out CUDA graphs.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (fast, plain): equal wherever both are finite.
extern const Primitive shortcut;
}  // namespace prim

Expr shortcut(Expr fast, Expr plain);

/// Turns each shortcut of a batched program into a branch, which holds what only `plain` needs.
Program guardShortcuts(const Program& program);

}  // namespace oge
