// grouped_mm, the product of a mixture of experts. `ends` says where each group ends along the
// jagged axis. PyTorch leaves what lies beyond the last end undefined, and here it is zero.
#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

std::vector<Range> groupsOf(Expr ends, Expr size) {
  ends = within(ends, size + 1, Negative::Fails, "an offset of grouped_mm is out of range");
  const Expr starts = slice(pad(ends, 0, 1, 0), 0, 0, ends.size(0));
  const Expr lengths =
      checked(ends - starts, all(ends >= starts, {0}), "the offsets of grouped_mm must not fall");
  std::vector<Range> groups;
  for (int64_t i = 0; i < fixedSize(ends.size(0), "the number of groups"); ++i) {
    groups.push_back({asSize(select(starts, 0, i)), asSize(select(lengths, 0, i))});
  }
  return groups;
}

Expr byInnerAxis(Expr a, Expr b, Expr ends);

/// [m, k] and [groups, k, n] give [m, n].
Expr byRows(Expr a, Expr b, Expr ends) {
  Exprs parts;
  for (const auto& [start, length] : groupsOf(ends, a.size(0))) {
    parts.push_back(matmul(slice(a, 0, start, length), select(b, 0, std::ssize(parts))));
  }
  const Expr rows = concat(parts, 0);
  const Expr product = reshape(pad(rows, 0, 0, a.size(0) - rows.size(0)), {a.size(0), b.size(2)});
  return withGradient(product, {a, b, ends}, [](const Exprs& in, Expr, Expr g) -> Exprs {
    return {byRows(g, transpose(in[1]), in[2]), byInnerAxis(transpose(in[0]), g, in[2]), {}};
  });
}

/// [groups, m, k] and [k, n] give [m, n].
Expr byColumns(Expr a, Expr b, Expr ends) {
  return transpose(byRows(transpose(b), transpose(a), ends));
}

/// [m, k] and [k, n] give [groups, m, n].
Expr byInnerAxis(Expr a, Expr b, Expr ends) {
  Exprs parts;
  for (const auto& [start, length] : groupsOf(ends, a.size(1))) {
    parts.push_back(matmul(slice(a, 1, start, length), slice(b, 0, start, length)));
  }
  return withGradient(stack(parts, 0), {a, b, ends}, [](const Exprs& in, Expr, Expr g) -> Exprs {
    return {byColumns(g, transpose(in[1]), in[2]), byRows(transpose(in[0]), g, in[2]), {}};
  });
}

/// The graph has a product for each group, so it needs their number. `each` has a row for each.
Expr endsOf(const Call& c, Expr each) {
  const Expr count = each.size(0), fixed = exampleOf(count) ? Expr(*exampleOf(count)) : count;
  return reshape(c.assuming(c["offs"], eq(count, fixed), "there are as many groups"), {fixed});
}

}  // namespace

void addGroupedProducts(OpTable& ops) {
  ops.add("_grouped_mm", [](const Call& c) {
    const Expr a = c["self"], b = c["mat2"];
    const Expr product = !c.has("offs")  ? matmul(a, b)
                         : b.rank() == 3 ? byRows(a, b, endsOf(c, b))
                         : a.rank() == 3 ? byColumns(a, b, endsOf(c, a))
                                         : byInnerAxis(a, b, endsOf(c, c["offs"]));
    return cast(product, c.dtype("out_dtype", a.dtype()));
  });
}

}  // namespace oge
