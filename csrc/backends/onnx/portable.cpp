#include "backends/onnx/portable.h"

#include <string_view>

namespace oge {
namespace {

/// TensorRT and OpenVINO have all of these, and ONNX Runtime Web runs them on WebGPU.
constexpr std::string_view kOnEveryDevice =
    " Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast"
    " Ceil Clip Concat Constant Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Einsum Elu "
    "Equal"
    " Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool"
    " GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid Identity If InstanceNormalization"
    " LayerNormalization LeakyRelu Less LessOrEqual Log MatMul MaxPool Mul Neg Not Pad Pow Range"
    " Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin"
    " ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ScatterND Shape Sigmoid Sin Sinh "
    "Slice"
    " Softmax Split Sqrt Squeeze Sub Tan Tanh ThresholdedRelu Tile Transpose Unsqueeze Where ";
/// The same, but ONNX Runtime Web may run them in WebAssembly.
constexpr std::string_view kWithFallback =
    " And ConstantOfShape GRU LSTM Loop Max Min Mod NonZero Or RNN RandomNormalLike "
    "RandomUniformLike Scatter"
    " ScatterElements Sign SpaceToDepth Sum TopK Xor ";

/// What keeps a node from being portable, or "".
std::string obstacle(const OnnxNode& node) {
  const std::string& type = node.type;
  if (!node.domain.empty()) return node.domain + "::" + type + ", which is not standard ONNX";
  if ((type == "MaxPool" || type == "LayerNormalization") && node.outputs.size() > 1) {
    return "the second output of " + type + ", which TensorRT lacks";
  }
  if (type == "ScatterND" && node.attributes.contains("reduction")) {
    return "ScatterND with a reduction, which TensorRT lacks";
  }
  const std::string word = " " + type + " ";
  const bool listed = kOnEveryDevice.find(word) != std::string_view::npos ||
                      kWithFallback.find(word) != std::string_view::npos;
  return listed ? "" : type + ", which not all of TensorRT, OpenVINO and ONNX Runtime Web have";
}

}  // namespace

void requirePortable(const OnnxNode& node) {
  const std::string problem = obstacle(node);
  if (problem.empty()) return;
  refuse("a portable file was asked for, and this needs " + problem,
         "Export without the portable option, and check that your runtime has that operator.");
}

}  // namespace oge
