#include "runtime/cuda/memory.h"

#include <fcntl.h>
#include <unistd.h>

#include <map>

namespace maskforge::cuda {
namespace {

struct Allocations {
  struct Entry {
    CUdeviceptr start;
    std::weak_ptr<void> owner;
  };

  std::mutex mutex;
  std::map<CUdeviceptr, Entry> by_end;
};

// Never destroyed, since a static layer may outlast it.
Allocations& allocations() {
  static auto* const kAllocations = new Allocations;
  return *kAllocations;
}

// The kernel answers with EFAULT where a load would crash.
bool host_can_read(const void* pointer) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return true;
  const bool readable = ::write(ends[1], pointer, 1) == 1;
  for (const int end : ends) ::close(end);
  return readable;
}

}  // namespace

Memory own_memory(const Context& context, CUdeviceptr address, i64 bytes) {
  const CUdeviceptr end = address + bytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Memory memory = context.own(reinterpret_cast<void*>(address), [end](void* start) {
    {
      const std::scoped_lock lock(allocations().mutex);
      allocations().by_end.erase(end);
    }
    driver().cuMemFree(address_of(start));
  });
  const std::scoped_lock lock(allocations().mutex);
  allocations().by_end[end] = {address, memory};
  return memory;
}

Memory owner_of(const void* pointer) {
  const std::scoped_lock lock(allocations().mutex);
  const auto found = allocations().by_end.upper_bound(address_of(pointer));
  if (found == allocations().by_end.end() || address_of(pointer) < found->second.start) return {};
  return found->second.owner.lock();
}

Device::Place place_of(const void* pointer, int ordinal) {
  unsigned type = 0;  // stays 0 for memory that CUDA does not know
  int home = -1;
  unsigned managed = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, 3> answers{&type, &home, &managed};
  const CUresult result = driver().cuPointerGetAttributes(attributes.size(), attributes.data(),
                                                          answers.data(), address_of(pointer));
  if (result != CUDA_ERROR_INVALID_VALUE) check(result, "cuPointerGetAttributes");
  // What cudaMallocAsync gives during a capture is only an address until the graph runs.
  if (type == 0) return host_can_read(pointer) ? Device::Place::host : Device::Place::device;
  const bool elsewhere =
      type == CU_MEMORYTYPE_DEVICE && managed == 0 && home >= 0 && home != ordinal;
  return elsewhere ? Device::Place::other_device : Device::Place::device;
}

}  // namespace maskforge::cuda
