// Writes files so that a failure leaves no partial one, and spoils none that was there.
//
//   StagedFiles files({"m.onnx"});
//   write(files.addData("m.onnx"));  // In a private folder, under the name that it will have.
//   write(files.pathOf(0));
//   files.commit();                  // Both move into place, or neither.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "onnx_grad_ext/error.h"

namespace oge {

class ONNX_GRAD_EXT_TYPE FileError : public onnx_grad_ext::ExportError {
 public:
  FileError(const std::filesystem::path& path, std::error_code error, const std::string& reason)
      : ExportError("cannot write " + path.string() + ": " + reason + "."), code(error) {}
  std::error_code code;
};

/// Makes a folder and its missing parents. Those that are still empty at its end are removed again.
class ONNX_GRAD_EXT_API NewFolders {
 public:
  explicit NewFolders(const std::filesystem::path& folder);
  ~NewFolders();
  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;

 private:
  /// The innermost first.
  std::vector<std::filesystem::path> made_;
};

/// Its functions throw FileError. A destination that is a symbolic link stays one, and the file
/// that it names is replaced. A pipe or a device is written to.
class ONNX_GRAD_EXT_API StagedFiles {
 public:
  explicit StagedFiles(const std::vector<std::filesystem::path>& destinations);

  /// Where to write the destination at this position.
  std::filesystem::path pathOf(size_t destination) const;
  /// False for a pipe or a device, beside which no reader would look.
  bool canHaveData() const;
  /// Where to write the external data of these models, if they turn out to have some. For "m.onnx"
  /// its name is "m.onnx.data". If another model in the folder refers to that, as one that was
  /// renamed does, it is "m-1.onnx.data", and so on.
  std::filesystem::path addData(const std::filesystem::path& stem);
  /// Moves all into place. Data that only the replaced models referred to is removed.
  void commit();

 private:
  /// A private folder, which is removed with what it holds.
  class Scratch {
   public:
    Scratch() = default;
    Scratch(Scratch&& other) noexcept { folder.swap(other.folder); }
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;
    Scratch& operator=(Scratch&&) = delete;
    ~Scratch();
    std::filesystem::path folder;
  };

  struct File {
    explicit File(std::filesystem::path where);
    void setAside();
    void put();
    void takeBack() noexcept;

    std::filesystem::path place, fresh, old;
    Scratch scratch;
    /// Whether the place is written to, and not replaced by a rename.
    bool inPlace = false;
    bool isAside = false, isPut = false;
  };

  std::set<std::string> dataOfOtherModels() const;
  std::vector<std::filesystem::path> staleData() const;

  std::vector<File> models_, data_;
  /// Where readers look for the data: beside each destination, and beside what it links to.
  std::set<std::filesystem::path> folders_;
  std::filesystem::path stem_;
};

}  // namespace oge
