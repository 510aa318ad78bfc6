// Rows of a table, looked up by index. A sparse gradient is exported as the dense one it stands
// for.
#include <limits>

#include "ops/families.h"
#include "ops/positions.h"
#include "ops/spatial.h"

namespace oge {
namespace {

enum BagMode : uint8_t { kSum, kMean, kMax };

Expr rowsOf(Expr table, Expr indices) { return within(indices, table.size(0), Negative::Fails); }

/// The row `padding`, unless that is negative, gets no gradient. With `byFrequency`, each row gets
/// the mean of its gradients rather than their sum.
Expr lookUp(Expr table, Expr indices, int64_t padding, bool byFrequency) {
  const Expr rows = gather(table, 0, indices);
  if (padding < 0 && !byFrequency) return rows;
  return withGradient(rows, {table, indices}, [=](const Exprs& in, Expr, Expr g) -> Exprs {
    const Expr size = in[0].size(0);
    if (padding >= 0) g = masked(g, unsqueeze(ne(in[1], padding), -1));
    if (byFrequency) {
      const Expr counts = scatterAdd(full(in[1].shape(), 1, g.dtype()), 0, in[1], size);
      g = g / unsqueeze(gather(counts, 0, in[1]), -1);
    }
    return {scatterAdd(g, 0, in[1], size), {}};
  });
}

/// Scales the rows that are looked up down to a norm of max_norm.
Expr renormalise(const Call& c) {
  const Expr indices = flatten(c.at(1));
  const Expr rows = gather(c.at(0), 0, indices);
  const double p = c.number("norm_type");
  const Expr norm = p == std::numeric_limits<double>::infinity()
                        ? amax(abs(rows), {1}, true)
                        : pow(sum(pow(abs(rows), p), {1}, true), 1 / p);
  const Expr scale = where(norm > c["max_norm"], c["max_norm"] / (norm + 1e-7), 1);
  return scatter(c.at(0), 0, indices, rows * scale);
}

/// For each bag and feature, the first largest of the rows; zero for an empty bag.
Expr largestInBags(Expr rows, Expr bagOfRow, Expr bags) {
  const Expr count = rows.size(0);
  const Shape shape{bags, rows.size(1)};
  const Expr owner = expand(unsqueeze(bagOfRow, 1), rows.shape());
  const Expr lowest = full(shape, -std::numeric_limits<double>::infinity(), rows.dtype());
  const Expr largest = scatterElements(lowest, 0, owner, stopGradient(rows), Combine::Max);
  const Expr candidates =
      where(rows < gather(largest, 0, bagOfRow), count, unsqueeze(iota(count), 1));
  const Expr first =
      scatterElements(full(shape, count, DType::Int64), 0, owner, candidates, Combine::Min);
  return gatherElements(pad(rows, 0, 0, 1), 0, first);
}

Exprs embeddingBag(const Call& c) {
  const Expr indices = rowsOf(c["weight"], flatten(c["indices"]));
  const Expr count = indices.size(0);
  const Expr offsets =
      within(c["offsets"], count + 1, Negative::Fails, "an offset is out of range");
  const Expr bags = offsets.size(0) - (c.flag("include_last_offset") ? 1 : 0);
  const int64_t mode = c.integer("mode");
  if (c.flag("scale_grad_by_freq")) {
    refuse("PyTorch's kernels disagree on what scale_grad_by_freq means for a bag",
           "Pass scale_grad_by_freq=False, or reduce the result of torch.nn.Embedding.");
  }

  // Rows that belong to no bag go to an extra one, which is dropped.
  const Expr starts = scatterAdd(fullLike(offsets, 1), 0, offsets, count + 1);
  Expr bagOfRow = slice(cumsum(starts, 0), 0, 0, count) - 1;
  if (c.has("padding_idx")) {
    const Expr padding = c["padding_idx"];
    const bool wraps = c.name == "aten::embedding_bag" && c.integer("padding_idx") < 0;
    bagOfRow = where(eq(indices, wraps ? padding + c["weight"].size(0) : padding), bags, bagOfRow);
  }

  Expr rows = inWorkingPrecision(gather(c["weight"], 0, indices));
  if (c.has("per_sample_weights")) rows = rows * unsqueeze(flatten(c["per_sample_weights"]), 1);
  Expr result = mode == kMax ? largestInBags(rows, bagOfRow, bags + 1)
                             : scatterAdd(rows, 0, bagOfRow, bags + 1);
  if (mode == kMean) {
    const Expr sizes = scatterAdd(full({count}, 1, rows.dtype()), 0, bagOfRow, bags + 1);
    result = result / unsqueeze(maximum(sizes, 1), 1);
  }
  // The other results are the kernel's notes for its own backward pass, which differ by device.
  return {cast(slice(result, 0, 0, bags), c["weight"].dtype()), {}, {}, {}};
}

}  // namespace

void addEmbedding(OpTable& ops) {
  ops.add("embedding", [](const Call& c) {
    return lookUp(c["weight"], rowsOf(c["weight"], c["indices"]), c.integer("padding_idx"),
                  c.flag("scale_grad_by_freq"));
  });
  ops.add("embedding_renorm", renormalise);
  ops.add({"embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"}, embeddingBag);
}

}  // namespace oge
