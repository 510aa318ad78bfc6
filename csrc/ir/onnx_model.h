// An ONNX model as plain data. Python and the C++ writer each turn it into a protobuf.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"

namespace oge {

struct OnnxGraph;

struct OnnxTensor {
  std::string name;
  DType dtype = DType::Float;
  Ints sizes;
  std::shared_ptr<const Bytes> bytes;
};

/// A double is written as a float attribute.
using OnnxAttribute =
    std::variant<int64_t, double, std::string, Ints, std::vector<double>, std::vector<std::string>,
                 OnnxTensor, std::shared_ptr<OnnxGraph>>;
using OnnxAttributes = std::map<std::string, OnnxAttribute>;

struct OnnxNode {
  std::string name;
  std::string type;
  std::string domain;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  OnnxAttributes attributes;
};

/// A constant, a name, or unknown.
using OnnxSize = std::variant<std::monostate, int64_t, std::string>;

struct OnnxValueInfo {
  std::string name;
  DType dtype = DType::Float;
  std::vector<OnnxSize> shape;
};

struct OnnxGraph {
  std::string name;
  std::vector<OnnxValueInfo> inputs;
  std::vector<OnnxValueInfo> outputs;
  std::vector<OnnxTensor> initializers;
  std::vector<OnnxNode> nodes;
};

struct OnnxModel {
  int64_t opset = 0;
  OnnxGraph graph;
  /// What a runtime that the target names gets wrong in this graph, or leaves to the CPU.
  std::vector<std::string> warnings = {};
  /// The names of the passes that have changed the graph, in order.
  std::vector<std::string> passes = {};
  /// The message of each run-time check.
  std::vector<std::string> checks = {};
  /// For metadata_props.
  std::map<std::string, std::string> metadata = {};
  /// The initializers that hold parameters, buffers or first values, and not constants.
  std::vector<std::string> weights = {};
};

/// The number of this dtype in TensorProto.DataType.
int64_t onnxTypeCode(DType dtype);

}  // namespace oge
