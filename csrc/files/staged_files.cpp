#include "files/staged_files.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>

#include "files/model_files.h"

namespace oge {
namespace {

namespace fs = std::filesystem;
using enum fs::perms;

[[noreturn]] void fail(const fs::path& path, std::errc code, const std::string& reason) {
  throw FileError(path, std::make_error_code(code), reason);
}

/// Runs `work`, and blames `path` for what the file system reports.
template <class Work>
void writing(const fs::path& path, const Work& work) {
  try {
    work();
  } catch (const fs::filesystem_error& error) {
    throw FileError(path, error.code(), error.code().message());
  }
}

/// The file that a path names, which need not exist yet.
fs::path followLinks(fs::path path) {
  // The link /dev/stdout has no path behind it if it stands for a pipe.
  if (fs::is_other(path)) return fs::absolute(path);
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return fs::weakly_canonical(fs::absolute(path));
}

/// A rename would replace a file without asking for the right to write to it.
bool isReadOnly(const fs::path& file) {
  return fs::is_regular_file(fs::symlink_status(file)) &&
         ((fs::status(file).permissions() & (owner_write | group_write | others_write)) == none ||
          !std::ofstream(file, std::ios::app));
}

fs::path newFolderIn(const fs::path& parent, std::error_code& error) {
  fs::path folder = parent / (".onnx_grad_ext-" + std::to_string(std::random_device()()));
  if (!fs::create_directory(folder, error)) return {};
  std::error_code ignored;  // Not every file system has permissions.
  fs::permissions(folder, group_all | others_all, fs::perm_options::remove, ignored);
  return folder;
}

void copyInto(const fs::path& source, const fs::path& target) {
  std::ofstream stream(target, std::ios::binary);
  if (fs::file_size(source) > 0) stream << std::ifstream(source, std::ios::binary).rdbuf();
  stream.close();
  if (!stream) throw fs::filesystem_error("", {errno, std::generic_category()});
}

std::string dataName(const fs::path& stem, int number) {
  const std::string mark = number == 0 ? "" : "-" + std::to_string(number);
  return stem.stem().string() + mark + stem.extension().string() + ".data";
}

bool isDataName(const fs::path& stem, const std::string& name) {
  const size_t digits = std::min(name.size(), stem.stem().string().size() + 1);
  const auto number = static_cast<int>(std::strtol(name.c_str() + digits, nullptr, 10));
  return name == dataName(stem, 0) || name == dataName(stem, number);
}

}  // namespace

NewFolders::NewFolders(const fs::path& folder) {
  writing(folder, [&] {
    fs::path path = fs::absolute(folder).lexically_normal();
    for (; !fs::exists(fs::symlink_status(path)); path = path.parent_path()) made_.push_back(path);
    fs::create_directories(folder);
  });
}

NewFolders::~NewFolders() {
  std::error_code notEmpty;
  for (const fs::path& path : made_) fs::remove(path, notEmpty);
}

StagedFiles::Scratch::~Scratch() {
  std::error_code ignored;
  if (!folder.empty()) fs::remove_all(folder, ignored);
}

StagedFiles::File::File(fs::path where) : place(std::move(where)) {
  const fs::file_status status = fs::symlink_status(place);
  if (fs::is_directory(status)) fail(place, std::errc::is_a_directory, "it is a folder");
  if (!fs::is_directory(place.parent_path())) {
    fail(place, std::errc::no_such_file_or_directory,
         "there is no folder " + place.parent_path().string());
  }
  if (isReadOnly(place)) fail(place, std::errc::permission_denied, "it is read-only");
  // A rename is atomic only within one file system.
  std::error_code error;
  inPlace = fs::is_other(place);
  if (!inPlace) scratch.folder = newFolderIn(place.parent_path(), error);
  inPlace |= error && fs::is_regular_file(status);  // A file in a folder that is read-only.
  if (inPlace) scratch.folder = newFolderIn(fs::temp_directory_path(), error);
  if (scratch.folder.empty()) throw FileError(place, error, error.message());
  fresh = scratch.folder / place.filename();
  old = scratch.folder / (place.filename() == "old" ? "older" : "old");
}

void StagedFiles::File::setAside() {
  if (isAside || fs::is_other(place) || !fs::exists(fs::symlink_status(place))) return;
  inPlace ? copyInto(place, old) : fs::rename(place, old);
  isAside = true;
}

void StagedFiles::File::put() {
  if (inPlace) setAside();
  inPlace ? copyInto(fresh, place) : fs::rename(fresh, place);
  isPut = true;
}

void StagedFiles::File::takeBack() noexcept {
  try {
    if (isAside) inPlace ? copyInto(old, place) : fs::rename(old, place);
    if (!isAside && isPut && !inPlace) fs::remove(place);
  } catch (const std::exception&) {
    scratch.folder.clear();  // It holds the only copy of the old file.
  }
}

StagedFiles::StagedFiles(const std::vector<fs::path>& destinations) {
  for (const fs::path& path : destinations) {
    writing(path, [&] {
      const fs::path place = followLinks(path);
      if (std::ranges::count(models_, place, &File::place) > 0) {
        fail(path, std::errc::file_exists, "it is the same file as another of the models");
      }
      models_.emplace_back(place);
      folders_.insert({place.parent_path(), fs::canonical(fs::absolute(path).parent_path())});
      stem_ = path.filename();
    });
  }
}

fs::path StagedFiles::pathOf(size_t destination) const { return models_.at(destination).fresh; }

bool StagedFiles::canHaveData() const {
  return std::ranges::none_of(models_, [](const File& each) { return fs::is_other(each.place); });
}

std::set<std::string> StagedFiles::dataOfOtherModels() const {
  std::set<std::string> names;
  for (const fs::path& folder : folders_) {
    for (const fs::path& path :
         fs::directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
      auto used = dataFilesOf(path);
      std::error_code ignored;
      if (used && std::ranges::count(models_, fs::canonical(path, ignored), &File::place) == 0) {
        names.merge(*used);
      }
    }
  }
  return names;
}

fs::path StagedFiles::addData(const fs::path& stem) {
  stem_ = stem;
  if (!canHaveData()) {
    fail(models_.front().place, std::errc::not_supported,
         "it is a pipe or a device, and the weights need a file of their own");
  }
  writing(*folders_.begin() / dataName(stem, 0), [&] {
    const std::set<std::string> taken = dataOfOtherModels();
    int number = 0;
    while (taken.contains(dataName(stem, number))) ++number;
    // A link of this name is replaced, not followed: its target may be another model's data.
    for (const fs::path& folder : folders_) data_.emplace_back(folder / dataName(stem, number));
  });
  return data_.front().fresh;
}

std::vector<fs::path> StagedFiles::staleData() const {
  std::set<std::string> names;
  for (const File& model : models_) {
    if (auto used = dataFilesOf(model.place)) names.merge(*used);
  }
  std::erase_if(names, [&](const std::string& name) {
    return !isDataName(stem_, name) || (!data_.empty() && data_.front().place.filename() == name);
  });
  if (names.empty()) return {};
  for (const std::string& name : dataOfOtherModels()) names.erase(name);
  std::vector<fs::path> stale;
  for (const fs::path& folder : folders_) {
    for (const std::string& name : names) {
      if (!isReadOnly(folder / name)) stale.push_back(folder / name);
    }
  }
  return stale;
}

void StagedFiles::commit() {
  std::vector<fs::path> stale;
  std::vector<File*> files;
  std::error_code ignored;
  writing(models_.front().place, [&] {
    if (!data_.empty() && !fs::exists(data_.front().fresh)) data_.clear();
    stale = staleData();
    // The weights are open to nobody from whom an earlier model or its data was kept.
    fs::perms allowed = all;
    const auto keepPermissions = [&](const File& file) {
      const fs::file_status before = fs::status(file.place, ignored);
      const bool existed = fs::is_regular_file(before);
      const fs::perms own = (existed ? before : fs::status(file.fresh)).permissions();
      fs::permissions(file.fresh, own, ignored);
      return existed ? own | owner_read | owner_write : all;
    };
    for (const File& model : models_) allowed &= keepPermissions(model);
    for (File& data : data_) {
      if (&data != &data_.front()) fs::copy_file(data_.front().fresh, data.fresh);
      keepPermissions(data);
      fs::permissions(data.fresh, ~allowed & all, fs::perm_options::remove, ignored);
      files.push_back(&data);
    }
    for (File& model : models_) files.push_back(&model);
  });
  // The old models leave first and the new ones come last. So even if the process is killed, no
  // model stands beside data that is not its own. One file alone is replaced in one step.
  try {
    for (size_t i = files.size(); files.size() > 1 && i-- > 0;) {
      writing(files[i]->place, [&] { files[i]->setAside(); });
    }
    for (File* file : files) writing(file->place, [&] { file->put(); });
  } catch (...) {
    for (File* file : files) file->takeBack();
    throw;
  }
  for (const fs::path& path : stale) fs::remove(path, ignored);
}

}  // namespace oge
