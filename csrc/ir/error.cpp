#include "ir/error.h"

#include <regex>

#include "ir/builder.h"

namespace oge {
namespace {

std::string compose(const Origin& origin, const std::string& problem, const std::string& advice) {
  std::string text = "cannot export ";
  if (origin.gradient) text += "the gradient of ";
  text += (origin.op.empty() ? "this model" : origin.op) + ": " + problem + ".\n";
  if (!origin.location.empty()) text += "  " + origin.location + "\n";
  if (!advice.empty()) return text + advice;
  text += "Compute it outside the exported model";
  if (origin.gradient) text += ", or detach() its input if no gradient should pass through it";
  return text + ".";
}

std::string summarise(const Origin& origin, const std::string& problem) {
  static const std::regex fileAndLine(R"(([^/\\:]{1,255}:\d+)(?: in |:  |$))");
  std::smatch found;
  if (!std::regex_search(origin.location, found, fileAndLine)) return problem;
  return problem + ", at " + found.str(1);
}

}  // namespace

Refusal::Refusal(const Origin& origin, const std::string& problem, const std::string& advice)
    : ExportError(compose(origin, problem, advice)),
      summary_(std::make_shared<const std::string>(summarise(origin, problem))) {}

void refuse(const std::string& problem, const std::string& advice) {
  throw Refusal(Builder::current().origin(), problem, advice);
}

void expect(bool holds, const char* what) {
  if (holds) return;
  refuse(std::string("expected that ") + what,
         "If eager PyTorch runs this call, the fault is onnx_grad_ext's: please report it, and "
         "write the call another way meanwhile.");
}

}  // namespace oge
