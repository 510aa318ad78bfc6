#include "passes/contract.h"

#include <unordered_map>

#include "ir/rewriter.h"
#include "passes/keep_checks.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Bounds the stack, and is enough for some sixty layers.
constexpr int kLongestChain = 256;

Expr dotOfRows(Expr a, Expr t) { return sum(a * t, {-1}, true); }

Expr transposed(Expr matrix) {
  if (matrix.is(prim::permute)) return matrix.node()[0];
  if (!isAll(matrix.size(0), 1) && !isAll(matrix.size(1), 1)) return transpose(matrix);
  return reshape(matrix.is(prim::reshape) ? matrix.node()[0] : matrix,
                 {matrix.size(1), matrix.size(0)});
}

class Contractor {
 public:
  Contractor(const Program& program, const std::vector<const Node*>& nodes) {
    for (const Expr x : program.outputs) ++uses_[x];
    for (const Node* node : nodes) {
      for (const Expr x : node->dependencies()) ++uses_[x];
    }
  }

  /// A cheaper form of a node that takes the dot products of rows, if there is one.
  Expr cheaper(const Node& n) const {
    if (n.op == &prim::matmul && n[1].rank() == 2 && isAll(n[1].size(1), 1)) {
      return contracted(n[0], transposed(n[1]), kLongestChain);
    }
    if (n.op != &prim::sum || n.integers("axes").back() != n[0].rank() - 1) return {};
    const Expr rows = contracted(n[0], scalar(1, n[0].dtype()), kLongestChain);
    return rows ? sum(rows, n.integers("axes"), true) : rows;
  }

 private:
  bool isComputed(Expr x) const { return uses_.contains(x); }

  Expr productOf(Expr a, Expr b) const { return isComputed(b * a) ? b * a : a * b; }

  /// dotOfRows(a, t) with fewer matrix products, or nothing. t broadcasts to the shape of a.
  Expr contracted(Expr a, Expr t, int reach) const {
    const Node& n = a.node();
    if (reach == 0 || n.block->depth > 0 || uses_.at(a) != 1) return {};
    const auto spans = [&](size_t i) { return n[i].shape() == a.shape(); };
    if (n.op == &prim::matmul && n[1].rank() == 2 && t.rank() >= 2 && t.size(-1) == a.size(-1)) {
      const Expr moved = matmul(t, transposed(n[1]));
      // A later product may be one that an earlier step has just done away with.
      if (!isComputed(moved) || moved.node().id >= n.id || moved.size(-1) != n[0].size(-1))
        return {};
      const Expr further = contracted(n[0], moved, reach - 1);
      return further ? further : dotOfRows(n[0], moved);
    }
    if (n.op == &prim::negate) {
      const Expr inner = contracted(n[0], t, reach - 1);
      return inner ? -inner : inner;
    }
    if ((n.op == &prim::add || n.op == &prim::subtract) && spans(0) && spans(1)) {
      const Expr left = contracted(n[0], t, reach - 1), right = contracted(n[1], t, reach - 1);
      if (!left && !right) return {};
      return emitLike(n, {left ? left : dotOfRows(n[0], t), right ? right : dotOfRows(n[1], t)})[0];
    }
    for (size_t i = 0; i < 2 && n.op == &prim::multiply; ++i) {
      if (!spans(i)) continue;
      if (const Expr found = contracted(n[i], productOf(t, n[1 - i]), reach - 1)) return found;
    }
    return {};
  }

  std::unordered_map<Expr, int> uses_;
};

}  // namespace

Program shareAdjointProducts(const Program& program) {
  const std::vector<const Node*> nodes = schedule(program.outputs, Builder::current().root());
  const Contractor contractor(program, nodes);
  std::unordered_map<const Node*, Expr> forms;
  for (const Node* node : nodes) {
    if (!isFloating(node->result().dtype()) || node->inputs.empty()) continue;
    // The form takes the place of what made the operand, and so is as much a gradient as that.
    const OriginScope origin((*node)[0].node());
    const Expr form = contractor.cheaper(*node);
    if (form && form.shape() == node->result().shape()) forms[node] = form;
  }
  if (forms.empty()) return program;
  Rewriter rewriter(
      [&](const Node& old, const Exprs&) {
        // Each is used once: the builder may have given a form the very node that it stands for.
        const auto entry = forms.extract(&old);
        return entry ? Exprs{rewriter(entry.mapped())} : Exprs{};
      },
      keepChecks);
  return rewriter(program);
}

}  // namespace oge
