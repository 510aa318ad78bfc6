// A model's state as a safetensors file, which PyTorch loads. It uses POSIX calls.
#pragma once

#include <fcntl.h>
#include <onnxruntime_cxx_api.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

/// The tensors that go from one run to the next, by their names.
using State = std::map<std::string, Ort::Value>;

inline const char* dtypeOf(const Ort::Value& tensor) {
  static const std::map<ONNXTensorElementDataType, const char*> kNames = {
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, "F32"},
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, "F64"},
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, "I64"},
      {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, "BOOL"}};
  return kNames.at(tensor.GetTensorTypeAndShapeInfo().GetElementType());
}

/// Where each tensor lies in the file, after the header.
inline nlohmann::json headerOf(const State& state) {
  nlohmann::json header;
  size_t offset = 0;
  for (const auto& [name, tensor] : state) {
    const size_t end = offset + tensor.GetTensorSizeInBytes();
    header[name] = {{"dtype", dtypeOf(tensor)},
                    {"shape", tensor.GetTensorTypeAndShapeInfo().GetShape()},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  return header;
}

/// Waits until a file or a folder is on the disk.
inline void flushToDisk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY);
  const bool isFlushed = file >= 0 && fsync(file) == 0;
  if (file >= 0) close(file);
  if (!isFlushed) throw std::runtime_error("cannot write " + path.string());
}

/// The new file replaces the old one only when it is whole, so an interruption loses nothing.
inline void save(const State& state, int64_t steps, const std::filesystem::path& path) {
  nlohmann::json header = headerOf(state);
  header["__metadata__"] = {{"steps", std::to_string(steps)}};
  const std::string text = header.dump();
  const uint64_t length = text.size();

  const std::filesystem::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << text;
  for (const auto& [name, tensor] : state) {
    file.write(static_cast<const char*>(tensor.GetTensorRawData()),
               static_cast<std::streamsize>(tensor.GetTensorSizeInBytes()));
  }
  file.close();
  if (!file) throw std::runtime_error("cannot write " + partial.string());
  flushToDisk(partial);
  std::filesystem::rename(partial, path);
  flushToDisk(std::filesystem::absolute(path).parent_path());
}

/// Fills the tensors of `state`, and returns the number of steps that were made.
inline int64_t load(State& state, const std::filesystem::path& path) {
  const std::runtime_error unfit(path.string() + " is no checkpoint of this model");
  std::ifstream file(path, std::ios::binary);
  uint64_t length = 0;
  file.read(reinterpret_cast<char*>(&length), sizeof length);
  if (!file || length > std::filesystem::file_size(path)) throw unfit;
  std::string text(length, '\0');
  file.read(text.data(), static_cast<std::streamsize>(length));
  nlohmann::json header = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) throw unfit;

  const nlohmann::json expected = headerOf(state);
  for (auto& [name, tensor] : state) {
    const nlohmann::json& entry = header[name];
    if (!entry.is_object() || entry.at("dtype") != expected[name]["dtype"] ||
        entry.at("shape") != expected[name]["shape"]) {
      throw unfit;
    }
    const auto offset = entry.at("data_offsets").at(0).get<uint64_t>();
    file.seekg(static_cast<std::streamoff>(sizeof length + length + offset));
    file.read(static_cast<char*>(tensor.GetTensorMutableRawData()),
              static_cast<std::streamsize>(tensor.GetTensorSizeInBytes()));
  }
  if (!file) throw unfit;
  return std::stoll(header["__metadata__"].value("steps", "0"));
}
