#include "backends/onnx/lowering.h"

namespace oge {

Lowering loweringOf(const Primitive& op) {
  static const Lowerings kTable = [] {
    Lowerings table;
    for (const auto add : {lowerArithmetic, lowerControl, lowerConvolution, lowerEffects,
                           lowerFunctions, lowerIndexing, lowerLogic, lowerMatmul, lowerPooling,
                           lowerRecurrent, lowerReductions, lowerResizing, lowerShapes, lowerSlices,
                           lowerAfter, lowerAlias, lowerFedSize, lowerChosenForms, lowerSurvival}) {
      add(table);
    }
    return table;
  }();
  const auto found = kTable.find(&op);
  return found == kTable.end() ? Lowering{} : found->second;
}

}  // namespace oge
