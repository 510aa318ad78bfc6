#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

namespace oge {

class AtenEmitter;
struct AtenValue;
struct Batch;

/// All that is known of one primitive. Only `name` and `infer` are required. A rule that returns
/// values returns none to say "leave the node as it is".
struct Primitive {
  const char* name = nullptr;
  /// Element by element, with broadcasting. Operands have one dtype (apart from a condition).
  bool elementwise = false;
  /// Two nodes with the same operands are still two nodes, as for random numbers.
  bool unique = false;
  /// What the outputs vary with, beyond what the operands do.
  uint8_t varies = 0;
  /// Every element of the output is one of the first operand's, so a uniform value stays uniform.
  bool repeats = false;
  /// A gradient can be asked for the outputs, whatever the operands are.
  bool alwaysActive = false;

  /// The types of the outputs. The node has none yet.
  Types (*infer)(const Node&) = nullptr;
  /// Simpler values to use instead, tried whenever such a node is built. It has no outputs yet.
  /// The result must have the same type, and the same gradient wherever an input is active.
  Exprs (*fold)(const Node&) = nullptr;

  /// For one output: the cotangent of input `i`, given the output's. Undefined means zero. The
  /// driver undoes broadcasting, casts and accumulates; it asks only for inputs that need one.
  Expr (*gradient)(const Node&, size_t i, Expr g) = nullptr;
  /// Instead, for several outputs or shared work: one cotangent for each of dependencies().
  /// Entries of `g` may be undefined, but not all of them.
  Exprs (*pullback)(const Node&, const Exprs& g, const std::vector<bool>& wanted) = nullptr;

  /// Changes the vmap levels that the outputs differ over. They start as those of all operands.
  void (*levels)(const Node&, Ints& levels) = nullptr;
  /// The outputs for all samples of a vmap at once, each with a first axis for the samples. An
  /// element-wise primitive needs none, nor does one that can expand.
  Exprs (*batch)(const Batch&) = nullptr;

  /// The same values from other primitives. It serves wherever a more direct rule is missing.
  Exprs (*expand)(const Node&) = nullptr;
  /// Calls ATen for the node. Its ONNX form is in backends/onnx/lowerings.
  std::vector<AtenValue> (*aten)(const Node&, AtenEmitter&) = nullptr;

  /// It can stand in the graph with complex values. splitComplex applies it to each of their parts.
  bool takesComplex = false;
  /// Otherwise: the outputs for complex operands, from their parts. With neither, those are
  /// refused.
  Exprs (*ofComplex)(const Node&) = nullptr;
  /// It exists for its gradient and its batch rule. splitComplex replaces it by its expansion.
  bool composite = false;

  bool differentiable() const { return gradient != nullptr || pullback != nullptr; }
};

}  // namespace oge
