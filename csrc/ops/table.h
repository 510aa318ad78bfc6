#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "ops/call.h"

namespace oge {

/// The results of a call in the schema's order, with lists flattened. Undefined is None.
struct Results {
  Exprs values;
  Results(Expr value) : values{value} {}          // NOLINT(google-explicit-constructor)
  Results(Exprs all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
};

/// Writes an operator in primitives. That gives both its gradient and its lowering.
using Rule = std::function<Results(const Call&)>;

/// The rules of all operators. A rule is a pure function of the arguments. It also serves the forms
/// `name_`, `name.out`, `name_copy` and `_foreach_name`, unless those have a rule of their own.
class OpTable {
 public:
  /// "max" stands for every overload of aten::max, and "max.dim" takes precedence for that one.
  /// A name may have another namespace: "prim::data".
  void add(const std::string& name, Rule rule);
  void add(std::initializer_list<const char*> names, const Rule& rule);
  /// The rule for calls with a complex argument or dtype. Without one, such a call is refused.
  void addComplex(std::initializer_list<const char*> names, const Rule& rule);
  /// For operators whose ordinary rule is right for those calls too.
  void allowComplex(std::initializer_list<const char*> names);
  /// Records why an operator cannot be exported, for the refusal and for the docs.
  void refuseAll(std::initializer_list<const char*> names, const std::string& problem);

  /// The rule for a qualified name and overload, or null.
  const Rule* find(const std::string& name, const std::string& overload) const;
  const std::map<std::string, Rule>& rules() const { return rules_; }
  const std::map<std::string, Rule>& complexRules() const { return complexRules_; }
  const std::map<std::string, std::string>& refusals() const { return refusals_; }

 private:
  std::map<std::string, Rule> rules_, complexRules_;
  std::map<std::string, std::string> refusals_;
};

/// The table with every family in it.
const OpTable& operators();

/// Whether applyRule knows this operator, in any of its forms.
bool hasRule(const Call& call);
/// The results of a call, as values: for an in-place or out= form, what is to be written.
/// Refuses an operator that has no rule.
Exprs applyRule(const Call& call);

}  // namespace oge
