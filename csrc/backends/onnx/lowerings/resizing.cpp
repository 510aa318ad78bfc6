#include "primitives/resizing.h"
#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"

namespace oge {
namespace {

/// Up to this size, one product with a dense matrix is faster than scattering each tap.
constexpr int64_t kLargestDenseAxis = 1024;

bool isShort(Expr size) {
  return exampleOf(size).value_or(kLargestDenseAxis + 1) <= kLargestDenseAxis;
}

Names enlargeToOnnx(const Node& n, OnnxEmitter& onnx) {
  std::vector<double> factors{1, 1};
  for (const int64_t factor : n.integers("factors")) factors.push_back(static_cast<double>(factor));
  const Expr scales = floatVector(factors, DType::Float);
  OnnxAttributes attributes{{"mode", std::string("nearest")}};
  if (onnx.opset() < 11) {
    return {onnx.node(onnx.opset() < 10 ? "Upsample" : "Resize", {n[0], scales}, attributes)};
  }
  attributes["coordinate_transformation_mode"] = std::string("asymmetric");
  attributes["nearest_mode"] = std::string("floor");
  const Expr region = onnx.opset() < 13 ? floatVector({}, DType::Float) : Expr{};
  return {onnx.node("Resize", {n[0], region, scales}, attributes)};
}

/// (outputs, size): the weight that each output gives to each position.
Expr denseWeights(const Node& n, Expr size, const Target& target) {
  const Expr positions = n[1], weights = n[2];
  if (supports(target, can::scatterSum) && supports(target, can::tuneForCpu)) {
    const Expr blank = zeros({positions.size(0), size}, weights.dtype());
    return scatterElements(blank, 1, positions, expand(weights, positions.shape()), Combine::Add);
  }
  const Expr hits = cast(eq(unsqueeze(positions, 2), iota(size)), weights.dtype());
  return squeeze(matmul(unsqueeze(weights, 1), hits), 1);
}

/// Multiplies the node's axis of x by a matrix of (old size, new size).
Exprs timesMatrix(const Node& n, Expr x, Expr matrix) {
  const int64_t axis = n.integer("axis");
  if (axis == x.rank() - 1) return {matmul(x, matrix)};
  return {matmul(transpose(matrix), flatten(x, axis + 1))};
}

/// The zeros of the matrix would spread a NaN or an infinity over the whole axis.
Expr suitsProduct(const Node& n, Expr size) {
  return (size <= kLargestDenseAxis) & (n[1].size(0) <= kLargestDenseAxis) & areFinite({n[0]});
}

/// Gathering is faster only for a few taps that each take long rows, or for few lines.
Exprs legaliseResample(const Node& n, const Target& target) {
  constexpr double kFewestLines = 32;
  const Expr x = n[0], size = x.size(n.integer("axis"));
  const bool takesRows =
      n.integer("axis") < x.rank() - 1 && provablyAtLeast(kMostSeparateTaps, n[1].size(1));
  Estimate estimate;
  if (!supports(target, can::branchForSpeed) || x.dtype() != DType::Float || takesRows ||
      !isShort(size) || !isShort(n[1].size(0)) ||
      estimate.elements(x) < kFewestLines * estimate.size(size)) {
    return {};
  }
  return eitherOf(
      suitsProduct(n, size), n.outputs,
      [&] { return timesMatrix(n, x, transpose(denseWeights(n, size, target))); },
      [&] { return n.op->expand(n); });
}

Exprs legaliseAdjoint(const Node& n, const Target& target) {
  if (!isShort(n[3]) || !isShort(n[1].size(0))) return {};
  const auto byProduct = [&](Expr g) { return timesMatrix(n, g, denseWeights(n, n[3], target)); };
  if (supports(target, can::branchForSpeed)) {
    return eitherOf(
        suitsProduct(n, n[3]), n.outputs, [&] { return byProduct(n[0]); },
        [&] { return n.op->expand(n); });
  }
  if (supports(target, can::scatterSum)) return {};
  // The scatter would need a Loop.
  const Expr g = checked(n[0], all(abs(n[0]) <= largestOf(n[0].dtype()), allAxes(n[0])),
                         "the gradient of a resizing is not finite");
  return {reshape(byProduct(g).front(), n.result().shape())};
}

}  // namespace

void lowerResizing(Lowerings& table) {
  table[&prim::enlarge] = {
      .legalise =
          [](const Node& n, const Target& /*target*/) {
            return n[0].dtype() == DType::Float ? Exprs{} : n.op->expand(n);
          },
      .onnx = enlargeToOnnx,
  };
  table[&prim::bilinear] = {
      .legalise =
          [](const Node& n, const Target& target) {
            return n[0].dtype() == DType::Float && supports(target, can::resizeToSizes)
                       ? Exprs{}
                       : n.op->expand(n);
          },
      .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
        const std::string mode = n.integer("align_corners") != 0 ? "align_corners" : "half_pixel";
        return {
            onnx.node("Resize", {n[0], Expr{}, Expr{}, onnx.vector(n.result().shape())},
                      {{"mode", std::string("linear")}, {"coordinate_transformation_mode", mode}})};
      },
  };
  table[&prim::resample] = {.legalise = legaliseResample};
  table[&prim::resample_adjoint] = {.legalise = legaliseAdjoint};
}

}  // namespace oge
