// The ordinary rules that are right for complex numbers too. Before you add one, see that its
// withGradient rules conjugate, and that it takes no `isFloating` to mean "is no integer".
#include "ops/families.h"

namespace oge {

void allowComplexRules(OpTable& ops) {
  // clang-format off
  // Making and moving elements.
  ops.allowComplex({
      "_efficientzerotensor", "_index_put_impl", "_lazy_clone", "_pad_circular", "_pin_memory",
      "_reshape_alias", "_shape_as_tensor", "_stack", "_to_copy", "_unsafe_index",
      "_unsafe_index_put", "_unsafe_masked_index", "_unsafe_masked_index_put_accumulate",
      "_unsafe_view", "adjoint", "alias", "argwhere", "as_strided", "as_strided_scatter",
      "atleast_1d", "atleast_2d", "atleast_3d", "block_diag", "broadcast_tensors",
      "broadcast_to", "cartesian_prod", "cat", "channel_shuffle", "chunk", "clone", "col2im",
      "column_stack", "combinations", "concat", "concatenate", "constant_pad_nd", "contiguous",
      "copy", "cpu", "cuda", "diag", "diag_embed", "diagflat", "diagonal", "diagonal_scatter",
      "dsplit", "dstack", "empty", "empty_like", "empty_permuted", "empty_strided", "expand",
      "expand_as", "eye", "fft_fftshift", "fft_ifftshift", "fill", "fill_diagonal", "flatten",
      "flip", "fliplr", "flipud", "full", "full_like", "gather", "hsplit", "hstack", "im2col",
      "index", "index_add", "index_copy", "index_fill", "index_put", "index_select", "lift",
      "lift_fresh", "linalg_diagonal", "linspace", "mH", "mT", "masked_fill", "masked_scatter",
      "masked_select", "matrix_H", "meshgrid", "moveaxis", "movedim", "narrow",
      "native_channel_shuffle", "new_empty", "new_empty_strided", "new_full", "new_ones",
      "new_zeros", "nonzero", "nonzero_numpy", "nonzero_static", "numpy_T", "ones", "ones_like",
      "pad", "pad_sequence", "permute", "pin_memory", "pixel_shuffle", "pixel_unshuffle", "put",
      "rand", "rand_like", "randn", "randn_like", "ravel", "reflection_pad1d",
      "reflection_pad2d", "reflection_pad3d", "repeat", "repeat_interleave", "replication_pad1d",
      "replication_pad2d", "replication_pad3d", "reshape", "reshape_as", "roll", "rot90",
      "row_stack", "scalar_tensor", "scatter", "scatter_add", "select", "select_scatter",
      "slice", "slice_scatter", "split", "split_with_sizes", "squeeze", "stack", "swapaxes",
      "swapdims", "t", "take", "take_along_dim", "tensor_split", "tile", "to", "to_dense",
      "transpose", "tril", "triu", "type_as", "unbind", "unflatten", "unfold", "unsafe_chunk",
      "unsafe_split", "unsafe_split_with_sizes", "unsqueeze", "view", "view.dtype", "view_as",
      "vsplit", "vstack", "where", "zero", "zeros", "zeros_like"});
  // Element by element.
  ops.allowComplex({
      "abs", "absolute", "add", "addcdiv", "addcmul", "allclose", "all", "any", "count_nonzero",
      "div", "divide", "eq", "equal", "isclose", "isfinite", "isinf", "isnan", "l1_loss", "lerp",
      "logical_and", "logical_not", "logical_or", "logical_xor", "mul", "multiply", "nan_to_num",
      "ne", "neg", "negative", "not_equal", "positive", "reciprocal", "rsub", "sgn", "square",
      "sub", "subtract", "true_divide"});
  // Reductions.
  ops.allowComplex({
      "corrcoef", "cov", "cumprod", "cumsum", "cumulative_trapezoid", "diff", "dist",
      "frobenius_norm", "gradient", "linalg__powsum", "linalg_matrix_norm", "linalg_norm",
      "linalg_vector_norm", "mean", "nanmean", "nansum", "norm", "pairwise_distance", "prod",
      "renorm", "std", "std_mean", "sum", "sum_to_size", "trace", "trapezoid", "trapz",
      "triplet_margin_loss", "var", "var_mean"});
  // Products.
  ops.allowComplex({
      "_convolution", "_convolution_mode", "addbmm", "addmm", "addmv", "addr", "baddbmm",
      "bilinear", "bmm", "chain_matmul", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
      "conv_transpose2d", "conv_transpose3d", "convolution", "cross", "dot", "einsum", "ger",
      "inner", "kron", "linalg_cross", "linalg_matmul", "linalg_multi_dot", "linalg_vecdot",
      "linear", "matmul", "mm", "mv", "outer", "tensordot", "vdot"});
  // Linear algebra.
  ops.allowComplex({
      "_lu_with_info", "cholesky", "cholesky_inverse", "cholesky_solve", "det", "inverse",
      "linalg_cholesky", "linalg_cholesky_ex", "linalg_cond", "linalg_det",
      "linalg_householder_product", "linalg_inv", "linalg_inv_ex", "linalg_lu",
      "linalg_lu_factor", "linalg_lu_factor_ex", "linalg_lu_solve", "linalg_matrix_exp",
      "linalg_matrix_power", "linalg_qr", "linalg_slogdet", "linalg_solve", "linalg_solve_ex",
      "linalg_solve_triangular", "linalg_tensorinv", "linalg_tensorsolve", "linalg_vander",
      "logdet", "lu_solve", "lu_unpack", "matrix_exp", "matrix_power", "orgqr", "ormqr",
      "slogdet", "triangular_solve", "vander"});
  // clang-format on
}

}  // namespace oge
