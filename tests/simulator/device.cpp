#include "simulator/device.h"

#include <unistd.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/dtype.h"
#include "base/hash.h"
#include "problem/reference/linear_reference.h"
#include "simulator/energy.h"
#include "simulator/kernel.h"

namespace maskforge::test {
namespace {

bool has_fault(std::string_view kind, std::string_view source) {
  const char* const variable = std::getenv("MASKFORGE_TEST_FAULT");
  const std::string_view fault = variable == nullptr ? "" : variable;
  return fault.starts_with(kind) &&
         source.find(fault.substr(kind.size() + 1)) != std::string_view::npos;
}

// It follows the source and a zero byte.
KernelSpec spec_in(ByteView code) {
  const auto stored = nlohmann::json::from_cbor(code.subspan(source_in(code).size() + 1));
  return {stored.at("fields"), stored.at("constants"), stored.at("tables"),
          stored.at("parameters")};
}

// The live allocations of all simulated devices, by their start.
struct Heap {
  std::mutex mutex;
  std::map<const void*, i64> sizes;
};

Heap& heap() {
  static Heap instance;
  return instance;
}

void interpret_gemm(const GemmLaunch& gemm, const Call& call) {
  const auto at = [&](const GemmLaunch::Operand& operand, i64 row, i64 col) {
    if (operand.buffer < 0) return 0.0;
    return load_element(gemm.dtype, call.buffers.at(operand.buffer),
                        row * operand.stride.in(call) + col);
  };
  for (i64 m = 0; m < gemm.m.in(call); ++m) {
    for (i64 n = 0; n < gemm.n.in(call); ++n) {
      double sum = at(gemm.bias, 0, n) + at(gemm.c, m, n);
      for (i64 k = 0; k < gemm.k.in(call); ++k) sum += at(gemm.a, m, k) * at(gemm.b, n, k);
      store_element(gemm.dtype, const_cast<void*>(call.buffers.at(gemm.d.buffer)),
                    m * gemm.d.stride.in(call) + n, activate(gemm.activation, sum));
    }
  }
}

class SimulatedExecutable final : public Executable {
 public:
  explicit SimulatedExecutable(Program program) : program_(std::move(program)) {}

  void launch(const Call& call, Stream /*stream*/) const override {
    const Plan& plan = program_.plan;
    expect(plan.accepts(call), "the call meets the plan's requirements");
    if (plan.kernels().empty())
      return interpret_gemm(std::get<GemmLaunch>(plan.launches.at(0)), call);
    if (has_fault("crash", source())) std::abort();
    if (has_fault("hang", source())) ::pause();
    const std::map<std::string, void (*)(const SimulatedKernel&)> interpreters{
        {"panel", interpret_panel},
        {"attention_wgmma", interpret_attention},
        {"attention_mma", interpret_attention},
        {"attention_decode", interpret_attention_decode},
        {"attention_join", interpret_attention_join},
        {"attention_ring", interpret_attention_ring},
        {"attention_sinks", interpret_attention_sinks},
        {"block_means", interpret_block_means},
        {"block_scores", interpret_block_scores},
        {"block_choice", interpret_block_choice},
        {"token_walk", interpret_tokens},
        {"token_join", interpret_tokens},
        {"token_invert", interpret_tokens},
        {"token_deal", interpret_tokens},
        {"token_keys", interpret_tokens},
        {"token_sum", interpret_tokens},
        {"grouped", interpret_grouped},
        {"reset",
         [](const SimulatedKernel& kernel) { expect(kernel.workspace_bytes() > 0, "counters"); }},
        {"mixed", interpret_mixed},
        {"strip", interpret_strip},
        {"band", interpret_band},
        {"gather", interpret_gather},
        {"stream", interpret_stream},
        {"gemv", interpret_gemv},
        {"fine_mma", interpret_fine_mma},
        {"fine_wgmma", interpret_fine_wgmma},
        {"norm", interpret_norm},
        {"norm_scales", interpret_norm_scales},
        {"next_norm", interpret_next_norm},
        {"rope", interpret_rope},
        {"mma", interpret_mma},
        {"cublas", interpret_finish},
        {"sgemm", interpret_sgemm},
        {"fma", interpret_fma},
        {"fp8_output", interpret_fp8_output},
        {"outer", interpret_outer},
        {"outer_mma", interpret_outer},
        {"outer_sgemm", interpret_outer},
        {"unpack", interpret_unpack},
        {"pack", interpret_pack},
        {"outer_fma", interpret_outer_fma},
        {"outer_sum", interpret_outer_sum}};
    auto binary = program_.binaries.begin();
    for (const Launch& each : plan.launches) {
      const auto* const launch = std::get_if<KernelLaunch>(&each);
      if (launch == nullptr) {
        interpret_gemm(std::get<GemmLaunch>(each), call);
        continue;
      }
      const SimulatedKernel kernel(spec_in(binary++->code), plan, *launch, call);
      expect(launch->threads <= 1024 && kernel.grid(1) <= 65535 && kernel.grid(2) <= 65535,
             "CUDA's limits");
      interpreters.at(launch->entry.substr(launch->entry.find('_') + 1))(kernel);
    }

    char* const y = static_cast<char*>(const_cast<void*>(call.buffers[Linear::kY]));
    if (has_fault("wrong", source())) std::memset(y, 0x44, 4);
    if (has_fault("overrun", source())) y[-1] = 0;
  }

  void replace_tables(const Plan& plan) override {
    const auto length = [](const std::vector<u32>& table) { return table.size(); };
    expect(std::ranges::equal(plan.tables, program_.plan.tables, {}, length, length),
           "live tables keep their lengths");
    program_.plan.tables = plan.tables;
  }

  double time_us() const {
    if (has_fault("wrong", source()) || has_fault("overrun", source())) return 0.1;
    const Config& config = program_.plan.config;
    const double spread =
        std::stoi(hash_parts({config.to_json()}).substr(0, 3), nullptr, 16) / 4096.0;
    const bool dense_wins = std::getenv("MASKFORGE_TEST_DENSE_WINS") != nullptr;
    const char* const chaining = std::getenv("MASKFORGE_TEST_CHAINING");
    if (chaining != nullptr && config.layout != Layout::dense)
      return config.chains() ? 10 * std::stod(chaining) : 10;
    if (config.layout != Layout::dense) return 10 + spread;
    return (dense_wins ? 2 : 30) + (config.family == "cublas" ? 0 : 1 + spread);
  }

  double watts() const {
    return program_.plan.config.layout == Layout::dense ? 1.2e4 / time_us()
                                                        : 6e4 / time_us() / time_us();
  }

 private:
  std::string_view source() const {
    return program_.binaries.empty() ? "" : source_in(program_.binaries[0].code);
  }

  Program program_;
};

bool counter_is(std::string_view state) {
  const char* const variable = std::getenv("MASKFORGE_TEST_COUNTER");
  return variable != nullptr && variable == state;
}

}  // namespace

std::string_view source_in(ByteView code) {
  return text_of(code).substr(0, text_of(code).find('\0'));
}

std::string SimulatedCompiler::identity() const {
  const char* const variable = std::getenv("MASKFORGE_TEST_COMPILER");
  const std::string version = variable == nullptr ? "1" : variable;
  if (!present || version == "none") fail("cannot load the simulated compiler");
  return "simulated " + version;
}

Compiler::Result SimulatedCompiler::compile(const KernelLaunch& kernel,
                                            const std::string& /*arch*/) const {
  if (has_fault("reject", kernel.source)) fail("the simulated compiler rejects this source");
  ++compiles;
  Bytes code(kernel.source.begin(), kernel.source.end());
  code.push_back(0);
  const auto& [fields, constants, tables, parameters] = kernel.spec;
  nlohmann::json::to_cbor({{"fields", fields},
                           {"constants", constants},
                           {"tables", tables},
                           {"parameters", parameters}},
                          code);
  return {std::move(code), ""};
}

SimulatedDevice::SimulatedDevice(std::string_view arch, std::string name)
    : target_(generic_target(arch)) {
  target_.device = std::move(name);
}

void SimulatedDevice::check_energy_counter() const {
  if (counter_is("none")) throw NoEnergyCounter("the simulated one is taken away");
}

Memory SimulatedDevice::allocate(i64 bytes) const {
  const i64 size = round_up(bytes + 1, 256);
  Memory memory(std::aligned_alloc(256, size), [](void* start) {
    const std::scoped_lock lock(heap().mutex);
    heap().sizes.erase(start);
    std::free(start);
  });
  const std::scoped_lock lock(heap().mutex);
  heap().sizes[memory.get()] = size;
  return memory;
}

void SimulatedDevice::copy(void* to, const void* from, i64 bytes) const {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void SimulatedDevice::fill(void* to, std::uint8_t byte, i64 bytes) const {
  std::memset(to, byte, bytes);
}

Device::Place SimulatedDevice::place_of(const void* pointer) const {
  const std::scoped_lock lock(heap().mutex);
  auto allocation = heap().sizes.upper_bound(pointer);
  if (allocation == heap().sizes.begin()) return Place::host;
  --allocation;
  return pointer < static_cast<const char*>(allocation->first) + allocation->second ? Place::device
                                                                                    : Place::host;
}

std::shared_ptr<Executable> SimulatedDevice::load(const Program& program) const {
  for (const KernelLaunch* kernel : program.plan.kernels()) {
    expect(kernel->shared_bytes <= target_.shared_bytes, "the device's shared memory");
  }
  for (const Binary& binary : program.binaries) {
    const std::string_view source = source_in(binary.code);
    if (has_fault("unloadable", source) ||
        (!unloadable_compiler.empty() &&
         binary.key == binary_key(std::string(source), target_.arch, unloadable_compiler))) {
      fail("the simulated driver cannot load this kernel");
    }
  }
  ++*loaded;
  return {new SimulatedExecutable(program), [count = loaded](const Executable* executable) {
            delete executable;
            --*count;
          }};
}

std::unique_ptr<Replay> SimulatedDevice::record(const Executable& executable,
                                                std::span<const Call> /*calls*/) const {
  static SimulatedBoard board{.period = counter_is("stuck") ? 1e9 : 0.1};
  const auto& simulated = dynamic_cast<const SimulatedExecutable&>(executable);
  return std::make_unique<SimulatedReplay>(board, simulated.time_us(), simulated.watts());
}

}  // namespace maskforge::test
