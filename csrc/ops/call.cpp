#include "ops/call.h"
#include "primitives/effects.h"

namespace oge {
namespace {

[[noreturn]] void refuseDynamic(const char* key) {
  refuse(std::string("its argument `") + key + "` is known only at run time",
         "Pass a constant for it, or do not declare the sizes that it depends on dynamic.");
}

int64_t fixedInteger(Expr value, const char* key) {
  expect(static_cast<bool>(value), "an argument that the rule needs is None");
  if (const auto integer = value.integer()) return *integer;
  if (const auto number = value.number()) return static_cast<int64_t>(*number);
  refuseDynamic(key);
}

}  // namespace

const Argument& Call::argument(const char* key) const {
  static const Argument none;
  for (const auto& [argumentName, value] : arguments) {
    if (argumentName == key) return value;
  }
  return none;
}

Exprs Call::list(const char* key) const {
  const Argument& given = argument(key);
  if (!given.isList) return given.value ? Exprs{given.value} : Exprs{};
  Exprs values;
  values.reserve(given.items.size());
  for (const Argument& item : given.items) values.push_back(item.value);
  return values;
}

int64_t Call::integer(const char* key) const { return fixedInteger((*this)[key], key); }

Ints Call::integers(const char* key) const {
  Ints values;
  for (Expr item : list(key)) values.push_back(fixedInteger(item, key));
  return values;
}

double Call::number(const char* key) const {
  const Expr value = (*this)[key];
  expect(static_cast<bool>(value), "an argument that the rule needs is None");
  if (const auto number = value.number()) return *number;
  refuseDynamic(key);
}

DType Call::dtype(const char* key, DType ifNone) const {
  if (!has(key)) return ifNone;
  if (const auto dtype = fromScalarTypeCode(integer(key))) return *dtype;
  refuse("complex32, quantised, 8-bit float and wide unsigned dtypes are not supported",
         "Use float32, complex64 or int64.");
}

Expr Call::assuming(Expr x, Expr holds, const std::string& reason) const {
  if (!notes) return checked(x, holds, "the file needs that " + reason);
  // Python has seen the results' number and rank, so all that follows depends on it.
  notes->assumed.emplace_back(holds, reason);
  return x;
}

}  // namespace oge
