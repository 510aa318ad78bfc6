#include "ir/sizes.h"

#include <algorithm>
#include <numeric>

#include "ir/polynomial.h"

namespace oge {
namespace {

constexpr int kProofDepth = 4;

Polynomial poly(Expr size) { return Polynomial::of(size); }
Polynomial whole(int64_t value) { return Polynomial::constant(value); }

int64_t floorQuotient(int64_t a, int64_t b) {
  if (b == -1) return static_cast<int64_t>(-static_cast<uint64_t>(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

bool nonNegative(const Polynomial& p, int depth);

bool nonNegativeAtom(Expr atom, int depth) {
  if (atom.value()->isSize || atom.is(prim::size_of) || atom.is(prim::size_relu) ||
      atom.is(prim::size_broadcast)) {
    return true;
  }
  return depth > 0 && atom.is(prim::size_quotient) &&
         nonNegative(poly(atom.node()[0]), depth - 1) &&
         nonNegative(poly(atom.node()[1]), depth - 1);
}

/// Proves c * atom + rest >= 0 from the bounds that the atom's definition gives.
bool nonNegativeByBounds(int64_t c, Expr atom, const Polynomial& rest, int depth) {
  // Coefficients wrap around, which the products below must not.
  const auto isLarge = [](int64_t x) { return x > INT32_MAX / 2 || x < INT32_MIN / 2; };
  const auto hasLarge = [&](const Polynomial& p) {
    return std::ranges::any_of(p.terms(), [&](const auto& term) { return isLarge(term.second); });
  };
  const bool scales = atom.is(prim::size_quotient) || c < -1 || c > 1;
  if (scales &&
      (isLarge(c) || hasLarge(rest) ||
       std::ranges::any_of(atom.node().inputs, [&](Expr x) { return hasLarge(poly(x)); }))) {
    return false;
  }
  if (atom.is(prim::size_relu)) {
    const Polynomial unclamped = rest + whole(c) * poly(atom.node()[0]);
    return c > 0 ? nonNegative(rest, depth) || nonNegative(unclamped, depth)
                 : nonNegative(rest, depth) && nonNegative(unclamped, depth);
  }
  // With q = a // b: a - (b - 1) <= b * q <= a. An integer above -1 is not negative.
  const int64_t b = atom.node()[1].integer().value_or(1);
  const Polynomial bound = poly(atom.node()[0]) - whole(c > 0 ? b - 1 : 0);
  return nonNegative(whole(b) * rest + whole(c) * bound + whole(b - 1), depth);
}

bool nonNegative(const Polynomial& p, int depth) {
  const auto plainly = [&](const auto& term) {
    return term.second > 0 && std::all_of(term.first.begin(), term.first.end(),
                                          [&](Expr atom) { return nonNegativeAtom(atom, depth); });
  };
  if (std::all_of(p.terms().begin(), p.terms().end(), plainly)) return true;
  if (depth == 0) return false;
  if (const Expr built = p.build(); built.value()->isSize && !built.integer()) return true;
  for (auto term = p.terms().rbegin(); term != p.terms().rend(); ++term) {
    if (term->first.size() != 1) continue;
    const Expr atom = term->first.front();
    if (atom.is(prim::size_relu) ||
        (atom.is(prim::size_quotient) && atom.node()[1].integer().value_or(0) > 0)) {
      const Polynomial rest = p - Polynomial(term->second, term->first);
      return nonNegativeByBounds(term->second, atom, rest, depth - 1);
    }
  }
  return false;
}

bool isData(Expr atom) {
  return (atom.value()->varies & (kWithData | kAtRandom | kWithWeights)) != 0 &&
         !nonNegativeAtom(atom, kProofDepth);
}

Expr sizeRelu(Expr a) { return emit(prim::size_relu, {a}).asWeak(); }

Types inferSize(const Node& /*node*/) { return {{DType::Int64, {}}}; }

Exprs foldSizeOf(const Node& node) {
  const Expr known = node[0].shape().at(node.integer("axis"));
  return known ? Exprs{known} : Exprs{};
}

Exprs foldPolynomial(const Node& node) {
  const Polynomial p = Polynomial::of(node);
  if (!p.simplest() && p.encode() == std::pair(node.inputs, node.integers("terms"))) return {};
  return {p.build()};
}

Exprs foldQuotient(const Node& node) {
  const Polynomial a = poly(node[0]);
  if (const auto exact = a.dividedBy(poly(node[1]))) return {exact->build()};
  const int64_t b = node[1].integer().value_or(0);
  if (b == 0) return {};
  if (const auto known = node[0].integer()) return {floorQuotient(*known, b)};
  if (b < 0) return {divideSizes(subtractSizes(0, node[0]), subtractSizes(0, node[1]))};

  // (b * outside + inside) // b = outside + inside // b
  Polynomial outside;
  for (const auto& [monomial, coefficient] : a.terms()) {
    if (monomial.empty() || coefficient % b == 0) {
      outside = outside + Polynomial(floorQuotient(coefficient, b), monomial);
    }
  }
  if (outside.terms().empty()) return {};
  return {addSizes(outside.build(), divideSizes((a - whole(b) * outside).build(), b))};
}

Exprs foldRelu(const Node& node) {
  const Expr a = node[0];
  if (provablyAtLeast(a, 0)) return {a};
  if (provablyAtLeast(0, a)) return {0};
  // relu(a) = relu(-a) + a. Of the two, the one with a positive leading term is canonical.
  if (poly(a).terms().rbegin()->second > 0) return {};
  return {addSizes(sizeRelu(subtractSizes(0, a)), a)};
}

Exprs foldBroadcast(const Node& node) {
  Exprs sizes;
  Expr fixed;
  for (const Expr size : node.inputs) {
    if (size.is(prim::size_broadcast)) {
      sizes.insert(sizes.end(), size.node().inputs.begin(), size.node().inputs.end());
    } else if (!size.integer()) {
      sizes.push_back(size);
    } else if (size.integer() != 1) {
      if (fixed && fixed != size) {
        refuse("the sizes " + toString(Shape{fixed, size}) + " do not broadcast",
               "Check the sizes of the inputs.");
      }
      fixed = size;
    }
  }
  if (fixed) return {fixed};
  std::sort(sizes.begin(), sizes.end(), [](Expr a, Expr b) {
    return std::pair(a.node().id, a.value()->index) < std::pair(b.node().id, b.value()->index);
  });
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  if (sizes.size() < 2) return {sizes.empty() ? Expr(1) : sizes.front()};
  return sizes == node.inputs ? Exprs{} : Exprs{emit(prim::size_broadcast, sizes)};
}

std::optional<int64_t> deriveExample(const Node& node) {
  const bool derived = node.op == &prim::polynomial || node.op == &prim::size_quotient ||
                       node.op == &prim::size_relu || node.op == &prim::size_broadcast;
  if (!derived) return std::nullopt;
  Exprs known;
  for (const Expr x : node.inputs) {
    const auto example = exampleOf(x);
    if (!example) return std::nullopt;
    known.emplace_back(*example);
  }
  if (node.op == &prim::size_broadcast) {
    // Inside a block, examples may come from different steps or sides, and need not fit.
    std::erase_if(known, [](Expr x) { return x.integer() == 1; });
    if (known.empty()) return 1;
    const auto differs = [&](Expr x) { return x.integer() != known[0].integer(); };
    return std::ranges::any_of(known, differs) ? std::nullopt : known[0].integer();
  }
  return emitLike(node, known).front().integer();
}

}  // namespace

namespace prim {
const Primitive size_of{
    .name = "size_of",
    .infer = inferSize,
    .fold = foldSizeOf,
    .takesComplex = true,
};
const Primitive polynomial{.name = "polynomial", .infer = inferSize, .fold = foldPolynomial};
const Primitive size_quotient{.name = "size_quotient", .infer = inferSize, .fold = foldQuotient};
const Primitive size_relu{.name = "size_relu", .infer = inferSize, .fold = foldRelu};
const Primitive size_broadcast{.name = "size_broadcast", .infer = inferSize, .fold = foldBroadcast};
}  // namespace prim

bool isSizeLike(Expr x) { return x && x.dtype() == DType::Int64 && x.rank() == 0; }

bool mayWrap(Expr x) {
  if (!x.is(prim::polynomial) || x.value()->isSize) return false;
  return std::ranges::any_of(termsOf(x.node()), [&](const Term& term) {
    const bool grows = term.factors.size() > 1 || term.coefficient > 1 || term.coefficient < -1;
    return grows && std::ranges::any_of(term.factors, isData);
  });
}

bool mayBeExtreme(Expr x) {
  if (!x.is(prim::polynomial)) return isData(x);
  return !x.value()->isSize && std::ranges::any_of(x.node().inputs, isData);
}

Expr addSizes(Expr a, Expr b) { return (poly(a) + poly(b)).build(); }
Expr subtractSizes(Expr a, Expr b) { return (poly(a) - poly(b)).build(); }
Expr multiplySizes(Expr a, Expr b) { return (poly(a) * poly(b)).build(); }
Expr divideSizes(Expr a, Expr b) { return emit(prim::size_quotient, {a, b}).asWeak(); }

Expr largerSize(Expr a, Expr b) {
  if (provablyAtLeast(a, b)) return a.asWeak();
  if (provablyAtLeast(b, a)) return b.asWeak();
  return addSizes(b, sizeRelu(subtractSizes(a, b)));
}

Expr smallerSize(Expr a, Expr b) {
  if (provablyAtLeast(a, b)) return b.asWeak();
  if (provablyAtLeast(b, a)) return a.asWeak();
  return subtractSizes(a, sizeRelu(subtractSizes(a, b)));
}

Expr broadcastSizes(Expr a, Expr b) {
  return a == b ? a.asWeak() : emit(prim::size_broadcast, {a, b}).asWeak();
}

Shape broadcastShapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcastShapes(b, a);
  Shape shape = a;
  const size_t offset = a.size() - b.size();
  for (size_t i = 0; i < b.size(); ++i) shape[offset + i] = broadcastSizes(a[offset + i], b[i]);
  return shape;
}

Expr numel(const Shape& shape) {
  Polynomial product = whole(1);
  for (const Expr size : shape) product = product * poly(size);
  return product.build();
}

bool provablyAtLeast(Expr a, Expr b) {
  const auto left = a.integer();
  const auto right = b.integer();
  if (left && right) return *left >= *right;
  // Bounds such as INT64_MAX mean "without end". Differences with them would overflow.
  constexpr int64_t kEndless = INT64_MAX - 1;
  if (left.value_or(0) >= kEndless || right.value_or(0) <= -kEndless) return true;
  if (left.value_or(0) <= -kEndless || right.value_or(0) >= kEndless) return false;
  // A proof builds nodes, which it cannot do for values of a block that is closed.
  if (!Builder::current().visible(a) || !Builder::current().visible(b)) return a == b;
  return a == b || nonNegative(poly(a) - poly(b), kProofDepth);
}

bool provablyDifferent(Expr a, Expr b) {
  if (a.integer() && b.integer()) return a.integer() != b.integer();
  const Polynomial difference = poly(a) - poly(b);
  // Where only the constant term lacks a common factor, the difference cannot be zero.
  int64_t factor = 0;
  int64_t offset = 0;
  for (const auto& [monomial, coefficient] : difference.terms()) {
    if (coefficient == INT64_MIN) return false;
    if (monomial.empty()) offset = coefficient;
    if (!monomial.empty()) factor = std::gcd(factor, coefficient);
  }
  if (factor != 0 && offset % factor != 0) return true;
  return nonNegative(difference - whole(1), kProofDepth) ||
         nonNegative(whole(-1) - difference, kProofDepth);
}

std::optional<int64_t> exampleOf(Expr size) {
  if (const auto fixed = size.integer()) return fixed;
  std::optional<int64_t>& example = size.value()->example;
  if (!example) example = deriveExample(size.node());
  return example;
}

std::optional<Ints> staticSizes(const Shape& shape) {
  Ints sizes;
  for (const Expr size : shape) {
    const auto fixed = size.integer();
    if (!fixed) return std::nullopt;
    sizes.push_back(*fixed);
  }
  return sizes;
}

Shape toShape(const Ints& sizes) { return {sizes.begin(), sizes.end()}; }

int64_t fixedSize(Expr size, const char* what) {
  if (const auto fixed = size.integer()) return *fixed;
  refuse(std::string(what) + " must be fixed, but is " + toString(Shape{size}) +
             ", which only run time knows",
         "Do not declare that axis dynamic, or compute this outside the exported model.");
}

}  // namespace oge
