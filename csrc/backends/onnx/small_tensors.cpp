// The equations of a robot are written in scalars:
//
//     sr, cr = roll.sin(), roll.cos()
//     rates = torch.stack([q * cr - r * sr, ...])
//
// With their Jacobian that makes hundreds of nodes, and the time is all in starting them. This pass
// follows each element through such a region, so that slices and stacks cost nothing, and hands the
// arithmetic to a ScalarProgram.
#include "backends/onnx/small_tensors.h"

#include <algorithm>
#include <map>

#include "backends/onnx/scalar_program.h"
#include "passes/algorithms/body.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

using Ids = ScalarProgram::Ids;

constexpr int64_t kMostElements = 512, kMostElementsOfTiny = 32;
/// Each step copies all numbers so far, so a longer region is cut.
constexpr size_t kFewestNodes = 64, kMostNodes = 1024;
/// Nanoseconds, measured in ONNX Runtime.
constexpr double kPerNode = 500;
constexpr double kMostTimeLeft = 0.75;

int64_t countOf(Expr x) { return numel(x.shape()).integer().value_or(0); }

bool isSmall(Expr x, DType dtype) {
  return x.dtype() == dtype && staticSizes(x.shape()) && countOf(x) > 0 &&
         countOf(x) <= kMostElements;
}

bool isArithmetic(const Node& n) {
  return isOneOf(
      n, {&prim::add, &prim::subtract, &prim::multiply, &prim::divide, &prim::negate, &prim::sin,
          &prim::cos, &prim::sqrt, &prim::exp, &prim::log, &prim::tanh, &prim::abs});
}

/// Its other operands are fixed sizes.
bool canJoin(const Node& n, DType dtype) {
  const bool moves = isOneOf(n, {&prim::reshape, &prim::expand, &prim::permute, &prim::slice,
                                 &prim::concat, &prim::pad, &prim::sum});
  const auto isKnown = [&](Expr x) { return isSmall(x, dtype) || (x.rank() == 0 && x.integer()); };
  return (moves || isArithmetic(n)) && isSmall(n.result(), dtype) && !isStored(n.result()) &&
         n.origin->checkpoint == 0 && std::ranges::all_of(n.inputs, isKnown);
}

/// The position along each axis of an element of x.
Ints positionOf(Expr x, int64_t element) {
  Ints position(x.shape().size());
  for (int64_t axis = x.rank(); axis-- > 0;) {
    const int64_t size = x.size(axis).integer().value_or(1);
    position[axis] = element % size;
    element /= size;
  }
  return position;
}

/// The element of x at a position, which may have more axes or be broadcast.
int64_t elementAt(Expr x, const Ints& position) {
  int64_t element = 0;
  for (int64_t axis = -x.rank(); axis < 0; ++axis) {
    const int64_t size = x.size(axis).integer().value_or(1);
    element = element * size + (size == 1 ? 0 : position.end()[axis]);
  }
  return element;
}

class Region {
 public:
  /// `renewed` gives the values from outside.
  Region(const Nodes& nodes, DType dtype, Rewriter& renewed) : program_(dtype), renewed_(&renewed) {
    for (const Node* node : nodes) elements_[node->result()] = elementsOf(*node);
  }

  /// Rows of the elements of `ends`, if computing them so takes less than this time.
  Exprs within(double time, const Exprs& ends) {
    std::vector<Ids> outputs;
    for (const Expr x : ends) outputs.push_back(elements_.at(x));
    return program_.plan(outputs, kPerNode) < time ? program_.build(outputs) : Exprs{};
  }

 private:
  const Ids& of(Expr x) {
    if (!elements_.contains(x)) elements_[x] = program_.elementsOf((*renewed_)(x));
    return elements_.at(x);
  }
  ScalarProgram::Id at(Expr x, const Ints& position) { return of(x)[elementAt(x, position)]; }

  Ids elementsOf(const Node& n) {
    if (n.op == &prim::reshape) return of(n[0]);
    Ids ids;
    if (n.op == &prim::sum) {
      for (int64_t i = 0; i < countOf(n[0]); ++i) {
        const auto place = static_cast<size_t>(elementAt(n.result(), positionOf(n[0], i)));
        if (place == ids.size()) {
          ids.push_back(of(n[0])[i]);
        } else {
          ids[place] = program_.apply(prim::add, {ids[place], of(n[0])[i]}, true);
        }
      }
      return ids;
    }
    for (int64_t i = 0; i < countOf(n.result()); ++i)
      ids.push_back(elementOf(n, positionOf(n.result(), i)));
    return ids;
  }

  ScalarProgram::Id elementOf(const Node& n, Ints position) {
    if (isArithmetic(n)) {
      Ids operands;
      for (const Expr x : n.inputs) operands.push_back(at(x, position));
      return program_.apply(*n.op, operands, n.origin->gradient);
    }
    if (n.op == &prim::permute) {
      const Ints moved = position;
      for (size_t axis = 0; axis < moved.size(); ++axis)
        position[n.integers("order")[axis]] = moved[axis];
    }
    if (!n.has("axis")) return at(n[0], position);
    int64_t& along = position[n.integer("axis")];
    const auto length = [&](Expr x) { return x.size(n.integer("axis")).integer().value_or(0); };
    size_t operand = 0;
    if (n.op == &prim::slice) {
      along = n[1].integer().value_or(0) + along * n.integer("step");
    } else if (n.op == &prim::pad) {
      along -= n[1].integer().value_or(0);
      if (along < 0 || along >= length(n[0])) operand = 3;
    } else {
      for (; along >= length(n[operand]); ++operand) along -= length(n[operand]);
    }
    return at(n[operand], position);
  }

  ScalarProgram program_;
  Rewriter* renewed_;
  std::unordered_map<Expr, Ids> elements_;
};

/// The nodes that can be joined, by how often the paths to them have left such nodes. No path
/// leaves one of these regions and comes back to it.
std::vector<Nodes> regionsOf(const Body& body, DType dtype) {
  std::map<int, Nodes> byWave;
  std::unordered_map<const Node*, int> waves;
  for (const Node* node : body.nodes()) {
    const bool joins = canJoin(*node, dtype);
    int wave = 0;
    for (const Expr x : node->dependencies()) {
      const auto found = waves.find(&x.node());
      if (found != waves.end()) wave = std::max(wave, found->second);
    }
    // Odd waves are regions.
    waves[node] = wave + ((wave % 2 == 1) == joins ? 0 : 1);
    if (joins) byWave[waves[node]].push_back(node);
  }
  const auto isTiny = [](const Node* node) {
    return countOf(node->result()) <= kMostElementsOfTiny;
  };
  std::vector<Nodes> regions;
  for (const auto& [wave, nodes] : byWave) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (i % kMostNodes == 0) regions.emplace_back();
      regions.back().push_back(nodes[i]);
    }
  }
  std::erase_if(regions, [&](const Nodes& nodes) {
    const auto tiny = static_cast<size_t>(std::ranges::count_if(nodes, isTiny));
    return tiny < kFewestNodes || 2 * tiny < nodes.size();
  });
  return regions;
}

Exprs joinRegions(const Exprs& results, DType dtype) {
  const Body body(results);
  const std::vector<Nodes> regions = regionsOf(body, dtype);
  if (regions.empty()) return results;
  Rewriter rewriter;
  rebuilt({}, rewriter);  // From here on it keeps the values of enclosing blocks.
  for (const Nodes& nodes : regions) {
    const std::unordered_set<const Node*> members(nodes.begin(), nodes.end());
    const auto isOutside = [&](const Node* user) { return !members.contains(user); };
    Exprs ends;
    for (const Node* node : nodes) {
      if (std::ranges::any_of(body.usersOf(node->result()), isOutside))
        ends.push_back(node->result());
    }
    Region region(nodes, dtype, rewriter);
    const OriginScope origin(*nodes.back());
    const Exprs vectors =
        region.within(kMostTimeLeft * kPerNode * static_cast<double>(nodes.size()), ends);
    for (size_t i = 0; i < vectors.size(); ++i) {
      rewriter.substitute(ends[i], reshape(vectors[i], ends[i].shape()));
    }
  }
  return rewriter(results);
}

}  // namespace

Exprs joinSmallTensors(const Exprs& results) {
  return joinRegions(joinRegions(results, DType::Float), DType::Double);
}

}  // namespace oge
