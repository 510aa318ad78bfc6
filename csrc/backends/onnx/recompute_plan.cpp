// Keeping a value costs its bytes, and computing it again costs its work times a price. The
// cheapest choice is a minimum cut between the forward pass and what the backward pass reads.
#include "backends/onnx/recompute_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "backends/onnx/forms.h"
#include "backends/onnx/min_cut.h"
#include "ir/estimate.h"
#include "ir/leaves.h"
#include "ir/sizes.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/convolution.h"
#include "primitives/nodes.h"
#include "primitives/normalisation.h"
#include "primitives/pooling.h"
#include "primitives/resizing.h"
#include "primitives/rules.h"

namespace oge {
namespace {

// The unit of work is one element of one element-wise operator. These were measured in ONNX
// Runtime on one AVX2 thread.
constexpr double kMultiplyAddsPerUnit = 20;
constexpr double kUnitsPerNode = 2500;
constexpr double kUnitsPerSlowFunction = 5;

/// The share of the whole graph's work that may be added.
constexpr double kMostExtraWork = 0.08;
/// Below this many bytes, or this share of them, a saving is not worth any time.
constexpr double kLeastSavedBytes = 1 << 20, kLeastSavedShare = 0.1;
/// Values that are computed from each other come back together. If they are more than this share of
/// all that is kept, that is a new peak.
constexpr double kLargestGroupShare = 0.5;

/// Operators that cannot fail, and that give the same values twice.
bool isRepeatable(const Node& node) {
  if (node.outputs.size() != 1) return false;
  // Between operators, runtimes may keep more than half precision.
  const DType dtype = node.result().dtype();
  if (dtype != DType::Float && dtype != DType::Double) return false;
  return node.op->elementwise || isOneOf(node, {&prim::gather, &prim::expand, &prim::permute,
                                                &prim::matmul, &prim::softmax});
}

/// A runtime may fuse only one of the two computations, and so round them differently. That must
/// not reach a comparison with a maximum, say, or the exponential of a difference from it.
bool toleratesRounding(const Node& node, size_t operand) {
  if (node.op == &prim::divide) return operand == 0;
  if (node.op == &prim::where_by_product) return true;
  if (node.op == &prim::cast) return node.result().dtype() >= DType::Float;
  return isOneOf(node, {&prim::add,
                        &prim::subtract,
                        &prim::multiply,
                        &prim::negate,
                        &prim::where,
                        &prim::sin,
                        &prim::cos,
                        &prim::tanh,
                        &prim::erf,
                        &prim::sigmoid,
                        &prim::softmax,
                        &prim::log_softmax,
                        &prim::standardise,
                        &prim::sum,
                        &prim::matmul,
                        &prim::conv,
                        &prim::conv_input,
                        &prim::avg_pool,
                        &prim::enlarge,
                        &prim::reshape,
                        &prim::expand,
                        &prim::permute,
                        &prim::slice,
                        &prim::flip,
                        &prim::concat,
                        &prim::pad,
                        &prim::gather,
                        &prim::gather_elements,
                        &prim::scatter_elements,
                        &prim::size_of});
}

/// The values that must have one rounding for all their users. A product with weights, or a
/// normalisation, ends the search: it is kept, and no formula relies on how it was rounded.
std::unordered_set<Expr> exactValues(const std::vector<const Node*>& nodes) {
  std::unordered_set<Expr> exact;
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    const Node& node = **it;
    if (node.op == &prim::branch) {
      // The nodes of its sides come next, and speak for themselves.
      exact.insert(node[0]);
      for (const Block* side : node.blocks) {
        for (size_t i = 0; i < node.outputs.size(); ++i) {
          if (exact.contains(node.outputs[i])) exact.insert(side->results[i]);
        }
      }
      continue;
    }
    const bool passesOn =
        exact.contains(node.result()) &&
        !isOneOf(node, {&prim::matmul, &prim::conv, &prim::conv_input, &prim::standardise});
    const Exprs operands = node.dependencies();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (passesOn || !toleratesRounding(node, i)) exact.insert(operands[i]);
    }
  }
  return exact;
}

double workOf(const Node& node, Estimate& estimate) {
  if (isStored(node.result()) || node.op == &prim::reshape || node.inputs.empty()) return 0;
  const double written = estimate.elements(node.result());
  if (node.op == &prim::matmul) {
    return kUnitsPerNode + written * (1 + estimate.size(node[0].size(-1)) / kMultiplyAddsPerUnit);
  }
  if (node.op == &prim::conv || node.op == &prim::conv_input) {
    const double pixels = node.op == &prim::conv ? written : estimate.elements(node[0]);
    const double taps = estimate.elements(node[1]) / std::max(estimate.size(node[1].size(0)), 1.0);
    return kUnitsPerNode + written + pixels * taps / kMultiplyAddsPerUnit;
  }
  if (isOneOf(node, {&prim::sin, &prim::cos, &prim::atan, &prim::log, &prim::pow, &prim::erf})) {
    return kUnitsPerNode + written * kUnitsPerSlowFunction;
  }
  return kUnitsPerNode + (node.op == &prim::sum ? estimate.elements(node[0]) : written);
}

/// A forward value that takes memory of its own.
struct Activation {
  Expr value;
  double bytes = 0;
  /// Infinite, if it cannot be computed again.
  double work = kPlusInfinity;
  std::vector<size_t> operands;
  bool readBackwards = false;
};

/// Activations that are computed again from each other, or from a common one.
struct Group {
  std::vector<size_t> members;
  double work = 0, freed = 0, added = 0;
};

class Planner {
 public:
  Planner(const Program& program, const std::unordered_set<const Node*>& early) {
    const std::vector<const Node*> nodes = schedule(program.outputs, Builder::current().root());
    const std::unordered_set<Expr> exact = exactValues(reachableNodes(program.outputs));
    // Outputs live to the end in any case.
    const std::unordered_set<Expr> outputs(program.outputs.begin(), program.outputs.end());
    Estimate estimate;
    std::unordered_map<Expr, size_t> indices;
    for (const Node* node : nodes) {
      const double work = workOf(*node, estimate);
      allWork_ += work;
      std::vector<size_t> operands;
      for (const Expr x : node->dependencies()) {
        const auto found = indices.find(beforeReshapes(x));
        if (found != indices.end()) operands.push_back(found->second);
      }
      if (node->origin->gradient && !early.contains(node)) {
        for (const size_t operand : operands) activations_[operand].readBackwards = true;
        continue;
      }
      for (const Expr x : node->outputs) {
        if (isStored(x) || x.rank() == 0 || isOneOf(*node, {&prim::input, &prim::reshape}) ||
            outputs.contains(x)) {
          continue;
        }
        indices[x] = activations_.size();
        activations_.push_back({.value = x, .bytes = estimate.bytes(x), .operands = operands});
        if (isRepeatable(*node) && !exact.contains(x)) {
          // An early slope is not computed twice, but only later.
          activations_.back().work = early.contains(node) ? 1 : work;
        }
      }
    }
    for (const Activation& each : activations_) keptBytes_ += each.readBackwards ? each.bytes : 0;
  }

  /// Tries prices from low to high, and takes what saves the most within the allowed work.
  std::unordered_set<Expr> plan() const {
    std::unordered_set<Expr> best;
    double mostSaved = std::max(kLeastSavedBytes, kLeastSavedShare * keptBytes_);
    if (keptBytes_ < mostSaved || !std::isfinite(allWork_)) return best;
    for (const double bytesPerUnit : {0.4, 0.6, 0.9, 1.4, 2.8}) {
      std::unordered_set<Expr> chosen;
      double saved = 0, work = 0;
      for (const Group& group : groupsOf(cut(bytesPerUnit))) {
        if (work + group.work > kMostExtraWork * allWork_) continue;
        work += group.work;
        saved += group.freed - group.added;
        for (const size_t member : group.members) chosen.insert(activations_[member].value);
      }
      if (saved <= mostSaved) continue;
      mostSaved = saved;
      best = std::move(chosen);
    }
    return best;
  }

 private:
  /// For each activation, whether to compute it again.
  std::vector<bool> cut(double bytesPerUnit) const {
    const auto computed = [](size_t i) { return 2 + 2 * i; };
    const auto available = [](size_t i) { return 3 + 2 * i; };
    Network network(computed(activations_.size()));
    for (size_t i = 0; i < activations_.size(); ++i) {
      const Activation& each = activations_[i];
      // Whole numbers, so that flows cancel exactly.
      network.connect(Network::kSource, computed(i), std::ceil(each.work * bytesPerUnit));
      network.connect(computed(i), available(i), std::ceil(each.bytes));
      for (const size_t operand : each.operands) {
        network.connect(available(operand), computed(i), kPlusInfinity);
      }
      if (each.readBackwards) network.connect(available(i), Network::kSink, kPlusInfinity);
    }
    const std::vector<bool> side = network.sinkSide();
    std::vector<bool> again(activations_.size());
    for (size_t i = 0; i < again.size(); ++i) {
      again[i] = side[computed(i)] && std::isfinite(activations_[i].work);
    }
    return again;
  }

  /// The groups that are worth it, those that save the most for their work first.
  std::vector<Group> groupsOf(const std::vector<bool>& again) const {
    std::vector<size_t> leaders(again.size());
    std::iota(leaders.begin(), leaders.end(), 0);
    const auto leaderOf = [&](size_t i) {
      while (leaders[i] != i) i = leaders[i] = leaders[leaders[i]];
      return i;
    };
    std::vector<bool> newlyKept(again.size());
    for (size_t i = 0; i < again.size(); ++i) {
      if (!again[i]) continue;
      for (const size_t operand : activations_[i].operands) {
        newlyKept[operand] = !again[operand] && !activations_[operand].readBackwards;
        if (again[operand] || newlyKept[operand]) leaders[leaderOf(operand)] = leaderOf(i);
      }
    }
    std::vector<Group> groups(again.size());
    for (size_t i = 0; i < again.size(); ++i) {
      const Activation& each = activations_[i];
      Group& group = groups[leaderOf(i)];
      if (newlyKept[i]) group.added += each.bytes;
      if (!again[i]) continue;
      group.members.push_back(i);
      group.work += each.work;
      if (each.readBackwards) group.freed += each.bytes;
    }
    std::erase_if(groups, [&](const Group& group) {
      return group.freed <= group.added || group.freed > kLargestGroupShare * keptBytes_;
    });
    std::stable_sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) {
      return (a.freed - a.added) / a.work > (b.freed - b.added) / b.work;
    });
    return groups;
  }

  std::vector<Activation> activations_;
  double allWork_ = 0, keptBytes_ = 0;
};

}  // namespace

std::unordered_set<Expr> planRecomputation(const Program& program,
                                           const std::unordered_set<const Node*>& early) {
  return Planner(program, early).plan();
}

}  // namespace oge
