// One sample's gradient for a weight is an outer product, of the layer's input a and the gradient g
// of its output. Clipping needs only its norm and a weighted sum, and neither needs its elements:
//
//     sum(square(outer(a, g)))          is    sum(a * a) * sum(g * g)
//     sum over samples of s * outer(a, g)    is    A' @ (s * G), one matrix product
//
// A sample of t tokens has a sum of t such products. Its squared norm is <a a', g g'>, from two
// t x t matrices.
#include <cmath>
#include <limits>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/body.h"
#include "passes/algorithms/shortcut.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

constexpr int kDeepest = 16;
/// Where the tokens' products cancel to less than this share, <a a', g g'> has too few digits.
constexpr double kLeastShareLeft = 0.01;

/// Whether x is a product of matrices that are much smaller than it.
bool isThinProduct(Expr x) {
  if (!x.is(prim::matmul) || x.rank() != 2 || !isPrecise(x)) return false;
  Estimate estimate;
  const Node& n = x.node();
  return 2 * (estimate.elements(n[0]) + estimate.elements(n[1])) < estimate.elements(x);
}

size_t smallerFactor(const Node& product) {
  Estimate estimate;
  return estimate.elements(product[0]) <= estimate.elements(product[1]) ? 0 : 1;
}

bool isOneNumber(Expr x) { return isAll(numel(x.shape()), 1); }

Expr sumOfSquares(Expr x) { return sum(x * x, allAxes(x)); }

Expr squaredNormOfProduct(const Node& product) {
  // One factor is scaled to at most 1, and the other to the size of the product. Their squares then
  // leave the range of the dtype only where those of the product do.
  const size_t i = smallerFactor(product);
  Expr largest = amax(pad(flatten(abs(product[i])), 0, 0, 1), Ints{0});
  largest = where(largest < kPlusInfinity, largest, 1);
  const Expr small = product[i] / where(eq(largest, 0), 1, largest),
             large = product[1 - i] * largest;
  if (isAll(product[0].size(1), 1)) return sumOfSquares(small) * sumOfSquares(large);

  const Expr a = i == 0 ? small : large, g = i == 0 ? large : small;
  const Expr terms = matmul(transpose(a), a) * matmul(g, transpose(g));
  const Expr total = sum(terms, allAxes(terms));
  const Expr isSure = total >= kLeastShareLeft * sum(abs(terms), allAxes(terms));
  return shortcut(where(isSure, total, std::numeric_limits<double>::quiet_NaN()),
                  sumOfSquares(product.result()));
}

/// Nothing unless x holds a thin product.
Expr squaredNorm(Expr x, int depth) {
  const Node& n = x.node();
  if (isThinProduct(x)) return squaredNormOfProduct(n);
  if (depth == 0) return {};
  if (isOneOf(n, {&prim::reshape, &prim::permute, &prim::negate, &prim::abs})) {
    return squaredNorm(n[0], depth - 1);
  }
  if (n.op != &prim::concat) return {};
  Expr total = scalar(0, x.dtype());
  bool gains = false;
  for (const Expr part : n.inputs) {
    const Expr norm = squaredNorm(part, depth - 1);
    gains = gains || norm;
    total = total + (norm ? norm : sumOfSquares(part));
  }
  return gains ? total : Expr();
}

/// The sum over the level of x * weight. Nothing unless x holds a thin product.
Expr weightedSum(Expr x, Expr weight, Expr level, int depth) {
  const Node& n = x.node();
  if (depth == 0 || !variesOver(x, level)) return {};
  Exprs inputs = n.inputs;
  if (isThinProduct(x)) {
    Expr& factor = inputs[smallerFactor(n)];
    factor = factor * weight;
    return sumOverMap(emitLike(n, inputs).front(), level);
  }
  for (size_t i = 0; i < 2 && n.op == &prim::multiply; ++i) {
    if (!isOneNumber(n[i])) continue;
    const Expr total = weightedSum(n[1 - i], weight * reshape(n[i], {}), level, depth - 1);
    return total ? reshape(total, x.shape()) : total;
  }
  if (n.op == &prim::divide && isOneNumber(n[1])) {
    const Expr total = weightedSum(n[0], weight / reshape(n[1], {}), level, depth - 1);
    return total ? reshape(total, x.shape()) : total;
  }
  const bool joins = isOneOf(n, {&prim::concat, &prim::add});
  if (!joins && !isOneOf(n, {&prim::reshape, &prim::permute})) return {};
  bool gains = false;
  for (size_t i = 0; i < (joins ? inputs.size() : 1); ++i) {
    const Expr total = weightedSum(n[i], weight, level, joins ? depth / 2 : depth - 1);
    gains = gains || total;
    inputs[i] = total ? total : sumOverMap(n[i] * weight, level);
  }
  return gains ? emitLike(n, inputs).front() : Expr();
}

Expr factoredForm(const Node& n) {
  const Expr y = n.result();
  if (n.op == &prim::exit_map && n.integer("sum") != 0) {
    return weightedSum(n[0], scalar(1, y.dtype()), n[1], kDeepest);
  }
  if (n.op != &prim::sum || !isOneNumber(y)) return {};
  const Node& square = unreshaped(n[0]).node();
  if (square.op != &prim::multiply || square[0] != square[1]) return {};
  const Expr norm = squaredNorm(square[0], kDeepest);
  return norm ? reshape(norm, y.shape()) : norm;
}

}  // namespace

Exprs factorOuterProducts(const Exprs& results) {
  const Body body(results);
  Forms forms;
  for (const Node* node : body.nodes()) {
    if (body.levels().empty() || !isPrecise(node->result())) continue;
    const OriginScope origin(*node);
    const Expr form = factoredForm(*node);
    if (form && form != node->result()) forms[node->result()] = form;
  }
  return body.resultsWith(std::move(forms));
}

}  // namespace oge
