#include "cpu/programs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "maskforge/patterns.h"
#include "runtime/cpu/device.h"

namespace maskforge::test {
namespace {

// Generated code is invisible to the sanitizers. Here it faults if it touches one byte outside.
class Fenced {
 public:
  Fenced(i64 bytes, bool at_end) : size_(round_up(bytes, page()) + 2 * page()) {
    mapping_ =
        static_cast<char*>(::mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mapping_ == MAP_FAILED) fail("cannot map {} bytes", size_);
    ::mprotect(mapping_ + page(), size_ - 2 * page(), PROT_READ | PROT_WRITE);
    data = at_end ? mapping_ + size_ - page() - bytes : mapping_ + page();
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { ::munmap(mapping_, size_); }

  char* data;

 private:
  static i64 page() { return ::sysconf(_SC_PAGESIZE); }

  i64 size_;
  char* mapping_;
};

}  // namespace

std::vector<std::string> runnable_architectures() {
  const std::string host = cpu::host_target().arch;
  std::vector<std::string> names{"x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64"};
  names.erase(names.begin(), std::ranges::find(names, host));
  return names.empty() ? std::vector{host} : names;
}

Target cramped(const std::string& arch) { return {arch, "", 3, 16 << 10}; }

Target random_target(Random& random) {
  return cramped(pick<const char*>(random, {"x86-64", "x86-64-v3", "x86-64-v3", "x86-64-v4"}));
}

Program program_for(const Problem& problem, const Target& target, const Config& config,
                    Binding binding) {
  const std::vector<std::string> runnable = runnable_architectures();
  const std::string arch =
      std::ranges::count(runnable, target.arch) > 0 ? target.arch : runnable[0];
  Program program{make_plan(problem, target, config, binding)};
  for (const KernelLaunch* kernel : program.plan.kernels())
    program.binaries.push_back({"", compiler_for(target).compile(*kernel, arch).code});
  return program;
}

Program best_program(const std::string& family, const Problem& problem, const Target& target) {
  return program_for(problem, target, best_config(family, problem, target), Binding::baked);
}

std::shared_ptr<const Linear> random_operation(Random& random) {
  std::shared_ptr<const Linear> operation = random_linear(true, random);
  if (random.below(2) == 0) return operation;
  const auto side = [&] { return pick<i64>(random, {1, 2, 4, 5, 6, 12, 16, 17, 37, 48, 50, 64}); };
  const Mask mask =
      patterns::uniform({1 + random.below(200), 1 + random.below(400)}, {side(), side()},
                        pick(random, {0.2, 0.6}), random.below(1000));
  return std::make_shared<Linear>(mask, operation->options());
}

std::string fenced_error(const Executable& executable, const Plan& plan, TestCase test,
                         bool at_end) {
  if (test.weights) test.inputs.push_back(test.weights(plan.config.layout));
  std::vector<std::unique_ptr<Fenced>> held;
  const auto place = [&](i64 bytes) {
    char* const data = held.emplace_back(std::make_unique<Fenced>(bytes, at_end))->data;
    std::memset(data, 0xff, bytes);
    return data;
  };
  // An input may take its place, as what the output holds before.
  for (const TestOutput& output : test.outputs)
    test.call.buffers.at(output.buffer) = place(output.bytes());
  for (const TestInput& input : test.inputs) {
    char* const data = place(input.bytes);
    for (i64 done = 0; done < input.bytes; done += std::ssize(input.pattern)) {
      std::memcpy(data + done, input.pattern.data(),
                  std::min(std::ssize(input.pattern), input.bytes - done));
    }
    test.call.buffers.at(input.buffer) = data;
  }
  test.call.workspace = place(plan.workspace_bytes);
  executable.launch(test.call, nullptr);
  for (const TestOutput& output : test.outputs) {
    const auto* const result = static_cast<const char*>(test.call.buffers.at(output.buffer));
    if (auto error = output.first_error(bytes_of(std::span(result, output.bytes())))) return *error;
  }
  return kNoError;
}

}  // namespace maskforge::test
