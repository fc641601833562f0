#pragma once

#include "runtime/cuda/context.h"
#include "runtime/device.h"

namespace maskforge::cuda {

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// Owns what cuMemAlloc gave. It is freed once the work that was enqueued before has ended.
Memory own_memory(const Context& context, CUdeviceptr address, i64 bytes);

// Shares the owned memory that the pointer lies in. Null if it lies in the caller's own.
Memory owner_of(const void* pointer);

// As the device of that ordinal sees it.
Device::Place place_of(const void* pointer, int ordinal);

}  // namespace maskforge::cuda
