// Watches the ATen calls of one run of a model, recorded or plain, so that runs can be compared.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <functional>
#include <string>
#include <vector>

namespace oge {

/// What one call took from a random generator.
struct Draw {
  std::string op;
  /// For a dropout, its mask. Undefined where the numbers cannot be seen.
  at::Tensor values;
  /// The run itself has seeded the generator, so every run draws these numbers.
  bool seeded = false;
  /// A hash of the generator's state before.
  size_t state = 0;
};

/// Layers are tagged as random too, but what they draw shows in the calls that they make.
bool drawsItself(const c10::OperatorHandle& op);

/// Before a run, each generator that outlives it gets a seed of its own from here on. Any other
/// seed is then the model's.
constexpr uint64_t kFirstFreeSeed = 0x5eed'0f'a1'0000, kFreeSeeds = 0x10000;

/// PyTorch leaves the order of equal elements open, and the graph keeps them in their own order.
/// The observer puts the results of sorting in that order too.
class Observer {
 public:
  /// With `applyRules`, users' registered decompositions and gradients give their operators'
  /// gradients. A recorder sees to that by itself.
  explicit Observer(bool applyRules);
  ~Observer();
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  /// The thread's observer, or null.
  static Observer* current();

  const std::vector<Draw>& draws() const { return draws_; }
  size_t callCount() const { return calls_; }
  /// Past this many outermost calls, each further one throws.
  size_t mostCalls = SIZE_MAX;
  /// See vector_signs.h.
  int signPattern = 0;
  bool hasSeenVectors = false;
  /// What cholesky_ex leaves of a matrix that fails is unspecified. This makes it NaN.
  bool spoilsFailures = false;
  /// If set, these are called around each outermost call. What they throw is dropped.
  std::function<void()> beforeEach;
  std::function<void(const at::Tensor& result)> afterEach;
  /// If set, this is told of each call whose "ties" or "signs" the observer has changed.
  std::function<void(const std::string& what)> afterAligning;

 private:
  struct OpenCall;
  static std::unique_ptr<at::ObserverContext> beforeCall(const at::RecordFunction& function);
  static void afterCall(const at::RecordFunction& function, at::ObserverContext* context);
  void close(OpenCall& call, c10::ArrayRef<c10::IValue> outputs);

  Observer* outer_;
  at::CallbackHandle callback_;
  bool applyRules_;
  size_t calls_ = 0;
  int depth_ = 0;
  bool drawing_ = false;
  std::vector<Draw> draws_;
};

}  // namespace oge
