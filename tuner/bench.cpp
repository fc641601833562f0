#include "tuner/bench.h"

#include "runtime/cpu/host.h"

namespace maskforge {
namespace {

constexpr i64 kColdBytes = i64{128} << 20;
constexpr i64 kMaxSets = 256;
constexpr i64 kMaxSetsBytes = i64{4} << 30;
constexpr i64 kMinLaunches = 12;

constexpr i64 kGuardBytes = 4096;
constexpr std::uint8_t kGuard = 0xa5;
constexpr std::uint8_t kPoison = 0xff;  // a NaN in every type

i64 pitch_for(i64 bytes) { return round_up(bytes, 256) + 2 * kGuardBytes; }

// A sparse product may touch little of its operands, such as of a long cache of keys.
i64 sets_that_fit(const TestCase& test) {
  i64 bytes = 1;
  for (const TestInput& input : test.inputs) bytes += input.bytes;
  for (const TestOutput& output : test.outputs) bytes += output.bytes();
  return std::max<i64>(1, kMaxSetsBytes / bytes);
}

// Repeats the first `period` bytes until there are `bytes`.
void repeat(const Device& device, std::uint8_t* start, i64 period, i64 bytes) {
  for (i64 done = period; done < bytes; done *= 2) {
    device.copy(start + done, start, std::min(done, bytes - done));
  }
}

bool is_guard(ByteView bytes) {
  return std::ranges::all_of(bytes, [](std::uint8_t byte) { return byte == kGuard; });
}

// A CPU's replay is too short to go through all calls. So it takes up the rotation where the last
// replay left it, even another candidate's, and never meets operands that one has just read.
class Rotation final : public Replay, public Executable {
 public:
  Rotation(const Device& device, const Executable& executable, std::vector<Call> calls,
           i64& next_call)
      : executable_(executable),
        calls_(std::move(calls)),
        next_call_(next_call),
        replay_(device.record(*this, std::span(calls_).first(1))) {}

  double time_us() override { return replay_->time_us(); }

  void launch(const Call& /*call*/, Stream stream) const override {
    executable_.launch(calls_[next_call_++ % calls_.size()], stream);
  }

  void replace_tables(const Plan& /*plan*/) override { fail("a replay's tables are fixed"); }

 private:
  const Executable& executable_;
  std::vector<Call> calls_;
  i64& next_call_;
  std::unique_ptr<Replay> replay_;
};

}  // namespace

std::uint8_t* Bench::Copies::at(i64 set) const {
  return static_cast<std::uint8_t*>(memory.get()) + set % count * pitch_for(bytes) + kGuardBytes;
}

Bench::Bench(const Device& device, const Problem& problem, TestCase test)
    : device_(device),
      test_(std::move(test)),
      only_weights_rotate_(device.target().is_cpu() && test_.weights),
      sets_(only_weights_rotate_ ? 1
                                 : std::min(sets_for(problem.operation->bytes(problem.batch)),
                                            sets_that_fit(test_))) {
  test_.call.chained = problem.operation->is_chained();
  for (const TestInput& input : test_.inputs) inputs_.push_back(upload(input, sets_));
  for (const TestOutput& output : test_.outputs) {
    outputs_.push_back(allocate(output.buffer, output.bytes(), sets_));
    // So that no timed launch is the first to touch a page.
    device_.fill(outputs_.back().memory.get(), 0, sets_ * pitch_for(output.bytes()));
  }
}

i64 Bench::sets_for(double bytes) const {
  const i64 cold_bytes = device_.target().is_cpu()
                             ? std::clamp(2 * cpu::last_cache_bytes(), kColdBytes / 4, kColdBytes)
                             : kColdBytes;
  if (bytes > 2 * static_cast<double>(cold_bytes)) return 1;
  return std::min(kMaxSets, 1 + ceil_div(cold_bytes, std::max<i64>(1, static_cast<i64>(bytes))));
}

Bench::Copies Bench::allocate(int buffer, i64 bytes, i64 count) const {
  return {buffer, device_.allocate(count * pitch_for(bytes)), bytes, count};
}

// Inputs lie between NaNs, so that a read past either end spoils the result.
Bench::Copies Bench::upload(const TestInput& input, i64 count) const {
  Copies copies = allocate(input.buffer, input.bytes, count);
  const i64 pitch = pitch_for(input.bytes);
  device_.fill(copies.memory.get(), kPoison, pitch);
  device_.copy(copies.at(0), input.pattern.data(), std::ssize(input.pattern));
  repeat(device_, copies.at(0), std::ssize(input.pattern), input.bytes);
  repeat(device_, copies.at(0) - kGuardBytes, pitch, count * pitch);
  return copies;
}

void Bench::poison(const Copies& copies) const {
  device_.fill(copies.memory.get(), kGuard, pitch_for(copies.bytes));
  device_.fill(copies.at(0), kPoison, copies.bytes);
}

Call Bench::call(const Plan& plan, i64 set) {
  const Layout layout = plan.config.layout;
  if (test_.weights && !weights_.contains(layout)) {
    const TestInput weights = test_.weights(layout);
    const i64 sets = sets_for(static_cast<double>(weights.bytes));
    weights_[layout] = upload(weights, only_weights_rotate_ ? sets : std::min(sets_, sets));
  }
  const i64 workspace_bytes = plan.workspace_for(test_.call);
  if (workspace_.bytes < workspace_bytes) workspace_ = allocate(0, workspace_bytes, 1);

  Call made = test_.call;
  for (const Copies& input : inputs_) made.buffers.at(input.buffer) = input.at(set);
  for (const Copies& output : outputs_) made.buffers.at(output.buffer) = output.at(set);
  if (test_.weights) made.buffers.at(weights_[layout].buffer) = weights_[layout].at(set);
  if (workspace_bytes > 0) made.workspace = workspace_.at(0);
  return made;
}

std::optional<std::string> Bench::find_error(const Plan& plan, const Executable& executable,
                                             Staging& staging) {
  const Call first = call(plan, 0);
  if (!plan.accepts(first)) fail("the plan does not accept contiguous operands");
  for (const Copies& output : outputs_) poison(output);
  if (first.workspace != nullptr) poison(workspace_);
  executable.launch(first, nullptr);
  device_.synchronize();

  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const i64 bytes = outputs_[i].bytes + 2 * kGuardBytes;
    if (staging.bytes < bytes) staging = {device_.allocate_staging(bytes), bytes};
    device_.copy(staging.memory.get(), outputs_[i].memory.get(), bytes);
    const ByteView seen(static_cast<const std::uint8_t*>(staging.memory.get()), bytes);
    if (!is_guard(seen.first(kGuardBytes)) || !is_guard(seen.last(kGuardBytes))) {
      return "it wrote outside its output";
    }
    if (auto error = test_.outputs[i].first_error(seen.subspan(kGuardBytes, outputs_[i].bytes))) {
      return error;
    }
  }
  return std::nullopt;
}

std::unique_ptr<Replay> Bench::record(const Plan& plan, const Executable& executable) {
  std::vector<Call> calls;
  if (device_.target().is_cpu()) {
    calls.push_back(call(plan, 0));  // which uploads the weights
    const i64 sets = only_weights_rotate_ ? weights_.at(plan.config.layout).count : sets_;
    for (i64 i = 1; i < sets; ++i) calls.push_back(call(plan, i));
    return std::make_unique<Rotation>(device_, executable, std::move(calls), next_call_);
  }
  const i64 launches = sets_ == 1 ? 3 : round_up(kMinLaunches, sets_);
  for (i64 i = 0; i < launches; ++i) calls.push_back(call(plan, i % sets_));
  return device_.record(executable, calls);
}

}  // namespace maskforge
