// The tensors and containers of a running script, with changes that can be taken back.
//
//   rows = []; total = zeros(3)     older than the trial
//   if c:                           Trial trial(memory);
//     t = x * 2                       new: it dies with the trial
//     total += t                      changes the place {Value, total}
//     rows.append(t)                  changes the place {Contents, rows}
//                                   trial.changes() lists those two, and ~Trial restores them
//
// A *place* is anything older that a block can change: a tensor's elements, its .grad, or the items
// of a list, a dict or an object. merge.h joins the changes of several trials.
//
// A tensor that comes out of a block is a new value, and two things about it need remembering:
//
//   y = x if c else x * 2
//   y.add_(1)                       Only run time knows whether this changes x. The two *may share*
//                                   memory, so x becomes an error to use.
//   grad(y.sum() + x.sum(), y)      If y is x, the second term counts too. The edge of x is *kin*
//                                   of y, and a gradient for y that would meet kin is refused.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "staging/item.h"
#include "staging/undo.h"

namespace oge::script {

class Trial;

/// What a tensor that came out of a branch or a loop may have been inside it, or before it.
struct Ancestry {
  /// Edges of tensors that may be this very one, or that were computed from it out of sight. A
  /// gradient with respect to this tensor would miss what arrives at those.
  Exprs kin;
  /// The leaves among them, whose .grad may be this tensor's.
  std::vector<Variable*> leaves;
  /// It was taken from a list at run time, and nothing is known of its kin.
  bool lost = false;
};

class Memory {
 public:
  explicit Memory(Functionaliser& functionaliser);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  Functionaliser& functionaliser() { return functionaliser_; }
  Expr read(Variable* tensor) { return functionaliser_.read(current(tensor)); }
  /// The state of a tensor, to be changed.
  Variable::State& change(Variable* tensor);
  /// An operator such as unsqueeze_ gives a tensor a new variable.
  void forward(Variable* old, Variable* fresh);
  Variable* current(Variable* tensor) const;

  Item gradOf(Variable* tensor) const;
  void setGrad(Variable* tensor, const Item& grad);

  Item create(Container::Kind kind, c10::TypePtr type, Items items = {});
  /// The values of tensors, numbers and runs of them.
  std::vector<Piece> piecesOf(const Items& items);
  /// An item on its way into a run. PyTorch takes no gradient through an item that goes unread,
  /// whereas a run gives it zeros. Once a list is read by index, those count as no cotangent.
  Piece pieceOf(const Item& item, Expr value) const;
  void noteReadByIndex() { *isReadByIndex_ = true; }
  /// The items of a container. Raises what made it unknown.
  const Container::Contents& look(Container* container);
  Container::Contents& change(Container* container);

  bool isReadByIndex() const { return *isReadByIndex_; }

  /// Notes that only run time knows whether two tensors share memory.
  void mayShare(Variable* a, Variable* b);
  /// The tensor's root, and the roots that it may share memory with.
  std::vector<Variable*> rootsOf(const Variable* tensor) const;
  /// Call after a write. What may share the tensor's memory becomes an error to use.
  void didWrite(Variable* tensor, bool tracked);

  /// Refuses a gradient that would miss a path, since that lies inside a branch or a loop.
  void checkComplete(const Exprs& outputs, const Exprs& targets, bool intoLeaves) const;

  /// False for what was made in a trial that has been undone.
  bool alive(const Variable* tensor) const { return !deadTensors_.contains(tensor->serial); }
  bool alive(const Container* container) const { return !dead_.contains(container->serial); }

  /// Tensors that backward() might give a .grad.
  std::vector<Variable*> gradHolders;
  /// By the edge of the tensor.
  std::unordered_map<Expr, Ancestry> ancestry;
  /// For the edge of a value that a loop carries: the outer values that it was computed from, in
  /// earlier steps. A gradient inside the loop cannot get back to them.
  std::unordered_map<Expr, Exprs> history;
  /// Tensors that are known to be contiguous, so that reshape() gives a view.
  std::unordered_set<const Variable*> contiguous;

 private:
  friend class Trial;

  Functionaliser& functionaliser_;
  std::function<void(Variable*)> outerObserver_;
  std::deque<Container> containers_;
  std::vector<Trial*> trials_;
  std::unordered_map<Variable*, Variable*> forwards_;
  std::unordered_map<const Variable*, Expr> gradPresent_;
  std::unordered_map<const Variable*, std::vector<Variable*>> sharers_;
  std::unordered_set<size_t> deadTensors_;
  std::unordered_set<size_t> dead_;
  std::shared_ptr<bool> isReadByIndex_ = std::make_shared<bool>();
};

/// Something that existed before a branch or a loop, and that it changes.
struct Place {
  enum class Kind : uint8_t { Value, Grad, Contents };
  Kind kind = Kind::Value;
  size_t serial = 0;
  Variable* tensor = nullptr;
  Container* container = nullptr;

  /// A tensor comes before its views.
  friend bool operator<(const Place& a, const Place& b) {
    return std::pair(a.kind, a.serial) < std::pair(b.kind, b.serial);
  }
};

/// Undoes, at its end, all changes to what existed at its start, unless it is kept.
class Trial {
 public:
  explicit Trial(Memory& memory);
  ~Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  void keep() { kept_ = true; }
  bool isOld(const Variable* tensor) const { return tensor->serial < firstTensor_; }
  /// What has changed so far. Refuses a change that no merge could describe.
  std::vector<Place> changes() const;
  /// The items that were added to a list, if it was neither read nor changed otherwise.
  std::optional<Items> appended(Container* list) const;
  /// Whether a tensor's memory was written.
  bool wrote(const Variable* root) const;

 private:
  friend class Memory;

  Memory& memory_;
  size_t firstTensor_;
  size_t firstContainer_;
  std::unordered_map<Variable*, Variable*> forwards_;
  std::vector<size_t> reads_;
  std::unordered_map<Variable*, Variable::State> tensors_;
  std::unordered_map<Container*, Container::Contents> containers_;
  UndoLog undo_;
  bool kept_ = false;
};

/// Visits the values that a gradient passes on its way back from `roots`, each once. It goes on
/// behind those for which `visit` returns true.
void walkGradientPaths(Exprs roots, const std::function<bool(Expr)>& visit);

}  // namespace oge::script
