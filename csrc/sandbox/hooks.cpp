#include "sandbox/hooks.h"

#include <dirent.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <utime.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>

#include "sandbox/interpose.h"
#include "sandbox/sandbox.h"

namespace oge::sandbox {
namespace {

namespace fs = std::filesystem;

/// Runs `inside(run)` if the thread is in a sandbox, and `outside()` if not. What `inside` throws
/// becomes the failure of a C function.
template <class Outside, class Inside>
auto dispatch(const Outside& outside, const Inside& inside) {
  using Result = decltype(outside());
  if (current() == nullptr) return outside();
  // libstdc++ is hooked too, and the overlay works through it.
  const std::unique_ptr<Sandbox, Sandbox* (*)(Sandbox*)> sandbox(enter(nullptr), enter);
  Run& run = *sandbox->run;
  const std::scoped_lock lock(run.mutex);
  try {
    return static_cast<Result>(inside(run));
  } catch (const Blocked& blocked) {
    if (!run.blocked) run.blocked = blocked.what();
    errno = EPERM;
  } catch (const std::system_error& error) {
    errno = error.code().value();
  }
  if constexpr (std::is_pointer_v<Result>) {
    return Result{};
  } else {
    return Result{-1};
  }
}

bool startsWithAny(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return text.starts_with(start); });
}

/// The devices that only print, discard or compute.
bool isHarmlessDevice(const char* name) {
  return std::strcmp(name, "/dev/tty") == 0 ||
         startsWithAny(name, {"/dev/null", "/dev/zero", "/dev/stdout", "/dev/stderr", "/dev/nvidia",
                              "/dev/dri/", "/dev/kfd"});
}

/// Whether a command of the model's might have written it.
bool isData(const Path& path) {
  return path.extension() != ".py" && fs::is_regular_file(path) &&
         !startsWithAny(path.native(), {"/proc/", "/sys/", "/etc/", "/usr/"});
}

Path pathToOpen(Run& run, int folder, const char* name, int flags) {
  const Path path = run.overlay.locate(folder, name, (flags & O_NOFOLLOW) == 0);
  const bool reads = (flags & O_ACCMODE) != O_WRONLY && (flags & O_TRUNC) == 0;
  if (reads && run.isStale && isData(path)) {
    throw Blocked("reads " + path.native() + " after a command that may write it");
  }
  if ((flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == O_RDONLY) {
    const Path found = run.overlay.toRead(path);
    return found == path ? name : found;
  }
  if (isHarmlessDevice(name)) return name;
  if (fs::is_other(path)) throw Blocked("writes to the device or pipe " + path.native());
  Path copy = run.overlay.toWrite(path, (flags & O_TRUNC) == 0);
  if ((flags & O_ACCMODE) == O_RDWR) run.overlay.toRead(path);
  return copy;
}

void noteOpen(Run& run, int descriptor, const Path& opened, int flags) {
  const auto id = idOf(descriptor);
  if (id && (flags & (O_ACCMODE | O_APPEND)) == (O_WRONLY | O_APPEND) && !fs::is_other(opened)) {
    run.logs[descriptor] = {*id, run.overlay.locate(AT_FDCWD, opened.c_str(), false)};
  }
}

int openAt(int folder, const char* name, int flags, mode_t mode) {
  return dispatch([&] { return openat(folder, name, flags, mode); },
                  [&](Run& run) {
                    const Path path = pathToOpen(run, folder, name, flags);
                    const int descriptor = openat(folder, path.c_str(), flags, mode);
                    if (descriptor >= 0) noteOpen(run, descriptor, path, flags);
                    return descriptor;
                  });
}

template <class... Folder>
int openWithMode(Folder... folder, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const bool hasMode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = hasMode ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return openAt((AT_FDCWD, ..., folder), name, flags, mode);
}

FILE* openStream(const char* name, const char* mode) {
  return dispatch([&] { return fopen(name, mode); },
                  [&](Run& run) {
                    int flags = mode[0] == 'r' ? O_RDONLY : O_WRONLY;
                    if (std::strchr(mode, '+') != nullptr) flags = O_RDWR;
                    flags |= mode[0] == 'w' ? O_TRUNC : mode[0] == 'a' ? O_APPEND : 0;
                    return fopen(pathToOpen(run, AT_FDCWD, name, flags).c_str(), mode);
                  });
}

int renameAt(int fromFolder, const char* from, int toFolder, const char* to, unsigned flags) {
  return dispatch([&] { return renameat2(fromFolder, from, toFolder, to, flags); },
                  [&](Run& run) {
                    Overlay& files = run.overlay;
                    const Path source = files.toRemove(files.locate(fromFolder, from, false), true);
                    const Path target = files.toWrite(files.locate(toFolder, to, false), false);
                    return renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), flags);
                  });
}

/// Through a link in the overlay, a write would reach the real file.
int copyAsLink(Overlay& files, const Path& source, const Path& link) {
  if (fs::is_directory(source)) throw Blocked("makes a link to the folder " + source.native());
  fs::copy_file(files.toRead(source), files.toWrite(link, true));
  return 0;
}

/// 0 if the thread may write to the descriptor. The write itself may wait for another thread, and
/// so is made without the run's mutex.
int checkWrite(int descriptor) {
  return dispatch(
      [] { return 0; },
      [&](Run& run) {
        if (!run.isOutside(descriptor)) return 0;
        throw Blocked("writes to a socket, or to a file that was open before, in compiled code");
      });
}

enum class Use { Inspect, List, Change, Remove };

template <auto Real>
struct Hook;

/// The hooks that differ only in the function that they stand in front of.
/// They call it, and never take its address, which may be that of the hooked slot in Python itself.
template <class Result, class... Arguments, bool Noexcept,
          Result (*Real)(Arguments...) noexcept(Noexcept)>
struct Hook<Real> {
  /// For a function whose first argument is a path, or an open folder and then a path.
  template <Use How, bool FollowsLink>
  static Result onPath(Arguments... given) {
    std::tuple arguments(given...);
    constexpr bool kHasFolder = std::is_same_v<std::tuple_element_t<0, decltype(arguments)>, int>;
    const char*& name = std::get < kHasFolder ? 1 : 0 > (arguments);
    const auto real = [&] {
      return std::apply([](auto... each) { return Real(each...); }, arguments);
    };
    return dispatch(real, [&](Run& run) {
      Overlay& files = run.overlay;
      const bool looks = How == Use::Inspect || How == Use::List;
      if (looks && (files.isEmpty() || name == nullptr || *name == '\0')) return real();
      int folder = AT_FDCWD;
      if constexpr (kHasFolder) folder = std::get<0>(arguments);
      const Path path = files.locate(folder, name == nullptr ? "" : name, FollowsLink);
      const Path used = How == Use::Inspect  ? files.toInspect(path)
                        : How == Use::List   ? files.toList(path)
                        : How == Use::Change ? files.toWrite(path, true)
                                             : files.toRemove(path, false);
      if (used != path) name = used.c_str();
      return real();
    });
  }

  /// For a function that writes to the descriptor at this position.
  template <size_t Position>
  static Result onDescriptor(Arguments... given) {
    return checkWrite(std::get<Position>(std::tuple(given...))) == 0 ? Real(given...) : -1;
  }

  static Result forbidden(Arguments... given) {
    return dispatch([&] { return Real(given...); },
                    [](Run&) -> Result { throw Blocked("starts or signals a process"); });
  }

  /// These return the error's number.
  static Result forbiddenSpawn(Arguments... given) {
    return current() == nullptr ? Real(given...) : (forbidden(given...), EPERM);
  }
};

template <auto Real, bool FollowsLink = true>
constexpr auto kInspects = &Hook<Real>::template onPath<Use::Inspect, FollowsLink>;
template <auto Real, bool FollowsLink = true>
constexpr auto kChanges = &Hook<Real>::template onPath<Use::Change, FollowsLink>;
template <auto Real>
constexpr auto kRemoves = &Hook<Real>::template onPath<Use::Remove, false>;
template <auto Real, size_t Position = 0>
constexpr auto kWrites = &Hook<Real>::template onDescriptor<Position>;
template <auto Real>
constexpr auto kForbidden = &Hook<Real>::forbidden;

template <class Function>
void add(Hooks& hooks, std::initializer_list<const char*> names, Function* hook) {
  for (const char* name : names) hooks[name] = reinterpret_cast<void*>(hook);
}

void addOpening(Hooks& hooks) {
  add(hooks, {"open", "open64", "__open_2", "__open64_2"}, openWithMode<>);
  add(hooks, {"openat", "openat64", "__openat_2", "__openat64_2"}, openWithMode<int>);
  add(hooks, {"fopen", "fopen64"}, openStream);
  add(
      hooks, {"creat", "creat64"}, +[](const char* name, mode_t mode) {
        return openAt(AT_FDCWD, name, O_CREAT | O_WRONLY | O_TRUNC, mode);
      });
}

void addLooking(Hooks& hooks) {
  add(hooks, {"stat", "stat64"}, kInspects<stat>);
  add(hooks, {"lstat", "lstat64"}, kInspects<lstat, false>);
  add(hooks, {"fstatat", "fstatat64"}, kInspects<fstatat, false>);
  add(hooks, {"access"}, kInspects<access>);
  add(hooks, {"faccessat"}, kInspects<faccessat>);
  add(hooks, {"listxattr"}, kInspects<listxattr>);
  add(hooks, {"opendir"}, &Hook<opendir>::onPath<Use::List, true>);
  // What a library that was built for a glibc before 2.33 calls.
  using Status = struct stat*;
  add(
      hooks, {"__xstat", "__xstat64"},
      +[](int, const char* name, Status out) { return kInspects<stat>(name, out); });
  add(
      hooks, {"__lxstat", "__lxstat64"},
      +[](int, const char* name, Status out) { return kInspects<lstat, false>(name, out); });
}

void addChanging(Hooks& hooks) {
  add(hooks, {"mkdir"}, kChanges<mkdir, false>);
  add(hooks, {"mkdirat"}, kChanges<mkdirat, false>);
  add(hooks, {"mkfifo"}, kChanges<mkfifo, false>);
  add(hooks, {"truncate", "truncate64"}, kChanges<truncate>);
  add(hooks, {"chmod"}, kChanges<chmod>);
  add(hooks, {"fchmodat"}, kChanges<fchmodat>);
  add(hooks, {"chown"}, kChanges<chown>);
  add(hooks, {"lchown"}, kChanges<lchown, false>);
  add(hooks, {"fchownat"}, kChanges<fchownat>);
  add(hooks, {"utime"}, kChanges<utime>);
  add(hooks, {"utimes"}, kChanges<utimes>);
  add(hooks, {"utimensat"}, kChanges<utimensat>);
  add(hooks, {"setxattr"}, kChanges<setxattr>);
  add(hooks, {"unlink"}, kRemoves<unlink>);
  add(hooks, {"unlinkat"}, kRemoves<unlinkat>);
  add(hooks, {"remove"}, kRemoves<remove>);
  add(hooks, {"rmdir"}, kRemoves<rmdir>);
}

void addMoving(Hooks& hooks) {
  using Name = const char*;
  add(hooks, {"renameat2"}, renameAt);
  add(
      hooks, {"renameat"},
      +[](int a, Name from, int b, Name to) { return renameAt(a, from, b, to, 0); });
  add(
      hooks, {"rename"},
      +[](Name from, Name to) { return renameAt(AT_FDCWD, from, AT_FDCWD, to, 0); });
  static constexpr auto kHard = +[](int a, Name from, int b, Name to, int flags) {
    return dispatch([&] { return linkat(a, from, b, to, flags); },
                    [&](Run& run) {
                      return copyAsLink(run.overlay, run.overlay.locate(a, from, true),
                                        run.overlay.locate(b, to, false));
                    });
  };
  static constexpr auto kSymbolic = +[](Name from, int folder, Name to) {
    return dispatch([&] { return symlinkat(from, folder, to); },
                    [&](Run& run) {
                      const Path link = run.overlay.locate(folder, to, false);
                      const Path source = link.parent_path() / from;
                      return copyAsLink(run.overlay,
                                        run.overlay.locate(folder, source.c_str(), true), link);
                    });
  };
  add(hooks, {"linkat"}, kHard);
  add(
      hooks, {"link"}, +[](Name from, Name to) { return kHard(AT_FDCWD, from, AT_FDCWD, to, 0); });
  add(hooks, {"symlinkat"}, kSymbolic);
  add(
      hooks, {"symlink"}, +[](Name from, Name to) { return kSymbolic(from, AT_FDCWD, to); });
}

void addWriting(Hooks& hooks) {
  add(hooks, {"write"}, kWrites<write>);
  add(hooks, {"writev"}, kWrites<writev>);
  add(hooks, {"pwrite", "pwrite64"}, kWrites<pwrite>);
  add(hooks, {"pwritev", "pwritev64"}, kWrites<pwritev>);
  add(hooks, {"ftruncate", "ftruncate64"}, kWrites<ftruncate>);
  add(hooks, {"sendfile", "sendfile64"}, kWrites<sendfile>);
  add(hooks, {"copy_file_range"}, kWrites<copy_file_range, 2>);
  add(hooks, {"connect"}, kWrites<connect>);
  add(hooks, {"send"}, kWrites<send>);
  add(hooks, {"sendto"}, kWrites<sendto>);
  add(hooks, {"sendmsg"}, kWrites<sendmsg>);
  add(
      hooks, {"fwrite"}, +[](const void* data, size_t size, size_t count, FILE* stream) -> size_t {
        const bool isAllowed = current() == nullptr || checkWrite(fileno(stream)) == 0;
        return isAllowed ? fwrite(data, size, count, stream) : 0;
      });
}

void addProcesses(Hooks& hooks) {
  add(hooks, {"fork"}, kForbidden<fork>);
  add(hooks, {"system"}, kForbidden<system>);
  add(hooks, {"popen"}, kForbidden<popen>);
  add(hooks, {"execv"}, kForbidden<execv>);
  add(hooks, {"execve"}, kForbidden<execve>);
  add(hooks, {"execvp"}, kForbidden<execvp>);
  add(hooks, {"killpg"}, kForbidden<killpg>);
  add(
      hooks, {"kill"}, +[](pid_t process, int signal) {
        return signal == 0 ? kill(process, 0) : kForbidden<kill>(process, signal);
      });
  add(hooks, {"posix_spawn"}, &Hook<posix_spawn>::forbiddenSpawn);
  add(hooks, {"posix_spawnp"}, &Hook<posix_spawnp>::forbiddenSpawn);
}

}  // namespace

void installHooks() {
  static const Hooks hooks = [] {
    Hooks all;
    for (const auto adder :
         {addOpening, addLooking, addChanging, addMoving, addWriting, addProcesses}) {
      adder(all);
    }
    return all;
  }();
  current();  // So that no hook is the first to call it.
  interpose(hooks);
}

}  // namespace oge::sandbox
