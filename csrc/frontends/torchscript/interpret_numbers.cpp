// Python's arithmetic on ints, floats and bools that are only known at run time.
#include <map>
#include <numbers>

#include "frontends/torchscript/interpreter.h"
#include "ops/formulas.h"
#include "primitives/all.h"

namespace oge::script {
namespace {

using Formula = Expr (*)(const Exprs&);

Expr inDouble(Expr x) { return cast(x, promote(x.dtype(), DType::Double)).asWeak(); }

bool areWhole(const Exprs& x) { return !isFloating(resultType(x)); }

/// On bools, & | ^ are logical. On ints they are not supported.
Expr logical(Expr x) {
  if (x.dtype() != DType::Bool)
    refuse("it works on the bits of an int that is only known at run time");
  return x;
}

Expr rangeLength(Expr start, Expr end, Expr step) {
  const auto count = [](Expr span, Expr stride) {
    return maximum(floorDivide(span + stride - 1, stride), 0);
  };
  if (const auto known = step.integer())
    return *known > 0 ? count(end - start, step) : count(start - end, -step);
  return count(where(step > 0, end - start, start - end), abs(step));
}

const std::map<std::string, Formula>& formulas() {
  static const std::map<std::string, Formula> all = {
      {"add", [](const Exprs& x) { return x[0] + x[1]; }},
      {"sub", [](const Exprs& x) { return x[0] - x[1]; }},
      {"mul", [](const Exprs& x) { return x[0] * x[1]; }},
      {"div", [](const Exprs& x) { return inDouble(x[0]) / inDouble(x[1]); }},
      // For floats, these four are not Python's, and not those of tensors.
      {"floordiv",
       [](const Exprs& x) { return areWhole(x) ? floorDivide(x[0], x[1]) : floor(x[0] / x[1]); }},
      {"remainder",
       [](const Exprs& x) {
         return areWhole(x) ? remainder(x[0], x[1]) : fmod(x[1] + fmod(x[0], x[1]), x[1]);
       }},
      {"min",
       [](const Exprs& x) {
         return areWhole(x) ? minimum(x[0], x[1]) : where(x[0] < x[1], x[0], x[1]);
       }},
      {"max",
       [](const Exprs& x) {
         return areWhole(x) ? maximum(x[0], x[1]) : where(x[0] > x[1], x[0], x[1]);
       }},
      {"fmod", [](const Exprs& x) { return fmod(inDouble(x[0]), inDouble(x[1])); }},
      {"pow", [](const Exprs& x) { return pow(inDouble(x[0]), inDouble(x[1])); }},
      {"neg", [](const Exprs& x) { return -x[0]; }},
      {"abs", [](const Exprs& x) { return abs(x[0]); }},
      {"fabs", [](const Exprs& x) { return abs(x[0]); }},
      {"eq", [](const Exprs& x) { return eq(x[0], x[1]); }},
      {"ne", [](const Exprs& x) { return ne(x[0], x[1]); }},
      {"lt", [](const Exprs& x) { return x[0] < x[1]; }},
      {"le", [](const Exprs& x) { return x[0] <= x[1]; }},
      {"gt", [](const Exprs& x) { return x[0] > x[1]; }},
      {"ge", [](const Exprs& x) { return x[0] >= x[1]; }},
      {"__and__", [](const Exprs& x) { return logical(x[0]) & x[1]; }},
      {"__or__", [](const Exprs& x) { return logical(x[0]) | x[1]; }},
      {"__xor__", [](const Exprs& x) { return logical(x[0]) ^ x[1]; }},
      {"__not__", [](const Exprs& x) { return ~x[0]; }},
      {"Int", [](const Exprs& x) { return x[0]; }},
      {"Float", [](const Exprs& x) { return x[0]; }},
      {"Bool", [](const Exprs& x) { return x[0]; }},
      {"floor", [](const Exprs& x) { return isFloating(x[0].dtype()) ? floor(x[0]) : x[0]; }},
      {"ceil", [](const Exprs& x) { return isFloating(x[0].dtype()) ? ceil(x[0]) : x[0]; }},
      {"round", [](const Exprs& x) { return isFloating(x[0].dtype()) ? round(x[0]) : x[0]; }},
      {"sqrt", [](const Exprs& x) { return sqrt(inDouble(x[0])); }},
      {"exp", [](const Exprs& x) { return exp(inDouble(x[0])); }},
      {"expm1", [](const Exprs& x) { return expm1(inDouble(x[0])); }},
      {"log",
       [](const Exprs& x) {
         return log(inDouble(x[0])) / (x.size() > 1 ? log(inDouble(x[1])) : 1.0);
       }},
      {"log1p", [](const Exprs& x) { return log1p(inDouble(x[0])); }},
      {"log10", [](const Exprs& x) { return log(inDouble(x[0])) / std::numbers::ln10; }},
      {"sin", [](const Exprs& x) { return sin(inDouble(x[0])); }},
      {"cos", [](const Exprs& x) { return cos(inDouble(x[0])); }},
      {"tan", [](const Exprs& x) { return sin(inDouble(x[0])) / cos(inDouble(x[0])); }},
      {"atan", [](const Exprs& x) { return atan(inDouble(x[0])); }},
      {"tanh", [](const Exprs& x) { return tanh(inDouble(x[0])); }},
      {"erf", [](const Exprs& x) { return erf(inDouble(x[0])); }},
      {"isnan", [](const Exprs& x) { return isNan(inDouble(x[0])); }},
      {"isinf", [](const Exprs& x) { return isInf(inDouble(x[0])); }},
      {"isfinite", [](const Exprs& x) { return formulas::isFinite(inDouble(x[0])); }},
      {"__range_length", [](const Exprs& x) { return rangeLength(x[0], x[1], x[2]); }},
      {"__derive_index", [](const Exprs& x) { return x[1] + x[0] * x[2]; }},
  };
  return all;
}

}  // namespace

Interpreter::Outcome Interpreter::calculate(const JitNode& node, const Items& inputs) {
  if (node.outputs().size() != 1 || inputs.empty()) return {};
  const c10::TypeKind result = node.output()->type()->kind();
  if (result != c10::TypeKind::IntType && result != c10::TypeKind::FloatType &&
      result != c10::TypeKind::BoolType && result != c10::TypeKind::NumberType &&
      result != c10::TypeKind::ComplexType) {
    return {};
  }
  Exprs operands;
  for (const Item& input : inputs) {
    if (!input.is(Item::Kind::Number)) return {};
    operands.push_back(input.number);
  }
  const auto formula = formulas().find(nameOf(node));
  if (formula == formulas().end()) {
    refuse("it is not supported for numbers that are only known at run time",
           "Compute it with tensors.");
  }
  if (result == c10::TypeKind::ComplexType &&
      !std::ranges::any_of(operands, [](Expr x) { return isComplex(x.dtype()); })) {
    refuseComplex();
  }
  const Expr value = formula->second(operands);
  return Items{Item::ofNumber(cast(value, result == c10::TypeKind::IntType     ? DType::Int64
                                          : result == c10::TypeKind::FloatType ? DType::Double
                                          : result == c10::TypeKind::BoolType  ? DType::Bool
                                                                               : value.dtype()))};
}

}  // namespace oge::script
