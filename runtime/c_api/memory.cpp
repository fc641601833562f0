// Memory for the results of frameworks whose arrays never change. For python/maskforge alone.
#include "runtime/c_api/c_api.h"
#include "runtime/layers/internal.h"

namespace maskforge::c_api {

extern "C" {

// `start` is aligned as a workspace must be.
MASKFORGE_API maskforge_status maskforge_memory_create(const maskforge_library* library, i64 bytes,
                                                       void** start, Memory** memory) {
  return guarded([&] {
    *memory = new Memory(Internal::engine(library->library)->device().allocate(bytes));
    *start = (*memory)->get();
  });
}

MASKFORGE_API void maskforge_memory_destroy(Memory* memory) { delete memory; }
}

}  // namespace maskforge::c_api
