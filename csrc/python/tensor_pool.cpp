// An export runs the model and its graph several times. glibc seldom reuses a freed block for an
// aligned one of the same size, so each run would grow the heap, and fault all its pages in anew.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <map>
#include <mutex>
#include <unordered_map>

#include "python/bindings.h"

namespace oge::python {
namespace {

/// Its blocks are those of PyTorch's own allocator, so either can free what the other has made.
class TensorPool final : public c10::Allocator {
 public:
  /// Never destroyed: a storage keeps its allocator.
  static TensorPool& instance() {
    static auto* pool = new TensorPool;
    return *pool;
  }

  void open() {
    const std::scoped_lock lock(mutex_);
    if (users_++ == 0 && c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
      c10::SetCPUAllocator(this);
    }
    trim();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    if (--users_ > 0) return;
    if (c10::GetCPUAllocator() == this) c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
    sizes_ = {};
    shrinkTo(0);
  }

  c10::DataPtr allocate(size_t size) override {
    void* block = take(size);
    return {block, block, &giveBack, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &giveBack; }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  static constexpr size_t kSmallest = 1 << 10;
  /// So much may stay idle when a new block is made.
  static constexpr size_t kSlack = 4 << 20;
  /// When glibc has got so much back, it is told to return that to the system.
  static constexpr size_t kTrimAfter = 32 << 20;

  void* take(size_t size) {
    const std::scoped_lock lock(mutex_);
    const bool isPooled = users_ > 0 && size >= kSmallest;
    const auto fit = isPooled ? idle_.lower_bound(size) : idle_.end();
    if (fit != idle_.end() && fit->first <= 4 * size) {
      const auto entry = idle_.extract(fit);
      idleBytes_ -= entry.key();
      sizes_[entry.mapped()] = entry.key();
      return entry.mapped();
    }
    if (isPooled) shrinkTo(std::max(idleBytes_, kSlack + size) - size);
    void* block = c10::alloc_cpu(size);
    sizes_.erase(block);
    if (isPooled) sizes_[block] = size;
    return block;
  }

  static void giveBack(void* block) {
    TensorPool& pool = instance();
    const std::scoped_lock lock(pool.mutex_);
    if (const auto entry = pool.sizes_.extract(block)) {
      pool.idle_.emplace(entry.mapped(), block);
      pool.idleBytes_ += entry.mapped();
    } else {
      c10::free_cpu(block);
    }
  }

  void shrinkTo(size_t bytes) {
    while (idleBytes_ > bytes) {
      const auto entry = idle_.extract(std::prev(idle_.end()));
      c10::free_cpu(entry.mapped());
      idleBytes_ -= entry.key();
      untrimmedBytes_ += entry.key();
    }
    if (untrimmedBytes_ >= kTrimAfter) trim();
  }

  void trim() {
    untrimmedBytes_ = 0;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }

  std::mutex mutex_;
  int users_ = 0;
  size_t idleBytes_ = 0, untrimmedBytes_ = 0;
  std::unordered_map<void*, size_t> sizes_;
  std::multimap<size_t, void*> idle_;
};

}  // namespace

void bindTensorPool(pybind11::module_& module) {
  struct Scope {};
  pybind11::class_<Scope>(module, "TensorPool")
      .def(pybind11::init())
      .def("__enter__", [](const Scope&) { TensorPool::instance().open(); })
      .def("__exit__", [](const Scope&, const pybind11::args&) { TensorPool::instance().close(); });
}

}  // namespace oge::python
