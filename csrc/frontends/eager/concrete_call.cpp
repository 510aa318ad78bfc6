#include "frontends/eager/concrete_call.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "backends/aten/tensors.h"
#include "ir/sizes.h"

namespace oge {
namespace {

thread_local const RealCall* innermostCall = nullptr;

c10::IValue mapTensors(const c10::IValue& value,
                       const std::function<at::Tensor(const at::Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(mapTensors(item, function));
  return mapped;
}

/// The argument with a stand-in for each tensor, whose value is added to `operands`.
c10::IValue toValue(const Argument& argument, const c10::TypePtr& declared, Exprs& operands,
                    bool withStandIns) {
  if (argument.isNone()) return {};
  const c10::TypePtr type =
      declared->kind() == c10::TypeKind::OptionalType ? declared->containedType(0) : declared;
  if (argument.text) {
    if (type->kind() == c10::TypeKind::DeviceObjType) return c10::Device(*argument.text);
    return *argument.text;
  }
  if (argument.isList) {
    c10::impl::GenericList items(type->containedType(0));
    for (const Argument& item : argument.items) {
      items.push_back(toValue(item, type->containedType(0), operands, withStandIns));
    }
    return items;
  }
  const Expr value = argument.value;
  if (type->kind() == c10::TypeKind::TensorType) {
    operands.push_back(value.asWeak(false));
    return withStandIns ? standIn(value) : at::Tensor();
  }
  if (const auto integer = value.integer()) {
    return value.dtype() == DType::Bool ? c10::IValue(*integer != 0) : c10::IValue(*integer);
  }
  if (const auto number = value.number()) return *number;
  refuse("a number that it is given is known only at run time",
         "Pass the number in a tensor, or read it from a tensor's shape in the decomposition.");
}

}  // namespace

Tensors tensorsIn(const Arguments& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    mapTensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

Arguments withTensors(const Arguments& values, const Tensors& tensors) {
  Arguments mapped;
  size_t next = 0;
  for (const c10::IValue& value : values) {
    mapped.push_back(mapTensors(value, [&](const at::Tensor&) { return tensors.at(next++); }));
  }
  return mapped;
}

std::optional<c10::OperatorHandle> pureOperator(const Call& call) {
  auto op = c10::Dispatcher::singleton().findSchema({call.name, call.overload});
  if (!op || op->schema().hasAnyAliasInfo() || op->schema().returns().empty()) return std::nullopt;
  const auto givesTensors = [](const c10::Argument& result) {
    return result.type()->isSubtypeOf(*c10::TensorType::get()) ||
           result.type()->isSubtypeOf(*c10::ListType::ofTensors());
  };
  return std::ranges::all_of(op->schema().returns(), givesTensors) ? op : std::nullopt;
}

Tensors run(const c10::OperatorHandle& op, Arguments arguments) {
  op.callBoxed(arguments);
  return tensorsIn(arguments);
}

at::Tensor standIn(Expr value) {
  constexpr int64_t kUnknownSize = 2;
  Ints sizes;
  for (const Expr size : value.shape()) sizes.push_back(exampleOf(size).value_or(kUnknownSize));
  at::Tensor zeros = at::zeros(sizes, toScalarType(value.dtype()));
  if (!isInexact(value.dtype())) return zeros;
  // In (0, 1) and without a pattern, which suits most functions. No random number is drawn.
  const at::Tensor steps = at::arange(zeros.numel(), at::kDouble).reshape(sizes);
  return zeros.copy_(0.5 + 0.4 * at::sin(steps * steps + 1));
}

RealCall::RealCall(const Call& call, const Arguments& arguments, const Tensors& results)
    : call_(call),
      arguments_(arguments),
      results_(results),
      outer_(std::exchange(innermostCall, this)) {}

RealCall::~RealCall() { innermostCall = outer_; }

ConcreteCall concreteCall(const c10::OperatorHandle& op, const Call& call) {
  const bool real = innermostCall != nullptr && innermostCall->call_.name == call.name &&
                    innermostCall->call_.overload == call.overload;
  ConcreteCall concrete{op, {}, {}, {}};
  for (const c10::Argument& declared : op.schema().arguments()) {
    concrete.arguments.push_back(
        toValue(call.argument(declared.name().c_str()), declared.type(), concrete.operands, !real));
  }
  if (real) {
    concrete.arguments = innermostCall->arguments_;
    concrete.results = innermostCall->results_;
  }
  return concrete;
}

}  // namespace oge
