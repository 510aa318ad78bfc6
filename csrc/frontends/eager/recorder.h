// Follows eager PyTorch, call by call, and builds the graph of what it computes.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "frontends/eager/assumptions.h"
#include "frontends/eager/rehearsal.h"
#include "ir/inputs.h"
#include "staging/stager.h"

namespace oge {

class Bindings;
class Journal;
class Samples;
struct Draw;

/// One recording, on one thread. Its builder is the current one for as long as it lives.
///
/// An operator that cannot be followed does not interrupt the model: its results become poison.
class Recorder {
 public:
  Recorder();
  /// With the journal in which the caller has saved the rest of the model.
  explicit Recorder(std::shared_ptr<Journal> journal);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  /// The thread's recorder, or null.
  static Recorder* current();
  /// The same, but only while it is listening.
  static Recorder* listening();

  /// Declares an input. Axes with one name are equal. Undeclared tensors become constants.
  void addInput(const at::Tensor& tensor, const std::string& name, std::vector<Axis> axes,
                InputList::OnClash onClash);
  /// Declares an input whose first value is the tensor's present one. That is copied, unless the
  /// tensor `staysAsItIs` or is rolled back.
  void addState(const at::Tensor& tensor, const std::string& name, std::vector<Axis> axes,
                bool staysAsItIs = false);
  /// Names a parameter or a buffer.
  void addWeight(const at::Tensor& tensor, const std::string& name);

  /// Listens to the calls of this thread, from start() to stop(). These may alternate.
  void start();
  void stop();
  /// Stops listening while it lives.
  class Pause {
   public:
    explicit Pause(Recorder& recorder);
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    Recorder& recorder_;
    bool wasListening_;
  };

  /// The variable that stands for a tensor, with its requires_grad brought up to date.
  Variable* variableOf(const at::Tensor& tensor);
  Expr valueOf(const at::Tensor& tensor);
  /// From now on `tensor`, which was computed while paused, stands for this variable or value.
  void bind(const at::Tensor& tensor, Variable* variable);
  void bind(const at::Tensor& tensor, Expr value);
  /// Call before a tensor is changed while paused, so that rollBack() can restore it.
  void willWrite(const at::Tensor& tensor);

  /// Says which arguments of the next call stand for numbers. Returns whether the call that was
  /// last announced has failed to come.
  bool announce(std::optional<Places> places);
  /// If the latest call was of this operator, and its kernel has failed: what its rule gives, each
  /// with zeros of that type. A side that the example does not take can go on with those.
  std::vector<std::pair<Variable*, at::Tensor>> placeholders(const std::string& op);
  /// The sizes of a placeholder are arbitrary, and so are those of all that is computed from it.
  bool hasPlaceholders = false;
  /// Makes finish() raise this, whatever the outputs need.
  void fail(const Refusal& refusal);
  /// Raises that at once.
  void raiseFailure() const;

  /// A result that no_grad has cut off from its operands. Forward mode would pass it.
  struct Cut {
    Expr result;
    Exprs operands;
  };
  std::vector<Cut> cuts;

  /// The program that computes these tensors from the declared inputs, not yet optimised.
  Program finish(const std::vector<at::Tensor>& outputs, const std::vector<std::string>& names);
  /// The same, with what the model drew taken from another run. It is for the self-check.
  Program pinned(const std::vector<Draw>& draws, bool atExample);
  /// The values of the program's inputs before the model ran.
  const std::vector<at::Tensor>& exampleInputs() const;
  /// Restores the elements and the .grad of every tensor that existed before the recording.
  void rollBack();

  /// Gives the location and the scope of the user's present line. Python sets it.
  std::function<Origin()> locate;
  Origin originOf(const std::string& op) const;

  Functionaliser& functionaliser();
  Bindings& bindings();
  Journal& journal();
  Assumptions& assumptions();
  Samples& samples();
  /// For Python's branches and loops. Its memory is null until it has been asked for.
  script::Stager& stager();
  script::Memory* memoryOfBlocks();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace oge
