#include "api/probes.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <set>

#include "api/common.h"
#include "backends/aten/evaluate.h"
#include "pipeline/self_check.h"

namespace oge {
namespace {

namespace api = onnx_grad_ext;

/// A threshold lies between two of these. They are odd and even in turn, for code that tests that.
constexpr std::array<int64_t, 14> kProbedSizes{1,   2,    3,    4,     8,     17,     64,
                                               257, 1024, 4097, 16384, 65537, 262144, 1048577};

/// What a run takes: the bytes of all results of its calls, and its time with the comparison.
struct Cost {
  double bytes = 0, seconds = 0;
};
/// No run is made that is expected to take more.
constexpr Cost kMostForOneRun{1 << 30, 4};

struct Outcome {
  /// How the function has differed from the first run, if it has.
  std::string difference;
  /// What the function has thrown, if it has.
  std::optional<std::string> failure;
  Cost cost;
};

Outcome probe(const api::Function& function, const api::Inputs& inputs, const Run& first) {
  const auto start = std::chrono::steady_clock::now();
  Outcome outcome;
  std::vector<std::string> calls;
  api::Tensors expected;
  try {
    const Run run(function, inputs, first.carried, &calls);
    expected = run.outputs;
    outcome.cost.bytes = run.log.bytes();
  } catch (const c10::Error& error) {
    outcome.failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    outcome.failure = error.what();
  }
  const std::vector<std::string>& firstCalls = first.log.calls();
  const auto [a, b] = std::ranges::mismatch(firstCalls, calls);
  if (b != calls.end() || (a != firstCalls.end() && !outcome.failure)) {
    outcome.difference = "it calls " + (b == calls.end() ? "nothing" : *b) +
                         ", and on the example " + (a == firstCalls.end() ? "nothing" : *a);
  } else if (!outcome.failure) {
    // A number can also arrive in the elements of a tensor, or choose between two tensors.
    const Program program = first.made.withoutNext();
    bool differs = true;
    try {
      differs = expected.size() != program.outputs.size() ||
                findMismatch(program, first.made.firstInputs(examplesOf(inputs)), expected);
    } catch (const FailedCheck&) {
      differs = false;  // The file fails there too, and gives no numbers.
    } catch (const Refusal&) {
      differs = true;
    }
    if (differs) outcome.difference = "the graph does not give what the function gives";
  }
  outcome.cost.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return outcome;
}

bool isOnCpu(const api::Inputs& inputs) {
  return std::ranges::all_of(inputs, [](const api::Input& x) { return x.example.is_cpu(); });
}

bool holdsFractions(const at::Tensor& x) { return x.is_floating_point() || x.is_complex(); }

/// Each number a little nearer to 0. That keeps most domains, and parts equal rows.
at::Tensor shrunk(const at::Tensor& x) {
  if (!holdsFractions(x)) return x;
  const at::Tensor noise = at::rand(x.sizes(), at::detail::createCPUGenerator(0), at::kFloat);
  return (x * (0.95 - 0.2 * noise).to(x.device())).to(x.scalar_type());
}

template <class Change>
api::Inputs changed(api::Inputs inputs, const Change& change) {
  for (api::Input& input : inputs) {
    input.example =
        privateCopy(change(input.example.detach(), input), input.example.requires_grad());
  }
  return inputs;
}

constexpr size_t kKindsOfValues = 8;

/// Other values of the same sizes, the gentlest first. Integers stay within the example's range,
/// or become 0 and 1, since the function may index its own memory with them.
at::Tensor otherValues(const at::Tensor& x, size_t kind) {
  if (kind == 0) return shrunk(x);
  if (kind == 1) return x.flatten().roll(1).reshape(x.sizes());
  if (!holdsFractions(x)) return kind % 2 == 0 ? x.eq(0).to(x.scalar_type()) : at::zeros_like(x);
  constexpr std::array kFactors{-1.0, 1e-4, 30.0, -30.0, 1e4, -1e4};
  return shrunk(x) * kFactors.at(kind - 2);
}

/// The example, repeated a different number of times for each name. Unlike new values at new sizes,
/// that keeps indices in range and sizes divisible.
api::Tensors repeatedExample(const api::Inputs& inputs) {
  std::map<std::string, int64_t> factors;
  api::Tensors examples;
  for (const api::Input& input : inputs) {
    Ints repeats;
    for (const Axis& axis : axesOf(input)) {
      const auto next = static_cast<int64_t>(factors.size()) + 2;
      repeats.push_back(axis.name.empty() ? 1 : factors.emplace(axis.name, next).first->second);
    }
    examples.push_back(input.example.detach().repeat(repeats));
  }
  return examples;
}

api::Inputs secondInputs(const api::Inputs& inputs, const api::Options& options) {
  const api::Tensors examples =
      options.secondExample.empty() ? repeatedExample(inputs) : options.secondExample;
  api::Inputs second = inputs;
  bool fits = examples.size() == inputs.size();
  for (size_t i = 0; fits && i < inputs.size(); ++i) {
    const at::Tensor& first = inputs[i].example;
    fits = examples[i].defined() && examples[i].dim() == first.dim() &&
           examples[i].scalar_type() == first.scalar_type();
    if (!fits) break;
    second[i].example = privateCopy(examples[i], first.requires_grad());
    int64_t place = 0;
    for (const Axis& axis : axesOf(inputs[i])) {
      fits &= (examples[i].size(place++) == axis.size) == axis.name.empty();
    }
  }
  if (!fits) {
    throw api::ExportError(
        "Options::secondExample must be like the example, but differ in every dynamic size.");
  }
  return second;
}

[[noreturn]] void refuseBakedSize(const std::string& evidence) {
  throw Refusal(
      {}, "the function reads a dynamic size as a plain number: " + evidence,
      "Use -1, flatten(), mean(), zeros_like() and their like, or onnx_grad_ext::sizeOf() "
      "in arithmetic, and TorchScript for a branch. Or do not declare that axis dynamic.");
}

/// The example, repeated and cut so that the axes of these names have this size. With `whole`, it
/// is not cut, so that indices stay in range and sizes divisible.
api::Inputs resized(const api::Inputs& inputs, const std::set<std::string>& names, int64_t size,
                    bool whole) {
  return changed(inputs, [&](at::Tensor x, const api::Input& input) {
    const std::vector<Axis> axes = axesOf(input);
    for (int64_t axis = 0; axis < x.dim(); ++axis) {
      const int64_t given = x.size(axis);
      if (!names.contains(axes[axis].name) || given == 0) continue;
      const int64_t length = whole ? (size + given - 1) / given * given : size;
      x = x.index_select(axis, at::arange(length, x.options().dtype(at::kLong)).remainder(given));
    }
    return shrunk(x);
  });
}

/// Probes ever larger sizes of these axes. Returns the last, if a larger one would cost too much.
std::optional<int64_t> climb(const api::Function& function, const api::Inputs& inputs,
                             const std::set<std::string>& names, const Run& first) {
  Cost last, before;
  int64_t reached = 0;
  for (const int64_t size : kProbedSizes) {
    // A size is four times the one before, and the work may grow faster still.
    const auto expected = [](double now, double earlier) {
      return now * std::clamp(earlier > 0 ? now / earlier : 0, 4.0, 64.0);
    };
    if (expected(last.bytes, before.bytes) > kMostForOneRun.bytes ||
        expected(last.seconds, before.seconds) > kMostForOneRun.seconds) {
      return reached;
    }
    // On a GPU, an index out of range would end all use of the device.
    for (const bool whole : {false, true}) {
      if (!whole && !isOnCpu(inputs)) continue;
      const api::Inputs others = resized(inputs, names, size, whole);
      Outcome outcome = probe(function, others, first);
      if (!outcome.difference.empty()) {
        refuseBakedSize(c10::str("where ", c10::Join(" and ", names), " is ", whole ? "about " : "",
                                 size, ", ", outcome.difference));
      }
      for (const api::Input& x : others)
        outcome.cost.bytes += static_cast<double>(x.example.nbytes());
      before = std::exchange(last, outcome.cost);
      if (!outcome.failure) break;
    }
    reached = size;
  }
  return std::nullopt;
}

}  // namespace

void checkOnOtherValues(const api::Function& function, const api::Inputs& inputs,
                        const Run& first) {
  // On a GPU, a value outside an operator's domain would end all use of the device.
  for (size_t kind = 0; kind < (isOnCpu(inputs) ? kKindsOfValues : 1); ++kind) {
    const auto change = [&](const at::Tensor& x, const api::Input&) {
      return otherValues(x, kind);
    };
    const std::string difference = probe(function, changed(inputs, change), first).difference;
    if (difference.empty()) continue;
    // With state that is dropped, every later call differs, whatever its inputs are.
    if (!probe(function, inputs, first).difference.empty()) return;
    throw Refusal(
        {},
        "the function reads a tensor's elements as plain numbers: on other values, " + difference,
        "Use tensor operators, such as index(), where() and max(), instead of accessor() and "
        "data_ptr().");
  }
}

void checkAtOtherSizes(const api::Function& function, const api::Inputs& inputs,
                       const api::Options& options, const Run& first) {
  const Outcome second = probe(function, secondInputs(inputs, options), first);
  if (second.failure) {
    throw Refusal({}, "the function fails at other sizes of its dynamic axes: " + *second.failure,
                  "Give inputs that it accepts in Options::secondExample.");
  }
  if (!second.difference.empty()) refuseBakedSize("at other sizes, " + second.difference);

  std::set<std::string> names;
  for (const api::Input& input : inputs) {
    for (const auto& [axis, name] : input.dynamicAxes) names.insert(name);
  }
  if (names.size() > 1) climb(function, inputs, names, first);
  for (const std::string& name : names) {
    if (const auto reached = climb(function, inputs, {name}, first)) {
      TORCH_WARN("onnx_grad_ext: the function was compared with its graph only up to ", name, " = ",
                 *reached,
                 ", since larger sizes take too long. The graph does not hold a branch on a "
                 "larger size.");
    }
  }
}

}  // namespace oge
