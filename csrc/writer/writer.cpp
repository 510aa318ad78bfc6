#include "onnx_grad_ext/writer.h"

#include <onnx/checker.h>
#include <onnx/defs/schema.h>
#include <onnx/shape_inference/implementation.h>

#include <fstream>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "api/bundled_checker.h"
#include "files/staged_files.h"
#include "writer/proto.h"

namespace oge {
namespace {

namespace fs = std::filesystem;
using onnx_grad_ext::ExportError;
using ValueInfos = google::protobuf::RepeatedPtrField<onnx::ValueInfoProto>;

constexpr size_t kProtobufLimit = std::numeric_limits<int32_t>::max();
/// Shape inference reads small constants, and cannot do so from a data file.
constexpr size_t kSmallestExternal = 1024;
/// A runtime can map a tensor from the data file only if it starts on a page, on any system.
constexpr size_t kAlignment = 65536;

/// The model with its large initializers as inputs: as good for checking, and never past 2 GB.
OnnxModel withoutWeights(OnnxModel model) {
  OnnxGraph& graph = model.graph;
  std::unordered_set<std::string> declared;
  for (const OnnxValueInfo& input : graph.inputs) declared.insert(input.name);
  std::erase_if(graph.initializers, [&](const OnnxTensor& tensor) {
    if (byteCount(tensor) < kSmallestExternal) return false;
    if (!declared.contains(tensor.name)) {
      graph.inputs.push_back(
          {tensor.name, tensor.dtype, {tensor.sizes.begin(), tensor.sizes.end()}});
    }
    return true;
  });
  return model;
}

int64_t newestKnownOpset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

/// Returns the types of the values inside the graph, as far as they can be inferred.
ValueInfos checkAndInfer(const OnnxModel& model) {
  onnx::ModelProto proto = toProto(withoutWeights(model), storeInline);
  try {
    if (model.opset > newestKnownOpset()) {
      checkWithBundledOnnx(proto.SerializeAsString());
      return {};
    }
    onnx::checker::check_model(proto);
    const onnx::ShapeInferenceOptions strictly(/*check_type_val=*/true, /*strict_mode_val=*/1);
    onnx::shape_inference::InferShapes(proto, onnx::OpSchemaRegistry::Instance(), strictly);
  } catch (const std::exception& error) {
    throw ExportError("cannot write the model: the checker of onnx rejects it at opset " +
                      std::to_string(model.opset) + ". " + error.what());
  }
  return std::move(*proto.mutable_graph()->mutable_value_info());
}

/// Equal tensors are stored once, also if they belong to different models.
StoreTensor storeIn(std::ostream& file, const std::string& location) {
  return [&file, location, offsets = std::unordered_map<std::string_view, size_t>()](
             const OnnxTensor& tensor, onnx::TensorProto& proto) mutable {
    const size_t size = byteCount(tensor);
    if (size < kSmallestExternal) return storeInline(tensor, proto);
    const std::string_view bytes(static_cast<const char*>(tensor.bytes->data), size);
    const auto [entry, isNew] = offsets.try_emplace(bytes, static_cast<size_t>(file.tellp()));
    size_t& offset = entry->second;
    if (isNew) {
      const size_t gap =
          size >= 16 * kAlignment ? (kAlignment - offset % kAlignment) % kAlignment : 0;
      file << std::string(gap, '\0') << bytes;
      offset += gap;
    }
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
    const auto describe = [&](const char* key, const std::string& value) {
      onnx::StringStringEntryProto& entry = *proto.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    };
    describe("location", location);
    describe("offset", std::to_string(offset));
    describe("length", std::to_string(size));
  };
}

/// Exact for the weights, and generous for the rest.
size_t estimatedSize(const OnnxGraph& graph) {
  size_t size = 1024 * (graph.nodes.size() + graph.initializers.size());
  for (const OnnxTensor& tensor : graph.initializers) size += byteCount(tensor);
  return size;
}

std::ofstream create(const fs::path& path) { return std::ofstream(path, std::ios::binary); }

void close(std::ofstream& stream, const fs::path& destination) {
  stream.close();
  const std::error_code error(errno, std::generic_category());
  if (!stream) throw FileError(destination, error, error.message());
}

/// With a `dataStem`, the weights of all the models go to one file, which is named after that.
void write(const std::vector<const OnnxModel*>& models, StagedFiles& files,
           const std::vector<fs::path>& paths, const fs::path& dataStem) {
  std::ofstream data;
  StoreTensor store = storeInline;
  if (!dataStem.empty()) {
    const fs::path dataPath = files.addData(dataStem);
    data = create(dataPath);
    store = storeIn(data, dataPath.filename().string());
  }
  for (size_t i = 0; i < models.size(); ++i) {
    ValueInfos inferred = checkAndInfer(*models[i]);
    onnx::ModelProto proto = toProto(*models[i], store);
    *proto.mutable_graph()->mutable_value_info() = std::move(inferred);
    if (proto.ByteSizeLong() > kProtobufLimit) {
      throw ExportError("cannot write the model: it is past 2 GB even without its weights.");
    }
    std::ofstream file = create(files.pathOf(i));
    proto.SerializeToOstream(&file);
    close(file, paths[i]);
  }
  if (!dataStem.empty()) close(data, paths.front());
  files.commit();
}

}  // namespace
}  // namespace oge

void onnx_grad_ext::save(const Model& model, const std::filesystem::path& path,
                         ExternalData external) {
  oge::StagedFiles files({path});
  const bool hasData = (external == ExternalData::Always && files.canHaveData()) ||
                       oge::estimatedSize(model.data().graph) > oge::kProtobufLimit;
  oge::write({&model.data()}, files, {path}, hasData ? path.filename() : "");
}

void onnx_grad_ext::save(const Models& methods, const std::filesystem::path& folder) {
  if (methods.empty()) throw ExportError("there is no method to write.");
  std::vector<const oge::OnnxModel*> models;
  std::vector<std::filesystem::path> paths;
  for (const auto& [name, model] : methods) {
    models.push_back(&model.data());
    paths.push_back(folder / (name + ".onnx"));
    if (paths.back().filename() != name + ".onnx") {
      throw ExportError("'" + name + "' cannot be the name of a file.");
    }
  }
  const oge::NewFolders made(folder);
  oge::StagedFiles files(paths);
  oge::write(models, files, paths, "weights.onnx");
}
