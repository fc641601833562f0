#include "runtime/cpu/host.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "runtime/cpu/cores.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace maskforge::cpu {
namespace {

#if defined(__x86_64__)

struct Leaf {
  u32 eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Zeros if the CPU has no such leaf.
Leaf cpuid(u32 number) {
  Leaf leaf;
  __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

bool has(u32 bits, u32 wanted) { return (bits & wanted) == wanted; }

// The registers that the operating system saves when it switches threads.
u32 saved_state() {
  u32 low = 0;
  u32 high = 0;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// The levels of the x86-64 psABI.
std::string architecture() {
  constexpr u32 kYmmState = 0x06;
  constexpr u32 kZmmState = 0xe0;
  const u32 basic = cpuid(1).ecx;
  const u32 newer = cpuid(7).ebx;
  const u32 extended = cpuid(0x80000001).ecx;
  if (!has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) ||
      !has(extended, bit_LAHF_LM)) {
    return "x86-64";
  }
  if (!has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE) ||
      !has(newer, bit_AVX2 | bit_BMI | bit_BMI2) || !has(extended, bit_LZCNT) ||
      !has(saved_state(), kYmmState)) {
    return "x86-64-v2";
  }
  if (!has(newer, bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
      !has(saved_state(), kZmmState)) {
    return "x86-64-v3";
  }
  return "x86-64-v4";
}

// Hypervisors give many generations one brand, so the family and the model are part of the name.
std::string model() {
  const std::array leaves{cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004)};
  std::string brand(text_of(bytes_of(leaves)));
  brand.erase(std::min(brand.size(), brand.find('\0')));
  brand.erase(0, brand.find_first_not_of(' '));
  brand.erase(brand.find_last_not_of(' ') + 1);
  const u32 signature = cpuid(1).eax;
  return fmt::format("{} (family {}, model {})", brand,
                     (signature >> 8 & 0xf) + (signature >> 20 & 0xff),
                     (signature >> 4 & 0xf) | (signature >> 12 & 0xf0));
}

#elif defined(__aarch64__)

std::string architecture() { return "aarch64"; }

std::string model() {
  std::string id = "unknown";
  std::ifstream("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1") >> id;
  return fmt::format("Arm (MIDR {})", id);
}

#else

std::string architecture() { fail("the CPU back end needs an x86-64 or AArch64 machine"); }
std::string model() { return ""; }

#endif

int l2_bytes() {
  constexpr int kUsual = 1 << 20;
  const i64 reported = ::sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported > 0 ? static_cast<int>(reported) : kUsual;
}

}  // namespace

Target host_target() { return {architecture(), model(), default_threads(), l2_bytes()}; }

i64 last_cache_bytes() { return std::max<i64>(::sysconf(_SC_LEVEL3_CACHE_SIZE), l2_bytes()); }

}  // namespace maskforge::cpu
