#pragma once

#include <functional>
#include <unordered_map>

#include "ir/builder.h"

namespace oge {

/// Builds a graph again, in the current block, with some nodes or values replaced. Types are
/// inferred and folds tried anew. Nested blocks are rebuilt too. Straight-line code takes no stack.
class Rewriter {
 public:
  /// Gets an old node and its new inputs. Returns its new outputs, or none to have it copied.
  using Rule = std::function<Exprs(const Node& old, const Exprs& inputs)>;
  /// Gets the old results of the program or of a nested block, and returns the new ones.
  using Finish = Exprs (*)(const Block& block, const Exprs& results, Rewriter& rewriter);

  explicit Rewriter(Rule rule = nullptr, Finish finish = nullptr)
      : rule_(std::move(rule)), finish_(finish) {}

  void substitute(Expr old, Expr replacement) { mapped_[old] = replacement; }
  /// The new form of old values, rebuilding what they depend on.
  Expr operator()(Expr old);
  Exprs operator()(const Exprs& old);
  Program operator()(const Program& old);

  /// Builds the nodes of a block here, with `arguments` for its parameters, and returns its
  /// results. Values from outside the block stay as they are, unless substituted.
  Exprs inlineBlock(const Block& block, const Exprs& arguments);

 private:
  Expr lookUp(Expr old) const;
  bool pending(Expr old) const;
  void rebuild(const Node& old);
  const Block* rebuildBlock(const Block& old);
  Exprs resultsOf(const Block& block, const Exprs& old);

  Rule rule_;
  Finish finish_;
  std::unordered_map<Expr, Expr> mapped_;
  /// Nodes in blocks of a lower depth are kept.
  int keepBelow_ = 0;
  /// The old values mapped so far, so that those of a block can be forgotten at its end.
  Exprs journal_;
};

}  // namespace oge
