// A GPU that is not there. Its binaries are a kernel's source and spec, and its launches interpret
// the plan on the host, so all of the runtime, the tuner and the commands can be tested on any
// machine.
//
// Its times are made up. They vary with the config, and the dense layout is slowest unless
// MASKFORGE_TEST_DENSE_WINS is set.
// With MASKFORGE_TEST_CHAINING=F, the other layouts tie, and take F times as long if chained.
// MASKFORGE_TEST_FAULT=KIND:TEXT makes every kernel whose source holds TEXT misbehave, where KIND
// is wrong, overrun, crash, hang, reject (by the compiler) or unloadable.
// MASKFORGE_TEST_COMPILER is the compiler's version, and "none" takes it away.
// Its energy counter has a made-up clock, and is updated every 0.1 s of that. The faster a kernel
// is, the more energy it takes, but the dense layout always takes most. MASKFORGE_TEST_COUNTER is
// "none" or "stuck" to spoil the counter.
// MASKFORGE_TEST_GPUS gives the command's machine several GPUs, as in "A,A,B".
#pragma once

#include <atomic>
#include <mutex>

#include "runtime/device.h"

namespace maskforge::test {

// Of one of the simulated compiler's binaries.
std::string_view source_in(ByteView code);

class SimulatedCompiler final : public Compiler {
 public:
  std::string identity() const override;
  Result compile(const KernelLaunch& kernel, const std::string& arch) const override;

  bool present = true;
  mutable std::atomic<int> compiles = 0;
};

class SimulatedDevice final : public Device {
 public:
  explicit SimulatedDevice(std::string_view arch = "sm_90a", std::string name = "Simulated GPU");
  SimulatedDevice(Target target, std::string spec)
      : target_(std::move(target)), spec_(std::move(spec)) {}

  const Target& target() const override { return target_; }
  std::string spec() const override { return spec_; }
  const Compiler& compiler() const override { return simulated_compiler; }
  bool can_run(const Plan& plan) const override { return has_cublas || !plan.kernels().empty(); }
  void check_energy_counter() const override;
  Memory allocate(i64 bytes) const override;
  Memory allocate_staging(i64 bytes) const override { return allocate(bytes); }
  void copy(void* to, const void* from, i64 bytes) const override;
  void fill(void* to, std::uint8_t byte, i64 bytes) const override;
  Place place_of(const void* pointer) const override;
  std::shared_ptr<Executable> load(const Program& program) const override;
  void synchronize() const override {}
  std::unique_ptr<Replay> record(const Executable& executable,
                                 std::span<const Call> calls) const override;

  SimulatedCompiler simulated_compiler;
  bool has_cublas = true;
  std::string unloadable_compiler;  // the identity of one whose binaries this driver refuses
  std::shared_ptr<std::atomic<int>> loaded = std::make_shared<std::atomic<int>>(0);  // programs

 private:
  Target target_;
  std::string spec_ = "simulated";
};

}  // namespace maskforge::test
