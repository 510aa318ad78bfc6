// Joins what the sides of a branch, or the steps of a loop, leave behind.
//
//   if c: y = x * 2; n = 1; total.add_(y)       y, n, total' = If(c) { x * 2, 1, total + x * 2 }
//   else: y = x;     n = 0                                      else { x,     0, total }
//
// Each side runs in a Trial (memory.h), which is then undone. What remains of it is a *snapshot*:
// the items that it gives (y and n), and each older *place* that it changed (the elements of
// `total`). The second side left `total` alone, so its snapshot gets the value from before. Every
// entry of a snapshot is *frozen*: a copy that later changes and the undoing do not reach. The
// number of its snapshot, 0 or 1 here, is its *moment*.
//
// The entries for one item or place are its *samples*, and their *form* is what they share:
//
//   y      Tensor   x * 2, x           one output of the If
//   n      Number   1, 0               another
//   total  Tensor   total + ..., total a third, which is written back into the old tensor
//
// Had both sides given the same item, its form would be Same, which needs no output. `flatten` lays
// a snapshot out as one side's results, and `rebuild` makes items and writes of the node's outputs.
//
// A loop has a snapshot for its start, and one for each time that its body is tried. The body is
// tried again until `settle` finds that the forms stay as they are.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "staging/memory.h"

namespace oge::script {

/// An item as it was at one moment, which outlasts the trial that it was made in.
struct Frozen {
  Item item;
  Expr value;
  /// The rest is for tensors, but for `parts`: those are a container's items, or a tensor's .grad.
  Variable::State state;
  std::vector<Variable*> roots;
  Ancestry ancestry;
  std::vector<Frozen> parts;
  std::vector<c10::IValue> keys;
  /// The number of its snapshot.
  size_t moment = 0;
};
using Samples = std::vector<const Frozen*>;

/// One way that things can stand: the items that a block gives, and the places that it changed.
struct Snapshot {
  std::vector<Frozen> items;
  std::map<Place, Frozen> places;
};

Snapshot takeSnapshot(Memory& memory, const Items& items, const std::vector<Place>& places);
Frozen freeze(Memory& memory, const Place& place);

/// What several samples of one item have in common.
struct Form {
  enum class Kind : uint8_t { Same, Tensor, Number, Container, Steps };
  Kind kind = Kind::Same;
  /// For Same, the item. Otherwise one of the samples'.
  Item item;
  /// Some samples are None.
  bool optional = false;
  /// For values that stand in where there is none. A size is undefined unless all samples can see
  /// it.
  Type type;
  bool requiresGrad = false;
  bool isLeaf = true;
  /// A tensor was written, but gradients take their old path.
  bool keepsEdge = false;
  std::vector<Form> parts;
  /// The samples that are not None. For Steps, their elements.
  Samples samples;
  std::vector<Container*> containers;
};

class Merger {
 public:
  explicit Merger(Memory& memory) : memory_(memory), depth_(Builder::current().block()->depth) {}

  /// Keeps a snapshot. Call settle() before anything else.
  Snapshot& add(Snapshot snapshot) { return snapshots_.emplace_back(std::move(snapshot)); }
  /// Finds the forms, once the blocks' trials are undone. A snapshot that lacks a place has left it
  /// as it is now. Returns whether anything is new since the last call.
  bool settle();
  std::set<Place> places() const;
  bool carriesLists() const { return carriesLists_; }
  /// How many items could not be joined.
  size_t failures() const { return failures_; }

  using Translate = std::function<Expr(Expr)>;
  /// The values of a snapshot, as the forms lay them out.
  Exprs flatten(const Snapshot& snapshot, const Translate& translate) const;
  /// The items that such values stand for. The places are changed too.
  Items rebuild(const Exprs& values, bool insideLoop);

 private:
  struct Rebuilding;

  Form unify(const Samples& all, const Place* place);
  void unifyTensors(Form& form, const Place* place);
  void unifyContainers(Form& form, const Place* place);
  void unifyRuns(Form& form);
  void giveUp(Form& form, const std::string& problem);
  bool isOuter(Expr x) const;
  bool outlives(const Item& item) const;
  void learnSizes(Shape& shape, const Shape& sample, size_t skip) const;
  Item rebuild(const Form& form, Rebuilding& work, const Place* place);
  Variable* rebuildTensor(const Form& form, Rebuilding& work, const Place* place);
  void relate(const Rebuilding& work);
  Exprs historyOf(const Form& form) const;
  std::string describe(const std::vector<const Form*>& forms) const;

  Memory& memory_;
  int depth_;
  bool carriesLists_ = false;
  std::deque<Snapshot> snapshots_;
  std::vector<Form> items_;
  std::map<Place, Form> places_;
  std::string description_;
  size_t failures_ = 0;
};

}  // namespace oge::script
