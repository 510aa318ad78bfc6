#include "ir/graph.h"

#include "ir/leaves.h"
#include "ir/walk.h"

namespace oge {
namespace {

template <class T>
const T& attribute(const Node& node, const char* name) {
  const auto found = node.attributes.find(name);
  const T* value = found == node.attributes.end() ? nullptr : std::get_if<T>(&found->second);
  if (value == nullptr) {
    const std::string what = std::string(node.op->name) + " has the attribute " + name;
    expect(false, what.c_str());
  }
  return *value;  // NOLINT(clang-analyzer-core.uninitialized.UndefReturn): expect has thrown.
}

/// The "value" of the scalar constant that x is, or is an expansion of.
const Attribute* uniformValue(Expr x) {
  if (!x) return nullptr;
  while (x.node().op->repeats) x = x.node()[0];
  if (!x.is(prim::constant)) return nullptr;
  const auto found = x.node().attributes.find("value");
  return found == x.node().attributes.end() ? nullptr : &found->second;
}

}  // namespace

Expr Expr::boolLiteral(bool number) { return integerScalar(number ? 1 : 0, DType::Bool).asWeak(); }
Expr Expr::integerLiteral(int64_t number) { return integerScalar(number).asWeak(); }
Expr Expr::floatLiteral(double number) { return scalar(number, DType::Double).asWeak(); }

DType Expr::dtype() const {
  expect(value_ != nullptr, "an operand is not None");
  return value_->type.dtype;
}

const Shape& Expr::shape() const {
  expect(value_ != nullptr, "an operand is not None");
  return value_->type.shape;
}

Expr Expr::size(int64_t axis) const {
  const int64_t index = wrapAxis(axis, rank());
  return rank() == 0 ? Expr(1) : shape()[index];
}

bool Expr::active() const { return value_ != nullptr && value_->active; }

std::optional<double> Expr::number() const {
  const Attribute* value = uniformValue(*this);
  if (value == nullptr) return std::nullopt;
  if (const auto* whole = std::get_if<int64_t>(value)) return static_cast<double>(*whole);
  return std::get<double>(*value);
}

std::optional<int64_t> Expr::integer() const {
  const auto* whole = std::get_if<int64_t>(uniformValue(*this));
  return whole == nullptr ? std::nullopt : std::optional(*whole);
}

Exprs Node::inputsFrom(size_t first) const {
  return {inputs.begin() + static_cast<std::ptrdiff_t>(first), inputs.end()};
}

Exprs Node::dependencies() const {
  Exprs all = inputs;
  for (const Block* each : blocks)
    all.insert(all.end(), each->captures.begin(), each->captures.end());
  return all;
}

int64_t Node::integer(const char* name) const { return attribute<int64_t>(*this, name); }
double Node::number(const char* name) const { return attribute<double>(*this, name); }
const std::string& Node::text(const char* name) const {
  return attribute<std::string>(*this, name);
}
const Ints& Node::integers(const char* name) const { return attribute<Ints>(*this, name); }
const std::vector<double>& Node::numbers(const char* name) const {
  return attribute<std::vector<double>>(*this, name);
}

std::vector<const Node*> schedule(const Exprs& roots, const Block* block) {
  return nodesBehind(roots, [&](Expr x) { return x && x.node().block == block; });
}

}  // namespace oge
