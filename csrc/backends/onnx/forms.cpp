#include "backends/onnx/forms.h"

#include <unordered_set>

#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Where is slow only if its choices are many, and hard to predict.
bool choosesPerElement(const Node& n, Estimate& estimate) {
  constexpr double kLeastElements = 1 << 13;
  const Expr condition = n[0];
  return estimate.elements(n.result()) >= kLeastElements &&
         (condition.value()->varies & (kWithData | kAtRandom)) != 0 && condition.rank() > 0 &&
         !isAll(condition.size(-1), 1) && condition.rank() == n.result().rank();
}

/// (x): a float16 value in float32, certain to be rounded. The runtime would remove the casts if
/// one of them met a cast of its own.
const Primitive roundedHalf = {
    .name = "rounded_half",
    .elementwise = true,
    .infer = [](const Node& n) -> Types {
      return {{DType::Float, n[0].shape()}};
    },
};

/// Whether the slightest change of an operand can change the result by a whole step.
bool decides(const Node& n) {
  if (n.op == &prim::cast) return !isFloating(n.result().dtype());
  if (isOneOf(n, {&prim::equal, &prim::less, &prim::less_equal})) {
    // Rounding keeps the sign.
    return !isAll(n[0], 0) && !isAll(n[1], 0);
  }
  return isOneOf(n, {&prim::argmax, &prim::argmin, &prim::top_indices, &prim::floor, &prim::round});
}

/// Whether each element of the result is one of the operands', but for its sign.
bool picksElements(const Node& n) {
  return isOneOf(n, {&prim::cast, &prim::abs, &prim::negate, &prim::where, &prim::maximum,
                     &prim::minimum, &prim::amax, &prim::amin, &prim::reshape, &prim::expand,
                     &prim::permute, &prim::slice, &prim::flip, &prim::concat, &prim::pad,
                     &prim::gather, &prim::gather_elements, &prim::scatter_elements});
}

bool mayBeUnrounded(Expr x) { return x.dtype() == DType::Half && !x.node().inputs.empty(); }

/// Whether the relative error of the result is about that of the operands.
bool passesErrorOn(const Node& n) {
  return isOneOf(n, {&prim::add, &prim::subtract, &prim::multiply, &prim::divide, &prim::negate,
                     &prim::abs, &prim::maximum, &prim::minimum, &prim::where, &prim::cast,
                     &prim::reshape, &prim::expand, &prim::permute, &prim::slice, &prim::concat,
                     &prim::gather, &prim::gather_elements, &prim::sum, &prim::prod});
}

}  // namespace

const Primitive prim::where_by_product = {
    .name = "where_by_product",
    .elementwise = true,
    .infer = inferBroadcast,
};

Program multiplyByMasks(const Program& legalised) {
  Estimate estimate;
  const auto isCandidate = [&](const Node* n) {
    const DType dtype = n->result().dtype();
    return n->op == &prim::where && n->origin->gradient &&
           (dtype == DType::Float || dtype == DType::Double) && choosesPerElement(*n, estimate);
  };
  if (std::ranges::none_of(reachableNodes(legalised.outputs), isCandidate)) return legalised;
  return Rewriter([&](const Node& old, const Exprs& in) {
    return isCandidate(&old) ? emitAll(prim::where_by_product, in) : Exprs{};
  })(legalised);
}

Program roundBeforeComparing(const Program& legalised) {
  const std::vector<const Node*> nodes = reachableNodes(legalised.outputs);
  // The wider values whose elements reach a comparison, and the nodes where float16 enters those.
  std::unordered_set<Expr> compared;
  std::unordered_set<const Node*> entries;
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    const Node& n = **it;
    if (!decides(n) && !(picksElements(n) && compared.contains(n.result()))) continue;
    if (std::ranges::any_of(n.inputs, mayBeUnrounded)) entries.insert(&n);
    for (const Expr x : n.inputs) {
      if (x.dtype() > DType::Half) compared.insert(x);
    }
  }
  if (entries.empty()) return legalised;
  return Rewriter([&](const Node& old, Exprs in) -> Exprs {
    if (!entries.contains(&old)) return {};
    for (Expr& x : in) {
      if (x.dtype() != DType::Half) continue;
      x = mayBeUnrounded(x) ? emit(roundedHalf, {x}) : cast(x, DType::Float);
    }
    return {cast(emitLike(old, in).front(), old.result().dtype())};
  })(legalised);
}

Program sharpenSigmoids(const Program& program) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  std::unordered_set<Expr> magnified;
  // The operands of such softplus nodes. Their gradient is a sigmoid, and is divided as they are.
  std::unordered_set<Expr> softened;
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    const Node& n = **it;
    if (n.op == &prim::divide) magnified.insert(n[1]);
    if (n.op == &prim::log || n.op == &prim::log1p || n.op == &prim::sqrt || n.op == &prim::pow) {
      magnified.insert(n[0]);
    }
    if (!magnified.contains(n.result())) continue;
    if (passesErrorOn(n)) magnified.insert(n.inputs.begin(), n.inputs.end());
    if (n.op == &prim::softplus) softened.insert(n[0]);
  }
  const auto needsIt = [&](const Node* n) {
    return n->op == &prim::sigmoid &&
           (magnified.contains(n->result()) || softened.contains((*n)[0]));
  };
  if (std::none_of(nodes.begin(), nodes.end(), needsIt)) return program;
  return Rewriter([&](const Node& old, const Exprs& in) {
    return needsIt(&old) ? Exprs{1 / (1 + exp(-in[0]))} : Exprs{};
  })(program);
}

void lowerChosenForms(Lowerings& table) {
  table[&roundedHalf] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        const std::string apart = copyNode(out, castNode(out, n[0], DType::Float));
        return {castNode(out, castNode(out, apart, DType::Half), DType::Float)};
      },
  };
  table[&prim::where_by_product] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        const auto kept = [](Expr x, Expr keep) {
          return isAll(x, 0) ? x : x * cast(keep, x.dtype());
        };
        const auto product = [&] { return Exprs{kept(n[1], n[0]) + kept(n[2], ~n[0])}; };
        // Unmarked, it would be the node that this one has replaced, outside the branch.
        const auto choice = [&] { return marked(where(n[0], n[1], n[2]).node(), "exact"); };
        return {
            out.name(whileFinite(out.target(), {n[1], n[2]}, n.outputs, product, choice).front())};
      },
  };
}

}  // namespace oge
