// Polynomials with integer coefficients over int64 scalars: the arithmetic behind ir/sizes.h.
#pragma once

#include <map>
#include <optional>

#include "ir/graph.h"

namespace oge {

// Signed integers wrap around in PyTorch and in the graph; in C++ only unsigned ones may.
inline int64_t wrappingSum(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}
inline int64_t wrappingProduct(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

class Polynomial {
 public:
  /// A product of atoms, the latest first.
  using Monomial = Exprs;
  /// By degree, then by atoms: an order that multiplication keeps, as long division needs.
  struct Before {
    bool operator()(const Monomial& a, const Monomial& b) const;
  };
  using Terms = std::map<Monomial, int64_t, Before>;

  Polynomial() = default;
  Polynomial(int64_t coefficient, Monomial monomial);
  static Polynomial constant(int64_t value) { return {value, {}}; }
  static Polynomial of(Expr size);
  /// What a `polynomial` node computes, with its inputs expanded.
  static Polynomial of(const Node& node);

  friend Polynomial operator+(Polynomial a, const Polynomial& b);
  friend Polynomial operator-(const Polynomial& a, const Polynomial& b);
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b);
  /// The quotient, if nothing remains.
  std::optional<Polynomial> dividedBy(const Polynomial& divisor) const;

  /// No coefficient is zero.
  const Terms& terms() const { return terms_; }
  /// The operands of the `polynomial` node for this.
  std::pair<Exprs, Ints> encode() const;
  /// A constant or an atom, if it is no more than that.
  Expr simplest() const;
  Expr build() const;

 private:
  void add(const Monomial& monomial, int64_t coefficient);

  Terms terms_;
};

}  // namespace oge
