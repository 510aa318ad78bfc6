#include "primitives/unfused.h"

#include <cmath>

#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Looks through the nodes that the runtime may remove or fuse.
Expr beforeMovement(Expr x) {
  while (x.is(prim::reshape) || x.is(prim::permute) || x.is(prim::expand)) x = x.node()[0];
  return x;
}

bool isFixedFactor(Expr x) {
  return (x.value()->varies & (kWithData | kAtRandom)) == 0 && numel(x.shape()).integer() == 1;
}

// ONNXProgram.optimize() takes a term up to 1e-8 for 0, and a factor within 1e-5 of 1 for 1.

bool mayPassForZero(Expr x) {
  return isFloating(x.dtype()) && isStored(x) && numel(x.shape()).integer() == 1 &&
         std::abs(x.number().value_or(0)) < 2e-8;
}

bool mayPassForOne(Expr x) {
  const double distance = std::abs(x.number().value_or(0) - 1);
  return isFloating(x.dtype()) && distance > 0 && distance < 2e-5;
}

/// onnxslim divides numbers that come from sizes as if they were integers.
bool comesFromSizes(Expr x) {
  return isFloating(x.dtype()) && x.rank() == 0 && x.value()->varies == kWithSizes;
}

}  // namespace

std::string shiftingNode(OnnxEmitter& out, const char* type, const Node& node) {
  const bool adds = node.op == &prim::add;
  if (mayPassForZero(node[1])) return out.node("Sum", {node[0], adds ? node[1] : -node[1]});
  return out.node(adds && mayPassForZero(node[0]) ? "Sum" : type, {node[0], node[1]});
}

std::string scalingNode(OnnxEmitter& out, const char* type, const Node& node) {
  if (mayPassForOne(node[0])) {
    return out.node("Neg", {out.node(type, {-node[0], copyNode(out, node[1])})});
  }
  if (mayPassForOne(node[1])) {
    return out.node("Neg", {out.node(type, {copyNode(out, node[0]), -node[1]})});
  }
  std::vector<OnnxOperand> operands{node[0], node[1]};
  for (size_t i = 0; i < 2; ++i) {
    const bool scalesProduct = node[i].dtype() == DType::Double &&
                               beforeMovement(node[i]).is(prim::matmul) &&
                               isFixedFactor(node[1 - i]);
    const bool isRatio =
        node.op == &prim::divide && comesFromSizes(node.result()) && comesFromSizes(node[i]);
    if (scalesProduct || isRatio) operands[i] = copyNode(out, node[i]);
  }
  return out.node(type, operands);
}

std::string matmulOperand(OnnxEmitter& out, Expr x) {
  if (x.dtype() != DType::Double) return out.name(x);
  const Expr source = beforeMovement(x);
  const bool scaled = (source.is(prim::multiply) || source.is(prim::divide)) &&
                      (isFixedFactor(source.node()[0]) || isFixedFactor(source.node()[1]));
  const std::string name = scaled ? copyNode(out, x) : out.name(x);
  // Before 1.26, ONNX Runtime fuses a Transpose into a product that it has no float64 kernel for.
  // It moves one past element-wise operators, but not past a Reshape, which copies nothing.
  return isStored(x) ? name : out.node("Reshape", {name, integerVector(Ints(x.rank(), 0))});
}

}  // namespace oge
