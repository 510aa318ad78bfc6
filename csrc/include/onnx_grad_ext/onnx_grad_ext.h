// The C++ API. Link to onnx_grad_ext::core. Whatever cannot be done throws ExportError.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "onnx_grad_ext/error.h"
#include "onnx_grad_ext/function.h"
#include "onnx_grad_ext/model.h"
#include "onnx_grad_ext/operators.h"
#include "onnx_grad_ext/version.h"

namespace onnx_grad_ext {

/// A TorchScript module or graph itself fails on the example.
class ONNX_GRAD_EXT_TYPE ExampleError : public ExportError {
 public:
  using ExportError::ExportError;
};

struct Input {
  std::string name;
  at::Tensor example;
  /// The axes whose size may differ from the example's. Those of one name have one size.
  std::map<int64_t, std::string> dynamicAxes = {};
};
using Inputs = std::vector<Input>;

/// What lower() does with what a call changes. State is an input NAME that starts as zeros, and
/// an output NAME.next to feed back. The file holds the first values that are not zeros.
enum class State : uint8_t {
  Auto,  ///< As Io if a later call's outputs depend on it, and otherwise as Drop.
  Io,    ///< Each written weight is state, and so is all else that a later call reads.
  Drop,  ///< The file computes one call.
};

/// Where the file is meant to run. It is standard ONNX, and right everywhere, with either.
enum class Hardware : uint8_t {
  Cpu,
  Gpu,  ///< ONNX Runtime's CUDA provider. What that leaves to the CPU is warned of.
};

struct Options {
  /// The newest that the checker of onnx 1.12, which Debian ships, knows.
  int64_t opset = 17;
  /// For the first outputs. The others are "output_1" and so on, by position.
  std::vector<std::string> outputNames = {};
  /// Of a TorchScript module.
  std::string method = "forward";
  /// Whether to compare the result with what libtorch's autograd gives for the example.
  bool check = true;
  /// Keep to the operators that TensorRT, OpenVINO and ONNX Runtime Web all have.
  bool portable = false;
  /// For a Function with dynamic axes: inputs that differ from the example in each of those sizes.
  /// They expose a size that the code read as a number. By default, the example is repeated.
  Tensors secondExample = {};
  State state = State::Auto;
  Hardware target = Hardware::Cpu;
};

/// Whether a graph, or anything that it calls, takes a gradient or packs a sequence.
ONNX_GRAD_EXT_API bool needsRewriting(const torch::jit::Graph& graph);

/// The same computation with its gradients spelled out, so that it runs under InferenceMode. The
/// result takes one tensor for each input, and returns one tensor or a flat tuple. The argument is
/// never changed, and is itself the result if it needs no rewriting.
ONNX_GRAD_EXT_API std::shared_ptr<torch::jit::Graph> rewrite(
    const std::shared_ptr<torch::jit::Graph>& graph, const Inputs& inputs,
    const Options& options = {});
ONNX_GRAD_EXT_API torch::jit::Module rewrite(const torch::jit::Module& module, const Inputs& inputs,
                                             const Options& options = {});
/// Such a module from C++ code, which may call torch::autograd::grad or backward.
ONNX_GRAD_EXT_API torch::jit::Module trace(const Function& function, const Inputs& inputs,
                                           const Options& options = {});

/// The ONNX model, for save() in onnx_grad_ext/writer.h. The weights, the inputs and their .grad
/// are left as they were.
ONNX_GRAD_EXT_API Model lower(const torch::jit::Module& module, const Inputs& inputs,
                              const Options& options = {});
ONNX_GRAD_EXT_API Model lower(const Function& function, const Inputs& inputs,
                              const Options& options = {});

struct Method {
  std::string name;
  Inputs inputs;
  /// Its `method` and `state` are not used.
  Options options = {};
};

/// One model for each method, over one state. Each takes the state that it reads, and gives
/// NAME.next for what it writes. With State::Drop, each computes one call.
ONNX_GRAD_EXT_API Models lowerMethods(const torch::jit::Module& module,
                                      const std::vector<Method>& methods,
                                      State state = State::Auto);

/// tensor.size(axis) as an int64 scalar tensor, which stays dynamic in a recorded Function.
ONNX_GRAD_EXT_API at::Tensor sizeOf(const at::Tensor& tensor, int64_t axis);

}  // namespace onnx_grad_ext
