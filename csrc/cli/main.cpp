// onnx-grad-export: a TorchScript file to ONNX, with no Python in the process.
#include <ATen/ATen.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "cli/arguments.h"
#include "files/model_files.h"
#include "onnx_grad_ext/onnx_grad_ext.h"
#include "onnx_grad_ext/writer.h"

namespace oge::cli {
namespace {

namespace api = onnx_grad_ext;
namespace fs = std::filesystem;

/// The module runs on made-up inputs, so what it warns of itself is of no use to the user.
struct OwnWarnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    if (warning.msg().starts_with("onnx_grad_ext")) std::cerr << warning.msg() << '\n';
  }
};

std::string oneLine(const std::string& message) {
  std::istringstream words(message);
  std::string line;
  for (std::string word; words >> word;) line += (line.empty() ? "" : " ") + word;
  return line;
}

std::string reasonFor(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return oneLine(own != nullptr ? own->what_without_backtrace() : error.what());
}

torch::jit::Module load(const std::string& path) {
  const auto unreadable = [&](const std::string& reason) {
    return api::ExportError("cannot read " + path + ": " + reason);
  };
  if (!fs::exists(path)) throw unreadable("there is no such file.");
  if (!fs::is_regular_file(path)) throw unreadable("it is not a file.");
  if (fs::is_empty(path)) throw unreadable("it is empty.");
  if (!std::ifstream(path)) throw unreadable("it cannot be opened.");
  try {
    return torch::jit::load(path, at::kCPU);  // Also one that was saved from a GPU.
  } catch (const std::exception& error) {
    const std::string reason = reasonFor(error);
    if (reason.find("constants.pkl") != std::string::npos) {
      throw unreadable(
          "it is not TorchScript. It may be a state_dict or other data from torch.save; save a "
          "scripted or traced module with module.save() instead.");
    }
    if (dynamic_cast<const c10::Error*>(&error) != nullptr) {
      throw unreadable("it is not TorchScript, or is truncated or damaged (" +
                       reason.substr(0, reason.find(". ")) + ").");
    }
    throw unreadable(reason.substr(0, 200));  // An unknown operator, then a listing of the code.
  }
}

/// Values that most models accept: 0 to 1 suits logarithms and probabilities, and an integer of 1
/// is both an index and a length.
api::Inputs makeUpInputs(const std::vector<InputArgument>& arguments, int64_t integer) {
  at::manual_seed(0);
  api::Inputs inputs;
  for (const InputArgument& input : arguments) {
    at::Tensor values = at::rand(input.sizes) * 0.9 + 0.05;
    if (at::isComplexType(input.dtype)) values = at::complex(values, at::rand(input.sizes));
    if (input.dtype == at::kBool) values = values > 0.25;
    if (at::isIntegralType(input.dtype, /*includeBool=*/false)) values.fill_(integer);
    inputs.push_back({input.name, values.to(input.dtype), input.dynamicAxes});
  }
  return inputs;
}

api::Method methodOf(const MethodArgument& given, const Arguments& arguments, int64_t integer) {
  api::Options options;
  options.opset = arguments.opset.value_or(options.opset);
  options.outputNames = given.outputs;
  options.method = given.name;
  options.check = arguments.check;
  options.portable = arguments.portable;
  options.target = arguments.gpu ? api::Hardware::Gpu : api::Hardware::Cpu;
  if (!arguments.state.empty()) {
    options.state = arguments.state == "io" ? api::State::Io : api::State::Drop;
  }
  return {given.name, makeUpInputs(given.inputs, integer), options};
}

api::Models lowerModule(const torch::jit::Module& module, const Arguments& arguments) {
  const auto lowerWith = [&](int64_t integer) -> api::Models {
    std::vector<api::Method> methods;
    for (const MethodArgument& each : arguments.methods) {
      methods.push_back(methodOf(each, arguments, integer));
    }
    const auto& [name, inputs, options] = methods.front();
    if (methods.size() > 1) return api::lowerMethods(module, methods, options.state);
    return {{name, api::lower(module, inputs, options)}};
  };
  try {
    return lowerWith(1);
  } catch (const api::ExampleError& error) {
    try {
      return lowerWith(0);
    } catch (const api::ExampleError&) {
      throw api::ExportError(std::string(error.what()) +
                             " If only the made-up values are at fault, pass --no-check.");
    }
  }
}

/// A shell pattern such as *.pt gives two paths, of which the second was never meant as the output.
void refuseToOverwrite(const fs::path& output, const fs::path& model) {
  std::error_code missing;
  if (fs::equivalent(model, output, missing)) {
    throw UsageError("the output would overwrite the model");
  }
  if (!fs::is_regular_file(output, missing) || fs::is_empty(output)) return;
  if (fs::canonical(output).extension() == ".onnx" || dataFilesOf(output)) return;
  throw UsageError("the output would overwrite " + output.string() +
                   ", which is no ONNX model. Name an .onnx file, or remove that one first");
}

void run(const Arguments& arguments) {
  if (arguments.help) {
    std::cout << kUsage;
    return;
  }
  if (arguments.version) {
    std::cout << "onnx-grad-export " ONNX_GRAD_EXT_VERSION " (libtorch " TORCH_VERSION ")\n";
    return;
  }
  OwnWarnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  torch::jit::Module module = load(arguments.model);
  refuseToOverwrite(arguments.destination, arguments.model);
  // Freezing removes the attribute, having fixed the mode.
  if (!arguments.training && module.hasattr("training")) module.eval();
  const api::Models models = lowerModule(module, arguments);
  if (models.size() > 1) return api::save(models, arguments.destination);
  const api::Model& model = models.begin()->second;
  api::save(model, arguments.destination,
            arguments.externalData ? api::ExternalData::Always : api::ExternalData::Past2GB);
  if (arguments.state.empty() && !model.state().empty()) {
    std::cerr << "onnx-grad-export: later calls depend on state, such as '" << model.state().front()
              << "'. Start each input NAME of the state as zeros and feed each output NAME.next "
                 "back, or pass --state drop.\n";
  }
}

}  // namespace
}  // namespace oge::cli

int main(int argc, char** argv) {
  try {
    oge::cli::run(oge::cli::parseArguments({argv + 1, argv + argc}));
    return 0;
  } catch (const oge::cli::UsageError& error) {
    std::cerr << "onnx-grad-export: " << error.what() << ". See --help.\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "onnx-grad-export: " << oge::cli::reasonFor(error) << '\n';
    return 1;
  }
}
