// Keeps what a thread does from reaching anything outside the process.
//
// An export runs the model many times: also on other inputs, and down the sides of branches that
// the example does not take. While a thread is in a sandbox, the files that it writes or removes
// are those of an overlay. A call that would start a command, use a socket, or write to a file that
// was open before fails with EPERM, and is noted. All this happens at the C library, below Python
// and below compiled writers such as the one behind torch.save.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "sandbox/overlay.h"

namespace oge::sandbox {

/// A device and an inode.
using FileId = std::pair<dev_t, ino_t>;

/// What the threads of one run share. Lock the mutex around each use.
struct Run {
  Run();

  /// Whether data that is written to this descriptor leaves the process, other than as output.
  bool isOutside(int descriptor) const;
  /// The descriptors of `logs` that are still open.
  std::map<int, Path> openLogs() const;
  /// Makes those append to their real files from now on. Their owner has outlived the run, as a
  /// handler of `logging` that was set up in it does, and what it writes later must not be lost.
  void handOverLogs() const;

  std::mutex mutex;
  Overlay overlay;
  /// What was open when the run began.
  std::set<FileId> older;
  /// The files that the run has opened for appending, by their descriptors.
  std::map<int, std::pair<FileId, Path>> logs;
  /// What the first call that had to fail would have done.
  std::optional<std::string> blocked;
  /// A command has been left out, so any file may differ from what eager PyTorch would read.
  bool isStale = false;
};

std::optional<FileId> idOf(int descriptor);

/// One thread's part in a run.
struct Sandbox {
  std::shared_ptr<Run> run;
  /// Any thread may clear this, to let the sandbox's thread out.
  std::atomic<bool> isOn = true;
};

/// Puts the calling thread in a sandbox, or in none, and returns the one that it was in.
Sandbox* enter(Sandbox* sandbox);
/// The calling thread's, or null.
Sandbox* current();

}  // namespace oge::sandbox
