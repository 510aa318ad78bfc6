#include "ops/table.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string_view>

#include "ops/extension.h"
#include "primitives/movement.h"

namespace oge {
namespace {

constexpr std::string_view kForeach = "aten::_foreach_";

std::atomic<Exprs (*)(const Call&)> ruleExtension = applyBuiltInRule;

std::string qualified(const std::string& name) {
  return name.find("::") == std::string::npos ? "aten::" + name : name;
}

std::string withoutSuffix(const std::string& text, std::string_view suffix) {
  return text.ends_with(suffix) ? text.substr(0, text.size() - suffix.size()) : text;
}

/// The names whose rule computes the values of this one, the most specific first.
std::vector<std::string> formsOf(const std::string& name) {
  std::vector<std::string> names{name};
  // Only ATen promises that a name with a suffix computes what the plain one does.
  if (!name.starts_with("aten::")) return names;
  constexpr std::string_view kAugmented = "aten::__i";
  if (name.starts_with(kAugmented) && name.ends_with("__")) {
    names.push_back("aten::__" + name.substr(kAugmented.size()));
  } else if (name.ends_with('_') && !name.ends_with("__")) {
    names.push_back(withoutSuffix(name, "_"));
  } else if (name.ends_with("_copy") && name != "aten::index_copy") {
    names.push_back(withoutSuffix(name, "_copy"));
  }
  return names;
}

template <class T>
const T* lookUp(const std::map<std::string, T>& entries, const std::string& name,
                const std::string& overload) {
  const std::string plain = overload == "out" ? "Tensor" : withoutSuffix(overload, "_out");
  const std::string stem = name + ".";
  for (const std::string& key : {stem + overload, stem + plain, name}) {
    if (const auto found = entries.find(key); found != entries.end()) return &found->second;
  }
  return nullptr;
}

/// The rule of an operator or else why it has none. Both are null for one that is unknown.
struct Entry {
  const Rule* rule = nullptr;
  const std::string* problem = nullptr;
  const Rule* complexRule = nullptr;
};

bool isComplexArgument(const Argument& argument) {
  return (argument.value && isComplex(argument.value.dtype())) ||
         std::ranges::any_of(argument.items, isComplexArgument);
}

/// For a call of an operator that has a rule.
const Rule& ruleFor(const Entry& entry, const Call& call) {
  const bool needsParts = isComplex(call.dtype("dtype", DType::Float)) ||
                          std::ranges::any_of(call.arguments, [](const auto& each) {
                            return isComplexArgument(each.second);
                          });
  if (needsParts && entry.complexRule == nullptr) refuseComplex();
  return needsParts ? *entry.complexRule : *entry.rule;
}

Entry entryOf(const std::string& name, const std::string& overload) {
  for (const std::string& form : formsOf(name)) {
    const Entry entry{operators().find(form, overload),
                      lookUp(operators().refusals(), form, overload),
                      lookUp(operators().complexRules(), form, overload)};
    if (entry.rule != nullptr || entry.problem != nullptr) return entry;
  }
  return {};
}

/// The operator that a _foreach_ one applies to each tensor. Empty for other operators.
std::string elementOperator(const std::string& name) {
  if (!name.starts_with(kForeach)) return "";
  const std::string plain = withoutSuffix(name.substr(kForeach.size()), "_");
  if (plain == "norm") return "aten::linalg_vector_norm";
  if (plain == "powsum") return "aten::linalg__powsum";
  // The in-place name finds the rule under either name.
  return "aten::" + plain + "_";
}

/// What the plain operator calls an argument of its _foreach_ form.
std::string elementKey(const Call& call, const std::string& key) {
  if (key == "scalar" || key == "scalars") return call.has("tensor2") ? "value" : "other";
  if (key == "tensors1") return "end";
  return key == "weights" ? "weight" : key;
}

Exprs applyToEach(const Call& call, const std::string& name, const Entry& entry) {
  size_t count = 0;
  for (const auto& each : call.arguments) count = std::max(count, each.second.items.size());
  Exprs results;
  results.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    Call element;
    element.name = name;
    for (const auto& [key, argument] : call.arguments) {
      Argument item = argument.isList ? argument.items.at(i) : argument;
      if (key == "scalars" && !argument.isList) {
        item.value = select(argument.value, 0, i).asWeak();
      }
      element.arguments.emplace_back(elementKey(call, key), std::move(item));
    }
    results.push_back(ruleFor(entry, element)(element).values.at(0));
  }
  return results;
}

}  // namespace

void OpTable::add(const std::string& name, Rule rule) {
  if (!rules_.emplace(qualified(name), std::move(rule)).second) {
    throw std::logic_error("two rules are given for " + name);
  }
}

void OpTable::add(std::initializer_list<const char*> names, const Rule& rule) {
  for (const char* name : names) add(std::string(name), rule);
}

void OpTable::addComplex(std::initializer_list<const char*> names, const Rule& rule) {
  for (const char* name : names) complexRules_[qualified(name)] = rule;
}

void OpTable::allowComplex(std::initializer_list<const char*> names) {
  for (const char* name : names) addComplex({name}, rules_.at(qualified(name)));
}

void OpTable::refuseAll(std::initializer_list<const char*> names, const std::string& problem) {
  for (const char* name : names) refusals_[qualified(name)] = problem;
}

const Rule* OpTable::find(const std::string& name, const std::string& overload) const {
  return lookUp(rules_, name, overload);
}

bool hasRule(const Call& call) {
  if (entryOf(call.name, call.overload).rule != nullptr) return true;
  const std::string element = elementOperator(call.name);
  return !element.empty() && entryOf(element, "").rule != nullptr;
}

std::string whyNoRule(const Call& call) {
  const std::string* problem = entryOf(call.name, call.overload).problem;
  return problem != nullptr ? *problem : "there is no rule for this operator";
}

void setRuleExtension(Exprs (*extension)(const Call&)) { ruleExtension = extension; }

Exprs applyRule(const Call& call) { return ruleExtension.load()(call); }

Exprs applyBuiltInRule(const Call& call) {
  const Entry entry = entryOf(call.name, call.overload);
  if (entry.rule != nullptr) return ruleFor(entry, call)(call).values;
  if (const std::string element = elementOperator(call.name); !element.empty()) {
    if (const Entry each = entryOf(element, ""); each.rule != nullptr)
      return applyToEach(call, element, each);
  }
  refuse(whyNoRule(call),
         "Write it in other operators with onnx_grad_ext.register_decomposition, or compute it "
         "outside the exported model.");
}

}  // namespace oge
