// Questions about tensors, conversions between tensors and numbers, and ATen's operators.
#include <algorithm>
#include <set>

#include "backends/aten/tensors.h"
#include "frontends/torchscript/interpreter.h"
#include "primitives/all.h"

namespace oge::script {
namespace {

using Kind = Item::Kind;
using NameSet = std::set<std::string>;

/// These give a view or the tensor itself where they can, and else a copy.
const NameSet& mayCopy() {
  static const NameSet names = {"reshape", "reshape_as", "flatten",
                                "ravel",   "contiguous", "pin_memory"};
  return names;
}

/// These give the tensor itself if nothing is to be done, though not all of their schemas say so.
const NameSet& mayReturnItself() {
  static const NameSet names = {
      "to",      "type_as",         "cpu",           "cuda",
      "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"};
  return names;
}

/// From contiguous tensors these give contiguous ones, as do factories and pointwise operators.
const NameSet& keepContiguous() {
  static const NameSet names = {"view",      "view_as",    "reshape",   "reshape_as", "flatten",
                                "ravel",     "unflatten",  "squeeze",   "unsqueeze",  "detach",
                                "data",      "clone",      "to",        "linear",     "mm",
                                "addmm",     "cat",        "stack",     "zeros_like", "ones_like",
                                "full_like", "empty_like", "new_zeros", "new_ones",   "new_full",
                                "new_empty", "repeat",     "sum",       "mean"};
  return names;
}

Item named(const torch::jit::Node& node, const Items& inputs, const std::string& name) {
  const std::optional<int> place = node.schema().argumentIndexWithName(name);
  return place ? inputs.at(*place) : Item();
}

DType toDType(const Item& code) {
  const std::optional<int64_t> known = code.number.integer();
  if (!known) refuse("a dtype is only known at run time");
  return oge::toDType(static_cast<at::ScalarType>(*known));
}

/// The number that item() gives.
Expr widened(Expr x) {
  if (x.dtype() == DType::Bool) return x;
  if (isComplex(x.dtype())) return cast(x, DType::ComplexDouble);
  return cast(x, isFloating(x.dtype()) ? DType::Double : DType::Int64);
}

/// Whether a call of one of mayReturnItself() has nothing to do, if its tensor is on the right
/// device.
bool changesNothing(const Call& call, Expr result) {
  const bool drops = call.has("train") && call.flag("train") && call["p"].number() != 0.0;
  return !drops && !call.flag("copy") &&
         result.dtype() == call.arguments[0].second.variable->state.value.dtype();
}

}  // namespace

Item Interpreter::newTensor(Expr value) {
  Variable* tensor = memory_.functionaliser().create(gradMode_ ? value.asWeak(false)
                                                               : stopGradient(value).asWeak(false));
  memory_.contiguous.insert(tensor);
  return Item::ofTensor(tensor);
}

Interpreter::Outcome Interpreter::describeTensor(const JitNode& node, const Items& inputs) {
  if (inputs.empty() || node.input(0)->type()->kind() != c10::TypeKind::TensorType ||
      node.outputs().size() != 1 || node.output()->type()->kind() == c10::TypeKind::TensorType) {
    return {};
  }
  const std::string name = nameOf(node);
  Variable* tensor = tensorOf(inputs[0]);
  const Expr x = memory_.read(tensor);
  const auto number = [](Expr value) { return Items{Item::ofNumber(value)}; };
  if (name == "size" && inputs.size() == 2) {
    const std::optional<int64_t> axis = numberOf(inputs[1]).integer();
    if (axis) return number(x.shape().at(wrapAxis(*axis, x.rank())));
    ++detours_;
    return number(gather(stack(x.shape(), 0), 0, inputs[1].number));
  }
  if (name == "size" || name == "shape") {
    Items sizes;
    for (Expr size : x.shape()) sizes.push_back(Item::ofNumber(size));
    return Items{listOf(node, sizes)};
  }
  if (name == "dim" || name == "ndim") return number(x.rank());
  if (name == "numel") return number(numel(x.shape()));
  if (name == "len") return number(x.shape().at(wrapAxis(0, x.rank())));
  if (name == "dtype") return number(scalarTypeCode(x.dtype()));
  if (name == "element_size" || name == "itemsize") return number(byteSize(x.dtype()));
  if (name == "layout") return number(static_cast<int64_t>(at::kStrided));
  if (name == "device") return Items{Item::ofConstant(host_.device)};
  if (name == "get_device") return number(host_.device.index());
  if (name == "is_cuda") return number(host_.device.is_cuda());
  if (name == "is_cpu") return number(host_.device.is_cpu());
  if (name == "is_floating_point") return number(isFloating(x.dtype()));
  if (name == "is_complex") return number(isComplex(x.dtype()));
  if (name == "requires_grad") return number(tensor->requiresGrad());
  if (name == "is_leaf") return number(tensor->state.isLeaf);
  if (name == "retains_grad") return number(tensor->state.retainsGrad);
  if (name == "is_contiguous" && memory_.contiguous.contains(tensor) && inputs.size() == 1)
    return number(true);
  static const NameSet never = {"is_sparse",    "is_sparse_csr", "is_mkldnn",
                                "is_quantized", "is_meta",       "is_nested",
                                "is_mps",       "is_xpu",        "is_xla"};
  if (never.contains(name)) return number(false);
  if (name == "is_same_size") {
    const Expr other = memory_.read(tensorOf(inputs[1]));
    Expr same = x.rank() == other.rank();
    for (int64_t i = 0; i < x.rank() && same.integer() != 0; ++i)
      same = same & eq(x.size(i), other.size(i));
    return number(same);
  }
  if (name == "Int" || name == "IntImplicit")
    return number(cast(numberOf(inputs[0]), DType::Int64));
  if (name == "Float" || name == "FloatImplicit")
    return number(cast(numberOf(inputs[0]), DType::Double));
  if (name == "Bool" || name == "is_nonzero") return number(cast(numberOf(inputs[0]), DType::Bool));
  if (name == "item" || name == "ScalarImplicit") return number(widened(numberOf(inputs[0])));
  if (name == "tolist") return Items{toList(widened(stopGradient(x)), node.output()->type())};
  if (name == "unbind") {
    const int64_t axis = wrapAxis(numberOf(inputs[1]).integer().value_or(x.rank()), x.rank());
    if (x.size(axis).integer()) return {};
    const auto rows = [axis](Expr whole) { return moveAxis(whole, axis, 0); };
    Variable* run = memory_.functionaliser().createView(tensor, rows, !gradMode_);
    return Items{listOf(node, {{.kind = Kind::Steps, .tensor = run}})};
  }
  return {};
}

Item Interpreter::toList(Expr x, const c10::TypePtr& type) {
  if (type->kind() != c10::TypeKind::ListType) return Item::ofNumber(reshape(x, {}));
  Items items;
  if (x.rank() == 1 && !x.size(0).integer()) {
    items.push_back({.kind = Kind::Steps, .tensor = newTensor(x).tensor, .ofNumbers = true});
  } else {
    const int64_t count =
        fixedSize(x.shape().at(wrapAxis(0, x.rank())), "the length of a nested list");
    for (int64_t i = 0; i < count; ++i)
      items.push_back(toList(select(x, 0, i), type->containedType(0)));
  }
  return memory_.create(Container::Kind::List, type, std::move(items));
}

Expr Interpreter::tensorFrom(const Item& data) {
  if (!data.is(Kind::Container)) return numberOf(data).asWeak(false);
  std::vector<Piece> pieces;
  for (const Item& item : memory_.look(data.container).items) {
    pieces.push_back(item.is(Kind::Steps) ? Piece{memory_.read(item.tensor), true}
                                          : Piece{tensorFrom(item)});
  }
  if (!pieces.empty()) return stackPieces(pieces);
  const c10::TypeKind element = data.container->type->containedType(0)->kind();
  return zeros({Expr(0)}, element == c10::TypeKind::IntType ? DType::Int64 : DType::Double);
}

Interpreter::Outcome Interpreter::convertTensor(const JitNode& node, const Items& inputs) {
  const std::string name = nameOf(node);
  if (name == "NumToTensor") return Items{newTensor(numberOf(inputs[0]))};
  if (name == "_shape_as_tensor") {
    const Shape shape = memory_.read(tensorOf(inputs[0])).shape();
    return Items{newTensor(shape.empty() ? zeros({Expr(0)}, DType::Int64) : stack(shape, 0))};
  }
  if (name != "tensor" && name != "as_tensor") return {};
  const Item dtype = named(node, inputs, "dtype");
  if (inputs[0].is(Kind::Tensor)) {
    const Expr x = memory_.read(inputs[0].tensor);
    return dtype.number && toDType(dtype) != x.dtype() ? Items{newTensor(cast(x, toDType(dtype)))}
                                                       : Items{inputs[0]};
  }
  const Expr x = tensorFrom(inputs[0]);
  const DType natural = defaultTypeOf(x.dtype());
  const Item made = newTensor(cast(x, dtype.number ? toDType(dtype) : natural));
  if (const Item required = named(node, inputs, "requires_grad");
      required.number && required.number.integer() == 1) {
    memory_.functionaliser().setRequiresGrad(made.tensor, true);
    memory_.gradHolders.push_back(made.tensor);
  }
  return Items{made};
}

/// stack and cat of a list whose length is only known at run time.
Interpreter::Outcome Interpreter::joinSteps(const JitNode& node, const Items& inputs) {
  const std::string name = nameOf(node);
  const bool joins = name == "stack" || name == "cat" || name == "concat" || name == "concatenate";
  if (!joins || inputs.size() != 2 || !inputs[0].container->hasSteps()) return {};
  const std::vector<Piece> pieces = memory_.piecesOf(memory_.look(inputs[0].container).items);
  const int64_t dim = fixedSize(numberOf(inputs[1]), "the axis");
  if (name == "stack") return Items{newTensor(moveAxis(stackPieces(pieces), 0, dim))};
  Exprs parts;
  for (const Piece& piece : pieces) {
    const int64_t axis = wrapAxis(dim, piece.value.rank() - (piece.isRun ? 1 : 0));
    parts.push_back(piece.isRun ? flatten(moveAxis(piece.value, 0, axis), axis, axis + 1)
                                : piece.value);
  }
  return Items{newTensor(concat(parts, dim))};
}

Argument Interpreter::toArgument(const Item& item) {
  const Item there = known(item);
  Argument argument;
  argument.value = there.number;
  if (there.is(Kind::Tensor)) {
    argument.variable = memory_.current(there.tensor);
  } else if (there.is(Kind::Container)) {
    argument.isList = true;
    for (const Item& part : itemsOf(there)) argument.items.push_back(toArgument(part));
  } else if (there.constant.isString()) {
    argument.text = there.constant.toStringRef();
  } else if (there.constant.isDevice()) {
    argument.text = there.constant.toDevice().str();
  }
  return argument;
}

Items Interpreter::callAten(const JitNode& node, const Items& inputs) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  if (schema == nullptr || schema->arguments().size() != inputs.size()) {
    refuse("this construct of TorchScript is not supported", "Write it another way.");
  }
  const std::string name = nameOf(node);
  Call call{.name = schema->name(), .overload = schema->overload_name()};
  std::vector<Variable*> written;
  bool allContiguous = true;
  bool anyTensor = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::Argument& declared = schema->arguments()[i];
    const c10::AliasInfo* alias = declared.alias_info();
    if (alias != nullptr && !alias->containedTypes().empty())
      alias = &alias->containedTypes().front();
    const bool isTensor = declared.type()->kind() == c10::TypeKind::TensorType;
    // A trace's wrapped number is a tensor to the schema, but still yields to other dtypes.
    Argument argument = toArgument(isTensor ? Item::ofTensor(tensorOf(inputs[i])) : inputs[i]);
    if (isTensor && inputs[i].is(Kind::Number)) argument.value = inputs[i].number;
    argument.written = alias != nullptr && alias->isWrite();
    argument.aliased = alias != nullptr && !alias->isWrite() && !mayReturnItself().contains(name);
    argument.isOut = declared.is_out();
    for (const Argument& part :
         argument.isList ? argument.items : std::vector<Argument>{argument}) {
      if (part.variable == nullptr) continue;
      anyTensor = true;
      allContiguous = allContiguous && memory_.contiguous.contains(part.variable);
      if (argument.written) written.push_back(part.variable);
    }
    call.arguments.emplace_back(declared.name(), std::move(argument));
  }

  // Without an example, strides are known only as far as they have been followed.
  const bool reformats = call.has("memory_format") && call.integer("memory_format") > 1;
  const bool unsure = mayCopy().contains(name) && (!allContiguous || reformats);
  if (name == "contiguous" && !unsure) return {inputs[0]};
  const bool moves =
      name == "cuda" ||
      (name == "cpu" ? !host_.device.is_cpu()
                     : call.has("device") && call.text("device") != host_.device.str());
  if (name == "cpu" || name == "cuda") call.name = "aten::clone";
  const std::vector<Argument> made =
      memory_.functionaliser().call(call, gradMode_, [&](size_t) { return !unsure; });

  const bool contiguous =
      !reformats && (name == "contiguous" || !anyTensor ||
                     (allContiguous &&
                      (keepContiguous().contains(name) ||
                       std::ranges::count(node.getOperator().getTags(), at::Tag::pointwise) != 0)));
  Items results;
  for (size_t i = 0; i < made.size(); ++i) {
    Variable* tensor = made[i].variable;
    results.push_back(tensor != nullptr ? Item::ofTensor(tensor) : Item());
    if (i < written.size() && tensor != nullptr && tensor != written[i]) {
      memory_.forward(written[i], tensor);
      written[i] = nullptr;
    } else if (contiguous && tensor != nullptr) {
      memory_.contiguous.insert(tensor);
    }
  }
  for (Variable* tensor : written) {
    if (tensor != nullptr && name != "detach_") memory_.didWrite(tensor, gradMode_);
  }
  const bool idle =
      mayReturnItself().contains(name) && changesNothing(call, memory_.read(results[0].tensor));
  if (idle && !moves && !reformats) return {inputs[0]};
  if (idle || unsure) memory_.mayShare(results[0].tensor, call.arguments[0].second.variable);

  if (node.outputs().size() == 1 && node.output()->type()->kind() == c10::TypeKind::ListType) {
    if (node.output()->type()->containedType(0)->kind() != c10::TypeKind::TensorType)
      refuse("it gives a list of numbers");
    return {listOf(node, results)};
  }
  results.resize(node.outputs().size(), Item());
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].is(Kind::None)) {
      results[i] = Item::unknown(Refusal(Builder::current().origin(),
                                         c10::str("its result ", i, " is not supported"), ""));
    } else if (node.output(i)->type()->kind() != c10::TypeKind::TensorType) {
      results[i] = Item::ofNumber(widened(numberOf(results[i])));
    }
  }
  return results;
}

}  // namespace oge::script
