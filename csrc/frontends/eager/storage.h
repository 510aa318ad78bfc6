#pragma once

#include <ATen/core/Tensor.h>

namespace oge {

// Weak references keep an address from being used again, but let the elements be freed.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// The memory of an ordinary dense tensor. Null for the fake and wrapped tensors of other tracers.
inline c10::StorageImpl* storageOf(const at::Tensor& tensor) {
  const c10::DispatchKeySet wrappers{c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                     c10::DispatchKey::FuncTorchGradWrapper,
                                     c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched};
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_meta() || tensor._is_zerotensor() ||
      tensor.key_set().has_any(wrappers)) {
    return nullptr;
  }
  return tensor.storage().unsafeGetStorageImpl();
}

inline WeakStorage weakStorageOf(const at::Tensor& tensor) {
  return tensor.storage().getWeakStorageImpl();
}

}  // namespace oge
