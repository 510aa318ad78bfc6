#include "frontends/eager/foreign_call.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <atomic>

#include "backends/aten/tensors.h"
#include "primitives/foreign.h"

namespace oge {
namespace {

std::atomic<Translator> currentTranslator = nullptr;

AtenArgument toArgument(const c10::IValue& value, Exprs::const_iterator& next) {
  if (value.isTensor()) return value.toTensor().defined() ? *next++ : Expr();
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isIntList()) return value.toIntVector();
  if (value.isDoubleList()) return value.toDoubleVector();
  if (!value.isList()) return Expr();
  Exprs items;
  for (const c10::IValue& item : value.toListRef()) {
    items.push_back(item.isBool() ? Expr(item.toBool()) : std::get<Expr>(toArgument(item, next)));
  }
  return items;
}

/// The results' sizes if those of the arguments decide them, as a Meta kernel can tell.
std::optional<std::vector<Ints>> inferredSizes(const ConcreteCall& call) {
  Tensors shapes = tensorsIn(call.arguments);
  if (shapes.empty()) return std::nullopt;
  try {
    for (at::Tensor& tensor : shapes) tensor = tensor.detach().to(at::kMeta);
    std::vector<Ints> sizes;
    for (const at::Tensor& result : run(call.op, withTensors(call.arguments, shapes))) {
      sizes.push_back(result.sizes().vec());
    }
    return sizes;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

bool isPlain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         fromScalarTypeCode(static_cast<int64_t>(tensor.scalar_type())).has_value();
}

}  // namespace

std::set<std::string>& translatedOperators() {
  thread_local std::set<std::string> names;
  return names;
}

void setTranslator(Translator translator) { currentTranslator = translator; }

Exprs foreignCall(const ConcreteCall& call, const std::string& problem) {
  const Tensors results = call.results.empty() ? run(call.op, call.arguments) : call.results;
  Tensors examples = tensorsIn(call.arguments);
  if (!std::ranges::all_of(results, isPlain) || !std::ranges::all_of(examples, isPlain)) {
    refuse(problem);
  }
  // Of constants, eager PyTorch has computed a constant. Only ATen's operators are known to be
  // pure.
  const auto isConstant = [](Expr x) {
    return x.value()->varies == 0 && x.value()->levels.empty() && !x.active();
  };
  if (!call.results.empty() && call.op.schema().name().starts_with("aten::") &&
      std::ranges::all_of(call.operands, isConstant)) {
    Exprs constants;
    for (const at::Tensor& result : results) constants.push_back(toConstant(result));
    return constants;
  }
  // The length of a list may change with the data, and the graph has a fixed number of results.
  const auto isList = [](const c10::Argument& x) {
    return x.type()->kind() == c10::ListType::Kind;
  };
  if (std::ranges::any_of(call.op.schema().returns(), isList)) {
    refuse(problem, "Write it in other operators with onnx_grad_ext.register_decomposition.");
  }
  for (at::Tensor& tensor : examples) tensor = tensor.detach().clone();
  const Arguments arguments = withTensors(call.arguments, examples);
  std::vector<Ints> dynamic;
  for (const Expr operand : call.operands) {
    Ints& axes = dynamic.emplace_back();
    for (int64_t axis = 0; axis < operand.rank(); ++axis) {
      if (!operand.size(axis).integer()) axes.push_back(axis);
    }
  }
  const bool fixed = std::ranges::all_of(dynamic, [](const Ints& axes) { return axes.empty(); });
  const auto sizes = fixed ? inferredSizes(call) : std::nullopt;

  auto foreign = std::make_shared<ForeignCall>();
  foreign->overload = c10::toString(call.op.operator_name());
  foreign->problem = problem;
  for (size_t i = 0; i < results.size(); ++i) {
    const bool known = sizes && i < sizes->size() && results[i].sizes() == (*sizes)[i];
    foreign->types.emplace_back(toDType(results[i].scalar_type()),
                                known ? (*sizes)[i] : Ints(results[i].dim(), -1));
  }
  foreign->arguments = [arguments](const Exprs& tensors) {
    std::vector<AtenArgument> converted;
    auto next = tensors.begin();
    for (const c10::IValue& value : arguments) converted.push_back(toArgument(value, next));
    return converted;
  };
  foreign->translate = [op = call.op, arguments, dynamic](int64_t opset) {
    const Translator translator = currentTranslator;
    return translator != nullptr ? translator(op, arguments, dynamic, opset) : std::nullopt;
  };
  return emitAll(prim::foreign, call.operands, {}, std::move(foreign));
}

}  // namespace oge
