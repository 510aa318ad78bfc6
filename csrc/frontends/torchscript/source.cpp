#include "frontends/torchscript/source.h"

#include <algorithm>

namespace oge::script {
namespace {

std::string describe(const torch::jit::SourceRange& given) {
  // The code of a saved module remembers the Python that it came from.
  const torch::jit::SourceRange range = given.findSourceRangeThatGenerated().value_or(given);
  const auto position = range.source() ? range.file_line_col() : std::nullopt;
  if (!position) return "";
  std::string file = std::get<0>(*position);
  std::ranges::replace(file, '\\', '/');
  const auto within = [&](const char* folder) { return file.find(folder) != std::string::npos; };
  if (file.empty() || within("-packages/torch/") || within("/torch/nn/")) return "";

  std::string line =
      range.source()->get_line(range.source()->lineno_for_offset(range.start())).str();
  line.erase(0, line.find_first_not_of(" \t"));
  line.erase(line.find_last_not_of(" \t\r\n") + 1);
  // For its source, a trace has only the text of a call stack.
  const bool isCode =
      line.find("): ") == std::string::npos || line.find(".py(") == std::string::npos;
  return file.substr(file.rfind('/') + 1) + ":" + std::to_string(std::get<1>(*position)) +
         (isCode ? ":  " + line : "");
}

}  // namespace

std::string locate(const std::vector<const torch::jit::Node*>& stack) {
  for (const torch::jit::Node* node : stack) {
    std::string location = describe(node->sourceRange());
    if (const auto inlined = node->callstack()) {
      const auto calls = (*inlined)->vec();
      for (auto call = calls.rbegin(); location.empty() && call != calls.rend(); ++call) {
        location = describe(std::get<1>(*call));
      }
    }
    if (!location.empty()) return location;
  }
  return "";
}

}  // namespace oge::script
