// The layout of branches and loops, for the passes and back ends that look inside them.
#pragma once

#include "primitives/control.h"

namespace oge {

namespace prim {
/// (condition), with two blocks that take no parameters: ONNX's If.
extern const Primitive branch;
/// (count, proceed, initial...): ONNX's Loop. Its block maps (step, proceed, carried...) to
/// (proceed, carried..., scanned...). The outputs are (last..., stacked...).
extern const Primitive loop;
}  // namespace prim

/// Names the parts of a `loop` node.
class LoopView {
 public:
  explicit LoopView(const Node& node) : node_(&node) {}

  const Block& body() const { return *node_->blocks.front(); }
  size_t carriedCount() const { return node_->inputs.size() - 2; }
  size_t scannedCount() const { return body().results.size() - 1 - carriedCount(); }

  Expr count() const { return node_->inputs[0]; }
  Expr proceed() const { return node_->inputs[1]; }
  Expr initial(size_t i) const { return node_->inputs[2 + i]; }
  Expr parameter(size_t i) const { return body().parameters[2 + i]; }
  Expr next(size_t i) const { return body().results[1 + i]; }
  Expr scanned(size_t i) const { return body().results[1 + carriedCount() + i]; }
  Expr last(size_t i) const { return node_->outputs[i]; }
  Expr stacked(size_t i) const { return node_->outputs[carriedCount() + i]; }
  /// Whether a condition may end it before `count` steps.
  bool mayStopEarly() const;

 private:
  const Node* node_;
};

/// Whether x is computed in this block, or in one nested in it.
bool isInside(Expr x, const Block& block);
/// The type of x as seen from outside its block.
Type outerType(Expr x, const Block& block);
/// The types to give to Builder::makeBlock for a block with the same parameters.
Types parameterTypes(const Block& block);

/// Removes the outputs of branches and loops that nothing needs, and with them the values that a
/// loop keeps for a gradient that was never taken.
Program pruneControl(const Program& program);

}  // namespace oge
