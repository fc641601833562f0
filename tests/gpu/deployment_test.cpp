// The real command on a real GPU, on which no compiler can be loaded.

#include "runtime/device.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

namespace fs = std::filesystem;

constexpr int kGrid = 16;
constexpr int kBlock = 64;
constexpr int kSide = kGrid * kBlock;

bool is_stored(int row, int col) { return (7 * row + 3 * col + row * col) % 4 == 0; }

std::string grid_text() {
  std::string text;
  for (int i = 0; i < kGrid * kGrid; ++i)
    text +=
        fmt::format("{:d}{}", is_stored(i / kGrid, i % kGrid), (i + 1) % kGrid == 0 ? '\n' : ' ');
  return text;
}

// Every sum of these is exact in f16.
float x_at(int token, int col) { return static_cast<float>((token + col / kBlock) % 3 - 1); }

struct Deployment : Site {
  // Not dense, since cuBLASLt may load what it likes.
  Words model{scratch.write("fc1.txt", grid_text()),
              "--grid",
              "--block",
              "64",
              "--dtype",
              "f16",
              "--compact"};
  Words batches{"--batch", "1,2048"};

  // Returns its output, and whether the loader was asked for a compiler, even in vain.
  static std::pair<std::string, bool> watch(const Words& words) {
    const Variable trace("LD_DEBUG", "files");
    const Outcome outcome = run_maskforge(words);
    const std::string last_words =
        outcome.err.substr(std::min(outcome.err.size(), outcome.err.find("maskforge: ")), 500);
    CAPTURE(words, outcome.out, last_words);
    REQUIRE(outcome.status == 0);
    return {outcome.out, contains(outcome.err, "libnvrtc") || contains(outcome.err, "libLLVM") ||
                             contains(outcome.err, "libmaskforge_llvm")};
  }

  void ship() {
    const std::string shipped = scratch / "image/model.db";
    fs::create_directory(scratch / "image");
    watch(db(Words{"export", "-o", shipped} + model + batches));
    fs::permissions(shipped, static_cast<fs::perms>(0444));
    database = shipped;
  }

  void check_without_compilers(const std::string& origin) const {
    const Variable no_nvrtc("MASKFORGE_NVRTC", "/no/such/libnvrtc.so");
    const Variable no_llvm("MASKFORGE_LLVM", "/no/such/libmaskforge_llvm.so");
    for (const int batch : {1, 2048}) {
      std::vector<float> x(batch * kSide);
      std::vector<double> expected(x.size());
      for (int i = 0; i < batch * kSide; ++i) {
        x[i] = x_at(i / kSide, i % kSide);
        for (int col = 0; col < kGrid; ++col)
          expected[i] +=
              is_stored(i % kSide / kBlock, col) ? kBlock * x_at(i / kSide, col * kBlock) : 0;
      }
      const auto ran =
          watch(Words{"run", "--input", scratch.write_npy("x.npy", {batch, kSide}, x), "-o",
                      scratch / "y.npy", "--on-miss", "fail", "--json", "--db", database} +
                model);
      CHECK_FALSE(ran.second);
      CHECK_CONTAINS(ran.first, fmt::format(R"("origin": "{}")", origin));
      CHECK((read_npy(scratch / "y.npy") == expected));
    }
    CHECK_CONTAINS(watch(db({"verify", "--run"})).first, " 0 faults");
  }
};

}  // namespace

TEST_CASE_METHOD(Deployment, "an exported database runs with no compiler", "[gpu][deployment]") {
  // The trace does show a compiler that is loaded.
  CHECK(watch(Words{"tune", "--devices", "all", "--effort", "quick", "--db", database} + model +
              batches)
            .second);
  ship();
  const std::string before = read_text(database);
  check_without_compilers("tuned");
  CHECK((read_text(database) == before));
}

TEST_CASE_METHOD(Deployment, "unmeasured winners run with no compiler, on any number of SMs",
                 "[gpu][deployment]") {
  const Words processors =
      GENERATE(Words{}, Words{"--processors", "16"}, Words{"--processors", "300"});
  CAPTURE(processors);
  {
    const Words absent{"--arch", open_device("cuda")->target().arch, "--no-measure"};
    const Variable no_gpu("CUDA_VISIBLE_DEVICES", "");
    watch(Words{"tune", "--db", database} + model + batches + absent + processors);
  }
  ship();
  check_without_compilers("unmeasured");
}

}  // namespace maskforge::test
