// Redirects the calls that other libraries make to functions of the C library.
//
// A library calls `open` through a slot that the dynamic linker fills. Writing another address to
// that slot redirects the call, for Python itself and for any compiled extension alike. This
// library's own slots stay as they are, so a hook calls the real function by its name.
#pragma once

#include <string_view>
#include <unordered_map>

namespace oge::sandbox {

/// Each function's name, and what is called in its place.
using Hooks = std::unordered_map<std::string_view, void*>;

/// Applies the hooks to the libraries that have been loaded since the last call, for good.
void interpose(const Hooks& hooks);

}  // namespace oge::sandbox
