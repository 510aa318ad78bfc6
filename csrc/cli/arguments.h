// The command line of onnx-grad-export.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace oge::cli {

/// The command line makes no sense, whatever the model.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct InputArgument {
  std::string name;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> sizes;
  std::map<int64_t, std::string> dynamicAxes;
};

struct MethodArgument {
  /// Empty until --method names it.
  std::string name;
  std::vector<InputArgument> inputs;
  std::vector<std::string> outputs;
};

struct Arguments {
  std::string model;
  std::string destination;
  /// With several, the destination is a folder.
  std::vector<MethodArgument> methods = {{}};
  std::optional<int64_t> opset;
  /// "io", "drop" or empty.
  std::string state;
  bool training = false;
  bool portable = false;
  bool gpu = false;
  bool externalData = false;
  bool check = true;
  bool help = false;
  bool version = false;
};

extern const char* const kUsage;

/// `words` are without the program's name. Throws UsageError.
Arguments parseArguments(const std::vector<std::string>& words);

}  // namespace oge::cli
