#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <thread>

#include "maskforge/patterns.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/llvm.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/layers/internal.h"
#include "support/catch.h"
#include "support/problems.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

struct CpuLayer {
  Scratch scratch;
  std::string database = scratch / "kernels.db";
  std::shared_ptr<Device> device = open_device("cpu");
  Linear operation{
      patterns::uniform({500, 300}, {10, 10}, 0.3),
      {Arithmetic{.dtype = DType::f32}, Epilogue{.bias = true}, Resources{.threads = 3}}};
  std::string grid = scratch.write("grid.txt", "1 0\n0 1\n1 1\n");

  LinearLayer request(MissPolicy on_miss, const Target& target = cpu::host_target()) const {
    const LibraryOptions options{.database = database, .on_miss = on_miss};
    return Internal::library(std::make_shared<Engine>(cpu::open_device(target), options,
                                                      program_path("maskforge")))
        .linear(operation.mask(), options_of(operation, {1, 128}));
  }
};

template <class Task>
void run_tasks(i64 tasks, int threads, const Task& task) {
  const auto run = [](const void* context, i64 index, int thread) {
    (*static_cast<const Task*>(context))(index, thread);
  };
  cpu::run_job({run, &task, tasks, threads});
}

// Has two threads call `action` once each. It returns only if both are there.
template <class Action>
void on_two_threads(Action action) {
  std::atomic<int> arrived = 0;
  run_tasks(2, 2, [&](i64 /*task*/, int thread) {
    action(thread);
    for (++arrived; arrived < 2;) std::this_thread::yield();
  });
}

cpu_set_t allowed_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) fail("cannot read an affinity");
  return allowed;
}

void pin_to(int core) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(core, &one);
  if (::sched_setaffinity(0, sizeof one, &one) != 0) fail("cannot pin a thread");
}

// The states of the pool's threads, as the kernel gives them: R for running, S for asleep.
std::string pool_states() {
  std::string states;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string id;
    std::string name;
    std::string state;
    std::ifstream(task.path() / "stat") >> id >> name >> state;
    if (name == "(maskforge)") states += state;
  }
  return states;
}

// Makes the next few mappings of one page lie 3 GiB apart, as they may in a large process.
bool scatter_free_pages() {
  constexpr i64 kGap = i64{3} << 30;
  constexpr int kHoles = 4;
  const i64 page = ::sysconf(_SC_PAGESIZE);
  const auto reserve = [](i64 bytes) {
    return static_cast<char*>(
        ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  };
  char* const range = reserve(kHoles * kGap + page);
  if (range == MAP_FAILED) return false;
  // Linux takes the highest gap that fits, so those above the range are filled.
  for (i64 bytes = i64{1} << 30; bytes >= page; bytes /= 2) {
    for (int filled = 0; filled < 256; ++filled) {
      char* const taken = reserve(bytes);
      if (taken > range) continue;
      ::munmap(taken, bytes);
      break;
    }
  }
  for (int hole = 0; hole < kHoles; ++hole) ::munmap(range + hole * kGap, page);
  return true;
}

}  // namespace

TEST_CASE("jobs of many callers each run every task once, on threads of their own", "[cpu]") {
  std::atomic<int> faults = 0;
  const auto call = [&](int seed) {
    Random random(seed);
    for (int job = 0; job < 2000; ++job) {
      std::vector<std::atomic<int>> runs(random.below(12));
      std::vector<std::atomic<int>> busy(1 + random.below(5));
      run_tasks(std::ssize(runs), static_cast<int>(busy.size()), [&](i64 task, int thread) {
        faults += ++busy.at(thread) != 1;
        if (job % 16 == 0) std::this_thread::yield();
        ++runs.at(task);
        --busy.at(thread);
      });
      for (const std::atomic<int>& count : runs) faults += count != 1;
    }
  };
  std::vector<std::thread> callers;
  for (int seed = 0; seed < 3; ++seed) callers.emplace_back(call, seed);
  for (std::thread& caller : callers) caller.join();
  CHECK(faults == 0);
}

TEST_CASE("idle threads go to sleep, and wake for the next job", "[cpu]") {
  for (int round = 0; round < 2; ++round) {
    on_two_threads([](int /*thread*/) {});
    for (int i = 0; i < 1000 && contains(pool_states(), "R"); ++i) ::usleep(1000);
    CHECK_CONTAINS(pool_states(), "S");
    CHECK_FALSE(contains(pool_states(), "R"));
  }
}

TEST_CASE("a sleeping thread is not woken on its caller's core", "[cpu]") {
  on_two_threads([](int /*thread*/) {});
  for (int i = 0; i < 1000 && contains(pool_states(), "R"); ++i) ::usleep(1000);
  std::array<int, 2> cores{};
  on_two_threads([&](int thread) {
    const cpu_set_t allowed = allowed_cores();
    cores.at(thread) = CPU_COUNT(&allowed);
  });
  CHECK(cores[1] == std::max(1, cores[0] - 1));
}

TEST_CASE("a thread that is awake leaves a core that its caller has moved to", "[cpu]") {
  const cpu_set_t cores = allowed_cores();
  if (CPU_COUNT(&cores) < 2) return;
  const auto leaves = [] {
    int core = 0;
    on_two_threads([&](int thread) {
      if (thread == 1) pin_to(core = ::sched_getcpu());
    });
    pin_to(core);
    on_two_threads([](int /*thread*/) {});
    std::array<cpu_set_t, 2> allowed{};
    on_two_threads([&](int thread) { allowed.at(thread) = allowed_cores(); });
    return !CPU_ISSET(core, &allowed[1]);
  };
  for (int round = 0; round < 20; ++round) CHECK(std::async(std::launch::async, leaves).get());
}

TEST_CASE("every thread rounds as its caller does", "[cpu]") {
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::array<float, 2> sums{};
    const volatile float tiny = 1e-30F;
    std::fesetround(mode);
    on_two_threads([&](int thread) { sums.at(thread) = 1 + tiny; });
    CHECK((sums[0] > 1) == (mode == FE_UPWARD));
    CHECK(sums[0] == sums[1]);
  }
}

TEST_CASE_METHOD(CpuLayer, "a forked child runs its parent's layers, on threads of its own",
                 "[cpu]") {
  const LinearLayer layer = request(MissPolicy::heuristic);
  const PlacedProduct busy(*device, operation, 128);
  const Weights weights = busy.pack(layer);
  const Workspace workspace = layer.make_workspace();
  const std::jthread meanwhile([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) layer.run(busy.operands(weights), workspace);
  });
  for (int i = 0; i < 5; ++i) {
    CHECK(succeeded(start_child([&] {
      ::alarm(60);
      on_two_threads([](int /*thread*/) {});
      return product_error(*device, operation, layer, 128) == kNoError;
    })));
  }
}

TEST_CASE_METHOD(CpuLayer, "launches from many threads at once give equal bits", "[cpu]") {
  const LinearLayer layer = request(MissPolicy::heuristic);
  std::array<Bytes, 4> outputs;
  std::vector<std::thread> threads;
  for (Bytes& output : outputs) {
    threads.emplace_back([&] {
      const PlacedProduct product(*device, operation, 100);
      const Weights weights = product.pack(layer);
      const Workspace workspace = layer.make_workspace();
      for (int i = 0; i < 50; ++i) layer.run(product.operands(weights), workspace);
      if (product.error() == kNoError) output = product.output();
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK_FALSE(outputs[0].empty());
  for (const Bytes& output : outputs) CHECK((output == outputs[0]));
}

TEST_CASE("no candidate uses more threads than the request allows", "[cpu]") {
  const int threads = GENERATE(0, 1, 3);
  const auto operation = std::make_shared<Linear>(patterns::uniform({64, 64}, {4, 4}, 0.5),
                                                  LinearParameters{Resources{.threads = threads}});
  int most = 0;
  for (const Candidate& each : all_candidates({operation, 8}, {"x86-64-v3", "", 24, 1 << 20})) {
    most = std::max(most, each.config.number("threads"));
  }
  CHECK(most == (threads == 0 ? 24 : threads));
}

TEST_CASE_METHOD(CpuLayer, "a pinned thread finds what it had tuned", "[cpu]") {
  auto pinned = std::async(std::launch::async, [&] {
    pin_to(::sched_getcpu());
    return request(MissPolicy::tune).kernels()[0].origin;
  });
  CHECK(pinned.get() == Origin::tuned);
}

TEST_CASE_METHOD(CpuLayer, "a winner runs any batch, and only on its own kind of CPU", "[cpu]") {
  request(MissPolicy::tune);
  const LinearLayer layer = request(MissPolicy::fail);
  for (const i64 batch : {0, 1, 2, 13, 128, 129, 700}) {
    CAPTURE(batch);
    CHECK(product_error(*device, operation, layer, batch, {.offset = 1}) == kNoError);
  }
  Target other = cpu::host_target();
  other.device = "Another CPU";
  CHECK_CONTAINS(error_of<MissError>([&] { request(MissPolicy::fail, other); }), "not Another CPU");
  CHECK(request(MissPolicy::heuristic, other).kernels()[0].origin == Origin::borrowed);
  if (other.arch.starts_with("x86-64-v")) {
    other = cpu::host_target();
    other.arch = "x86-64";
    CHECK_CONTAINS(error_of<MissError>([&] { request(MissPolicy::fail, other); }), "not x86-64");
    const LinearLayer plain = request(MissPolicy::heuristic, other);
    CHECK(plain.kernels()[0].origin == Origin::heuristic);
    CHECK(product_error(*device, operation, plain, 33) == kNoError);
  }
}

TEST_CASE_METHOD(CpuLayer, "a borrowed config does not bring its thread count", "[cpu]") {
  const auto layer = [&](MissPolicy on_miss, int threads) {
    return Library({.database = database, .device = "cpu", .on_miss = on_miss})
        .linear(operation.mask(), {.dtype = DType::f32, .batches = {128}, .threads = threads});
  };
  const LinearLayer alone = layer(MissPolicy::tune, 1);
  const LinearLayer shared = layer(MissPolicy::heuristic, 2);
  CHECK(shared.kernels()[0].origin == Origin::borrowed);
  CHECK(shared.workspace_bytes() == 2 * alone.workspace_bytes());
}

TEST_CASE("the LLVM module reports what it cannot compile or link", "[cpu]") {
  const std::string arch = cpu::host_target().arch;
  CHECK_CONTAINS(error_of<Error>([&] { cpu::llvm().compile({.source = "define nonsense"}, arch); }),
                 "cannot compile for " + arch);
  const Bytes object = cpu::llvm().compile({.source = "define void @f() { ret void }"}, arch).code;
  CHECK(cpu::link_function(object, "f") != nullptr);
  CHECK_CONTAINS(error_of<Error>([&] { cpu::link_function(object, "g"); }), "cannot load");
  CHECK_CONTAINS(error_of<Error>([&] { cpu::link_function(Bytes(64), "f"); }), "cannot load");
}

TEST_CASE("a kernel reaches its constants, however scattered the free addresses are", "[cpu]") {
  const std::string source = R"(
      @table = private constant [2 x i64] [i64 7, i64 42]
      define i64 @f(i64 %index) nounwind {
        %place = getelementptr i64, ptr @table, i64 %index
        %entry = load i64, ptr %place
        ret i64 %entry
      })";
  const Bytes object = cpu::llvm().compile({.source = source}, cpu::host_target().arch).code;
  CHECK(succeeded(start_child([&] {
    if (!scatter_free_pages()) return false;
    const std::shared_ptr<void> function = cpu::link_function(object, "f");
    return reinterpret_cast<i64 (*)(i64)>(function.get())(1) == 42;
  })));
}

TEST_CASE_METHOD(CpuLayer, "on the CPU, a bare pattern is f32 and emit prints IR", "[cpu]") {
  const Outcome tuned =
      run_maskforge({"tune", grid, "--grid", "--block", "8", "--batch", "1", "--db", database,
                     "--device", "cpu", "--effort", "quick", "--json"});
  CHECK(nlohmann::json::parse(tuned.out)["results"][0]["parameters"]["dtype"] == "f32");
  const Outcome emitted =
      run_maskforge({"emit", grid, "--grid", "--block", "8", "--batch", "64", "--arch",
                     device->target().arch, "--object", scratch / "k.o"});
  CHECK_CONTAINS(emitted.out, "@columns = private constant");
  CHECK(read_text(scratch / "k.o").starts_with("\177ELF"));
}

TEST_CASE_METHOD(CpuLayer, "a command that was found on the PATH finds the module", "[cpu]") {
  const std::string folder = std::filesystem::path(program_path("maskforge")).parent_path();
  const Outcome outcome = run_command(
      {"/usr/bin/env", "PATH=" + folder, "maskforge", "doctor", "--json", "--db", database});
  CHECK(nlohmann::json::parse(outcome.out)["checks"]["llvm"]["ok"] == true);
}

TEST_CASE_METHOD(CpuLayer, "a missing LLVM module is one clear error", "[cpu]") {
  const Variable missing("MASKFORGE_LLVM", "/no/such/module.so");
  const Outcome outcome = run_maskforge(
      {"tune", grid, "--block", "1", "--batch", "1", "--db", database, "--device", "cpu"});
  CHECK(outcome.status == 1);
  CHECK_CONTAINS(outcome.err, "cannot load the CPU back end's LLVM module (/no/such/module.so");
  CHECK(std::ranges::count(outcome.err, '\n') == 1);
}

}  // namespace maskforge::test
