#include "primitives/resizing.h"
#include "backends/onnx/lowerings/common.h"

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

Exprs adjointByProduct(const Node& n) {
  const int64_t axis = n.integer("axis");
  const Expr g = n[0];
  const Expr hits = cast(eq(unsqueeze(n[1], 2), iota(n[3])), g.dtype());
  const Expr matrix = squeeze(matmul(unsqueeze(n[2], 1), hits), 1);  // (outputs, size)
  if (axis == g.rank() - 1) return {matmul(g, matrix)};
  return {matmul(transpose(matrix), flatten(g, axis + 1))};
}

/// The zeros of the matrix would spread a NaN or an infinity over the whole axis.
Exprs legaliseAdjoint(const Node& n, const Target& target) {
  if (!isShort(n[3]) || !isShort(n[1].size(0))) return n.op->expand(n);
  const auto exact = [&]() -> Exprs {
    if (supports(target, can::scatterSum) || supports(target, can::branchForSpeed))
      return n.op->expand(n);
    // That scatter would need a Loop.
    const Expr g = checked(n[0], all(abs(n[0]) <= largestOf(n[0].dtype()), allAxes(n[0])),
                           "the gradient of a resizing is not finite");
    return adjointByProduct(emitLike(n, {g, n[1], n[2], n[3]}).front().node());
  };
  return whileFinite(
      target, {n[0]}, n.outputs, [&] { return adjointByProduct(n); }, exact);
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
  table[&prim::resample_adjoint] = {.legalise = legaliseAdjoint};
}

}  // namespace oge
