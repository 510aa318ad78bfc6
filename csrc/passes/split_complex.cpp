// Each complex value becomes complex(re, im) of two real ones. Whatever reads its parts then folds,
// so that nothing complex is left:
//
//   z = complex(x, y)                  u = slice(x)
//   w = slice(z)                       v = slice(y)
//   r = real(w) * imag(w)              r = u * v
//
// A branch or a loop passes on both parts.
#include "passes/split_complex.h"

#include <algorithm>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

bool hasParts(Expr x) { return isComplex(x.dtype()); }

Exprs apart(const Exprs& values) {
  Exprs parts;
  for (const Expr x : values) {
    parts.push_back(real(x));
    if (hasParts(x)) parts.push_back(imag(x));
  }
  return parts;
}

/// The inverse of apart(like).
Exprs together(const Exprs& parts, const Exprs& like) {
  Exprs values;
  auto next = parts.begin();
  for (const Expr x : like) {
    const Expr first = *next++;
    values.push_back(hasParts(x) ? complex(first, reshape(*next++, first.shape())) : first);
  }
  return values;
}

bool needsExpanding(const Node& node, bool keepsKernels) {
  if (!node.op->composite) return false;
  const auto hasKernels = [](Expr x) {
    return x.dtype() == DType::Float || x.dtype() == DType::Double;
  };
  return !keepsKernels || node.op->aten == nullptr || !std::ranges::all_of(node.inputs, hasKernels);
}

/// One rewriting, of the program or of a block's copy.
class Split {
 public:
  explicit Split(bool keepsKernels) : keepsKernels_(keepsKernels) {}

  Rewriter rewriter{[this](const Node& old, const Exprs& inputs) { return rewrite(old, inputs); }};

 private:
  Exprs inlined(const Block& block, const Exprs& arguments) {
    Split inner(keepsKernels_);
    for (const Expr x : block.captures) inner.rewriter.substitute(x, rewriter(x));
    return inner.rewriter.inlineBlock(block, arguments);
  }

  Exprs splitBranch(const Node& old, Expr condition) {
    const auto side = [&](size_t i) {
      return [&, i] { return apart(inlined(*old.blocks[i], {})); };
    };
    return together(branch(condition, side(0), side(1)), old.outputs);
  }

  Exprs splitLoop(const Node& old, const Exprs& inputs) {
    const Exprs initial(inputs.begin() + 2, inputs.end());
    const auto body = [&](Expr step, const Exprs& parts) {
      Exprs arguments = together(parts, initial);
      arguments.insert(arguments.begin(), {step, Expr(true).asWeak(false)});
      const Exprs results = inlined(LoopView(old).body(), arguments);
      const auto scanned = results.begin() + 1 + std::ssize(initial);
      return Step{apart({results.begin() + 1, scanned}), apart({scanned, results.end()}),
                  results[0]};
    };
    return together(loop(inputs[0], apart(initial), body, inputs[1]), old.outputs);
  }

  /// The expansion is built in a block, which keeps it apart from what is already split.
  Exprs expanded(const Node& old, const Exprs& inputs) const {
    Node node = old;
    node.inputs = inputs;
    const Block* block =
        Builder::current().makeBlock({}, [&](const Exprs&) { return old.op->expand(node); });
    return Split(keepsKernels_).rewriter.inlineBlock(*block, {});
  }

  static Exprs onEachPart(const Node& old, const Exprs& inputs) {
    const auto of = [&](Expr (*part)(Expr)) {
      Exprs parts = inputs;
      for (Expr& x : parts) x = hasParts(x) ? part(x) : x;
      return emitLike(old, parts).front();
    };
    return {complex(of(real), of(imag))};
  }

  Exprs rewrite(const Node& old, const Exprs& inputs) {
    if (isForAutograd(old)) return {inputs[0]};
    if (old.op == &prim::branch) return splitBranch(old, inputs[0]);
    if (old.op == &prim::loop) return splitLoop(old, inputs);
    if (old.op == &prim::size_of) return {inputs[0].size(old.integer("axis"))};
    if (needsExpanding(old, keepsKernels_)) return expanded(old, inputs);
    if (!hasParts(old.result()) || old.op == &prim::complex) return {};
    if (isOneOf(old, {&prim::conj, &prim::from_pairs})) return emitLike(old, inputs);
    return onEachPart(old, inputs);
  }

  bool keepsKernels_;
};

}  // namespace

Program splitComplex(const Program& program, bool keepsKernels) {
  const auto needsIt = [&](const Node* node) {
    return needsExpanding(*node, keepsKernels) || std::ranges::any_of(node->outputs, hasParts);
  };
  // An expansion may share nodes with the old graph, which a second round then splits.
  Program split = program;
  for (int round = 0; std::ranges::any_of(reachableNodes(split.outputs), needsIt); ++round) {
    expect(round < 2, "complex values can be split");
    split = Split(keepsKernels).rewriter(split);
    for (Expr& x : split.outputs) x = hasParts(x) ? asPairs(x) : x;
  }
  return split;
}

}  // namespace oge
