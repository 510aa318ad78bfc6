#include "backends/onnx/legalise.h"

#include <algorithm>

#include "backends/onnx/lowering.h"
#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/sizes.h"
#include "passes/keep_checks.h"
#include "primitives/autograd.h"
#include "primitives/nodes.h"
#include "primitives/pooling.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Each pass goes one level down in forms that are made of other forms.
constexpr int kMostPasses = 32;

/// Runtimes have next to no kernels for bfloat16.
bool computesInBFloat16(const Node& node) {
  if (node.op == &prim::cast || node.op == &prim::size_of || node.result().number()) return false;
  return std::any_of(node.inputs.begin(), node.inputs.end(),
                     [](Expr x) { return x.dtype() == DType::BFloat16; });
}

Exprs legalForm(const Node& node, const Target& target) {
  const Primitive& op = *node.op;
  // Forms are built with functions that attach gradient rules, which nothing needs any more.
  if (const Expr x = stripped(node.result()); x != node.result()) return {x};
  if (computesInBFloat16(node)) return computedIn(node, DType::BFloat16, DType::Float);
  const Lowering rules = loweringOf(op);
  Exprs form = rules.legalise != nullptr ? rules.legalise(node, target) : Exprs{};
  if (form.empty() && rules.onnx == nullptr && op.expand != nullptr) form = op.expand(node);
  return form;
}

}  // namespace

Program legalise(const Program& program, const Target& target) {
  Program current = program;
  for (int pass = 0; pass < kMostPasses; ++pass) {
    bool changed = false;
    current = Rewriter(
        [&](const Node& old, const Exprs& inputs) -> Exprs {
          if (old.inputs.empty() || !old.blocks.empty()) return {};
          const bool same = inputs == old.inputs && Builder::current().visible(old.result());
          Exprs outputs = same ? old.outputs : emitLike(old, inputs);
          const Node& node = outputs.front().node();
          if (node.op != old.op || node.outputs != outputs || node.inputs != inputs) {
            changed = true;  // It folded into something that has yet to be looked at.
            return outputs;
          }
          // The form of a pooling's gradient reads the pooling, whose own form is a branch. Equal
          // branches are not merged, so that one waits.
          if (pass == 0 && node.op == &prim::max_pool) {
            changed = true;
            return outputs;
          }
          Exprs form = legalForm(node, target);
          if (form.empty() || form == outputs) return outputs;
          changed = true;
          return form;
        },
        keepChecks)(current);
    if (!changed) return current;
  }
  refuse("no translation was found that opset " + std::to_string(target.opset) + " has",
         "Try a later opset_version.");
}

}  // namespace oge
