#include "staging/item.h"

#include <algorithm>

#include "primitives/all.h"

namespace oge::script {
namespace {

Shape elementShape(const Piece& piece) {
  const Shape& shape = piece.value.shape();
  return {shape.begin() + (piece.isRun ? 1 : 0), shape.end()};
}

std::optional<c10::IValue> knownContainer(Container& container) {
  const bool isList = container.kind == Container::Kind::List;
  if (container.contents.lost || (!isList && container.kind != Container::Kind::Tuple)) return {};
  ++container.reads;
  std::vector<c10::IValue> values;
  for (const Item& item : container.contents.items) {
    std::optional<c10::IValue> value = knownValue(item);
    if (!value) return {};
    values.push_back(std::move(*value));
  }
  if (!isList) return c10::ivalue::Tuple::create(std::move(values));
  c10::impl::GenericList list(container.type->containedType(0));
  for (c10::IValue& value : values) list.push_back(std::move(value));
  return list;
}

}  // namespace

bool Container::hasSteps() const {
  return std::ranges::any_of(contents.items, [](const Item& x) { return x.is(Item::Kind::Steps); });
}

bool identical(const Item& a, const Item& b) {
  if (a.kind != b.kind || a.present != b.present) return false;
  if (a.is(Item::Kind::Constant)) {
    const bool comparable = a.constant.isString() || a.constant.isDevice() || a.constant.isEnum();
    return comparable ? a.constant == b.constant : a.constant.is(b.constant);
  }
  return a.tensor == b.tensor && a.number == b.number && a.container == b.container;
}

std::optional<c10::IValue> knownValue(const Item& item) {
  if (item.present) return {};
  if (item.is(Item::Kind::None) || item.is(Item::Kind::Constant)) return item.constant;
  if (item.is(Item::Kind::Container)) return knownContainer(*item.container);
  if (!item.is(Item::Kind::Number)) return {};
  if (const auto whole = item.number.integer()) {
    return item.number.dtype() == DType::Bool ? c10::IValue(*whole != 0) : c10::IValue(*whole);
  }
  if (const auto real = item.number.number()) return *real;
  return {};
}

Expr toNumber(const c10::IValue& number) {
  if (number.isBool()) return number.toBool();
  return number.isInt() ? Expr(number.toInt()) : Expr(number.toDouble());
}

bool canStack(const std::vector<Piece>& pieces) {
  const Shape first = elementShape(pieces.front());
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    const Shape shape = elementShape(piece);
    if (piece.value.dtype() != pieces.front().value.dtype() || shape.size() != first.size()) {
      return false;
    }
    if (piece.isRun || pieces.front().isRun) return true;
    return std::ranges::equal(shape, first, [](Expr a, Expr b) {
      const Builder& builder = Builder::current();
      return !builder.visible(a) || !builder.visible(b) || !provablyDifferent(a, b);
    });
  });
}

Expr stackPieces(const std::vector<Piece>& pieces) {
  if (!canStack(pieces)) {
    refuse("a list whose length or index is only known at run time holds unlike tensors",
           "Give them one shape and dtype, or fix the number of iterations.");
  }
  // A run may be empty, and then its other sizes mean nothing.
  const auto single = std::ranges::find(pieces, false, &Piece::isRun);
  const Shape element = elementShape(single == pieces.end() ? pieces.back() : *single);
  Exprs parts;
  for (const Piece& piece : pieces) {
    Shape shape = element;
    shape.insert(shape.begin(), piece.isRun ? piece.value.size(0) : Expr(1));
    parts.push_back(piece.isRun ? reshape(piece.value, shape) : unsqueeze(piece.value, 0));
  }
  return concat(parts, 0);
}

}  // namespace oge::script
