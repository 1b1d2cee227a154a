// A second torch device that lives in host memory and computes with the CPU's kernels, under a GPU's rules:
//
//  - An operation refuses tensors from both devices.
//  - It has a random stream of its own, and autograd runs its backward on another thread.
//  - New memory holds garbage.
//  - A non-blocking copy to pinned memory arrives only when the host next waits for the device.
//
// It counts those waits, and the bytes in use.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

const c10::Device kDevice(c10::kPrivateUse1, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// ---- Memory

struct Pool final : c10::Allocator {
  Pool(c10::Device device, c10::DeleterFnPtr deleter) : device(device), deleter(deleter) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* block = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
    std::memset(block, 0xFF, bytes);  // NaN in every floating-point format
    std::lock_guard lock(mutex);
    sizes[block] = bytes;
    used += bytes;
    peak = std::max(peak, used);
    return {block, block, deleter, device};
  }
  void release(void* block) {
    std::lock_guard lock(mutex);
    used -= sizes.extract(block).mapped();
    std::free(block);
  }
  bool owns(const void* block) {
    std::lock_guard lock(mutex);
    return sizes.contains(block);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  const c10::Device device;
  const c10::DeleterFnPtr deleter;
  std::mutex mutex;
  std::map<const void*, size_t> sizes;
  int64_t used = 0, peak = 0;
};

// Never destroyed, since Python frees tensors while the process exits.
Pool& memory = *new Pool(kDevice, [](void* block) { memory.release(block); });
Pool& pinned = *new Pool(c10::Device(c10::kCPU), [](void* block) { pinned.release(block); });

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DataPtr block = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(block.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(bytes);
}

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(tensor.numel() == 0 || tensor.storage().nbytes() > 0, "The tensor's memory has been freed.");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

// ---- Copies, and waiting for them

std::atomic<int64_t> syncs = 0;
auto& in_flight = *new std::vector<std::pair<Tensor, Tensor>>;  // each destination, and its values
thread_local bool in_kernel = false;  // the fallback's own trips to the CPU do not count

void deliver() {
  for (auto& [destination, values] : std::exchange(in_flight, {})) destination.copy_(values);
}

void wait() {
  if (in_kernel) return;
  ++syncs;
  deliver();
}

Tensor transfer(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  if (to.is_cpu() && non_blocking && pinned.owns(to.storage().data())) {
    in_flight.emplace_back(to.tensor_data(), on_host(from).clone());
    return to;
  }
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) wait();
  if (from.is_cpu() && pinned.owns(from.storage().data())) deliver();  // copies keep their order
  on_host(to).copy_(on_host(from));
  return to;
}

// ---- What torch asks of a device

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { wait(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* block) const override { return pinned.owns(block); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// ---- Operations

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize_in_place(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    size_t needed = tensor.itemsize() * (tensor.storage_offset() + tensor.numel());
    if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  }
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_sizes_contiguous(sizes);
  impl->set_sizes_and_strides(sizes, strides.empty() ? impl->strides().vec() : strides.vec(), offset);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, c10::Storage storage) {
  return set_storage(tensor, storage, 0, {static_cast<int64_t>(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return transfer(from, resize_in_place(to, from.sizes(), {}), false);
}

at::Generator stream = at::detail::createCPUGenerator(0);

void swap_random_streams() {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor state = cpu.get_state();
  cpu.set_state(stream.get_state());
  stream.set_state(state);
}

// The host needs their results, or the sizes of those.
const std::set<std::string> kWaiting = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select", "aten::_unique2"};

// Every other operation. As on a GPU, a scalar may come from the CPU, and so may indices, which come as
// a list of optional tensors.
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  bool waits = kWaiting.contains(name);
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    bool mixed = argument.isTensor() && argument.toTensor().is_cpu() && argument.toTensor().dim() > 0;
    if (argument.isTensorList()) {
      for (const Tensor& member : argument.toTensorVector()) mixed |= member.is_cpu();
    } else if (argument.isOptionalTensorList()) {
      for (const optional<Tensor>& index : argument.toOptionalTensorVector())
        waits |= index && index->defined() && (index->is_cpu() || index->scalar_type() == at::kBool);
    }
    TORCH_CHECK(!mixed, "Expected all tensors to be on the same device, but ", name, " got sim:0 and cpu.");
  }
  if (waits) wait();
  bool is_random = op.hasTag(at::Tag::nondeterministic_seeded), was_in_kernel = std::exchange(in_kernel, true);
  if (is_random) swap_random_streams();
  auto leave = c10::make_scope_exit([&] {
    if (is_random) swap_random_streams();
    in_kernel = was_in_kernel;
  });
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_in_place);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", transfer);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
}

TORCH_LIBRARY(sim, library) {
  c10::SetAllocator(c10::kPrivateUse1, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("syncs", [] { return syncs.load(); });
  library.def("pinned_bytes", [] { return pinned.used; });
  library.def("take_peak_bytes", [] { return std::exchange(memory.peak, memory.used); });
  library.def("seed", [](int64_t seed) { stream.set_current_seed(seed); });
  library.def("get_rng_state", [] { return stream.get_state(); });
  library.def("set_rng_state", [](const Tensor& state) { stream.set_state(state); });
}

}  // namespace
