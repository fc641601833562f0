#include "runtime/cpu/cores.h"

#include "maskforge/library.h"
#include "maskforge/patterns.h"
#include "runtime/cpu/device.h"
#include "runtime/layers/internal.h"
#include "support/catch.h"
#include "support/problems.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

// The files of a machine's /proc and /sys.
std::optional<int> quota_with(const std::map<std::string, std::string>& files) {
  const Scratch root;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    root.write(name, text);
  }
  return cpu::cores_in_quota(root / "");
}

}  // namespace

TEST_CASE("the least quota of a cgroup and its ancestors counts", "[cpu]") {
  const auto with = [](const std::string& slice, const std::string& service) {
    return quota_with({{"proc/self/mountinfo",
                        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                        "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"},
                       {"proc/self/cgroup", "0::/work.slice/a:b.service\n"},
                       {"sys/fs/cgroup/other.slice/cpu.max", "100000 100000\n"},
                       {"sys/fs/cgroup/work.slice/cpu.max", slice + " 100000\n"},
                       {"sys/fs/cgroup/work.slice/a:b.service/cpu.max", service + " 100000\n"}});
  };
  CHECK(with("max", "max") == std::nullopt);
  CHECK(with("max", "250000") == 3);
  CHECK(with("200000", "max") == 2);
  CHECK(with("400000", "800000") == 4);
  CHECK(quota_with({}) == std::nullopt);
}

TEST_CASE("a quota of version 1 is found under a container's mount", "[cpu]") {
  const auto with = [](const std::string& cgroup) {
    return quota_with(
        {{"proc/self/mountinfo",
          "36 27 0:32 /docker/1f /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
          "37 27 0:33 /docker/1f /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"},
         {"proc/self/cgroup", "3:cpuset:/docker/1f/job\n2:cpu,cpuacct:" + cgroup + "\n0::/\n"},
         {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "600000\n"},
         {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
         {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n"},
         {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "50000\n"}});
  };
  CHECK(with("/docker/1f") == 6);
  CHECK(with("/docker/1f/job") == 2);
  CHECK(with("/elsewhere") == 6);
}

TEST_CASE("OMP_NUM_THREADS lowers the default count of threads", "[cpu]") {
  const auto under = [](const std::string& value) {
    const Variable threads("OMP_NUM_THREADS", value);
    return cpu::host_target().processors;
  };
  CHECK(under("1") == 1);
  CHECK(under(" 1,4") == 1);
  for (const char* ignored : {"", "0", "-2", "many", "99999999999999999999"})
    CHECK(under(ignored) == cpu::usable_cores());
}

TEST_CASE("winners serve their machine under another count of threads", "[cpu]") {
  const Scratch scratch;
  const Linear operation(patterns::uniform({320, 320}, {16, 16}, 0.3),
                         {Arithmetic{.dtype = DType::f32}});
  const auto request = [&](MissPolicy on_miss, const Target& target, std::vector<i64> batches) {
    const LibraryOptions options{.database = scratch / "kernels.db", .on_miss = on_miss};
    return Internal::library(std::make_shared<Engine>(cpu::open_device(target), options,
                                                      program_path("maskforge")))
        .linear(operation.mask(), options_of(operation, std::move(batches)));
  };
  const Variable threads("OMP_NUM_THREADS", "1");
  Target target = cpu::host_target();
  const std::string family = request(MissPolicy::tune, target, {4}).kernels().at(0).family;
  target.processors = 3;
  for (const MissPolicy on_miss : {MissPolicy::fail, MissPolicy::heuristic}) {
    const LinearLayer layer = request(on_miss, target, {});
    REQUIRE(layer.kernels().size() == 1);
    CHECK(layer.kernels()[0].batch == 4);
    CHECK(layer.kernels()[0].family == family);
    CHECK(layer.kernels()[0].origin == Origin::borrowed);
    CHECK_CONTAINS(layer.kernels()[0].miss, "core count 1, not 3");
    CHECK(product_error(*cpu::open_device(target), operation, layer, 4) == kNoError);
  }
  CHECK_CONTAINS(error_of<MissError>([&] { request(MissPolicy::fail, target, {64}); }), "batch 64");
}

}  // namespace maskforge::test
