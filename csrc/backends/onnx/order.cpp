// ONNX Runtime does not run nodes in the file's order. It searches depth first from the outputs,
// and of a node's operands computes first the one that stands last in the file. So the operand that
// should go first is written last.
#include "backends/onnx/order.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <unordered_map>
#include <utility>

#include <limits>
#include "backends/onnx/cleanup.h"

namespace oge {
namespace {

/// Positions in the graph as it was emitted.
using Positions = std::vector<size_t>;

struct Place {
  Positions operands;
  /// The node whose memory the result is: an earlier one, for a reshape.
  size_t owner = 0;
  double bytes = 0;
  /// The most nodes, and the most products, on a path from the inputs to here.
  int64_t depth = 0, products = 0;
  /// How far the forward pass must have got, in products.
  int64_t progress = 0;
  bool used = false, early = false;
  /// A product with a transposed operand, which the runtime replaces with a node of its own.
  bool fused = false;
};
using Places = std::vector<Place>;

bool isOneOf(const OnnxNode& node, std::initializer_list<const char*> types) {
  return std::find(types.begin(), types.end(), node.type) != types.end();
}

Places placesOf(OnnxGraph& graph, const GraphFacts& facts) {
  Places places;
  std::unordered_map<std::string, size_t> producers;
  for (OnnxNode& node : graph.nodes) {
    Place place;
    place.early = facts.isEarly(node);
    const auto readInputs = [&](const OnnxNode& reader) {
      for (const std::string& input : reader.inputs) {
        const auto found = producers.find(input);
        if (found != producers.end()) place.operands.push_back(found->second);
      }
    };
    readInputs(node);
    forEachSubgraph(node, [&](OnnxGraph& inner) { forEachOnnxNode(inner, readInputs); });
    for (const size_t operand : place.operands) {
      Place& before = places[operand];
      before.used = true;
      place.fused |=
          node.type == "MatMul" && graph.nodes[operand].type == "Transpose" && before.bytes > 0;
      place.depth = std::max(place.depth, before.depth + 1);
      place.products = std::max(place.products, before.products);
      place.progress = std::max(place.progress, before.progress);
    }
    if (isOneOf(node, {"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Loop",
                       "Scan"})) {
      ++place.products;
      if (!facts.isGradient(node)) place.progress = place.products;
    }
    const bool views =
        isOneOf(node, {"Reshape", "Squeeze", "Unsqueeze"}) && producers.contains(node.inputs[0]);
    place.owner = views ? places[place.operands[0]].owner : places.size();
    for (const std::string& output : node.outputs) {
      producers[output] = places.size();
      place.bytes += views ? 0 : facts.bytes(output);
    }
    places.push_back(std::move(place));
  }
  // An early slope stands with its first user.
  std::vector<int64_t> firstUse(places.size(), std::numeric_limits<int64_t>::max());
  for (size_t i = places.size(); i-- > 0;) {
    if (places[i].early && places[i].used) places[i].progress = firstUse[i];
    for (const size_t operand : places[i].operands) {
      firstUse[operand] = std::min(firstUse[operand], places[i].progress);
    }
  }
  return places;
}

/// All nodes, each after its operands. Among those, and among the graph's ends, low keys go first.
template <class Key>
Positions depthFirst(const Places& places, const Key& key) {
  // Each node, and whether its operands are done.
  std::vector<std::pair<size_t, bool>> stack;
  const auto push = [&](Positions nodes) {
    std::stable_sort(nodes.begin(), nodes.end(),
                     [&](size_t a, size_t b) { return key(b) < key(a); });
    for (const size_t node : nodes) stack.emplace_back(node, false);
  };
  Positions ends;
  for (size_t node = 0; node < places.size(); ++node) {
    if (!places[node].used) ends.push_back(node);
  }
  push(ends);
  Positions order;
  std::vector<bool> entered(places.size());
  while (!stack.empty()) {
    const auto [node, ready] = stack.back();
    stack.pop_back();
    if (ready) order.push_back(node);
    if (entered[node]) continue;
    entered[node] = true;
    stack.emplace_back(node, true);
    push(places[node].operands);
  }
  return order;
}

/// An order for the file in which a cotangent is computed before the slope that multiplies it, so
/// that the slope lives only briefly, unless that is an early one. With `branchesFirst`, a branch
/// of the backward pass is finished before the trunk goes on, which frees what the branch reads.
Positions withLateSlopes(const Places& places, bool branchesFirst) {
  Positions order = depthFirst(places, [&](size_t node) {
    const Place& place = places[node];
    return std::tuple(place.progress, place.early, branchesFirst ? -place.products : 0,
                      place.depth);
  });
  // A cotangent that another user had written early must still stand behind its slope.
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return places[a].progress < places[b].progress; });
  return order;
}

double peakBytes(const Places& places, const Positions& file) {
  std::vector<int64_t> fromEnd(places.size());
  int64_t next = 0;
  const auto runOrder = [&] {
    return depthFirst(places, [&](size_t each) { return fromEnd[each]; });
  };
  for (const size_t node : file) fromEnd[node] = --next;
  // New nodes go behind all others, in the order in which the old ones would have run.
  for (const size_t node : runOrder()) {
    if (places[node].fused) fromEnd[node] = --next;
  }
  Positions readers(places.size());
  for (const Place& place : places) {
    for (const size_t operand : place.operands) ++readers[places[operand].owner];
  }
  double live = 0, peak = 0;
  for (const size_t node : runOrder()) {
    live += places[node].bytes;
    peak = std::max(peak, live);
    for (const size_t operand : places[node].operands) {
      const size_t owner = places[operand].owner;
      if (--readers[owner] == 0) live -= places[owner].bytes;
    }
  }
  return peak;
}

}  // namespace

double orderForMemory(OnnxGraph& graph, const GraphFacts& facts) {
  const Places places = placesOf(graph, facts);
  Positions best(places.size());
  std::iota(best.begin(), best.end(), 0);
  double least = peakBytes(places, best);
  for (const bool branchesFirst : {true, false}) {
    Positions order = withLateSlopes(places, branchesFirst);
    const double peak = peakBytes(places, order);
    if (peak >= least) continue;
    least = peak;
    best = std::move(order);
  }
  std::vector<OnnxNode> nodes;
  nodes.reserve(best.size());
  for (const size_t node : best) nodes.push_back(std::move(graph.nodes[node]));
  graph.nodes = std::move(nodes);
  return least;
}

}  // namespace oge
