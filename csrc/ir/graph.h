// The graph: immutable nodes in SSA form, owned by a Builder. A node's id is above those of all
// that it depends on. There is no list of nodes: a program is whatever its results reach.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "ir/dtype.h"
#include "ir/error.h"

namespace oge {

struct Node;
struct Primitive;
struct Value;
class Expr;

using Exprs = std::vector<Expr>;
using Ints = std::vector<int64_t>;
/// Each size is an int64 scalar in canonical form (ir/sizes.h): a constant or computed.
using Shape = Exprs;

/// A handle to a value, or to nothing (None, or a gradient that is zero).
///
/// C++ numbers convert to weak constants. As a Python number does in PyTorch, a weak value yields
/// to a tensor's dtype in arithmetic. Sizes are weak too.
class Expr {
 public:
  Expr() = default;
  explicit Expr(Value* value, bool weak = false) : value_(value), weak_(weak) {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Expr(T number) : Expr(literal(number)) {}  // NOLINT(google-explicit-constructor)

  explicit operator bool() const { return value_ != nullptr; }
  /// Identity, not comparison of elements (that is eq). For sizes it means "provably equal".
  friend bool operator==(Expr a, Expr b) { return a.value_ == b.value_; }

  Value* value() const { return value_; }
  const Node& node() const;
  bool is(const Primitive& op) const;
  bool weak() const { return weak_; }
  Expr asWeak(bool weak = true) const { return Expr(value_, weak); }

  DType dtype() const;
  const Shape& shape() const;
  int64_t rank() const { return static_cast<int64_t>(shape().size()); }
  /// Negative axes count from the end.
  Expr size(int64_t axis) const;
  /// Whether a gradient can flow from here to some leaf.
  bool active() const;

  /// The number that every element equals, for a scalar constant or an expansion of one.
  std::optional<double> number() const;
  /// The same, exactly, for integer and bool dtypes.
  std::optional<int64_t> integer() const;

 private:
  template <class T>
  static Expr literal(T number) {
    if constexpr (std::is_same_v<T, bool>) return boolLiteral(number);
    if constexpr (std::is_integral_v<T>) return integerLiteral(static_cast<int64_t>(number));
    return floatLiteral(static_cast<double>(number));
  }
  static Expr boolLiteral(bool number);
  static Expr integerLiteral(int64_t number);
  static Expr floatLiteral(double number);

  Value* value_ = nullptr;
  bool weak_ = false;
};

/// Where a primitive infers a type, an undefined size means "known only at run time".
struct Type {
  DType dtype = DType::Float;
  Shape shape;
};
using Types = std::vector<Type>;
inline Type typeOf(Expr x) { return {x.dtype(), x.shape()}; }

/// What a value can vary with. Without any of these it is a constant.
enum Varies : uint8_t { kWithData = 1, kWithSizes = 2, kWithWeights = 4, kAtRandom = 8 };

struct Value {
  const Node* node = nullptr;
  size_t index = 0;  ///< Among the node's outputs.
  Type type;
  bool active = false;
  uint8_t varies = 0;
  /// The vmap levels over which this value differs, by node id, ascending. Its type is a sample's.
  Ints levels;
  /// For int64 scalars: whether it serves as a size, and its value in the example, if seen.
  bool isSize = false;
  std::optional<int64_t> example;
};

using Attribute = std::variant<int64_t, double, std::string, Ints, std::vector<double>>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

/// Data of a node that is no attribute, such as a closure. Compared by address.
struct Payload {
  virtual ~Payload() = default;
};

/// The elements of a constant or a weight: contiguous, in host memory, kept alive by `owner`.
struct Bytes : Payload {
  std::shared_ptr<const void> owner;
  const void* data = nullptr;
  size_t size = 0;
};

/// A branch or a loop's body. Its nodes may use values of enclosing blocks: the captures.
struct Block {
  const Block* parent = nullptr;
  int depth = 0;
  Exprs parameters;
  Exprs results;
  Exprs captures;
};

struct Node {
  const Primitive* op = nullptr;
  Exprs inputs;
  Attributes attributes;
  std::shared_ptr<const Payload> payload;
  std::vector<const Block*> blocks;

  // The builder fills in the rest, after the primitive's `fold` and `infer` have run.
  Exprs outputs;
  int64_t id = 0;
  const Block* block = nullptr;  ///< The block that holds this node.
  const Origin* origin = nullptr;

  Expr operator[](size_t input) const { return inputs.at(input); }
  Expr result() const { return outputs.at(0); }
  /// The inputs from `first` on: primitives take their sizes last.
  Exprs inputsFrom(size_t first) const;
  /// The inputs, then the captures of each block.
  Exprs dependencies() const;

  bool has(const char* name) const { return attributes.find(name) != attributes.end(); }
  int64_t integer(const char* name) const;
  double number(const char* name) const;
  const std::string& text(const char* name) const;
  const Ints& integers(const char* name) const;
  const std::vector<double>& numbers(const char* name) const;
  template <class T>
  const T& data() const {
    return static_cast<const T&>(*payload);
  }
};

inline const Node& Expr::node() const { return *value_->node; }
inline bool Expr::is(const Primitive& op) const { return value_ && value_->node->op == &op; }

/// A whole computation. Inputs are `input` nodes; outputs may repeat, or be inputs or weights.
struct Program {
  Exprs inputs;
  Exprs outputs;
  std::vector<std::string> outputNames;
  /// The names of the passes that have changed it, in order.
  std::vector<std::string> changedBy = {};
};

/// The nodes of `block` that `roots` depend on, in order of id. Nested blocks are not entered.
std::vector<const Node*> schedule(const Exprs& roots, const Block* block);

std::string toString(const Shape& shape);
std::string toString(const Program& program);
/// The program itself. Under ONNX_GRAD_EXT_LOG it is printed, as what this pass has left.
Program logged(const char* pass, Program program);

}  // namespace oge

template <>
struct std::hash<oge::Expr> {
  size_t operator()(oge::Expr x) const noexcept { return std::hash<const void*>()(x.value()); }
};
