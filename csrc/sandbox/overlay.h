// The file system as one run of a model sees it: the real files, under the run's own changes.
//
//   open("/runs/best.pt", "w")    writes   /tmp/onnx_grad_ext-Ab3xYz/runs/best.pt
//   open("/runs/best.pt")         reads that copy, now that it exists
//   unlink("/runs/old.pt")        notes that the path is gone
//
// Each method gives the path that the C library is then called with. The copies go with the
// overlay.
#pragma once

#include <filesystem>
#include <set>
#include <stdexcept>

namespace oge::sandbox {

using Path = std::filesystem::path;

/// An effect that can be neither kept inside the process nor left out. The text says what it does.
struct Blocked : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Overlay {
 public:
  Overlay() = default;
  ~Overlay();
  Overlay(const Overlay&) = delete;
  Overlay& operator=(const Overlay&) = delete;

  bool isEmpty() const { return root_.empty(); }
  /// Whether the run has looked at a file that it has written or removed.
  bool hasReadBack() const { return hasReadBack_; }

  /// The absolute path that the model means by a name, which is relative to the open `folder`.
  /// The other methods take such paths.
  Path locate(int folder, const char* name, bool followsLink) const;

  /// For the metadata alone, or for the contents too.
  Path toInspect(const Path& path);
  Path toRead(const Path& path);
  /// A folder whose entries have the names that a listing must show.
  Path toList(const Path& path);
  /// `keeps` says whether the present contents stay. A folder's copy is empty.
  Path toWrite(const Path& path, bool keeps);
  /// The same, for a path that is about to be removed or renamed.
  Path toRemove(const Path& path, bool keeps);

 private:
  Path copyOf(const Path& path) const { return root_ / path.relative_path(); }
  bool isRemoved(Path path) const;
  /// Where the run's version of a path lies, whether or not it exists.
  Path current(const Path& path) const;
  void copyUp(const Path& path, bool keeps);

  Path root_;
  std::set<Path> removed_;
  /// The files whose copies have their size and not their contents.
  std::set<Path> hollow_;
  int listings_ = 0;
  bool hasReadBack_ = false;
};

}  // namespace oge::sandbox
