// What the runtime and the tuner need of a back end.
#pragma once

#include "cache/records.h"
#include "generator/plan.h"
#include "maskforge/layer.h"

namespace maskforge {

// A plan, with a binary for each of its kernels in order.
struct Program {
  Plan plan;
  std::vector<Binary> binaries;
};

// Thread-safe. Nothing is loaded until it is first used.
class Compiler {
 public:
  struct Result {
    Bytes code;
    std::string log;
  };

  virtual ~Compiler() = default;
  // All that decides the output besides source and architecture: name, version and options.
  virtual std::string identity() const = 0;
  virtual Result compile(const KernelLaunch& kernel, const std::string& arch) const = 0;

  std::string binary_key(const std::string& source, const std::string& arch) const;
};

// The same for a compiler that need not be present, from its identity.
std::string binary_key(const std::string& source, const std::string& arch,
                       const std::string& compiler);

// A loaded program. A launch changes nothing in it. It may be dropped while its launches are queued
// or are part of a graph.
class Executable {
 public:
  virtual ~Executable() = default;
  // The plan must accept the call. A GPU only enqueues it, and a CPU computes it.
  virtual void launch(const Call& call, Stream stream) const = 0;
  // Takes the tables of a plan that runs alike; see Operation::is_live(). The device must be
  // synchronised before and after.
  virtual void replace_tables(const Plan& plan) = 0;
};

// The device does not count its energy, or not rightly. No kernel is to blame.
class NoEnergyCounter : public Error {
 public:
  using Error::Error;
};

// Keeps a device busy for as long as it lives.
class Load {
 public:
  // Only the differences between readings have a meaning.
  struct Reading {
    double seconds = 0;
    double joules = 0;          // as of the counter's last update
    double launches = 0;        // that are known to have ended
    double launch_seconds = 0;  // that those took, with any gaps between them
  };

  virtual ~Load() = default;
  virtual Reading read_after(double seconds) = 0;
};

// A recorded series of launches.
class Replay {
 public:
  virtual ~Replay() = default;
  // Runs the series once, and returns the mean time of a launch.
  virtual double time_us() = 0;
  // Runs the series over and over. The load must end before the replay is used again.
  virtual std::unique_ptr<Load> sustain() { throw NoEnergyCounter("there is no energy counter"); }
};

// Memory is freed when its last owner goes, and keeps the device alive until then.
using Memory = std::shared_ptr<void>;

// Thread-safe. Transfers are complete on return, and disturb no stream or capture of the caller's.
class Device {
 public:
  virtual ~Device() = default;

  virtual const Target& target() const = 0;
  virtual std::string spec() const = 0;  // which opens this device in another process
  virtual const Compiler& compiler() const = 0;
  // False if the plan needs a library that this machine lacks.
  virtual bool can_run(const Plan& plan) const = 0;
  // Throws NoEnergyCounter, with the cause, unless its replays can be sustained.
  virtual void check_energy_counter() const { throw NoEnergyCounter("only NVIDIA GPUs have one"); }

  // Aligned to 256 bytes.
  virtual Memory allocate(i64 bytes) const = 0;
  // For the host's side of fast transfers.
  virtual Memory allocate_staging(i64 bytes) const = 0;
  // Either side may be the host's or the device's.
  virtual void copy(void* to, const void* from, i64 bytes) const = 0;
  virtual void fill(void* to, std::uint8_t byte, i64 bytes) const = 0;

  enum class Place { host, device, other_device };
  // Host memory that kernels can reach counts as the device's.
  virtual Place place_of(const void* pointer) const = 0;

  virtual std::shared_ptr<Executable> load(const Program& program) const = 0;
  // Waits for all work in all streams, and throws if any of it faulted, or if the calling thread is
  // capturing a graph.
  virtual void synchronize() const = 0;
  virtual std::unique_ptr<Replay> record(const Executable& executable,
                                         std::span<const Call> calls) const = 0;
};

// Needs no device.
const Compiler& compiler_for(const Target& target);

// The specs of all GPUs, else the CPU's. Throws if the GPUs' driver is broken.
std::vector<std::string> local_devices();

// `spec` is "cpu", "cuda" or "cuda:N", or empty for a GPU if there is one, else the CPU.
std::shared_ptr<Device> open_device(std::string_view spec);

}  // namespace maskforge
