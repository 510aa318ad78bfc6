// How a lowering says which ONNX nodes compute it.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "backends/onnx/target.h"
#include "ir/onnx_model.h"
#include "ir/primitive.h"

namespace oge {

using Names = std::vector<std::string>;
/// A value of the graph, or the name of an emitted one. Undefined or "" leaves an input out.
using OnnxOperand = std::variant<Expr, std::string>;

class OnnxEmitter {
 public:
  virtual ~OnnxEmitter() = default;

  virtual const Target& target() const = 0;
  int64_t opset() const { return target().opset; }
  /// Refuses, naming the opset that is needed, if the target's is lower.
  virtual void needOpset(int64_t opset) const = 0;

  /// The name of a value. A rule may build new ones, such as sizes: they are emitted on demand.
  virtual std::string name(Expr x) = 0;
  /// An int64 vector of these scalars: a constant where they all are.
  virtual std::string vector(const Exprs& sizes) = 0;

  virtual Names nodeWithOutputs(const std::string& type, const std::vector<OnnxOperand>& inputs,
                                OnnxAttributes attributes, size_t outputs,
                                const std::string& domain) = 0;
  std::string node(const std::string& type, const std::vector<OnnxOperand>& inputs,
                   OnnxAttributes attributes = {}) {
    return nodeWithOutputs(type, inputs, std::move(attributes), 1, "").front();
  }
  /// The dtype in which a value passes into and out of a subgraph. If and Loop took bfloat16 late.
  DType passedAs(DType dtype) const {
    return dtype == DType::BFloat16 && opset() < 16 ? DType::Float : dtype;
  }
  /// A value under this name, converted to or from that dtype.
  std::string passed(const std::string& name, DType dtype) {
    return converted(name, dtype, passedAs(dtype));
  }
  std::string received(const std::string& name, DType dtype) {
    return converted(name, passedAs(dtype), dtype);
  }
  /// A block as a graph attribute: its parameters are the inputs and its results the outputs.
  virtual std::shared_ptr<OnnxGraph> subgraph(const Block& block) = 0;

 private:
  std::string converted(const std::string& name, DType from, DType to) {
    return from == to ? name : node("Cast", {name}, {{"to", onnxTypeCode(to)}});
  }
};

}  // namespace oge
