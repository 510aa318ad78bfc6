// Which variable stands for which real tensor, and which tap for which edge of the real autograd
// graph.
#pragma once

#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>

#include <map>
#include <unordered_map>
#include <vector>

#include "frontends/eager/journal.h"
#include "frontends/eager/storage.h"
#include "staging/functionalise.h"

namespace oge {

/// Whether the node's backward is user code: that of an autograd Function, in Python or C++.
bool isUserFunction(const torch::autograd::Node& node);
/// The nodes that a backward pass from these edges can reach.
std::vector<torch::autograd::Node*> reachableNodes(const torch::autograd::edge_list& roots);
/// The leaf whose .grad this node adds to, or an undefined tensor.
at::Tensor leafOf(torch::autograd::Node& node);

class Savepoint;

class Bindings {
 public:
  Bindings(Functionaliser& functionaliser, Journal& journal)
      : functionaliser_(functionaliser), journal_(journal) {}

  /// The variable of a tensor, or null if it has not been seen.
  Variable* find(const at::Tensor& tensor) const;
  /// The same, but a tensor that has not been seen gets one, and autograd's changes are followed.
  Variable* variableOf(const at::Tensor& tensor);
  void bind(const at::Tensor& tensor, Variable* variable);
  /// The same for a tensor that existed before the recording.
  void bindExisting(const at::Tensor& tensor, Variable* variable);
  /// Forgets a new, empty tensor that is about to show this memory, if that holds a constant.
  bool releaseFor(const at::Tensor& tensor, const c10::Storage& storage);

  /// The tap for one input of an autograd node. Undefined if it lies inside a recorded call.
  Expr tapOf(torch::autograd::Node& node, uint32_t input);
  /// For a tensor whose variable has been given another edge, while its own node has stayed.
  void renewEdge(const at::Tensor& tensor);
  /// The tensor whose gradient arrives there, if it is still alive.
  at::Tensor tensorOf(const torch::autograd::Node& node, uint32_t input) const;

  /// Refuses a write that would also change a tensor which is not known to be a view of this one.
  void checkWritable(const at::Tensor& tensor) const;
  /// The variables that own the memory of this tensor, as far as it is known.
  std::vector<Variable*> ownersOf(const at::Tensor& tensor) const;

  /// Call before a tensor's memory is written to.
  void noteWrite(const at::Tensor& tensor);
  /// The autograd nodes that are older than the last write have a sequence number below this.
  uint64_t lastWrite(const at::Tensor& tensor) const;

  /// The autograd nodes with sequence numbers in this range were made out of the recorder's sight,
  /// and the graph has their gradients already.
  void noteUnseen(uint64_t first, uint64_t end);
  bool isUnseen(const torch::autograd::Node& node) const;

  /// The tensors from outside the recording that it has used, and that still live.
  std::vector<at::Tensor> olderTensors() const;

  /// The innermost, which undoes what is bound from now on.
  Savepoint* savepoint = nullptr;

 private:
  struct Bound {
    WeakTensor tensor;
    Variable* variable;
    /// The sequence number of the grad_fn that it had when last seen.
    uint64_t history;
  };
  struct Window {
    int64_t offset;
    Ints sizes;
    Ints strides;
    at::ScalarType dtype;
    /// Whether it shows the memory conjugated, or negated.
    int signs = 0;
    Variable* variable;
    bool shows(const at::Tensor& tensor) const;
  };
  struct Memory {
    WeakStorage storage;
    std::vector<Window> windows;
    /// Unrelated variables stand for overlapping parts of it.
    bool entangled = false;
    uint64_t lastWrite = 0;
  };
  struct Edge {
    Expr tap;
    WeakTensor tensor;
    Variable* variable;
  };

  template <class Map>
  void willChange(Map& map, const typename Map::key_type& key);
  Variable* adopt(const at::Tensor& tensor);
  Variable* adoptAlias(const at::Tensor& tensor, const Memory& memory);
  void followHistory(const at::Tensor& tensor, Bound& bound);
  void becomeOpaque(Variable* variable, const Exprs& inputs, const std::string& name);

  Functionaliser& functionaliser_;
  Journal& journal_;
  std::unordered_map<const c10::TensorImpl*, Bound> tensors_;
  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  std::map<std::pair<uint64_t, uint32_t>, Edge> edges_;
  /// The first number of each range, by its end.
  std::map<uint64_t, uint64_t> unseen_;
  std::vector<WeakTensor> older_;
  /// The .grad that each of those had when it was first seen.
  std::unordered_map<const c10::TensorImpl*, WeakTensor> earlierGrads_;
};

}  // namespace oge
