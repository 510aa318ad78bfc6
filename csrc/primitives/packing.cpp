#include "primitives/packing.h"

#include "primitives/all.h"

namespace oge {
namespace {

Expr moveRows(Expr rows, Expr source, Expr target, int64_t fills, int64_t drops) {
  return emit(prim::move_rows, {rows, source, target}, {{"fills", fills}, {"drops", drops}});
}

Exprs foldMoveRows(const Node& node) {
  const Expr rows = node[0];
  if (rows.number() == 0.0)
    return {zeros(withSize(rows.shape(), 0, node[1].size(0)), rows.dtype())};
  // Rows that were all moved, and are now moved back.
  const bool undoes = rows.is(prim::move_rows) && rows.node().integer("drops") == 0 &&
                      rows.node()[2] == node[1] && rows.node()[1] == node[2];
  return undoes ? Exprs{rows.node()[0]} : Exprs{};
}

Exprs expandMoveRows(const Node& node) {
  const Expr rows = node[0];
  if (node.integer("fills") == 0) return {gather(rows, 0, node[1])};
  const Expr blank = zeros(withSize(rows.shape(), 0, 1), rows.dtype());
  return {gather(concat({rows, blank}, 0), 0, node[1])};
}

}  // namespace

namespace prim {

const Primitive conjugate{
    .name = "conjugate",
    .infer =
        [](const Node& node) {
          return Types{{DType::Int64, {node[1]}}};
        },
    .expand =
        [](const Node& node) { return Exprs{sum(unsqueeze(iota(node[1]), 1) < node[0], {1})}; }};

const Primitive move_rows{
    .name = "move_rows",
    .infer =
        [](const Node& node) {
          return Types{{node[0].dtype(), withSize(node[0].shape(), 0, node[1].size(0))}};
        },
    .fold = foldMoveRows,
    .gradient =
        [](const Node& node, size_t /*i*/, Expr g) {
          return moveRows(g, node[2], node[1], node.integer("drops"), node.integer("fills"));
        },
    .expand = expandMoveRows};

}  // namespace prim

Expr conjugate(Expr counts) {
  if (counts.is(prim::conjugate)) return counts.node()[0];
  return emit(prim::conjugate, {counts, select(counts, 0, 0).asWeak()});
}

Sequences::Sequences(Expr timing, Expr batch, Expr tokenCount)
    : timing_(timing), batch_(batch), tokenCount_(tokenCount) {}

Expr Sequences::lengths() const { return reshape(conjugate(timing_), {batch_}); }
Expr Sequences::live() const { return unsqueeze(iota(steps()), 1) < lengths(); }

Expr Sequences::tokenAt(bool reversed) const {
  const Expr starts = cumsum(timing_, 0) - timing_;
  const Expr step = unsqueeze(iota(steps()), 1);
  const Expr time = reversed ? maximum(lengths() - 1 - step, 0) : step;
  return flatten(where(live(), gather(starts, 0, time) + iota(batch_), tokenCount_));
}

Expr Sequences::placeOf(bool reversed) const {
  // All places without a token go to one spare element.
  const Expr tokens = tokenAt(reversed), count = tokens.size(0);
  const Expr unplaced = full({tokenCount_ + 1}, count, DType::Int64);
  return slice(scatterElements(unplaced, 0, tokens, iota(count), Combine::Replace), 0, 0,
               tokenCount_);
}

Expr Sequences::toSteps(Expr tokens, bool reversed) const {
  if (ragged()) tokens = moveRows(tokens, tokenAt(reversed), placeOf(reversed), 1, 0);
  const Expr grid = unflatten(tokens, 0, {steps(), batch_});
  return reversed && !ragged() ? flip(grid, 0) : grid;
}

Expr Sequences::toTokens(Expr steps, bool reversed) const {
  if (!ragged()) return flatten(reversed ? flip(steps, 0) : steps, 0, 1);
  return moveRows(flatten(steps, 0, 1), placeOf(reversed), tokenAt(reversed), 0, 1);
}

Expr Sequences::atEnd(Expr steps) const {
  if (!ragged()) return select(steps, 0, this->steps() - 1);
  return gather(flatten(steps, 0, 1), 0, (lengths() - 1) * batch_ + iota(batch_));
}

}  // namespace oge
