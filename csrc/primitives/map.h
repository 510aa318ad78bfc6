// vmap. Between enter_map and exit_map the graph has the types of one sample, so operator rules and
// differentiation need not know about it. Value::levels says which maps a value differs over, and
// passes/batch gives it real axes for them.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (size): the identity of one map. Its value is the number of samples.
extern const Primitive map_level;
/// (x, level): one sample of x, whose first axis is mapped.
extern const Primitive enter_map;
/// (x, level), "sum": all samples of x, along a new first axis, or else added up.
extern const Primitive exit_map;
}  // namespace prim

Expr mapLevel(Expr size);
Expr sampleCount(Expr level);
Expr enterMap(Expr x, Expr level);
Expr exitMap(Expr x, Expr level);
Expr sumOverMap(Expr x, Expr level);
/// Whether x can differ from one sample of this level to the next.
bool variesOver(Expr x, Expr level);

/// While it lives, each sample of the level gets random numbers of its own.
class SeparateDraws {
 public:
  explicit SeparateDraws(Expr level);
  ~SeparateDraws();
  SeparateDraws(const SeparateDraws&) = delete;
  SeparateDraws& operator=(const SeparateDraws&) = delete;

  /// Random numbers of this shape for the present sample. `draw` gives them for any shape.
  static Expr forSample(const Shape& shape, const std::function<Expr(const Shape&)>& draw);

 private:
  Expr level_;
};

}  // namespace oge
