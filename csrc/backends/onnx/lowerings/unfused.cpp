#include "backends/onnx/lowerings/unfused.h"
#include "backends/onnx/lowerings/common.h"

#include <cmath>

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

bool mayPassForZero(const OnnxEmitter& out, Expr x) {
  return avoids(out.target(), fault::droppedConstant) && isFloating(x.dtype()) && isStored(x) &&
         numel(x.shape()).integer() == 1 && std::abs(x.number().value_or(0)) < 2e-8;
}

bool mayPassForOne(const OnnxEmitter& out, Expr x) {
  const double distance = std::abs(x.number().value_or(0) - 1);
  return avoids(out.target(), fault::droppedConstant) && isFloating(x.dtype()) && distance > 0 &&
         distance < 2e-5;
}

/// Where the runtime knows the sizes, it moves a Transpose past a Neg, and merges it with a
/// Reshape.
bool isTransposedAtFixedSizes(Expr x) {
  if (!numel(x.shape()).integer()) return false;
  while (isOneOf(x.node(), {&prim::reshape, &prim::expand, &prim::negate})) x = x.node()[0];
  return x.is(prim::permute);
}

bool comesFromSizes(Expr x) {
  return isFloating(x.dtype()) && x.rank() == 0 && x.value()->varies == kWithSizes;
}

}  // namespace

std::string shiftingNode(OnnxEmitter& out, const char* type, const Node& node) {
  const bool adds = node.op == &prim::add;
  if (mayPassForZero(out, node[1])) return out.node("Sum", {node[0], adds ? node[1] : -node[1]});
  return out.node(adds && mayPassForZero(out, node[0]) ? "Sum" : type, {node[0], node[1]});
}

std::string scalingNode(OnnxEmitter& out, const char* type, const Node& node) {
  if (mayPassForOne(out, node[0])) {
    return out.node("Neg", {out.node(type, {-node[0], copyNode(out, node[1])})});
  }
  if (mayPassForOne(out, node[1])) {
    return out.node("Neg", {out.node(type, {copyNode(out, node[0]), -node[1]})});
  }
  std::vector<OnnxOperand> operands{node[0], node[1]};
  for (size_t i = 0; i < 2; ++i) {
    const bool scalesProduct =
        avoids(out.target(), fault::roundedProductFactor) && node[i].dtype() == DType::Double &&
        beforeMovement(node[i]).is(prim::matmul) && isFixedFactor(node[1 - i]);
    const bool isRatio = avoids(out.target(), fault::integerRatioOfSizes) &&
                         node.op == &prim::divide && comesFromSizes(node.result()) &&
                         comesFromSizes(node[i]);
    if (scalesProduct || isRatio) operands[i] = copyNode(out, node[i]);
  }
  return out.node(type, operands);
}

std::string matmulOperand(OnnxEmitter& out, Expr x) {
  if (x.dtype() != DType::Double) return out.name(x);
  const Expr source = beforeMovement(x);
  const bool scaled = avoids(out.target(), fault::roundedProductFactor) &&
                      (source.is(prim::multiply) || source.is(prim::divide)) &&
                      (isFixedFactor(source.node()[0]) || isFixedFactor(source.node()[1]));
  std::string name = scaled ? copyNode(out, x) : out.name(x);
  if (isStored(x) || !avoids(out.target(), fault::fusedFloat64Transpose)) return name;
  return isTransposedAtFixedSizes(x) ? copyNode(out, name) : barrierNode(out, name, x.rank());
}

}  // namespace oge
