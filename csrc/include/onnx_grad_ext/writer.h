// Writing .onnx files. Link to onnx_grad_ext::writer.
#pragma once

#include <cstdint>
#include <filesystem>

#include "onnx_grad_ext/error.h"
#include "onnx_grad_ext/model.h"

namespace onnx_grad_ext {

/// Whether the weights go to a file of their own, named as the model with ".data" added. If
/// another model in the folder refers to that name, "m.onnx" gets "m-1.onnx.data" instead.
enum class ExternalData : uint8_t { Past2GB, Always };

/// Checks the model, infers the shapes of its values, and writes it. Throws ExportError, and then
/// leaves no new file, and an existing one as it was.
ONNX_GRAD_EXT_WRITER_API void save(const Model& model, const std::filesystem::path& path,
                                   ExternalData external = ExternalData::Past2GB);

/// Writes NAME.onnx for each method, over the one file weights.onnx.data: all of them, or none. The
/// folder is made if it is missing.
ONNX_GRAD_EXT_WRITER_API void save(const Models& methods, const std::filesystem::path& folder);

}  // namespace onnx_grad_ext
