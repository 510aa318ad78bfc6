#include "ops/einsum.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <limits>
#include <map>

#include "primitives/all.h"

namespace oge {
namespace {

bool contains(const Ints& labels, int64_t label) {
  return std::ranges::find(labels, label) != labels.end();
}

int64_t axisOf(const Labelled& x, int64_t label) {
  return std::ranges::find(x.labels, label) - x.labels.begin();
}

/// The labels that are, or are not, among the others.
Ints filtered(const Ints& labels, const Ints& others, bool among) {
  Ints kept;
  std::ranges::copy_if(labels, std::back_inserter(kept),
                       [&](int64_t label) { return contains(others, label) == among; });
  return kept;
}

Ints joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Shape sizesOf(const Labelled& x, const Ints& labels) {
  Shape sizes;
  for (int64_t label : labels) {
    sizes.push_back(contains(x.labels, label) ? x.value.size(axisOf(x, label)) : Expr(1));
  }
  return sizes;
}

/// x with its axes in this order, and one of size 1 for each label that it lacks.
Expr arranged(const Labelled& x, const Ints& labels) {
  Ints order;
  for (int64_t label : filtered(labels, x.labels, true)) order.push_back(axisOf(x, label));
  return reshape(permute(x.value, order), sizesOf(x, labels));
}

Labelled withDiagonalsTaken(Labelled x) {
  for (auto second = std::ssize(x.labels) - 1; second > 0; --second) {
    const int64_t first = axisOf(x, x.labels[second]);
    if (first == second) continue;
    const Expr size = x.value.size(first);
    const Expr square = flatten(moveAxis(x.value, second, first + 1), first, first + 1);
    x.value = gather(square, first, iota(size) * (size + 1));
    x.labels.erase(x.labels.begin() + second);
  }
  return x;
}

Labelled summedTo(const Labelled& x, const Ints& kept) {
  Ints axes;
  for (int64_t label : filtered(x.labels, kept, false)) axes.push_back(axisOf(x, label));
  if (axes.empty()) return x;
  return {cast(sum(x.value, axes), x.value.dtype()), filtered(x.labels, kept, true)};
}

/// The product of two factors, summed over all labels but the `kept`.
Labelled multiplied(const Labelled& first, const Labelled& second, const Ints& kept) {
  Labelled a = summedTo(first, joined(kept, second.labels));
  Labelled b = summedTo(second, joined(kept, first.labels));
  const Ints shared = filtered(a.labels, b.labels, true);
  const Ints batch = filtered(shared, kept, true), inner = filtered(shared, kept, false);
  const Ints rows = filtered(a.labels, shared, false), columns = filtered(b.labels, shared, false);
  if (inner.empty()) {
    const Ints all = filtered(kept, joined(a.labels, columns), true);
    return {arranged(a, all) * arranged(b, all), all};
  }
  for (int64_t label : inner) {
    const int64_t i = axisOf(a, label), j = axisOf(b, label);
    const Expr size = broadcastSizes(a.value.size(i), b.value.size(j));
    a.value = expand(a.value, withSize(a.value.shape(), i, size));
    b.value = expand(b.value, withSize(b.value.shape(), j, size));
  }
  const auto asMatrices = [&](const Labelled& x, const Ints& down, const Ints& across) {
    Shape shape = sizesOf(x, batch);
    shape.push_back(numel(sizesOf(x, down)));
    shape.push_back(numel(sizesOf(x, across)));
    return reshape(arranged(x, joined(joined(batch, down), across)), shape);
  };
  const Expr product = matmul(asMatrices(a, rows, inner), asMatrices(b, inner, columns));
  return {
      unflatten(unflatten(product, -1, sizesOf(b, columns)), std::ssize(batch), sizesOf(a, rows)),
      joined(joined(batch, rows), columns)};
}

/// The labels that outlive the product of factors i and j, without repeats.
Ints labelsAfter(const std::vector<Labelled>& factors, size_t i, size_t j, Ints labels) {
  for (size_t k = 0; k < factors.size(); ++k) {
    if (k != i && k != j) labels = joined(labels, filtered(factors[k].labels, labels, false));
  }
  return labels;
}

/// The two factors whose product shrinks the data most, at the example's sizes.
std::pair<size_t, size_t> bestPair(const std::vector<Labelled>& factors, const Ints& result) {
  constexpr int64_t kTypicalSize = 64;
  std::map<int64_t, double> sizes;
  for (const Labelled& factor : factors) {
    for (int64_t label : factor.labels) {
      const auto size = exampleOf(factor.value.size(axisOf(factor, label))).value_or(kTypicalSize);
      sizes[label] = std::max(sizes[label], static_cast<double>(size));
    }
  }
  const auto elements = [&](const Ints& labels) {
    double count = 1;
    for (int64_t label : labels) count *= sizes.at(label);
    return count;
  };
  std::pair<size_t, size_t> best{0, 1};
  double leastGrowth = std::numeric_limits<double>::infinity();
  for (size_t j = 1; j < factors.size(); ++j) {
    for (size_t i = 0; i < j; ++i) {
      const Ints &a = factors[i].labels, &b = factors[j].labels;
      const Ints product = filtered(labelsAfter(factors, i, j, result), joined(a, b), true);
      const double growth = elements(product) - elements(a) - elements(b);
      if (growth < leastGrowth) {
        leastGrowth = growth;
        best = {i, j};
      }
    }
  }
  return best;
}

int64_t letterCount(const std::string& term) {
  return std::ranges::count_if(term, [](unsigned char c) { return std::isalpha(c) != 0; });
}

/// A letter's label is its code. The axes of an ellipsis count back from -1, so that they
/// broadcast.
Ints labelsOf(const std::string& term, int64_t ellipsisRank) {
  Ints labels;
  for (const unsigned char c : term) {
    if (std::isalpha(c) != 0) labels.push_back(c);
    for (; c == '.' && ellipsisRank > 0; --ellipsisRank) labels.push_back(-ellipsisRank);
  }
  return labels;
}

}  // namespace

Expr contract(std::vector<Labelled> factors, const Ints& result) {
  for (Labelled& factor : factors) factor = withDiagonalsTaken(factor);
  while (factors.size() > 1) {
    const auto [i, j] = bestPair(factors, result);
    factors[i] = multiplied(factors[i], factors[j], labelsAfter(factors, i, j, result));
    factors.erase(factors.begin() + static_cast<std::ptrdiff_t>(j));
  }
  return arranged(summedTo(factors.front(), result), result);
}

Expr einsum(const std::string& equation, const Exprs& operands) {
  const size_t arrow = equation.find("->");
  const std::string terms = equation.substr(0, arrow);
  std::vector<Labelled> factors;
  std::map<int64_t, int> uses;
  int64_t ellipsisRank = 0;
  size_t start = 0;
  for (Expr operand : operands) {
    const size_t end = terms.find(',', start);
    const std::string term = terms.substr(start, end - start);
    start = end + 1;
    const int64_t unnamed = operand.rank() - letterCount(term);
    ellipsisRank = std::max(ellipsisRank, unnamed);
    factors.push_back({cast(operand, resultType(operands)), labelsOf(term, unnamed)});
    expect(std::ssize(factors.back().labels) == operand.rank(), "an einsum term fits its operand");
    for (int64_t label : factors.back().labels) ++uses[label];
  }
  if (arrow != std::string::npos) {
    return contract(std::move(factors), labelsOf(equation.substr(arrow), ellipsisRank));
  }
  Ints result;
  for (const auto& [label, count] : uses) {
    if (label < 0 || count == 1) result.push_back(label);
  }
  return contract(std::move(factors), result);
}

}  // namespace oge
