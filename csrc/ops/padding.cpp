// torch.nn.functional.pad. Amounts come in pairs, from the last axis on; negative ones crop.
#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

using AxisPadding = std::function<Expr(Expr x, int64_t axis, Expr before, Expr after)>;

Expr padAxes(Expr x, const Exprs& amounts, const AxisPadding& padAxis) {
  for (int64_t pair = 0; 2 * pair < std::ssize(amounts); ++pair) {
    const int64_t axis = x.rank() - 1 - pair;
    const Expr before = asSize(amounts[2 * pair]), after = asSize(amounts.at(2 * pair + 1));
    if (before == 0 && after == 0) continue;
    // The reshape only restates the size, where the signs of the amounts are not known.
    const Shape shape = withSize(x.shape(), axis, x.size(axis) + before + after);
    x = reshape(padAxis(x, axis, before, after), shape);
  }
  return x;
}

Expr cropped(Expr x, int64_t axis, Expr before, Expr after) {
  const Expr start = largerSize(-before, 0);
  return slice(x, axis, start, x.size(axis) - start - largerSize(-after, 0));
}

Expr padConstant(Expr x, const Exprs& amounts, Expr value) {
  return padAxes(x, amounts, [&](Expr y, int64_t axis, Expr before, Expr after) {
    return pad(cropped(y, axis, before, after), axis, largerSize(before, 0), largerSize(after, 0),
               cast(value ? value : 0, y.dtype()));
  });
}

/// Puts margins around x, and then crops: a margin may copy elements that the other side drops.
Expr framed(Expr x, int64_t axis, Expr before, Expr after, Expr head, Expr tail) {
  return cropped(concat({head, x, tail}, axis), axis, before, after);
}

Expr reflect(Expr x, int64_t axis, Expr before, Expr after) {
  const Expr first = largerSize(before, 0), last = largerSize(after, 0);
  return framed(x, axis, before, after, flip(slice(x, axis, 1, first), axis),
                flip(slice(x, axis, x.size(axis) - 1 - last, last), axis));
}

Expr replicate(Expr x, int64_t axis, Expr before, Expr after) {
  const auto margin = [&](Expr edge, Expr amount) {
    return expand(slice(x, axis, edge, 1), withSize(x.shape(), axis, largerSize(amount, 0)));
  };
  return framed(x, axis, before, after, margin(0, before), margin(x.size(axis) - 1, after));
}

Expr wrapAround(Expr x, int64_t axis, Expr before, Expr after) {
  x = cropped(x, axis, before, after);
  const Expr first = largerSize(before, 0), last = largerSize(after, 0);
  return concat({slice(x, axis, x.size(axis) - first, first), x, slice(x, axis, 0, last)}, axis);
}

}  // namespace

void addPadding(OpTable& ops) {
  ops.add("pad", [](const Call& c) {
    const std::string mode = c.text("mode");
    if (mode == "constant") return padConstant(c["self"], c.list("pad"), c["value"]);
    if (mode == "reflect") return padAxes(c["self"], c.list("pad"), reflect);
    if (mode == "replicate") return padAxes(c["self"], c.list("pad"), replicate);
    if (mode == "circular") return padAxes(c["self"], c.list("pad"), wrapAround);
    refuse("there is no padding mode '" + mode + "'");
  });
  ops.add("constant_pad_nd",
          [](const Call& c) { return padConstant(c["self"], c.list("pad"), c["value"]); });
  ops.add({"reflection_pad1d", "reflection_pad2d", "reflection_pad3d"},
          [](const Call& c) { return padAxes(c["self"], c.list("padding"), reflect); });
  ops.add({"replication_pad1d", "replication_pad2d", "replication_pad3d"},
          [](const Call& c) { return padAxes(c["self"], c.list("padding"), replicate); });
  ops.add("_pad_circular",
          [](const Call& c) { return padAxes(c["self"], c.list("pad"), wrapAround); });
}

}  // namespace oge
