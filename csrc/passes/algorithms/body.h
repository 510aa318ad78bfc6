// How the passes of this folder read and edit a graph: one block at a time.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/estimate.h"
#include "ir/rewriter.h"

namespace oge {

using Nodes = std::vector<const Node*>;
/// For some values, an equal value to use instead. It may be built from the one that it replaces.
using Forms = std::unordered_map<Expr, Expr>;

/// The nodes of `block`, from `firstId` on, that a run computes if no shortcut falls back.
Nodes liveNodes(const Exprs& results, const Block* block, int64_t firstId = 0);
/// Those of the program and of all its nested blocks.
std::unordered_set<const Node*> allLiveNodes(const Program& program);

/// The live nodes of the current block.
class Body {
 public:
  explicit Body(const Exprs& results);

  const Nodes& nodes() const { return nodes_; }
  /// One entry for each use. Null stands for a result of the block.
  const Nodes& usersOf(Expr x) const;
  /// The maps that start in this block.
  const Exprs& levels() const { return levels_; }
  /// The nodes whose values differ between the samples of a map.
  const Nodes& nodesOver(Expr level) const;

  /// A node with several outputs needs a form for each one that stays in use.
  Exprs resultsWith(Forms forms) const;

 private:
  Exprs results_, levels_;
  Nodes nodes_;
  std::unordered_map<Expr, Nodes> users_;
  std::unordered_map<int64_t, Nodes> over_;
};

/// Builds the values of the current block again, and keeps those of enclosing blocks.
Exprs rebuilt(const Exprs& values, Rewriter& rewriter);

bool hasBlocks(const Program& program);

/// Applies a pass to the results of each nested block, and then to the program's.
template <Exprs (*BlockPass)(const Exprs& results)>
Program inEveryBlock(const Program& program) {
  if (!hasBlocks(program)) return {program.inputs, BlockPass(program.outputs), program.outputNames};
  return Rewriter(nullptr, [](const Block&, const Exprs& results, Rewriter& rewriter) {
    return BlockPass(rewriter(results));
  })(program);
}

/// The node on these inputs, with chains of reshapes or of permutations merged. Two ways to the
/// same linear map then give the same nodes, which is how a Hessian's symmetry is seen.
Expr plainForm(const Node& node, const Exprs& inputs);
inline Expr plainForm(Expr x) { return plainForm(x.node(), x.node().inputs); }
Expr reshapedPlainly(Expr x, const Shape& shape);
/// x before any reshapes.
Expr unreshaped(Expr x);

/// Whether these passes may regroup sums and products of x. In half precision that would show.
inline bool isPrecise(Expr x) { return x.dtype() == DType::Float || x.dtype() == DType::Double; }

/// Estimates time, in element-wise operations on one number, to choose among right graphs.
class Work {
 public:
  /// `levels` are the maps that have started before the nodes that will be asked about.
  explicit Work(const Exprs& levels = {});

  double of(const Node& node);
  /// Of the live nodes that lead to these values, from `firstId` on.
  double behind(const Exprs& values, int64_t firstId = 0);

 private:
  double within(const Exprs& values, const Block* block, int64_t firstId);

  Estimate estimate_;
  std::unordered_map<int64_t, double> samples_;
};

}  // namespace oge
