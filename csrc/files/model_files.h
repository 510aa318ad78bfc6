// What the .onnx files on a disk refer to. Their weights are skipped, so a large file costs little.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "onnx_grad_ext/macros.h"

namespace oge {

/// The names of the files that hold a model's external data. Nothing if `path` is no ONNX model.
ONNX_GRAD_EXT_API std::optional<std::set<std::string>> dataFilesOf(
    const std::filesystem::path& path);

}  // namespace oge
