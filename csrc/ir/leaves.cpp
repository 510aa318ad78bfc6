#include "ir/leaves.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "ir/sizes.h"

namespace oge {
namespace {

DType dtypeOf(const Node& node) { return static_cast<DType>(node.integer("dtype")); }
int64_t code(DType dtype) { return static_cast<int64_t>(dtype); }

Types inferFixed(const Node& node) {
  return {{dtypeOf(node), node.has("sizes") ? toShape(node.integers("sizes")) : Shape{}}};
}

/// Rounds to the nearest value of a floating dtype.
double rounded(double value, DType dtype) {
  if (dtype == DType::Double || !std::isfinite(value)) return value;
  const double magnitude = std::max(std::abs(value), tinyOf(dtype));
  const double spacing = std::ldexp(epsilonOf(dtype), std::ilogb(magnitude));
  const double nearest = std::nearbyint(value / spacing) * spacing;
  if (std::abs(nearest) <= largestOf(dtype)) return nearest;
  return std::copysign(std::numeric_limits<double>::infinity(), value);
}

/// The bits of a value that float16 can hold exactly.
uint16_t halfBits(double value) {
  const unsigned sign = std::signbit(value) ? 0x8000U : 0U;
  const double magnitude = std::abs(value);
  unsigned rest = 0;
  if (!std::isfinite(value)) {
    rest = std::isnan(value) ? 0x7e00U : 0x7c00U;
  } else {
    // The leading one of a normal number carries into the exponent's field.
    const int exponent = std::ilogb(std::max(magnitude, tinyOf(DType::Half)));
    rest = (static_cast<unsigned>(exponent + 14) << 10U) +
           static_cast<unsigned>(std::ldexp(magnitude, 10 - exponent));
  }
  return static_cast<uint16_t>(sign | rest);
}

/// An element, in the low bytes of a word.
uint64_t floatBits(double value, DType dtype) {
  if (dtype == DType::Double) return std::bit_cast<uint64_t>(value);
  if (dtype == DType::Half) return halfBits(value);
  const auto single = std::bit_cast<uint32_t>(static_cast<float>(value));
  return dtype == DType::Float ? single : single >> 16U;
}

std::shared_ptr<const Bytes> pack(const std::vector<uint64_t>& words, DType dtype) {
  static_assert(std::endian::native == std::endian::little, "ONNX stores little-endian data");
  const size_t width = byteSize(dtype);
  auto storage = std::make_shared<std::vector<char>>(std::max<size_t>(words.size() * width, 1));
  for (size_t i = 0; i < words.size(); ++i) std::memcpy(&(*storage)[i * width], &words[i], width);
  auto bytes = std::make_shared<Bytes>();
  bytes->data = storage->data();
  bytes->size = words.size() * width;
  bytes->owner = std::move(storage);
  return bytes;
}

Expr emitLeaf(const Primitive& op, DType dtype, Attributes attributes,
              std::shared_ptr<const Bytes> bytes) {
  attributes["dtype"] = code(partOf(dtype));
  if (isComplex(dtype)) {
    attributes["pairs"] = int64_t{1};
    for (auto& [name, value] : attributes) {
      if (name.ends_with("sizes")) std::get<Ints>(value).push_back(2);
    }
  }
  return emit(op, {}, std::move(attributes), std::move(bytes));
}

struct Deferred : Payload {
  explicit Deferred(const Refusal& error) : refusal(std::make_exception_ptr(error)) {}
  std::exception_ptr refusal;
};

/// Inputs: the operands, then the sizes of every result, with -1 for an unknown one.
Types inferPoison(const Node& node) {
  Types types;
  auto next = static_cast<size_t>(node.integer("operands"));
  const Ints& ranks = node.integers("ranks");
  for (size_t i = 0; i < ranks.size(); ++i) {
    Type& type = types.emplace_back(Type{static_cast<DType>(node.integers("dtypes")[i]), {}});
    for (int64_t axis = 0; axis < ranks[i]; ++axis, ++next) {
      type.shape.push_back(node[next].integer() == -1 ? Expr() : node[next]);
    }
  }
  return types;
}

Exprs pullBackPoison(const Node& node, const Exprs& /*g*/, const std::vector<bool>& /*wanted*/) {
  raisePoison(node);
}

}  // namespace

namespace prim {

const Primitive input{.name = "input", .varies = kWithData, .infer = [](const Node& node) -> Types {
                        Shape shape;
                        for (const int64_t size : node.integers("sizes"))
                          shape.push_back(size < 0 ? Expr() : size);
                        return {{dtypeOf(node), shape}};
                      }};

const Primitive weight{.name = "weight", .varies = kWithWeights, .infer = inferFixed};
const Primitive constant{.name = "constant", .infer = inferFixed};
const Primitive parameter{.name = "parameter", .unique = true, .varies = kWithData};
const Primitive poison{
    .name = "poison",
    .unique = true,
    .varies = kWithData,
    .infer = inferPoison,
    .pullback = pullBackPoison,
    .takesComplex = true,
};

}  // namespace prim

Expr input(const std::string& name, DType dtype, const std::vector<Axis>& axes,
           std::shared_ptr<const Bytes> initial) {
  Attributes attributes{{"name", name}};
  Ints sizes;
  for (const Axis& axis : axes) {
    if (!axis.name.empty()) attributes["axis" + std::to_string(sizes.size())] = axis.name;
    sizes.push_back(axis.name.empty() ? axis.size : -1);
  }
  attributes["sizes"] = sizes;
  if (initial) {
    std::ranges::transform(axes, sizes.begin(), &Axis::size);
    attributes["first_sizes"] = sizes;
  }
  const Expr x = emitLeaf(prim::input, dtype, std::move(attributes), std::move(initial));

  Shape& shape = x.value()->type.shape;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i].name.empty()) continue;
    size_t first = 0;
    while (axes[first].name != axes[i].name) ++first;
    shape[i] = axes[i].sameAs ? axes[i].sameAs.asWeak() : shape[first];
    shape[i].value()->example = axes[i].size;
  }
  return x;
}

Expr weight(const std::string& name, DType dtype, const Ints& sizes,
            std::shared_ptr<const Bytes> bytes) {
  return emitLeaf(prim::weight, dtype, {{"name", name}, {"sizes", sizes}}, std::move(bytes));
}

Expr scalar(double value, DType dtype) {
  if (isFloating(dtype)) {
    return emit(prim::constant, {}, {{"dtype", code(dtype)}, {"value", rounded(value, dtype)}});
  }
  if (dtype == DType::Bool) return integerScalar(value != 0 ? 1 : 0, dtype);
  if (std::isnan(value) || value <= -0x1p63) return integerScalar(INT64_MIN, dtype);
  return integerScalar(value >= 0x1p63 ? INT64_MAX : static_cast<int64_t>(value), dtype);
}

Expr integerScalar(int64_t value, DType dtype) {
  if (isComplex(dtype)) refuseComplex();
  if (isFloating(dtype)) return scalar(static_cast<double>(value), dtype);
  if (dtype == DType::Bool) value = value != 0 ? 1 : 0;
  if (dtype == DType::UInt8) value = static_cast<uint8_t>(value);
  if (dtype == DType::Int8)
    value = static_cast<int8_t>(value);  // NOLINT(bugprone-signed-char-misuse)
  if (dtype == DType::Int16) value = static_cast<int16_t>(value);
  if (dtype == DType::Int32) value = static_cast<int32_t>(value);
  return emit(prim::constant, {}, {{"dtype", code(dtype)}, {"value", value}});
}

Expr constant(DType dtype, const Ints& sizes, std::shared_ptr<const Bytes> bytes) {
  return emitLeaf(prim::constant, dtype, {{"sizes", sizes}}, std::move(bytes));
}

// Vectors keep their elements as an attribute rather than as Bytes, so that equal ones are shared.
Expr integerVector(const Ints& values) {
  return emit(prim::constant, {},
              {{"dtype", code(DType::Int64)},
               {"sizes", Ints{static_cast<int64_t>(values.size())}},
               {"elements", values}});
}

Expr floatVector(const std::vector<double>& values, DType dtype) {
  Ints words;
  for (const double value : values) {
    words.push_back(isFloating(dtype)
                        ? static_cast<int64_t>(floatBits(rounded(value, dtype), dtype))
                        : static_cast<int64_t>(value));
  }
  return emit(prim::constant, {},
              {{"dtype", code(dtype)},
               {"sizes", Ints{static_cast<int64_t>(values.size())}},
               {"elements", words}});
}

std::shared_ptr<const Bytes> bytesOf(const Node& constant) {
  if (constant.payload) return std::static_pointer_cast<const Bytes>(constant.payload);
  const DType dtype = dtypeOf(constant);
  if (constant.has("elements")) {
    const Ints& elements = constant.integers("elements");
    return pack({elements.begin(), elements.end()}, dtype);
  }
  if (isFloating(dtype)) return pack({floatBits(constant.number("value"), dtype)}, dtype);
  return pack({static_cast<uint64_t>(constant.integer("value"))}, dtype);
}

std::optional<Ints> integersOf(Expr x) {
  if (!x.is(prim::constant) || x.dtype() != DType::Int64) return std::nullopt;
  const auto bytes = bytesOf(x.node());
  Ints values(bytes->size / sizeof(int64_t));
  if (!values.empty()) std::memcpy(values.data(), bytes->data, bytes->size);
  return values;
}

Exprs poison(const Refusal& refusal, const Types& types, const Exprs& operands) {
  Exprs inputs = operands;
  Ints dtypes;
  Ints ranks;
  for (const Type& type : types) {
    dtypes.push_back(code(type.dtype));
    ranks.push_back(static_cast<int64_t>(type.shape.size()));
    for (const Expr size : type.shape) inputs.push_back(size ? size : Expr(-1));
  }
  return emitAll(
      prim::poison, std::move(inputs),
      {{"operands", static_cast<int64_t>(operands.size())}, {"dtypes", dtypes}, {"ranks", ranks}},
      std::make_shared<Deferred>(refusal));
}

void raisePoison(const Node& poison) { std::rethrow_exception(poison.data<Deferred>().refusal); }

}  // namespace oge
