// Arithmetic on single numbers, run many at a time. Each step gathers its operands from the results
// of earlier steps, and applies one function to all of them, or gives sums of products:
//
//     p = a * b + c                  x = gather(known, [[a, d], [c, f]])
//     q = d * e + f * g      ->      y = gather(known, [[b, e], [1, g]])
//                                    [p, q] = sum(x * y, axis 0)
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "ir/builder.h"

namespace oge {

class ScalarProgram {
 public:
  using Id = size_t;
  using Ids = std::vector<Id>;

  explicit ScalarProgram(DType dtype);

  /// The elements of a tensor with fixed sizes.
  Ids elementsOf(Expr x);
  /// An element-wise primitive. With `mayRegroup`, a sum may be taken in another order.
  Id apply(const Primitive& op, const Ids& operands, bool mayRegroup);

  /// Plans the steps that give these lists of numbers, and returns their time in nanoseconds.
  double plan(const std::vector<Ids>& outputs, double perNode);
  /// Builds the planned steps, and returns each list as a row.
  Exprs build(const std::vector<Ids>& outputs);

 private:
  struct Product {
    Id a = 0, b = 0;
    bool isNegative = false;
  };
  using Products = std::vector<Product>;

  struct Item {
    /// Null for a given number. All of +, - and * count as `add`, and have `products`.
    const Primitive* op = nullptr;
    Ids operands;
    Products products;
    /// The step or the given tensor that holds it, and where.
    size_t chunk = 0, offset = 0;
    /// The most steps on a path from the given numbers to here.
    int depth = 0;
  };

  /// The products of one step, as [terms, sums]. `early` has the factor that is known first.
  struct Factors {
    Ids late, early;
    std::vector<double> signs;
    /// The last chunk that holds an early factor.
    size_t lastChunk = 0;
    /// The early factors times the signs, once they have been built.
    Expr prepared;
  };

  Id constant(double value);
  bool isConstant(Id x) const { return items_[x].op == nullptr && items_[x].chunk == 0; }
  Products asProducts(Id x) const;
  Products sumOf(Id a, Id b, bool subtracts, size_t mostTerms) const;
  Product productOf(Id a, Id b);
  void orderSteps(const std::vector<int>& heights);
  Exprs gathered(const std::vector<Ids>& lists);
  Factors factorsOf(const Ids& step);
  void prepare(std::map<size_t, Factors>& steps);

  DType dtype_;
  std::vector<Item> items_;
  std::map<std::tuple<const Primitive*, Ids>, Id> made_;
  std::vector<double> constants_;
  std::map<std::pair<bool, double>, Id> constantIds_;
  /// The constants, then the given tensors, then the steps.
  Exprs chunks_;
  /// The first chunks end to end, and where each of them starts.
  Expr known_;
  Ints starts_;
  std::vector<Ids> steps_;
  Id zero_, one_;
};

}  // namespace oge
