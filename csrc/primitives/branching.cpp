#include "primitives/branching.h"

#include "primitives/rules.h"

namespace oge {

const Primitive prim::only_for_speed = {
    .name = "only_for_speed",
    .elementwise = true,
    .infer = inferSame,
    .fold = [](const Node& n) { return n[0].integer() ? Exprs{n[0]} : Exprs{}; },
    .expand = [](const Node& n) { return Exprs{n[0]}; },
};

Expr onlyForSpeed(Expr condition) { return emit(prim::only_for_speed, {condition}); }

}  // namespace oge
