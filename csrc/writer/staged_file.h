#pragma once

#include <filesystem>
#include <fstream>

namespace oge {

/// A file that is written beside its destination, and takes that place only when it is whole.
/// Throws ExportError where writing fails.
class StagedFile {
 public:
  explicit StagedFile(const std::filesystem::path& destination);
  ~StagedFile();
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;

  std::ostream& stream() { return stream_; }
  /// Makes sure that all was written.
  void close();
  /// After close(), moves it into place.
  void commit();

 private:
  [[noreturn]] void fail(const std::string& reason) const;

  std::filesystem::path destination_;
  /// Empty for a device or a pipe, which is written to and never replaced.
  std::filesystem::path staged_;
  std::ofstream stream_;
};

}  // namespace oge
