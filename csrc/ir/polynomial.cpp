#include "ir/polynomial.h"

#include <algorithm>
#include <iterator>

#include "ir/sizes.h"

namespace oge {
namespace {

/// A node whose encoding is longer than this counts as an atom, which bounds the cost of
/// arithmetic.
constexpr size_t kLongestEncoding = 48;

bool later(Expr a, Expr b) {
  return std::pair(a.node().id, a.value()->index) > std::pair(b.node().id, b.value()->index);
}

}  // namespace

bool Polynomial::Before::operator()(const Monomial& a, const Monomial& b) const {
  if (a.size() != b.size()) return a.size() < b.size();
  return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end(),
                                      [](Expr x, Expr y) { return later(y, x); });
}

Polynomial::Polynomial(int64_t coefficient, Monomial monomial) {
  if (coefficient != 0) terms_.emplace(std::move(monomial), coefficient);
}

void Polynomial::add(const Monomial& monomial, int64_t coefficient) {
  int64_t& sum = terms_[monomial];
  sum = wrappingSum(sum, coefficient);
  if (sum == 0) terms_.erase(monomial);
}

Polynomial Polynomial::of(Expr size) {
  expect(isSizeLike(size), "a size is an int64 scalar");
  if (const auto value = size.integer()) return constant(*value);
  if (size.is(prim::polynomial) && size.node().integers("terms").size() <= kLongestEncoding) {
    return of(size.node());
  }
  return {1, {size}};
}

Polynomial Polynomial::of(const Node& node) {
  Polynomial sum;
  for (const Term& term : termsOf(node)) {
    Polynomial product = constant(term.coefficient);
    for (const Expr factor : term.factors) product = product * of(factor);
    sum = std::move(sum) + product;
  }
  return sum;
}

Polynomial operator+(Polynomial a, const Polynomial& b) {
  for (const auto& [monomial, coefficient] : b.terms_) a.add(monomial, coefficient);
  return a;
}

Polynomial operator-(const Polynomial& a, const Polynomial& b) {
  return a + b * Polynomial::constant(-1);
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  Polynomial product;
  for (const auto& [left, m] : a.terms_) {
    for (const auto& [right, n] : b.terms_) {
      Polynomial::Monomial merged;
      std::merge(left.begin(), left.end(), right.begin(), right.end(), std::back_inserter(merged),
                 later);
      product.add(merged, wrappingProduct(m, n));
    }
  }
  return product;
}

std::optional<Polynomial> Polynomial::dividedBy(const Polynomial& divisor) const {
  if (divisor.terms_.empty()) return std::nullopt;
  const auto& [leading, scale] = *divisor.terms_.rbegin();
  Polynomial quotient;
  Polynomial rest = *this;
  while (!rest.terms_.empty()) {
    const auto [top, coefficient] = *rest.terms_.rbegin();
    if (coefficient == INT64_MIN || coefficient % scale != 0 ||
        !std::includes(top.begin(), top.end(), leading.begin(), leading.end(), later)) {
      return std::nullopt;
    }
    Monomial others;
    std::set_difference(top.begin(), top.end(), leading.begin(), leading.end(),
                        std::back_inserter(others), later);
    const Polynomial step(coefficient / scale, others);
    quotient = std::move(quotient) + step;
    rest = rest - step * divisor;
  }
  return quotient;
}

// For each term: the coefficient, the number of factors, and their positions among the inputs.
std::pair<Exprs, Ints> Polynomial::encode() const {
  Exprs atoms;
  Ints encoding;
  for (const auto& [monomial, coefficient] : terms_) {
    encoding.push_back(coefficient);
    encoding.push_back(static_cast<int64_t>(monomial.size()));
    for (const Expr atom : monomial) {
      const auto position = std::find(atoms.begin(), atoms.end(), atom) - atoms.begin();
      if (static_cast<size_t>(position) == atoms.size()) atoms.push_back(atom);
      encoding.push_back(position);
    }
  }
  return {atoms, encoding};
}

std::vector<Term> termsOf(const Node& polynomial) {
  std::vector<Term> terms;
  const Ints& encoding = polynomial.integers("terms");
  for (size_t next = 0; next < encoding.size();) {
    Term& term = terms.emplace_back(Term{encoding[next++], {}});
    for (int64_t count = encoding[next++]; count > 0; --count) {
      term.factors.push_back(polynomial[encoding[next++]]);
    }
  }
  return terms;
}

Expr Polynomial::simplest() const {
  if (terms_.empty()) return 0;
  if (terms_.size() > 1) return {};
  const auto& [monomial, coefficient] = *terms_.begin();
  if (monomial.empty()) return coefficient;
  return coefficient == 1 && monomial.size() == 1 ? monomial.front().asWeak() : Expr();
}

Expr Polynomial::build() const {
  if (const Expr simple = simplest()) return simple;
  auto [atoms, encoding] = encode();
  return emit(prim::polynomial, std::move(atoms), {{"terms", std::move(encoding)}}).asWeak();
}

}  // namespace oge
