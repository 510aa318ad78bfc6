// Makes a CUDA build of PyTorch believe in one GPU, whose memory is the host's. A "CUDA" kernel
// relabels its tensors as the CPU's, runs the CPU's kernel, and labels them back. All that comes
// before the kernel is PyTorch's own code for CUDA.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <span>
#include <string_view>

namespace {

c10::Device fakeDevice() { return {c10::kCUDA, 0}; }

class OneStream final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::Device getDevice() const override { return fakeDevice(); }
  c10::Device exchangeDevice(c10::Device /*next*/) const override { return fakeDevice(); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream_; }
  c10::Stream getStream(c10::Device /*device*/) const noexcept override { return stream_; }
  c10::Stream exchangeStream(c10::Stream /*next*/) const noexcept override { return stream_; }
  // All work is done when a call returns, so events have nothing to wait for.
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

 private:
  c10::Stream stream_{c10::Stream::DEFAULT, fakeDevice()};
};

class OneDevice final : public at::CUDAHooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  void init() const override {}
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::DeviceIndex current_device() const override { return 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

void relabel(const c10::Storage& memory, c10::Device device) {
  if (memory)
    memory.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

/// It derives from TensorImpl only to name a protected member.
struct Labels : c10::TensorImpl {
  static void set(const at::Tensor& tensor, c10::Device device) {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (tensor.has_storage()) relabel(tensor.storage(), device);
    impl.*(&Labels::device_opt_) = device;
    impl._change_backend_component_keys(device);
  }
};

void appendTensors(c10::ArrayRef<c10::IValue> values, std::vector<at::Tensor>& tensors) {
  for (const c10::IValue& value : values) {
    if (value.isList()) appendTensors(value.toListRef(), tensors);
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  }
}

bool isNamed(const c10::OperatorName& op, std::string_view names) {
  return names.find(" " + op.name.substr(op.name.find("::") + 2) + " ") != std::string_view::npos;
}

/// The arguments of one call, which are the CPU's while it lives.
class OnHost {
 public:
  OnHost(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
    std::vector<at::Tensor> all;
    appendTensors(c10::ArrayRef<c10::IValue>(arguments.data(), arguments.size()), all);
    const bool mayMix = isNamed(schema.operator_name(),
                                " copy_ _foreach_copy_ index _index_put_impl_ repeat_interleave ");
    for (const at::Tensor& tensor : all) {
      const bool isWritten =
          tensor.is_same(all[0]) && schema.is_mutable({c10::SchemaArgType::input, 0});
      TORCH_CHECK(tensor.is_cuda() || mayMix || (tensor.dim() == 0 && !isWritten),
                  "Expected all tensors to be on the same device, in ", schema.name());
      (tensor.is_cuda() ? borrowed_ : native_).push_back(tensor);
    }
    for (c10::IValue& value : arguments) {
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      if (value.isStorage() && value.toStorage().device().is_cuda()) memory_ = value.toStorage();
    }
    relabelAll(c10::kCPU);
  }
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;
  ~OnHost() { relabelAll(fakeDevice()); }

  void adopt(c10::ArrayRef<c10::IValue> results) {
    std::vector<at::Tensor> made;
    appendTensors(results, made);
    for (const at::Tensor& tensor : made) {
      const auto isIt = [&](const at::Tensor& other) { return other.is_same(tensor); };
      if (std::ranges::none_of(native_, isIt)) borrowed_.push_back(tensor);
    }
  }

 private:
  void relabelAll(c10::Device device) const {
    relabel(memory_, device);
    for (const at::Tensor& tensor : borrowed_) Labels::set(tensor, device);
  }

  std::vector<at::Tensor> borrowed_, native_;
  c10::Storage memory_;
};

void viaCpuKernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  OnHost call(schema, std::span(*stack).last(schema.arguments().size()));
  // On a GPU, no observer sees the inside of a kernel, and no mode acts on it.
  const at::DisableRecordFunctionGuard unobserved;
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.adopt(torch::jit::last(*stack, schema.returns().size()));
}

int64_t mathAttention(const at::Tensor& /*query*/, const at::Tensor& /*key*/,
                      const at::Tensor& /*value*/, const std::optional<at::Tensor>& /*mask*/,
                      double /*dropout*/, bool /*causal*/, std::optional<double> /*scale*/,
                      bool /*grouped*/) {
  return static_cast<int64_t>(at::SDPBackend::math);
}

}  // namespace

extern "C" void attachStandInGpu() {
  const c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, new OneStream());
  // PyTorch makes its hooks once, and has no way to exchange them. Both objects are one vtable.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) OneDevice();
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(mathAttention);

  static auto& kept = *new std::vector<c10::RegistrationHandleRAII>();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    // These few reach the device without a kernel of their own.
    const bool isNeeded =
        op && (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
               isNamed(name, " copy_ convolution _convolution convolution_backward "));
    if (!isNeeded || !name.name.starts_with("aten::")) continue;
    kept.push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<&viaCpuKernel>(),
        std::nullopt, nullptr, "the stand-in GPU"));
  }
}
