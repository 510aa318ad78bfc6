// The functions of the C library that a sandbox stands in front of.
#pragma once

namespace oge::sandbox {

/// Call before a thread enters a sandbox, and after it has loaded a library. For a thread that is
/// in no sandbox, each hook only calls the real function.
void installHooks();

}  // namespace oge::sandbox
