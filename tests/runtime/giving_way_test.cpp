// Kernels that this compiler cannot compile, or this driver cannot load.

#include "generator/family.h"
#include "support/catch.h"
#include "support/fixture.h"

namespace maskforge::test {
namespace {

struct Failing : Fixture {
  LinearLayer compact(MissPolicy on_miss = MissPolicy::heuristic) const {
    LinearOptions wanted = options_of(*operation, {256});
    wanted.compact = true;
    return library(on_miss).linear(operation->mask(), wanted);
  }

  // Makes all of a family's kernels fail.
  static Variable fault(std::string_view kind, const std::string& family) {
    return {"MASKFORGE_TEST_FAULT", fmt::format("{}:templates/linear/{}.cuh", kind, family)};
  }

  void check_right(const LinearLayer& layer) const {
    CHECK(error(layer, 256) == kNoError);
    CHECK(error(layer, 5, {.offset = 1, .padding = 3}) == kNoError);
  }
};

}  // namespace

TEST_CASE_METHOD(Failing, "a guess that fails gives way to another family", "[runtime]") {
  const std::string first = compact().kernels()[0].family;
  std::filesystem::remove(database);
  const Variable faulty = fault(GENERATE("reject", "unloadable"), first);
  const LinearLayer layer = compact();
  CHECK(layer.kernels()[0].family != first);
  CHECK(layer.kernels()[0].origin == Origin::heuristic);
  check_right(layer);
}

TEST_CASE_METHOD(Failing, "a kernel for misaligned calls that fails gives way too", "[runtime]") {
  const std::vector<Candidate> candidates = all_candidates({operation, 256}, device->target());
  const Variable faulty = fault("reject", fallback_config(candidates, Layout::bsr).family);
  check_right(compact());
}

TEST_CASE_METHOD(Failing, "a winner that the driver cannot load is compiled anew", "[runtime]") {
  const LinearLayer guessed = compact();
  {
    const Variable newer("MASKFORGE_TEST_COMPILER", "13");
    tune({256});
  }
  const std::string winner = compact().kernels()[0].family;
  device->unloadable_compiler = "simulated 13";
  const LinearLayer layer = compact(GENERATE(MissPolicy::heuristic, MissPolicy::tune));
  CHECK(layer.kernels()[0].origin == Origin::recompiled);
  CHECK(layer.kernels()[0].family == winner);
  check_right(layer);
  CHECK_CONTAINS(error_of<MissError>([&] { compact(MissPolicy::fail); }), "cannot load");
  CHECK(guessed.refresh().kernels()[0].origin == Origin::heuristic);
  device->simulated_compiler.present = false;
  CHECK_CONTAINS(error_of<Error>([&] { compact(); }), "cannot load");
}

TEST_CASE_METHOD(Failing, "a winner that fails also when compiled anew gives way", "[runtime]") {
  tune({256});
  const std::string winner = compact().kernels()[0].family;
  const Variable faulty = fault("unloadable", winner);
  const LinearLayer layer = compact();
  CHECK(layer.kernels()[0].family != winner);
  CHECK_FALSE(layer.kernels()[0].time_us);
  CHECK_CONTAINS(layer.kernels()[0].miss, "cannot load");
  check_right(layer);
}

TEST_CASE_METHOD(Failing, "a live layer's kernels give way too", "[runtime]") {
  const auto family = [&] {
    return library()
        .live_linear(operation->mask(), {.batches = {256}})
        .kernels(Pass::forward)[0]
        .family;
  };
  const std::string first = family();
  const Variable faulty = fault("unloadable", first);
  CHECK(family() != first);
}

TEST_CASE_METHOD(Failing, "where nothing loads, a request soon names the cause", "[runtime]") {
  device->unloadable_compiler = "simulated 1";
  CHECK_CONTAINS(error_of<Error>([&] { request({256}); }), "cannot load");
  CHECK(compiles() < 40);
  CHECK(Store::open_to_read(database)->counts().binaries == 0);
}

TEST_CASE_METHOD(Failing, "an unmeasured guess that fails to compile gives way", "[runtime]") {
  const std::string first = compact().kernels()[0].family;
  const Variable faulty = fault("reject", first);
  guess(generic_target("sm_90a"), device->compiler(), *Store::open_to_write(database),
        {{TuneJob{"layer", {operation, 256}}}}, {});
  const LinearLayer layer = compact(MissPolicy::fail);
  CHECK(layer.kernels()[0].origin == Origin::unmeasured);
  CHECK(layer.kernels()[0].family != first);
  check_right(layer);
}

}  // namespace maskforge::test
