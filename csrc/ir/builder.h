#pragma once

#include <functional>
#include <memory>

#include "ir/graph.h"
#include "ir/primitive.h"

namespace oge {

/// Owns a graph. It infers types, folds, and gives equal nodes one identity.
///
/// Rules read like mathematics because they name no builder: they use the thread's current one.
class Builder {
 public:
  Builder();
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  /// Makes a builder the current one while it lives.
  class Use {
   public:
    explicit Use(Builder& builder);
    ~Use();
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    Builder* previous_;
  };
  static Builder& current();

  /// Adds a node, of which the fields from `op` to `blocks` are set, and returns its outputs.
  Exprs add(Node node);

  const Block* root() const;
  /// The block that new nodes go to. Arithmetic on sizes moves out as far as its operands allow.
  const Block* block() const;
  /// Builds a block nested in the current one. `body` maps the parameters to the results.
  const Block* makeBlock(const Types& parameters, const std::function<Exprs(const Exprs&)>& body);
  /// Whether the current block may use this value.
  bool visible(Expr x) const;

  /// From here on, a tensor that `roots` do not depend on is not found again, but built anew.
  /// Otherwise work that one side of a branch needs could be taken from outside, and always run.
  void forgetAllBut(const Exprs& roots);

  const Origin& origin() const;
  /// torch.get_default_dtype(), which integer division and float literals promote to.
  DType defaultFloat = DType::Float;

 private:
  friend class OriginScope;
  struct State;
  std::unique_ptr<State> state_;
};

/// Gives an origin to the nodes that are built, and the refusals that are raised, while it lives.
class OriginScope {
 public:
  explicit OriginScope(Origin origin);
  /// The origin of an existing node.
  explicit OriginScope(const Node& node);
  ~OriginScope();
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;

 private:
  const Origin* previous_;
};

Exprs emitAll(const Primitive& op, Exprs inputs, Attributes attributes = {},
              std::shared_ptr<const Payload> payload = nullptr);
/// For a primitive with one output.
Expr emit(const Primitive& op, Exprs inputs, Attributes attributes = {},
          std::shared_ptr<const Payload> payload = nullptr);
/// The same operation as `node` (which has no blocks) on other inputs.
Exprs emitLike(const Node& node, Exprs inputs);

/// An axis of a tensor of this rank, made non-negative. A scalar accepts 0 and -1.
int64_t wrapAxis(int64_t axis, int64_t rank);

}  // namespace oge
