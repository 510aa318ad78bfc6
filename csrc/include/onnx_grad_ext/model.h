#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace oge {
struct OnnxModel;
}

namespace onnx_grad_ext {

/// An ONNX model in memory, as lower() makes it and save() takes it. It may share the memory of the
/// weights, so save it before they change.
class Model {
 public:
  explicit Model(std::shared_ptr<const oge::OnnxModel> data, std::vector<std::string> state = {})
      : data_(std::move(data)), state_(std::move(state)) {}
  /// The state that it takes as inputs NAME, or gives as outputs NAME.next.
  const std::vector<std::string>& state() const { return state_; }
  /// For the writer. The type is not part of the API.
  const oge::OnnxModel& data() const { return *data_; }

 private:
  std::shared_ptr<const oge::OnnxModel> data_;
  std::vector<std::string> state_;
};

/// The methods of one module, by their names.
using Models = std::map<std::string, Model>;

}  // namespace onnx_grad_ext
