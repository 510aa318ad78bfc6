#include "pipeline/to_onnx.h"

#include "backends/aten/evaluate.h"
#include "backends/aten/tensors.h"
#include "backends/onnx/in_place.h"
#include "backends/onnx/lower.h"

namespace oge {
namespace {

std::string toJson(const std::vector<std::string>& texts) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string json;
  for (const std::string& text : texts) {
    json += json.empty() ? "\"" : ", \"";
    for (const char letter : text) {
      const auto code = static_cast<unsigned char>(letter);
      if (code < ' ' || letter == '"' || letter == '\\') {
        json.append("\\u00").append({kDigits[code / 16], kDigits[code % 16]});
      } else {
        json += letter;
      }
    }
    json += '"';
  }
  return "[" + json + "]";
}

}  // namespace

FileModel toOnnx(const Program& optimised, const Target& target, Weights weights,
                 const Sharing* sharing) {
  FileForm form = weights == Weights::Fed ? withoutFirstValues(optimised)
                                          : withFirstValues(optimised, target, sharing);
  if (form.program.outputs.empty()) {
    refuse("it returns no tensor, and changes nothing that an exported method reads",
           "Return what the file should compute, or leave this method out.");
  }
  const EvaluateStored elementsOf = [](Expr x) {
    return toBytes(evaluate({{}, {x}, {"stored"}}, {}).front(), false);
  };
  OnnxModel model =
      lowerToOnnx(form.program, target, weights == Weights::Stored ? elementsOf : nullptr);
  model.metadata = {
      {"onnx_grad_ext.state", toJson(form.state)},
      {"onnx_grad_ext.in_place", toJson(stateUpdatableInPlace(model.graph, form.state))},
      {"onnx_grad_ext.checks", toJson(model.checks)}};
  return {std::move(model), std::move(form.state)};
}

}  // namespace oge
