// What must hold of every primitive. CMake lists them in OGE_PRIMITIVES.
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "backends/onnx/lowering.h"
#include "ir/primitive.h"

namespace oge::prim {
extern const Primitive OGE_PRIMITIVES;
}

namespace oge::test {
namespace {

using NameSet = std::set<std::string>;

/// The names of the primitives for which a condition holds.
template <class Condition>
NameSet primitivesWhere(const Condition& holds) {
  using namespace prim;
  NameSet names;
  const auto consider = [&](const Primitive& op) {
    if (holds(op)) names.insert(op.name);
  };
  std::apply([&](const auto&... ops) { (consider(ops), ...); }, std::tie(OGE_PRIMITIVES));
  return names;
}

/// The passes remove these before anything is evaluated or lowered.
bool isMarker(const Primitive& op) {
  const NameSet ofAutograd = {"tap", "stop", "custom", "opaque", "optional", "by_order"};
  const NameSet ofMaps = {"map_level", "enter_map", "exit_map"};
  const NameSet ofComplex = {"complex", "real", "imag", "conj", "as_pairs", "from_pairs"};
  return ofAutograd.contains(op.name) || ofMaps.contains(op.name) || ofComplex.contains(op.name);
}

// Gradient rules can build nothing but primitives, so this closes the set under differentiation.
TEST(Primitives, AllHaveAGradientUnlessNoneCanReachThem) {
  const NameSet expected = {// Their results are not floating.
                            "argmax", "argmin", "bitwise", "by_order", "equal", "iota", "is_nan",
                            "less", "less_equal", "logical_and", "logical_not", "logical_or",
                            "look_up", "map_level", "nonzero", "remainder", "top_indices",
                            // No gradient passes, by definition.
                            "stop"};
  EXPECT_EQ(primitivesWhere([](const Primitive& op) { return !op.differentiable() && !op.expand; }),
            expected);
}

TEST(Primitives, AllInferTheirTypes) {
  EXPECT_EQ(primitivesWhere([](const Primitive& op) { return !op.infer; }), NameSet());
}

TEST(Primitives, AllLowerToOnnxUnlessMadeOfUniformDraws) {
  EXPECT_EQ(primitivesWhere([](const Primitive& op) {
              const Lowering rules = loweringOf(op);
              return !rules.onnx && !rules.legalise && !op.expand && !isMarker(op);
            }),
            NameSet{"random_normal"});
}

TEST(Primitives, AllRunInLibtorchUnlessOnlyLegalisingMakesThem) {
  EXPECT_EQ(
      primitivesWhere([](const Primitive& op) { return !op.aten && !op.expand && !isMarker(op); }),
      NameSet{"look_up"});
}

}  // namespace
}  // namespace oge::test
