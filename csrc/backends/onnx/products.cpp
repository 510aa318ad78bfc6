#include "backends/onnx/products.h"

#include <string_view>

#include "ir/rewriter.h"
#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// The operators for which PyTorch itself may use TensorFloat-32.
constexpr std::string_view kProducts =
    " addbmm addmm baddbmm bilinear bmm chain_matmul einsum inner linalg_matmul linalg_multi_dot"
    " linear matmul mm tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d"
    " conv_transpose3d convolution _convolution gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell"
    " rnn_tanh rnn_tanh_cell scaled_dot_product_attention _native_multi_head_attention"
    " _transformer_encoder_layer_fwd ";

bool needsAllDigits(const Node& node) {
  if (node.op != &prim::matmul || node.result().dtype() != DType::Float) return false;
  const std::string& op = node.origin->op;
  return !op.starts_with("aten::") ||
         kProducts.find(" " + op.substr(6) + " ") == std::string_view::npos;
}

/// A number as its leading 11 bits and the rest, by Veltkamp's splitting.
struct Parts {
  explicit Parts(Expr x) : finite(minimum(maximum(x, -1e34), 1e34)) {
    const Expr scaled = finite * 8193;
    rest = finite - (scaled - (scaled - finite));
    leading = x - rest;
  }
  /// An infinity is all in `leading`, and must not meet a `rest` of 0.
  Expr finite, leading, rest;
};

}  // namespace

Program splitExactProducts(const Program& legalised) {
  return Rewriter([](const Node& old, const Exprs& in) -> Exprs {
    if (!needsAllDigits(old)) return {};
    const Parts a(in[0]), b(in[1]);
    return {matmul(a.leading, b.leading) + (matmul(a.rest, b.finite) + matmul(a.finite, b.rest))};
  })(legalised);
}

}  // namespace oge
