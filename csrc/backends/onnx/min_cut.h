#pragma once

#include <cstddef>
#include <vector>

namespace oge {

/// A flow network, for its minimum cut. Vertex 0 is the source, and 1 the sink.
class Network {
 public:
  static constexpr size_t kSource = 0, kSink = 1;

  explicit Network(size_t vertices) : outgoing_(vertices) {}
  size_t addVertex() {
    outgoing_.emplace_back();
    return outgoing_.size() - 1;
  }
  void connect(size_t from, size_t to, double capacity);

  /// For each vertex, whether it is on the sink's side of the cheapest cut that has the fewest
  /// there. So that time is linear, very long paths are ignored; the cut is then not the cheapest.
  std::vector<bool> sinkSide();

 private:
  /// Edges 2k and 2k + 1 are each other's reverse.
  struct Edge {
    size_t to;
    double room;
  };

  void measureDistances();
  double push(size_t from, double most);

  std::vector<Edge> edges_;
  std::vector<std::vector<size_t>> outgoing_;
  /// For each vertex: its distance to the sink over edges with room, and its first untried edge.
  std::vector<size_t> distances_, untried_;
};

}  // namespace oge
