#include "frontends/torchscript/arguments.h"

#include <algorithm>
#include <map>

#include "onnx_grad_ext/error.h"

namespace oge {
namespace {

using c10::TypeKind;

size_t fewestInputs(const c10::TypePtr& type) {
  if (type->kind() == TypeKind::OptionalType || type->kind() == TypeKind::ListType) return 0;
  if (type->kind() != TypeKind::TupleType) return 1;
  size_t count = 0;
  for (const c10::TypePtr& item : type->containedTypes()) count += fewestInputs(item);
  return count;
}

size_t fewestInputs(const c10::Argument& formal) {
  return formal.default_value() ? 0 : fewestInputs(formal.type());
}

[[noreturn]] void misfit(const std::string& problem) {
  throw onnx_grad_ext::ExportError("the inputs do not fit: " + problem + ".");
}

class Dealer {
 public:
  explicit Dealer(const std::vector<GivenInput>& inputs) : inputs_(inputs) {}

  size_t left() const { return inputs_.size() - next_; }
  /// Whether there are inputs for this type, besides those that are `reserved` for later arguments.
  bool canSpare(const c10::TypePtr& type, size_t reserved) const {
    return left() >= reserved + std::max<size_t>(fewestInputs(type), 1);
  }

  Dealt take(const c10::TypePtr& type, size_t reserved) {
    if (type->kind() == TypeKind::OptionalType) {
      const c10::TypePtr item = type->containedType(0);
      return canSpare(item, reserved) ? take(item, reserved) : Dealt();
    }
    Dealt dealt{.type = type};
    if (type->kind() == TypeKind::ListType) {
      dealt.kind = Dealt::Kind::List;
      const c10::TypePtr item = type->containedType(0);
      // An item such as an empty tuple takes nothing.
      for (size_t before = SIZE_MAX; before != next_ && canSpare(item, reserved);) {
        before = next_;
        dealt.items.push_back(take(item, reserved));
      }
    } else if (type->kind() == TypeKind::TupleType) {
      dealt.kind = Dealt::Kind::Tuple;
      reserved += fewestInputs(type);
      for (const c10::TypePtr& item : type->containedTypes()) {
        reserved -= fewestInputs(item);
        dealt.items.push_back(take(item, reserved));
      }
    } else {
      dealt.input = next_++;
      dealt.kind = type->kind() == TypeKind::TensorType ? Dealt::Kind::Tensor : Dealt::Kind::Number;
      if (dealt.kind == Dealt::Kind::Number) dealt.dtype = numberType(type, dealt.input);
    }
    return dealt;
  }

 private:
  DType numberType(const c10::TypePtr& type, size_t input) const {
    static const std::map<TypeKind, DType> numbers = {{TypeKind::IntType, DType::Int64},
                                                      {TypeKind::FloatType, DType::Double},
                                                      {TypeKind::BoolType, DType::Bool}};
    const auto number = numbers.find(type->kind());
    const GivenInput& given = inputs_.at(input);
    if (number == numbers.end() || given.rank != 0 ||
        (isFloating(given.dtype) && !isFloating(number->second))) {
      misfit(c10::str("input number ", input + 1, " cannot be passed for an argument of type ",
                      type->repr_str()));
    }
    return number->second;
  }

  const std::vector<GivenInput>& inputs_;
  size_t next_ = 0;
};

}  // namespace

std::vector<Dealt> dealInputs(c10::ArrayRef<c10::Argument> formals,
                              const std::vector<GivenInput>& inputs) {
  size_t reserved = 0;
  for (const c10::Argument& formal : formals) reserved += fewestInputs(formal);
  if (inputs.size() >= reserved) {
    Dealer dealer(inputs);
    std::vector<Dealt> arguments;
    for (const c10::Argument& formal : formals) {
      reserved -= fewestInputs(formal);
      const std::optional<c10::IValue>& fallback = formal.default_value();
      arguments.push_back(fallback && !dealer.canSpare(formal.type(), reserved)
                              ? Dealt{.value = *fallback}
                              : dealer.take(formal.type(), reserved));
    }
    if (dealer.left() == 0) return arguments;
  }
  std::vector<std::string> names;
  for (const c10::Argument& formal : formals) {
    names.push_back(formal.name() + ": " + formal.type()->repr_str());
  }
  misfit(c10::str("the model takes (", c10::Join(", ", names),
                  "), but the number of inputs given is ", inputs.size()));
}

}  // namespace oge
