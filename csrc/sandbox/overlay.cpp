#include "sandbox/overlay.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <string>

namespace oge::sandbox {
namespace {

namespace fs = std::filesystem;

/// A larger file is appended to and renamed without its contents, which each run would copy anew.
constexpr uintmax_t kMostCopiedBytes = 64 << 20;

bool isThere(const Path& path) { return fs::exists(fs::symlink_status(path)); }

}  // namespace

Overlay::~Overlay() {
  std::error_code ignored;
  if (!root_.empty()) fs::remove_all(root_, ignored);
}

Path Overlay::locate(int folder, const char* name, bool followsLink) const {
  Path path = name;
  if (path.is_relative()) {
    const Path open = "/proc/self/fd/" + std::to_string(folder);
    path = (folder == AT_FDCWD ? fs::current_path() : fs::read_symlink(open)) / path;
  }
  if (!path.has_filename()) path = path.parent_path();
  const bool isFolder = path.filename() == "." || path.filename() == "..";
  path = followsLink || isFolder ? fs::weakly_canonical(path)
                                 : fs::weakly_canonical(path.parent_path()) / path.filename();
  if (!path.has_filename()) path = path.parent_path();
  // A folder that the run has made was opened as its copy.
  if (!root_.empty() && path.native().starts_with(root_.native() + '/')) {
    return path.native().substr(root_.native().size());
  }
  return path;
}

bool Overlay::isRemoved(Path path) const {
  while (!removed_.contains(path) && path.has_relative_path()) path = path.parent_path();
  return removed_.contains(path);
}

Path Overlay::current(const Path& path) const {
  if (root_.empty()) return path;
  return isRemoved(path) || (isThere(copyOf(path)) && !fs::is_directory(path)) ? copyOf(path)
                                                                               : path;
}

Path Overlay::toInspect(const Path& path) {
  Path found = current(path);
  hasReadBack_ = hasReadBack_ || (found != path && !fs::is_directory(found));
  return found;
}

Path Overlay::toRead(const Path& path) {
  if (hollow_.contains(path)) throw Blocked("reads back the large file " + path.native());
  return toInspect(path);
}

Path Overlay::toList(const Path& path) {
  if (root_.empty() || current(path) != path || !isThere(copyOf(path))) return current(path);
  Path listing = root_ / (".listing" + std::to_string(listings_++));
  fs::create_directory(listing);
  for (const Path& folder : {path, copyOf(path)}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.path() == root_ || removed_.contains(entry.path())) continue;
      const Path name = listing / entry.path().filename();
      if (entry.is_directory()) {
        fs::create_directory(name);
      } else {
        const std::ofstream empty(name);
      }
    }
  }
  return listing;
}

void Overlay::copyUp(const Path& path, bool keeps) {
  const Path copy = copyOf(path);
  if (fs::is_directory(fs::symlink_status(path))) {
    fs::create_directory(copy);
  } else if (keeps && fs::is_regular_file(path) && fs::file_size(path) <= kMostCopiedBytes) {
    fs::copy_file(path, copy);
  } else {
    // Also for a symbolic link: a write to a copy of that would reach the real file.
    const std::ofstream empty(copy);
    if (keeps) hollow_.insert(path);
    if (keeps && fs::is_regular_file(path)) fs::resize_file(copy, fs::file_size(path));
  }
}

Path Overlay::toWrite(const Path& path, bool keeps) {
  if (root_.empty()) {
    std::string name = fs::canonical(fs::temp_directory_path()) / "onnx_grad_ext-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category());
    root_ = name;
  }
  Path copy = copyOf(path);
  if (!fs::is_directory(current(path.parent_path()))) return copy;  // The call will fail.
  fs::create_directories(copy.parent_path());
  if (!isThere(copy) && !isRemoved(path) && isThere(path)) copyUp(path, keeps);
  if (!keeps) hollow_.erase(path);
  return copy;
}

Path Overlay::toRemove(const Path& path, bool keeps) {
  const bool isRealFolder = !isRemoved(path) && fs::is_directory(fs::symlink_status(path));
  if (keeps && isRealFolder) throw Blocked("moves the folder " + path.native());
  Path copy = toWrite(path, keeps);
  if (hollow_.contains(path)) throw Blocked("moves the large file " + path.native());
  if (isThere(path)) removed_.insert(path);
  return copy;
}

}  // namespace oge::sandbox
