#include "cli/arguments.h"

#include <charconv>

namespace oge::cli {

const char* const kUsage = R"(usage: onnx-grad-export MODEL.pt OUT.onnx --input NAME:DTYPE:SIZES ...
       onnx-grad-export MODEL.pt FOLDER --method NAME --input ... --method NAME --input ...

Exports a TorchScript module, which may take gradients or pack sequences, to standard ONNX.

  --input NAME:DTYPE:SIZES  One for each tensor that the method takes, in order, as in
                            x:float32:batch=2,3,32,32. A dynamic size is NAME=EXAMPLE, and
                            sizes of one name are equal. A scalar has no sizes: t:float32
  --output NAME             Names the next output. The default is output_0, output_1, ...
  --opset N                 The default is 17.
  --method NAME             The default is forward. Several methods share their weights and state,
                            and each becomes FOLDER/NAME.onnx. Its inputs and outputs follow it.
  --training                Keep the mode that the module was saved in, instead of eval().
  --state io|drop           With io, what a call changes is an input NAME, which starts as zeros,
                            and an output NAME.next. That is the default if later calls need it.
  --portable                Keep to operators that TensorRT, OpenVINO and ONNX Runtime Web have.
  --target cpu|gpu          With gpu, use operators that ONNX Runtime has CUDA kernels for.
  --external-data           Put the weights in OUT.onnx.data, as is always done past 2 GB.
  --no-check                Do not run the module on made-up inputs to compare the results.
  --help, --version

DTYPE is float32, float64, float16, bfloat16, complex64, complex128, int64, int32, int16, int8,
uint8 or bool.
)";

namespace {

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

int64_t parseCount(const std::string& text, const std::string& context) {
  int64_t count = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, count);
  if (result.ec != std::errc() || result.ptr != end || count < 0) {
    throw UsageError(context + ": '" + text + "' is not a whole number of 0 or more");
  }
  return count;
}

c10::ScalarType parseDType(const std::string& text, const std::string& context) {
  const std::map<std::string, c10::ScalarType> known = {{"float32", c10::kFloat},
                                                        {"float", c10::kFloat},
                                                        {"float64", c10::kDouble},
                                                        {"double", c10::kDouble},
                                                        {"float16", c10::kHalf},
                                                        {"bfloat16", c10::kBFloat16},
                                                        {"int64", c10::kLong},
                                                        {"long", c10::kLong},
                                                        {"int32", c10::kInt},
                                                        {"int16", c10::kShort},
                                                        {"int8", c10::kChar},
                                                        {"uint8", c10::kByte},
                                                        {"bool", c10::kBool},
                                                        {"complex64", c10::kComplexFloat},
                                                        {"complex128", c10::kComplexDouble}};
  const auto found = known.find(text);
  if (found == known.end()) throw UsageError(context + ": '" + text + "' is not a known dtype");
  return found->second;
}

InputArgument parseInput(const std::string& text) {
  const std::string context = "--input " + text;
  const std::vector<std::string> fields = split(text, ':');
  if (fields.size() < 2 || fields.size() > 3 || fields[0].empty()) {
    throw UsageError(context + ": expected NAME:DTYPE:SIZES, as in x:float32:batch=2,3");
  }
  InputArgument input{fields[0], parseDType(fields[1], context), {}, {}};
  if (fields.size() == 2 || fields[2].empty()) return input;
  for (const std::string& size : split(fields[2], ',')) {
    const std::vector<std::string> sides = split(size, '=');
    if (sides.size() > 2 || sides[0].empty()) {
      throw UsageError(context + ": a size is a number, or NAME=EXAMPLE");
    }
    if (sides.size() == 2) input.dynamicAxes[static_cast<int64_t>(input.sizes.size())] = sides[0];
    input.sizes.push_back(parseCount(sides.back(), context));
  }
  return input;
}

/// Returns whether there is such a flag.
bool setFlag(Arguments& arguments, const std::string& flag) {
  if (flag == "--help" || flag == "-h") {
    arguments.help = true;
  } else if (flag == "--version") {
    arguments.version = true;
  } else if (flag == "--training") {
    arguments.training = true;
  } else if (flag == "--portable") {
    arguments.portable = true;
  } else if (flag == "--external-data") {
    arguments.externalData = true;
  } else if (flag == "--no-check") {
    arguments.check = false;
  } else {
    return false;
  }
  return true;
}

}  // namespace

Arguments parseArguments(const std::vector<std::string>& words) {
  Arguments arguments;
  std::vector<std::string> paths;
  bool hasEarlyValues = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with('-')) {
      paths.push_back(word);
      continue;
    }
    if (setFlag(arguments, word)) continue;

    const size_t equals = word.find('=');
    const std::string option = word.substr(0, equals);
    const auto value = [&] {
      if (equals != std::string::npos) return word.substr(equals + 1);
      if (++i == words.size()) throw UsageError(option + " needs a value");
      return words[i];
    };
    if (option == "--input") {
      arguments.methods.back().inputs.push_back(parseInput(value()));
    } else if (option == "--output") {
      arguments.methods.back().outputs.push_back(value());
    } else if (option == "--opset") {
      arguments.opset = parseCount(value(), option);
    } else if (option == "--state") {
      arguments.state = value();
      if (arguments.state != "io" && arguments.state != "drop") {
        throw UsageError("--state is io or drop, not '" + arguments.state + "'");
      }
    } else if (option == "--target") {
      const std::string target = value();
      arguments.gpu = target == "gpu";
      if (!arguments.gpu && target != "cpu") {
        throw UsageError("--target is cpu or gpu, not '" + target + "'");
      }
    } else if (option == "--method") {
      if (!arguments.methods.back().name.empty()) arguments.methods.emplace_back();
      MethodArgument& method = arguments.methods.back();
      hasEarlyValues |= !method.inputs.empty() || !method.outputs.empty();
      method.name = value();
      if (method.name.empty()) throw UsageError("--method needs a name");
    } else {
      throw UsageError("unknown option " + word);
    }
  }
  if (arguments.help || arguments.version) return arguments;
  if (paths.size() != 2) {
    throw UsageError("expected two paths, MODEL.pt and OUT.onnx, but got " +
                     std::to_string(paths.size()));
  }
  if (hasEarlyValues && arguments.methods.size() > 1) {
    throw UsageError("with several methods, each --input and --output follows its --method");
  }
  if (arguments.methods[0].name.empty()) arguments.methods[0].name = "forward";
  arguments.model = paths[0];
  arguments.destination = paths[1];
  return arguments;
}

}  // namespace oge::cli
