// The time to read a buffer, on the threads that maskforge's kernels use.

#include <array>

#include "maskforge/export.h"
#include "runtime/cpu/thread_pool.h"

namespace maskforge {
namespace {

constexpr i64 kLine = 64;

struct Reading {
  const char* data;
  i64 lines;  // of each task
  int streams;
};

// One load from each cache line brings all of it to the core, whatever the width of its vectors.
template <int Streams>
void read_lines(const char* data, i64 lines) {
  constexpr i64 kStep = 8 / Streams;
  const i64 length = lines / Streams;
  for (i64 line = 0; line + kStep <= length; line += kStep) {
#pragma GCC unroll 8
    for (i64 i = 0; i < 8; ++i) {
      const volatile char* const byte = data + (i / kStep * length + line + i % kStep) * kLine;
      static_cast<void>(*byte + 0);
    }
  }
}

void read_share(const void* context, i64 task, int /*thread*/) {
  constexpr std::array kReaders{read_lines<1>, read_lines<2>, read_lines<4>};
  const auto& reading = *static_cast<const Reading*>(context);
  kReaders.at(reading.streams / 2)(reading.data + task * reading.lines * kLine, reading.lines);
}

}  // namespace

// Each thread reads 1, 2 or 4 `streams` side by side.
extern "C" MASKFORGE_API void read_buffer(const char* data, i64 bytes, int threads, int streams) {
  const Reading reading{data, bytes / kLine / threads, streams};
  cpu::run_job({read_share, &reading, threads, threads});
}

}  // namespace maskforge
