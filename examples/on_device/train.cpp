// Trains the classifier of export.py with ONNX Runtime alone, and goes on where it last stopped.
//
//   train FOLDER STEPS
#include <algorithm>
#include <cmath>
#include <csignal>
#include <iostream>
#include <numbers>
#include <set>
#include <vector>

#include "checkpoint.h"

namespace {

constexpr int64_t kRows = 96, kClasses = 3, kStepsBetweenSaves = 50;

volatile std::sig_atomic_t isInterrupted = 0;

Ort::Value zeros(ONNXTensorElementDataType dtype, std::vector<int64_t> shape) {
  std::ranges::replace(shape, -1, 0);
  Ort::Value tensor = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(),
                                               shape.size(), dtype);
  std::fill_n(static_cast<char*>(tensor.GetTensorMutableRawData()), tensor.GetTensorSizeInBytes(),
              0);
  return tensor;
}

/// All state starts as zeros. The file lists which of its inputs are state.
State firstState(const Ort::Session& session) {
  const std::set<std::string> listed =
      nlohmann::json::parse(session.GetModelMetadata()
                                .LookupCustomMetadataMapAllocated(
                                    "onnx_grad_ext.state", Ort::AllocatorWithDefaultOptions())
                                .get());
  State state;
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t i = 0; i < names.size(); ++i) {
    if (!listed.contains(names[i])) continue;
    const Ort::TypeInfo info = session.GetInputTypeInfo(i);
    const auto type = info.GetTensorTypeAndShapeInfo();
    state.emplace(names[i], zeros(type.GetElementType(), type.GetShape()));
  }
  return state;
}

/// One call of a method. Each output NAME.next replaces NAME without a copy. Returns the first.
Ort::Value call(Ort::Session& session, const State& arguments, State& state) {
  Ort::IoBinding binding(session);
  for (const std::string& name : session.GetInputNames()) {
    binding.BindInput(name.c_str(), arguments.contains(name) ? arguments.at(name) : state.at(name));
  }
  const std::vector<std::string> names = session.GetOutputNames();
  const auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  for (const std::string& name : names) binding.BindOutput(name.c_str(), cpu);
  session.Run(Ort::RunOptions(), binding);
  std::vector<Ort::Value> results = binding.GetOutputValues();
  for (size_t i = 1; i < names.size(); ++i) {
    state.at(names[i].substr(0, names[i].rfind(".next"))) = std::move(results[i]);
  }
  return std::move(results[0]);
}

/// Points on three spiral arms. A step always gets the same ones, so resuming changes nothing.
State batch(int64_t step) {
  Ort::Value points = zeros(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, {kRows, 2});
  Ort::Value labels = zeros(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, {kRows});
  for (int64_t i = 0; i < kRows; ++i) {
    const int64_t label = labels.At<int64_t>({i}) = i % kClasses;
    const double radius =
        0.1 + 0.9 * std::fmod(static_cast<double>(step * kRows + i) * 0.6180339887, 1);
    const double angle = 4 * radius + 2 * std::numbers::pi * static_cast<double>(label) / kClasses;
    points.At<float>({i, 0}) = static_cast<float>(radius * std::cos(angle));
    points.At<float>({i, 1}) = static_cast<float>(radius * std::sin(angle));
  }
  State arguments;
  arguments.emplace("points", std::move(points));
  arguments.emplace("labels", std::move(labels));
  return arguments;
}

void run(const std::filesystem::path& folder, int64_t steps) {
  const Ort::Env environment;
  Ort::Session trainStep(environment, (folder / "train_step.onnx").c_str(), Ort::SessionOptions());
  Ort::Session predict(environment, (folder / "predict.onnx").c_str(), Ort::SessionOptions());

  const std::filesystem::path checkpoint = folder / "state.safetensors";
  State state = firstState(trainStep);
  int64_t step = std::filesystem::exists(checkpoint) ? load(state, checkpoint) : 0;
  while (step < steps && isInterrupted == 0) {
    const Ort::Value loss = call(trainStep, batch(step++), state);
    if (step % kStepsBetweenSaves != 0) continue;
    save(state, step, checkpoint);
    std::cout << "step " << step << ": loss " << *loss.GetTensorData<float>() << '\n' << std::flush;
  }
  save(state, step, checkpoint);

  const Ort::Value scores = call(predict, batch(step), state);
  int64_t right = 0;
  for (int64_t i = 0; i < kRows; ++i) {
    const float* row = scores.GetTensorData<float>() + i * kClasses;
    right += std::max_element(row, row + kClasses) - row == i % kClasses ? 1 : 0;
  }
  std::cout << "after " << step << " steps, " << right << " of " << kRows
            << " new points are right\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: train FOLDER STEPS\n";
    return 2;
  }
  std::signal(SIGINT, [](int) { isInterrupted = 1; });
  try {
    run(argv[1], std::stoll(argv[2]));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "train: " << error.what() << '\n';
    return 1;
  }
}
