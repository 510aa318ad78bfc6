// What save() does to the file system. tests/export/test_command.py runs such files in ONNX
// Runtime.
#include "onnx_grad_ext/writer.h"

#include <fstream>
#include <random>

#include "helpers.h"
#include "ir/onnx_model.h"

namespace oge::test {
namespace {

namespace fs = std::filesystem;
using onnx_grad_ext::save;

class Writer : public Seeded {
 protected:
  Writer() { fs::create_directory(folder); }
  ~Writer() override { fs::remove_all(folder); }

  static onnx_grad_ext::Model model(int64_t opset = 17) {
    torch::jit::Module module("Model");
    module.register_parameter("w", at::randn({3, 1000}), false);
    module.define(
        "def forward(self, x):\n  (x @ self.w).sin().sum().backward()\n  return x.grad\n");
    return onnx_grad_ext::lower(module, {{"x", at::randn({2, 3}), {{0, "n"}}}}, {.opset = opset});
  }

  std::vector<std::string> files() const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder)) {
      names.push_back(entry.path().filename().string());
    }
    return names;
  }

  static constexpr size_t kWeightBytes = 3000 * sizeof(float);
  const fs::path folder =
      fs::path(testing::TempDir()) / ("onnx_grad_ext-" + std::to_string(std::random_device()()));
  const fs::path path = folder / "model.onnx";
};

TEST_F(Writer, StoresAWeightOnceAtEveryOpset) {
  for (const int64_t opset : {11, 13, 17, 18, 20}) {
    save(model(opset), path);
    EXPECT_THAT(files(), testing::ElementsAre("model.onnx"));
    EXPECT_GT(fs::file_size(path), kWeightBytes);
    EXPECT_LT(fs::file_size(path), 2 * kWeightBytes);
  }
}

TEST_F(Writer, PutsWeightsInADataFile) {
  save(model(), path, onnx_grad_ext::ExternalData::Always);
  EXPECT_THAT(files(), testing::UnorderedElementsAre("model.onnx", "model.onnx.data"));
  EXPECT_EQ(fs::file_size(folder / "model.onnx.data"), kWeightBytes);
  EXPECT_LT(fs::file_size(path), kWeightBytes);
}

TEST_F(Writer, LeavesTheDataOfARenamedModelAndRemovesItsOwnWhenStale) {
  save(model(), path, onnx_grad_ext::ExternalData::Always);
  fs::rename(path, folder / "best.onnx");
  save(model(), path, onnx_grad_ext::ExternalData::Always);
  EXPECT_THAT(files(), testing::UnorderedElementsAre("best.onnx", "model.onnx.data", "model.onnx",
                                                     "model-1.onnx.data"));
  save(model(), path);
  EXPECT_THAT(files(), testing::UnorderedElementsAre("best.onnx", "model.onnx.data", "model.onnx"));
}

TEST_F(Writer, WritesAllMethodsOverOneDataFileOrNone) {
  torch::jit::Module module("Model");
  module.register_parameter("w", at::randn({3, 1000}), false);
  module.define("def up(self, x):\n  return x @ self.w\ndef down(self, y):\n  return self.w @ y\n");
  onnx_grad_ext::Models methods = onnx_grad_ext::lowerMethods(
      module, {{"up", {{"x", at::randn({2, 3})}}}, {"down", {{"y", at::randn({1000})}}}});
  save(methods, folder);
  EXPECT_EQ(fs::file_size(folder / "weights.onnx.data"), kWeightBytes);

  auto broken = std::make_shared<OnnxModel>(model().data());
  broken->graph.nodes.back().type = "NoSuchOperator";
  methods.emplace("wrong", onnx_grad_ext::Model(broken));
  EXPECT_THAT([&] { save(methods, folder / "new"); }, isRefused("NoSuchOperator"));
  EXPECT_THAT(files(), testing::UnorderedElementsAre("up.onnx", "down.onnx", "weights.onnx.data"));
}

TEST_F(Writer, InvalidModelLeavesTheOldFile) {
  std::ofstream(path) << "old";
  for (const int64_t opset : {17, 20}) {
    auto broken = std::make_shared<OnnxModel>(model(opset).data());
    broken->graph.nodes.back().type = "NoSuchOperator";
    EXPECT_THAT([&] { save(onnx_grad_ext::Model(broken), path); }, isRefused("NoSuchOperator"));
  }
  EXPECT_THAT(files(), testing::ElementsAre("model.onnx"));
  EXPECT_EQ(fs::file_size(path), 3U);
}

TEST_F(Writer, ShapeInferenceIsStrict) {
  auto broken = std::make_shared<OnnxModel>(model().data());
  broken->graph.outputs.at(0).dtype = DType::Int64;
  EXPECT_THAT([&] { save(onnx_grad_ext::Model(broken), path); }, isRefused("rejects it"));
}

TEST_F(Writer, SaysWhyItCannotWrite) {
  EXPECT_THAT([&] { save(model(), folder); }, isRefused("it is a folder"));
  EXPECT_THAT([&] { save(model(), folder / "no" / "model.onnx"); }, isRefused("cannot write"));
  EXPECT_THAT(files(), testing::IsEmpty());
}

}  // namespace
}  // namespace oge::test
