// Keeps a call that has no rule as a `foreign` node.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "frontends/eager/concrete_call.h"

namespace oge {

/// Gives a serialised ONNX model of one call, if it can. For each tensor among the arguments,
/// `dynamic` lists the axes whose size may differ.
using Translator = std::optional<std::string> (*)(const c10::OperatorHandle& op,
                                                  const Arguments& arguments,
                                                  const std::vector<Ints>& dynamic, int64_t opset);
/// Without one, foreign nodes cannot be lowered to ONNX.
void setTranslator(Translator translator);
/// The operators whose symbolic function this thread's export takes even if they have a rule.
std::set<std::string>& translatedOperators();

/// `problem` says why the call has no rule.
Exprs foreignCall(const ConcreteCall& call, const std::string& problem);

}  // namespace oge
