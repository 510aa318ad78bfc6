#include "sandbox/sandbox.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

namespace oge::sandbox {
namespace {

/// Not thread_local: the first use of such a variable allocates, and signal handlers call `write`.
pthread_key_t key() {
  static const pthread_key_t made = [] {
    pthread_key_t fresh{};
    pthread_key_create(&fresh, nullptr);
    return fresh;
  }();
  return made;
}

}  // namespace

std::optional<FileId> idOf(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return {};
  return FileId(status.st_dev, status.st_ino);
}

Run::Run() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (const auto id = idOf(std::stoi(entry.path().filename()))) older.insert(*id);
  }
}

bool Run::isOutside(int descriptor) const {
  struct stat status {};
  if (descriptor <= STDERR_FILENO || fstat(descriptor, &status) != 0) return false;
  // An eventfd, with which one thread wakes another, has no type.
  if ((status.st_mode & S_IFMT) == 0) return false;
  return S_ISSOCK(status.st_mode) || older.contains({status.st_dev, status.st_ino});
}

std::map<int, Path> Run::openLogs() const {
  std::map<int, Path> open;
  for (const auto& [descriptor, log] : logs) {
    if (idOf(descriptor) == log.first) open.emplace(descriptor, log.second);
  }
  return open;
}

void Run::handOverLogs() const {
  for (const auto& [descriptor, path] : openLogs()) {
    std::filesystem::create_directories(path.parent_path());
    const int real = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (real < 0) continue;
    dup3(real, descriptor, O_CLOEXEC);
    close(real);
  }
}

Sandbox* enter(Sandbox* sandbox) {
  auto* before = static_cast<Sandbox*>(pthread_getspecific(key()));
  pthread_setspecific(key(), sandbox);
  return before;
}

Sandbox* current() {
  auto* found = static_cast<Sandbox*>(pthread_getspecific(key()));
  return found != nullptr && found->isOn ? found : nullptr;
}

}  // namespace oge::sandbox
