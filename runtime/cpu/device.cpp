#include "runtime/cpu/device.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "runtime/cpu/executable.h"
#include "runtime/cpu/llvm.h"

namespace maskforge::cpu {
namespace {

// Times launches one by one and takes the median, since other work shares a CPU. A series is
// bounded by time and not by count: a launch may take a microsecond or a second.
class TimedLoop final : public Replay {
 public:
  TimedLoop(const Executable& executable, std::span<const Call> calls)
      : executable_(executable), calls_(calls.begin(), calls.end()) {}

  double time_us() override {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kDuration{2};
    std::vector<Clock::duration> times;
    const Clock::time_point end = Clock::now() + kDuration;
    for (Clock::time_point now; now < end;) {
      const Clock::time_point before = Clock::now();
      executable_.launch(calls_[times.size() % calls_.size()], nullptr);
      now = Clock::now();
      times.push_back(now - before);
    }
    std::ranges::sort(times);
    return std::chrono::duration<double, std::micro>(times[(times.size() - 1) / 2]).count();
  }

 private:
  const Executable& executable_;
  std::vector<Call> calls_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(Target target) : target_(std::move(target)) {}

  const Target& target() const override { return target_; }
  std::string spec() const override { return "cpu"; }
  const Compiler& compiler() const override { return llvm(); }
  bool can_run(const Plan& /*plan*/) const override { return true; }

  // A kernel streams through more pages than the TLB holds, so large buffers ask for huge ones.
  Memory allocate(i64 bytes) const override {
    constexpr i64 kHugePage = i64{2} << 20;
    const i64 alignment = 2 * bytes >= kHugePage ? kHugePage : 256;
    const i64 size = round_up(std::max<i64>(bytes, 1), alignment);
    void* const memory = std::aligned_alloc(alignment, size);
    if (memory == nullptr) fail("cannot allocate {} bytes", bytes);
    if (alignment == kHugePage) ::madvise(memory, size, MADV_HUGEPAGE);
    return {memory, std::free};
  }

  Memory allocate_staging(i64 bytes) const override { return allocate(bytes); }

  void copy(void* to, const void* from, i64 bytes) const override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void fill(void* to, std::uint8_t byte, i64 bytes) const override {
    if (bytes > 0) std::memset(to, byte, bytes);
  }

  Place place_of(const void* /*pointer*/) const override { return Place::device; }

  std::shared_ptr<Executable> load(const Program& program) const override {
    return make_executable(program);
  }

  void synchronize() const override {}

  std::unique_ptr<Replay> record(const Executable& executable,
                                 std::span<const Call> calls) const override {
    return std::make_unique<TimedLoop>(executable, calls);
  }

 private:
  Target target_;
};

}  // namespace

std::shared_ptr<Device> open_device(Target target) {
  return std::make_shared<CpuDevice>(std::move(target));
}

}  // namespace maskforge::cpu
