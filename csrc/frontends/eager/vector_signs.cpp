#include "frontends/eager/vector_signs.h"

#include <ATen/ATen.h>

#include "frontends/eager/storage.h"
#include "ops/decompositions.h"

namespace oge {
namespace {

at::Tensor conventionFor(const at::Tensor& vectors) {
  const at::Tensor sizes = vectors.abs();
  const at::Tensor large = sizes.ge(matrices::kLeadingShare * sizes.amax(-2, true));
  return vectors.gather(-2, large.to(at::kInt).argmax(-2, true)).sgn().conj();
}

/// Each vector is negated by one pattern, and most pairs differ under one.
void negateSome(const at::Tensor& vectors, int pattern) {
  for (int64_t k = 0; pattern != 0 && k < vectors.size(-1); ++k) {
    if (pattern == kSignPatterns ? k % 4 < 2 : k % 2 == pattern - 1) vectors.select(-1, k).neg_();
  }
}

/// `count` columns get these factors, and any others are those that complete them.
void settle(const at::Tensor& vectors, const at::Tensor& factors, int pattern) {
  const int64_t count = factors.size(-1);
  const at::Tensor own = vectors.narrow(-1, 0, count).mul_(factors);
  if (count < vectors.size(-1)) {
    vectors.slice(-1, count).copy_(std::get<0>(at::linalg_qr(own, "complete")).slice(-1, count));
  }
  negateSome(vectors, pattern);
}

}  // namespace

bool givesVectors(const std::string& op) {
  return op == "aten::linalg_eigh" || op == "aten::linalg_svd" || op == "aten::svd";
}

void settleSigns(const std::string& op, const std::vector<at::Tensor>& results, int pattern) {
  if (storageOf(results.back()) == nullptr || results.back().numel() == 0 ||
      results[0].numel() == 0)
    return;
  // As new tensors, since autograd has already saved them.
  const at::Tensor last = results.back().variable_data();
  if (op == "aten::linalg_eigh") return settle(last, conventionFor(last), pattern);
  const at::Tensor right = op == "aten::svd" ? last : last.mH();
  if (!right.any().item<bool>()) return;  // torch.svd was not asked for vectors.
  const at::Tensor factors = conventionFor(right.narrow(-1, 0, results[1].size(-1)));
  settle(results[0].variable_data(), factors, pattern);
  settle(right, factors, pattern);
}

}  // namespace oge
