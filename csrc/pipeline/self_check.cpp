#include "pipeline/self_check.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <limits>
#include <sstream>
#include <unordered_set>

#include "backends/aten/evaluate.h"
#include "backends/aten/tensors.h"
#include "ir/leaves.h"
#include "ir/walk.h"

namespace oge {
namespace {

/// How often, and by how many roundings, the data is shaken to see how far rounding can move a
/// result.
constexpr int kShakes = 6, kShakesOfInputsAlone = 4;
constexpr double kShakeUlps = 16;
/// A difference counts as rounding up to this multiple of the largest movement that was seen.
constexpr double kMargin = 16;

/// Copies in float64 of a large model's gradients would cost more than the model does.
at::Tensor comparable(const at::Tensor& x) {
  if (x.is_complex()) return at::view_as_real(x.resolve_conj());
  return x.scalar_type() == at::kFloat ? x : x.to(at::kDouble);
}

double largestMagnitude(const at::Tensor& x) {
  return x.numel() == 0 ? 0 : at::nan_to_num(comparable(x), 0, 0, 0).abs_().max().item<double>();
}

/// The largest difference. It is infinite if the sizes, the NaNs or the infinities differ.
double distance(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor x = comparable(a);
  const at::Tensor y = comparable(b);
  if (x.sizes() != y.sizes()) return std::numeric_limits<double>::infinity();
  if (x.numel() == 0) return 0;
  if (const auto plain = (x - y).abs_().max().item<double>(); !std::isnan(plain)) return plain;
  const at::Tensor same = x.eq(y).logical_or(x.isnan().logical_and(y.isnan()));
  const auto largest = (x - y).abs().masked_fill(same, 0).max().item<double>();
  return std::isnan(largest) ? std::numeric_limits<double>::infinity() : largest;
}

bool hasFractions(const at::Tensor& x) { return x.is_floating_point() || x.is_complex(); }

double epsilon(const at::Tensor& x) {
  return hasFractions(x) ? epsilonOf(toDType(x.scalar_type())) : 0;
}

at::Tensor shaken(const at::Tensor& x, double least, at::Generator& generator) {
  if (!hasFractions(x)) return x;
  const double amount = std::min(kShakeUlps * std::max(epsilon(x), least), 0.01);
  const at::Tensor noise = at::randn(x.sizes(), generator, at::kFloat).mul_(amount);
  return at::addcmul(x, x, noise).to(x.scalar_type());
}

/// An output that differs from eager PyTorch's by more than plain rounding.
struct Suspect {
  size_t output = 0;
  double difference = 0;
  double scale = 0;
};

/// Drops the suspects that a change on the order of rounding moves as far. Near a kink, a tie or a
/// cancellation that is far more than the rounding itself. Each try costs a run, so it stops early.
void clearSensitive(const Program& program, const std::vector<at::Tensor>& inputs,
                    const std::vector<at::Tensor>& results, std::vector<Suspect>& suspects) {
  const auto compare = [&](const std::vector<at::Tensor>& others) {
    std::erase_if(suspects, [&](const Suspect& each) {
      return each.difference <= kMargin * distance(results[each.output], others[each.output]);
    });
  };
  try {
    compare(evaluate(program, inputs, at::kCPU, true));
  } catch (const FailedCheck&) {
    // More precision has changed what a branch tests. The shakes remain.
  }

  double coarsest = 0;
  for (const Node* node : schedule(program.outputs, Builder::current().root())) {
    const Expr x = node->result();
    if (isFloating(x.dtype())) coarsest = std::max(coarsest, epsilonOf(x.dtype()));
  }
  at::Generator generator = at::detail::createCPUGenerator(0);
  std::map<const void*, uint64_t> seeds;
  for (int shake = 0; shake < kShakes && !suspects.empty(); ++shake) {
    std::vector<at::Tensor> others;
    others.reserve(inputs.size());
    for (const at::Tensor& input : inputs) others.push_back(shaken(input, coarsest, generator));
    std::function<at::Tensor(const at::Tensor&)> shakeWeight;
    if (shake >= kShakesOfInputsAlone || std::ranges::none_of(inputs, hasFractions)) {
      // Each use of a weight must get the same noise.
      shakeWeight = [&](const at::Tensor& x) {
        const uint64_t seed = seeds.try_emplace(x.const_data_ptr(), seeds.size()).first->second;
        at::Generator own = at::detail::createCPUGenerator(seed * kShakes + shake + 1);
        return shaken(x, coarsest, own);
      };
    }
    try {
      compare(evaluate(program, others, at::kCPU, false, shakeWeight));
    } catch (const Refusal&) {
      continue;  // Shaking took the data out of an operator's domain.
    }
  }
}

/// Only state is dropped: a size of any other input may be read through an axis of the same name.
void dropUnreadInputs(Program& program, std::vector<at::Tensor>& inputs) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  const std::unordered_set<const Node*> read(nodes.begin(), nodes.end());
  for (auto i = std::ssize(inputs); i-- > 0;) {
    const Node& input = program.inputs[i].node();
    if (!input.payload || read.contains(&input)) continue;
    program.inputs.erase(program.inputs.begin() + i);
    inputs.erase(inputs.begin() + i);
  }
}

std::string extentOf(const Suspect& suspect) {
  if (std::isinf(suspect.difference)) return "in its sizes, NaNs or infinities";
  std::ostringstream text;
  text << "by " << suspect.difference << ", where the largest value is " << suspect.scale;
  return text.str();
}

}  // namespace

std::optional<Mismatch> findMismatch(const Program& optimised,
                                     const std::vector<at::Tensor>& inputs,
                                     const std::vector<at::Tensor>& expected,
                                     std::map<size_t, double>* errors) {
  std::vector<size_t> compared;
  Program program{optimised.inputs, {}, {}};
  std::vector<at::Tensor> wanted;
  for (size_t i = 0; i < expected.size(); ++i) {
    if ((optimised.outputs[i].value()->varies & kAtRandom) != 0) continue;
    compared.push_back(i);
    program.outputs.push_back(optimised.outputs[i]);
    program.outputNames.push_back(optimised.outputNames.at(i));
    wanted.push_back(expected[i].detach().cpu());
  }
  if (wanted.empty()) return std::nullopt;
  std::vector<at::Tensor> onHost;
  onHost.reserve(inputs.size());
  for (const at::Tensor& input : inputs) onHost.push_back(input.cpu());
  std::vector<at::Tensor> results = evaluate(program, onHost);

  std::vector<Suspect> suspects;
  double largest = 1;
  for (const at::Tensor& each : wanted) largest = std::max(largest, largestMagnitude(each));
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double difference = distance(results[i], wanted[i]);
    const double scale = largestMagnitude(wanted[i]);
    if (errors != nullptr) (*errors)[compared[i]] = scale > 0 ? difference / scale : difference;
    if (difference <= 3 * std::sqrt(epsilon(wanted[i])) * scale) continue;
    // Terms that cancel exactly in the graph leave rounding errors in eager.
    if (largestMagnitude(results[i]) < scale / 2 && difference <= 64 * epsilon(wanted[i]) * largest)
      continue;
    suspects.push_back({i, difference, scale});
  }
  if (suspects.empty()) return std::nullopt;
  // The further runs compute the suspects alone. A training step has many large outputs.
  for (size_t i = 0; i < results.size(); ++i) {
    if (std::ranges::count(suspects, i, &Suspect::output) > 0) continue;
    program.outputs[i] = integerScalar(0);
    results[i] = at::Tensor();
  }
  dropUnreadInputs(program, onHost);
  clearSensitive(program, onHost, results, suspects);
  if (suspects.empty()) return std::nullopt;
  return Mismatch{compared[suspects.front().output], extentOf(suspects.front())};
}

void checkAgainstEager(const Program& optimised, const std::vector<at::Tensor>& inputs,
                       const std::vector<at::Tensor>& expected) {
  const auto mismatch = findMismatch(optimised, inputs, expected);
  if (!mismatch) return;
  throw Refusal(
      {},
      "on the example, the graph's output '" + optimised.outputNames.at(mismatch->output) +
          "' differs from eager PyTorch's " + mismatch->extent,
      "The export has missed something that the model does, such as a write through data() to "
      "a tensor that backward needs, or code that reads a tensor's memory directly. If "
      "the difference is harmless, turn the option `check` off.");
}

}  // namespace oge
