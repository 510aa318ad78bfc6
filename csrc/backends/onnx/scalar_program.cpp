#include "backends/onnx/scalar_program.h"

#include <algorithm>
#include <cmath>

#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Every sum of a step is padded to the longest. Two terms give the same sum in any order.
constexpr size_t kMostTerms = 4, kMostTermsInOrder = 2;
constexpr double kPerGatheredNumber = 1.5;

/// All values are single rows, which a product with a row of ones gives too.
Expr asRow(Expr x) { return reshape(x, {1, numel(x.shape())}); }

}  // namespace

ScalarProgram::ScalarProgram(DType dtype)
    : dtype_(dtype), chunks_(1), zero_(constant(0)), one_(constant(1)) {}

ScalarProgram::Id ScalarProgram::constant(double value) {
  for (const double each : {value, -value}) {
    if (!constantIds_.try_emplace({std::signbit(each), each}, items_.size()).second) continue;
    items_.push_back({.offset = constants_.size()});
    constants_.push_back(each);
  }
  return constantIds_.at({std::signbit(value), value});
}

ScalarProgram::Ids ScalarProgram::elementsOf(Expr x) {
  Ids ids(numel(x.shape()).integer().value_or(0));
  if (const auto value = x.number(); value && !std::isnan(*value)) {
    return {Ids(ids.size(), constant(*value))};
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i] = items_.size();
    items_.push_back({.chunk = chunks_.size(), .offset = i});
  }
  chunks_.push_back(x);
  return ids;
}

ScalarProgram::Products ScalarProgram::asProducts(Id x) const {
  if (x == zero_) return {};
  return items_[x].op == &prim::add ? items_[x].products : Products{{x, one_}};
}

/// If there would be too many terms, the operand that is ready first stays a value of its own.
ScalarProgram::Products ScalarProgram::sumOf(Id a, Id b, bool subtracts, size_t mostTerms) const {
  Products first = asProducts(a), second = asProducts(b);
  while (first.size() + second.size() > mostTerms) {
    if (first.size() > 1 && (second.size() < 2 || items_[a].depth < items_[b].depth)) {
      first = {{a, one_}};
    } else {
      second = {{b, one_}};
    }
  }
  for (const Product& term : second)
    first.push_back({term.a, term.b, term.isNegative != subtracts});
  return first;
}

ScalarProgram::Product ScalarProgram::productOf(Id a, Id b) {
  Product product{a, b};
  for (Id* factor : {&product.a, &product.b}) {
    const Products terms = asProducts(*factor);
    if (terms.size() != 1 || terms[0].b != one_) continue;
    *factor = terms[0].a;
    product.isNegative = product.isNegative != terms[0].isNegative;
  }
  if (isConstant(product.a)) std::swap(product.a, product.b);
  return product;
}

ScalarProgram::Id ScalarProgram::apply(const Primitive& op, const Ids& operands, bool mayRegroup) {
  if (const auto found = made_.find({&op, operands}); found != made_.end()) return found->second;
  Item item{.op = &prim::add};
  if (&op == &prim::multiply) {
    item.products = {productOf(operands[0], operands[1])};
  } else if (&op == &prim::negate) {
    item.products = sumOf(zero_, operands[0], true, mayRegroup ? kMostTerms : kMostTermsInOrder);
  } else if (&op == &prim::add || &op == &prim::subtract) {
    item.products = sumOf(operands[0], operands[1], &op == &prim::subtract,
                          mayRegroup ? kMostTerms : kMostTermsInOrder);
  } else {
    item = {.op = &op, .operands = operands};
  }
  for (const Product& term : item.products)
    item.operands.insert(item.operands.end(), {term.a, term.b});
  for (const Id x : item.operands) item.depth = std::max(item.depth, items_[x].depth + 1);
  items_.push_back(std::move(item));
  return made_[{&op, operands}] = items_.size() - 1;
}

/// Each step takes the kind of work that the longest remaining path waits for, and all of that kind
/// that is ready. A height of 0 marks what no output needs.
void ScalarProgram::orderSteps(const std::vector<int>& heights) {
  std::vector<size_t> missing(items_.size());
  std::vector<Ids> users(items_.size());
  Ids ready;
  for (Id id = 0; id < items_.size(); ++id) {
    if (heights[id] == 0 || items_[id].op == nullptr) continue;
    for (const Id x : items_[id].operands) {
      if (items_[x].op == nullptr) continue;
      ++missing[id];
      users[x].push_back(id);
    }
    if (missing[id] == 0) ready.push_back(id);
  }
  while (!ready.empty()) {
    const Primitive* op =
        items_[*std::ranges::max_element(ready, {}, [&](Id x) { return heights[x]; })].op;
    const auto isOther = [&](Id x) { return items_[x].op != op; };
    const auto first = std::stable_partition(ready.begin(), ready.end(), isOther);
    const Ids& step = steps_.emplace_back(first, ready.end());
    ready.erase(first, ready.end());
    for (size_t i = 0; i < step.size(); ++i) {
      items_[step[i]].chunk = chunks_.size() + steps_.size() - 1;
      items_[step[i]].offset = i;
      for (const Id user : users[step[i]]) {
        if (--missing[user] == 0) ready.push_back(user);
      }
    }
  }
}

double ScalarProgram::plan(const std::vector<Ids>& outputs, double perNode) {
  std::vector<int> heights(items_.size());
  for (const Ids& output : outputs) {
    for (const Id x : output) heights[x] = 1;
  }
  for (Id id = items_.size(); id-- > 0;) {
    if (heights[id] == 0) continue;
    for (const Id x : items_[id].operands) heights[x] = std::max(heights[x], heights[id] + 1);
  }
  orderSteps(heights);
  double time = perNode * static_cast<double>(chunks_.size() + 3 * outputs.size());
  for (const Ids& step : steps_) {
    size_t operands = 0;
    for (const Id x : step) operands = std::max(operands, items_[x].operands.size());
    time += perNode * (items_[step[0]].op == &prim::add ? 6 : 3) +
            kPerGatheredNumber * static_cast<double>(operands * step.size());
  }
  return time;
}

/// One row for each list of numbers.
Exprs ScalarProgram::gathered(const std::vector<Ids>& lists) {
  const auto isMissing = [&](Id x) { return items_[x].chunk >= starts_.size(); };
  if (std::ranges::any_of(lists,
                          [&](const Ids& list) { return std::ranges::any_of(list, isMissing); })) {
    Exprs parts;
    if (known_) parts.push_back(known_);
    int64_t length = known_ ? known_.size(1).integer().value_or(0) : 0;
    while (starts_.size() < chunks_.size()) {
      parts.push_back(asRow(chunks_[starts_.size()]));
      starts_.push_back(length);
      length += parts.back().size(1).integer().value_or(0);
    }
    known_ = concat(parts, 1);
  }
  Exprs vectors;
  for (const Ids& list : lists) {
    std::vector<double> positions;
    for (const Id x : list) {
      positions.push_back(static_cast<double>(starts_[items_[x].chunk] + items_[x].offset));
    }
    // An index in int32 is smaller in the file, and faster to read.
    vectors.push_back(emit(prim::gather_elements,
                           {known_, asRow(floatVector(positions, DType::Int32))}, {{"axis", 1}}));
  }
  return vectors;
}

ScalarProgram::Factors ScalarProgram::factorsOf(const Ids& step) {
  size_t terms = 1;
  for (const Id x : step) terms = std::max(terms, items_[x].products.size());
  const Ids padding(terms * step.size(), zero_);
  Factors factors{padding, padding, std::vector<double>(padding.size(), 1)};
  for (size_t i = 0; i < step.size(); ++i) {
    size_t place = i;
    for (auto [late, early, isNegative] : items_[step[i]].products) {
      if (items_[late].chunk < items_[early].chunk) std::swap(late, early);
      const bool takesSign = isNegative && isConstant(early);
      factors.late[place] = late;
      factors.early[place] = takesSign ? constant(-constants_[items_[early].offset]) : early;
      factors.signs[place] = isNegative && !takesSign ? -1 : 1;
      factors.lastChunk = std::max(factors.lastChunk, items_[early].chunk);
      place += step.size();
    }
  }
  return factors;
}

/// In a backward pass, the early factors of all steps come from the forward one. So this takes
/// those of every step that has them by now.
void ScalarProgram::prepare(std::map<size_t, Factors>& steps) {
  Ids all;
  std::vector<double> signs;
  std::vector<Factors*> ready;
  for (auto& [step, factors] : steps) {
    if (factors.prepared || factors.lastChunk >= chunks_.size()) continue;
    ready.push_back(&factors);
    all.insert(all.end(), factors.early.begin(), factors.early.end());
    signs.insert(signs.end(), factors.signs.begin(), factors.signs.end());
  }
  Expr values = gathered({all}).front();
  if (std::ranges::count(signs, -1) != 0) values = values * asRow(floatVector(signs, dtype_));
  size_t start = 0;
  for (Factors* factors : ready) {
    factors->prepared = slice(values, 1, start, factors->early.size());
    start += factors->early.size();
  }
}

Exprs ScalarProgram::build(const std::vector<Ids>& outputs) {
  std::map<size_t, Factors> sums;
  for (size_t i = 0; i < steps_.size(); ++i) {
    if (items_[steps_[i][0]].op == &prim::add) sums[i] = factorsOf(steps_[i]);
  }
  chunks_[0] = floatVector(constants_, dtype_);
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Ids& step = steps_[i];
    if (!sums.contains(i)) {
      std::vector<Ids> operands(items_[step[0]].operands.size());
      for (size_t k = 0; k < operands.size(); ++k) {
        for (const Id x : step) operands[k].push_back(items_[x].operands[k]);
      }
      chunks_.push_back(emit(*items_[step[0]].op, gathered(operands)));
      continue;
    }
    const Factors& factors = sums.at(i);
    if (!factors.prepared) prepare(sums);
    const Expr products = gathered({factors.late}).front() * factors.prepared;
    const size_t terms = factors.late.size() / step.size();
    const Expr ones = asRow(floatVector(std::vector<double>(terms, 1), dtype_));
    chunks_.push_back(terms == 1 ? products
                                 : matmul(ones, reshape(products, {terms, step.size()})));
    sums.erase(i);
  }
  return gathered(outputs);
}

}  // namespace oge
