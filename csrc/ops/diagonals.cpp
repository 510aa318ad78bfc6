// Diagonals and triangles.
#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

/// The order of axes that puts these two last.
Ints matrixLast(int64_t rank, int64_t rows, int64_t columns) {
  rows = wrapAxis(rows, rank);
  columns = wrapAxis(columns, rank);
  Ints order;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (axis != rows && axis != columns) order.push_back(axis);
  }
  order.insert(order.end(), {rows, columns});
  return order;
}

Expr unpermute(Expr x, const Ints& order) {
  Ints inverse(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) inverse[order[axis]] = axis;
  return permute(x, inverse);
}

/// Where a diagonal lies in the flattened last two axes.
Expr diagonalPositions(Expr matrices, Expr offset) {
  const Expr rows = matrices.size(-2), columns = matrices.size(-1);
  const Expr down = largerSize(-offset, 0), across = largerSize(offset, 0);
  const Expr length = largerSize(smallerSize(rows - down, columns - across), 0);
  return iota(length) * (columns + 1) + (down * columns + across);
}

Expr diagonal(Expr x, Expr offset, int64_t rows, int64_t columns) {
  const Expr matrices = permute(x, matrixLast(x.rank(), rows, columns));
  return gather(flatten(matrices, -2, -1), -1, diagonalPositions(matrices, asSize(offset)));
}

Expr diagonalMatrices(Expr x, Expr offset) {
  offset = asSize(offset);
  // Row i holds element i, or, below the main diagonal, the one that many rows earlier.
  const Expr rows = pad(x, -1, largerSize(-offset, 0), largerSize(offset, 0));
  const Expr size = rows.size(-1);
  return masked(unsqueeze(rows, -1), eq(diagonalNumbers(size, size), offset));
}

Expr fillDiagonal(const Call& c) {
  const Expr x = c["self"], columns = x.size(1);
  Expr stride = 0;
  for (int64_t axis = 0; axis < x.rank(); ++axis) stride = stride * x.size(axis) + 1;
  const Expr count = c.flag("wrap") && x.rank() == 2
                         ? divideSizes(numel(x.shape()) + columns, stride)
                         : smallerSize(x.size(0), columns);
  const Expr values = full({count}, c["fill_value"], x.dtype());
  return reshape(scatter(flatten(x), 0, iota(count) * stride, values), x.shape());
}

}  // namespace

void addDiagonals(OpTable& ops) {
  ops.add("tril", [](const Call& c) {
    const Expr x = c["self"];
    return masked(x, iota(x.size(-1)) <= unsqueeze(iota(x.size(-2)) + c["diagonal"], 1));
  });
  ops.add("triu", [](const Call& c) {
    const Expr x = c["self"];
    return masked(x, iota(x.size(-1)) >= unsqueeze(iota(x.size(-2)) + c["diagonal"], 1));
  });

  ops.add({"diagonal", "linalg_diagonal"}, [](const Call& c) {
    return diagonal(c.at(0), c["offset"], c.integer("dim1"), c.integer("dim2"));
  });
  ops.add("diagonal_scatter", [](const Call& c) {
    const Expr x = c["self"];
    const Ints order = matrixLast(x.rank(), c.integer("dim1"), c.integer("dim2"));
    const Expr matrices = permute(x, order);
    const Expr written =
        scatter(flatten(matrices, -2, -1), -1, diagonalPositions(matrices, asSize(c["offset"])),
                cast(c["src"], x.dtype()));
    return unpermute(reshape(written, matrices.shape()), order);
  });
  ops.add("diag_embed", [](const Call& c) {
    const Expr matrices = diagonalMatrices(c["self"], c["offset"]);
    return unpermute(matrices, matrixLast(matrices.rank(), c.integer("dim1"), c.integer("dim2")));
  });
  ops.add("diag", [](const Call& c) {
    const Expr x = c["self"];
    return x.rank() == 1 ? diagonalMatrices(x, c["diagonal"]) : diagonal(x, c["diagonal"], 0, 1);
  });
  ops.add("diagflat",
          [](const Call& c) { return diagonalMatrices(flatten(c["self"]), c["offset"]); });
  ops.add("trace", [](const Call& c) {
    const Expr x = diagonal(c["self"], 0, 0, 1);
    return sum(isInexact(x.dtype()) ? x : cast(x, DType::Int64), {0});
  });
  ops.add("fill_diagonal", fillDiagonal);
}

}  // namespace oge
