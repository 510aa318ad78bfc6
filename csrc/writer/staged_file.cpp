#include "writer/staged_file.h"

#include <cerrno>
#include <random>

#include "onnx_grad_ext/error.h"

namespace oge {

namespace fs = std::filesystem;

StagedFile::StagedFile(const fs::path& destination) : destination_(destination) {
  std::error_code ignored;
  const fs::file_status status = fs::status(destination, ignored);
  if (fs::is_directory(status)) fail("it is a folder");
  // A rename would replace it without asking for the right to write to it.
  const auto anyWrite = fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  if (fs::is_regular_file(status) && ((status.permissions() & anyWrite) == fs::perms::none ||
                                      !std::ofstream(destination, std::ios::app))) {
    fail("it is read-only");
  }
  if (fs::is_regular_file(status)) destination_ = fs::canonical(destination);  // Links are kept.
  if (fs::is_regular_file(status) || !fs::exists(status)) {
    staged_ = destination_.parent_path() /
              (".onnx_grad_ext-" + std::to_string(std::random_device()()) + ".partial");
  }
  stream_.open(staged_.empty() ? destination_ : staged_, std::ios::binary);
  if (!stream_) fail(std::generic_category().message(errno));
  if (fs::is_regular_file(status)) fs::permissions(staged_, status.permissions(), ignored);
}

StagedFile::~StagedFile() {
  stream_.close();
  std::error_code ignored;
  if (!staged_.empty()) fs::remove(staged_, ignored);
}

void StagedFile::close() {
  stream_.close();
  if (!stream_) fail(std::generic_category().message(errno));
}

void StagedFile::commit() {
  std::error_code error;
  if (!staged_.empty()) fs::rename(staged_, destination_, error);
  if (error) fail(error.message());
}

void StagedFile::fail(const std::string& reason) const {
  throw onnx_grad_ext::ExportError("cannot write " + destination_.string() + ": " + reason + ".");
}

}  // namespace oge
