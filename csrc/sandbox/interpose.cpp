#include "sandbox/interpose.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <vector>

namespace oge::sandbox {
namespace {

/// The C library itself, and the drivers of GPUs, which must reach their devices and their caches.
constexpr std::string_view kLeftAlone[] = {"libc.so",    "libc-",     "ld-",       "linux-vdso",
                                           "libcuda.so", "libnvidia", "libamdhip", "libhsa"};

struct Library {
  std::string path;
  uintptr_t base;
  std::span<const Elf64_Phdr> segments;

  template <class T>
  T* at(uintptr_t address) const {
    // glibc adds the base to the addresses in the dynamic section, and musl does not.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<T*>(address < base ? base + address : address);
  }

  const Elf64_Phdr* segment(Elf64_Word type, const void* holding = nullptr) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(holding) - base;
    const auto found = std::ranges::find_if(segments, [&](const Elf64_Phdr& each) {
      return each.p_type == type && (holding == nullptr || offset - each.p_vaddr < each.p_memsz);
    });
    return found == segments.end() ? nullptr : &*found;
  }

  /// An entry of the dynamic section, or 0.
  uintptr_t entry(Elf64_Sxword tag) const {
    const auto* each = at<const Elf64_Dyn>(base + segment(PT_DYNAMIC)->p_vaddr);
    while (each->d_tag != DT_NULL && each->d_tag != tag) ++each;
    return each->d_tag == tag ? each->d_un.d_val : 0;
  }
};

void overwrite(const Library& library, void** slot, void* value) {
  const auto pageSize = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  char* page = reinterpret_cast<char*>(slot) - reinterpret_cast<uintptr_t>(slot) % pageSize;
  // The linker makes the pages read-only that end within this segment.
  const bool isReadOnly = library.segment(PT_GNU_RELRO, page + pageSize - 1) != nullptr;
  if (isReadOnly && mprotect(page, pageSize, PROT_READ | PROT_WRITE) != 0) {
    throw std::system_error(errno, std::generic_category(), library.path);
  }
  __atomic_store_n(slot, value, __ATOMIC_RELEASE);
  if (isReadOnly) mprotect(page, pageSize, PROT_READ);
}

void redirect(const Library& library, const Hooks& hooks) {
  const auto* symbols = library.at<const Elf64_Sym>(library.entry(DT_SYMTAB));
  const auto* names = library.at<const char>(library.entry(DT_STRTAB));
  for (const auto& [start, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const std::span relocations(library.at<const Elf64_Rela>(library.entry(start)),
                                library.entry(size) / sizeof(Elf64_Rela));
    // Those without a symbol come first, and libtorch has hundreds of thousands.
    const size_t skipped = start == DT_RELA ? library.entry(DT_RELACOUNT) : 0;
    for (const Elf64_Rela& each : relocations.subspan(skipped)) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(each.r_info)];
      if (symbol.st_shndx != SHN_UNDEF) continue;
      const auto hook = hooks.find(names + symbol.st_name);
      if (hook == hooks.end()) continue;
      auto** slot = library.at<void*>(library.base + each.r_offset);
      const Elf64_Phdr* loaded = library.segment(PT_LOAD, slot);
      if (loaded == nullptr || (loaded->p_flags & PF_W) == 0) continue;
      // A pointer among the library's data, as SQLite keeps, may have been given another value.
      if (start == DT_RELA && *slot != dlsym(RTLD_DEFAULT, names + symbol.st_name)) continue;
      overwrite(library, slot, hook->second);
    }
  }
}

bool isLeftAlone(const Library& library) {
  const std::string name = library.path.substr(library.path.rfind('/') + 1);
  return library.segment(PT_DYNAMIC) == nullptr ||
         library.segment(PT_LOAD, kLeftAlone) != nullptr ||
         std::ranges::any_of(kLeftAlone, [&](auto start) { return name.starts_with(start); });
}

}  // namespace

void interpose(const Hooks& hooks) {
  static std::mutex mutex;
  static std::set<uintptr_t> done;
  const std::scoped_lock lock(mutex);
  std::vector<Library> fresh;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        if (done.contains(info->dlpi_addr)) return 0;
        static_cast<std::vector<Library>*>(found)->push_back(
            {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
        return 0;
      },
      &fresh);
  for (const Library& library : fresh) {
    // This waits until another thread has finished loading the library, and keeps it loaded.
    const char* path = library.path.empty() ? nullptr : library.path.c_str();
    if (dlopen(path, RTLD_LAZY | RTLD_NOLOAD) == nullptr) continue;
    if (!isLeftAlone(library)) redirect(library, hooks);
    done.insert(library.base);
  }
}

}  // namespace oge::sandbox
