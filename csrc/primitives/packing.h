// Batches of sequences, as one row for each token, in the order of PackedSequence.data.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (counts, largest): see conjugate.
extern const Primitive conjugate;
/// (rows, source, target), "fills", "drops": row i of the result is row source[i], or zeros where
/// that is one past the last (only with "fills"). No row is read twice, and `target` is the same
/// map the other way, so the gradient needs no scatter.
extern const Primitive move_rows;
}  // namespace prim

/// How many of these positive, descending counts exceed 0, 1, ...: the batch sizes of sequences
/// with these lengths, and their lengths given the batch sizes.
Expr conjugate(Expr counts);

/// Converts between tokens, [tokens, ...], and steps, [steps, batch, ...]. As steps, every sequence
/// starts at step 0, and is followed by zeros. If `reversed`, it starts with its last token.
class Sequences {
 public:
  /// `timing` is the vector of batch sizes, or the number of steps if all are equally long.
  Sequences(Expr timing, Expr batch, Expr tokenCount);

  bool ragged() const { return timing_.rank() == 1; }
  Expr steps() const { return ragged() ? timing_.size(0) : timing_.asWeak(); }
  /// Only if ragged: the lengths, and which of [steps, batch] hold a token.
  Expr lengths() const;
  Expr live() const;

  Expr toSteps(Expr tokens, bool reversed = false) const;
  Expr toTokens(Expr steps, bool reversed = false) const;
  /// What each sequence has at its last step: [batch, ...].
  Expr atEnd(Expr steps) const;

 private:
  /// The token at each place of the flattened steps, and the place of each token.
  Expr tokenAt(bool reversed) const;
  Expr placeOf(bool reversed) const;

  Expr timing_, batch_, tokenCount_;
};

}  // namespace oge
