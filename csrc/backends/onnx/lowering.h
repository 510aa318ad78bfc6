// How each primitive becomes ONNX. The files in lowerings/ fill in the table, one for each family.
#pragma once

#include <unordered_map>

#include "backends/onnx/emitter.h"

namespace oge {

/// A primitive with neither rule is replaced by its expansion.
struct Lowering {
  /// The same values in a form that the target has, or runs faster, or none to keep the node.
  /// Applied until nothing changes.
  Exprs (*legalise)(const Node&, const Target&) = nullptr;
  /// Emits the node, and returns its outputs.
  Names (*onnx)(const Node&, OnnxEmitter&) = nullptr;
};

using Lowerings = std::unordered_map<const Primitive*, Lowering>;

Lowering loweringOf(const Primitive& op);

void lowerArithmetic(Lowerings& table);
void lowerControl(Lowerings& table);
void lowerConvolution(Lowerings& table);
void lowerEffects(Lowerings& table);
void lowerFunctions(Lowerings& table);
void lowerIndexing(Lowerings& table);
void lowerLogic(Lowerings& table);
void lowerMatmul(Lowerings& table);
void lowerPooling(Lowerings& table);
void lowerRecurrent(Lowerings& table);
void lowerReductions(Lowerings& table);
void lowerResizing(Lowerings& table);
void lowerShapes(Lowerings& table);
void lowerSlices(Lowerings& table);

// The nodes that the passes of this folder make for themselves.
void lowerAfter(Lowerings& table);
void lowerAlias(Lowerings& table);
void lowerFedSize(Lowerings& table);
void lowerChosenForms(Lowerings& table);
void lowerSurvival(Lowerings& table);

}  // namespace oge
