// A call of an operator that has no rule. libtorch can run it, and a symbolic function may lower
// it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/aten_emitter.h"
#include "ir/builder.h"

namespace oge {

namespace prim {
/// (tensors...), with a ForeignCall. It has no gradient.
extern const Primitive foreign;
}  // namespace prim

struct ForeignCall : Payload {
  /// "library::op.overload"
  std::string overload;
  /// The arguments of the call, around these tensors.
  std::function<std::vector<AtenArgument>(const Exprs& tensors)> arguments;
  /// Of the results. A size is -1 where only run time knows it.
  std::vector<std::pair<DType, Ints>> types;
  /// A serialised ONNX model from the tensors to the results, if one can be had for this opset.
  std::function<std::optional<std::string>(int64_t opset)> translate;
  /// Why there is no rule.
  std::string problem;

  [[noreturn]] void refuseIt() const;
};

/// The lowering holds that model in the attribute "model" of a node of this domain. Whoever
/// supplies models puts their nodes in its place.
inline constexpr const char* kForeignDomain = "onnx_grad_ext";

}  // namespace oge
