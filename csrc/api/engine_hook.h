#pragma once

#include "api/call_log.h"

namespace oge {

/// While it lives, torch::autograd::grad and backward on this thread are recorded, whenever the
/// thread's Recorder is listening. All other calls, Python's among them, get the engine as before.
class EngineHook {
 public:
  explicit EngineHook(const CallLog& log);
  ~EngineHook();
  EngineHook(const EngineHook&) = delete;
  EngineHook& operator=(const EngineHook&) = delete;

 private:
  const CallLog* outer_;
};

}  // namespace oge
