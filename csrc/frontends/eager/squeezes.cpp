#include "frontends/eager/squeezes.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "primitives/all.h"

namespace oge {
namespace {

bool isNamed(const Call& call, std::initializer_list<std::string_view> names) {
  constexpr std::string_view kPrefix = "aten::";
  return call.name.starts_with(kPrefix) &&
         std::ranges::count(names, std::string_view(call.name).substr(kPrefix.size())) > 0;
}

int64_t rankOf(const Variable* tensor) { return tensor->state.value.rank(); }

/// Each with the name of its argument.
std::vector<std::pair<std::string, const Variable*>> namedTensors(const Call& call) {
  std::vector<std::pair<std::string, const Variable*>> tensors;
  for (const auto& [name, argument] : call.arguments) {
    if (argument.variable != nullptr) tensors.emplace_back(name, argument.variable);
    for (const Argument& item : argument.items) {
      if (item.variable != nullptr) tensors.emplace_back(name, item.variable);
    }
  }
  return tensors;
}

bool isReduction(const Call& call) {
  return !call.has("other") && isNamed(call, {"all", "amax", "amin", "any", "argmax", "argmin",
                                              "count_nonzero", "linalg_vector_norm", "logsumexp",
                                              "max", "mean", "min", "prod", "std", "sum", "var"});
}

/// Whether a call gives the same result for this argument with and without an axis of size 1.
bool ignoresRank(const Call& call, const std::string& name, const Variable* operand) {
  if (name == "index") {
    return rankOf(operand) == 1 && isNamed(call, {"index_select", "index_fill", "index_fill_"});
  }
  if (name != "self") return false;
  if (isReduction(call)) return call.list("dim").empty() && !call.flag("keepdim");
  if (isNamed(call, {"flatten"})) {
    return call["start_dim"].integer() == 0 && call["end_dim"].integer() == -1;
  }
  if (isNamed(call, {"atleast_1d"})) return rankOf(operand) == 1;
  return isNamed(call, {"ravel", "reshape", "view"}) && !call.has("dtype");
}

/// Whether a call works only along the last `count` axes, and names them from the end.
bool staysAmongTheLast(const Call& call, const std::string& name, int64_t count) {
  if (isNamed(call, {"linear"})) return name == "input" && count > 0;
  if (!isReduction(call) && !isNamed(call, {"cumsum", "log_softmax", "softmax"})) return false;
  const Exprs axes = call.list("dim");
  return !axes.empty() && std::ranges::all_of(axes, [&](Expr axis) {
    return axis.integer().value_or(0) < 0 && axis.integer() >= -count;
  });
}

/// Whether a call is x[rows], for this vector of integers.
bool picksRows(const Call& call, const Variable* rows) {
  const std::vector<Argument>& indices = call.argument("indices").items;
  return isNamed(call, {"index"}) && indices.size() == 1 && indices.front().variable == rows &&
         rankOf(rows) == 1 && rows->state.value.dtype() == DType::Int64;
}

void assumeKept(const Squeezes::Axis& axis, Assumptions& assumptions) {
  const OriginScope scope(axis.origin);
  assumptions.add(axis.isKept, axis.reason);
}

}  // namespace

const std::vector<Squeezes::Axis>& Squeezes::axesOf(const Variable* tensor) const {
  static const std::vector<Axis> none;
  const auto found = axes_.find(tensor);
  return found == axes_.end() ? none : found->second;
}

bool Squeezes::has(const Variable* tensor, const Axis& axis) const {
  return std::ranges::any_of(axesOf(tensor), [&](const Axis& each) {
    return each.following == axis.following && each.isKept == axis.isKept;
  });
}

void Squeezes::note(const Variable* tensor, const Axis& axis) {
  if (!has(tensor, axis)) axes_[tensor].push_back(axis);
}

void Squeezes::fixRank(const Variable* tensor, Assumptions& assumptions) const {
  for (const Axis& axis : axesOf(tensor)) assumeKept(axis, assumptions);
}

void Squeezes::noteSqueeze(const Call& call, const Variable* result) {
  const Shape& shape = result->state.value.shape();
  std::erase_if(call.notes->assumed, [&](const auto& assumed) {
    bool isKept = false;
    for (int64_t i = 0; i < std::ssize(shape); ++i) {
      if (shape[i].integer() || ne(shape[i], 1) != assumed.first) continue;
      note(result,
           {std::ssize(shape) - 1 - i, assumed.first, assumed.second, Builder::current().origin()});
      isKept = true;
    }
    return isKept;
  });
}

bool Squeezes::followPointwise(const Call& call, const Variable* operand, const Axis& axis,
                               const Variable* result) {
  // Broadcasting puts a missing first axis back, and any other would shift those before it.
  const bool isFirst = axis.following == rankOf(operand) - 1;
  // A tensor without axes yields to the dtype of one that has some.
  const bool mayHaveNone = std::ssize(axesOf(operand)) >= rankOf(operand);
  const DType dtype = operand->state.value.dtype();
  bool isRestored = false;
  for (const auto& [name, argument] : call.arguments) {
    const Variable* other = argument.variable;
    if (other == nullptr || other == operand) continue;
    const bool isAligned = isFirst || rankOf(other) <= axis.following || has(other, axis);
    const bool promotes = !argument.value.weak() && argument.value.dtype() != dtype &&
                          argument.value.dtype() != DType::Bool && dtype != DType::Bool;
    if (!isAligned || (mayHaveNone && promotes)) return false;
    isRestored = isRestored || (isFirst && axesOf(other).empty() && rankOf(other) > axis.following);
  }
  if (!isRestored) note(result, axis);
  return true;
}

void Squeezes::follow(const Call& call, bool isPointwise, const std::vector<Argument>& made,
                      Assumptions& assumptions) {
  if (axes_.empty() && call.notes->assumed.empty()) return;
  const Variable* result = made.size() == 1 ? made.front().variable : nullptr;
  const auto isWritten = [](const auto& each) { return each.second.written; };
  const bool isPure = result != nullptr && std::ranges::none_of(call.arguments, isWritten);
  isPointwise = isPointwise || (!call.has("other") &&
                                isNamed(call, {"_to_copy", "clone", "contiguous", "detach", "to"}));
  for (const auto& [name, operand] : namedTensors(call)) {
    for (Axis axis : std::vector(axesOf(operand))) {
      if (ignoresRank(call, name, operand)) continue;
      if (isPure && isPointwise && followPointwise(call, operand, axis, result)) continue;
      if (isPure && picksRows(call, operand)) {
        // With an index that has no axis, eager PyTorch gives a view.
        assumptions.mayShare(call.argument("self").variable, result, axis.isKept, true);
        axis.following = rankOf(result) - 1;
        note(result, axis);
      } else if (isPure && staysAmongTheLast(call, name, axis.following)) {
        axis.following -= rankOf(operand) - rankOf(result);
        note(result, axis);
      } else {
        assumeKept(axis, assumptions);
      }
    }
  }
  if (isPure && isNamed(call, {"squeeze"})) noteSqueeze(call, result);
}

}  // namespace oge
