// Reads the machine code of inner loops, whose faults cost speed and change no result.

#include <regex>

#include "cpu/programs.h"
#include "maskforge/patterns.h"
#include "problem/ops/training.h"
#include "runtime/cpu/device.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

std::string disassemble(const Problem& problem, const Target& target, const Config& config,
                        const std::string& routine) {
  const Plan plan = make_plan(problem, target, config, Binding::baked);
  const Bytes code = compiler_for(target).compile(*plan.kernels().at(0), target.arch).code;
  const Scratch scratch;
  const Outcome listing = run_command(
      {"/usr/bin/env", "objdump", "--disassemble=" + routine, scratch.write("o", text_of(code))});
  REQUIRE(contains(listing.out, "vfmadd"));
  return listing.out;
}

bool is_x86() { return cpu::host_target().arch.starts_with("x86-64"); }

}  // namespace

TEST_CASE("a tile's sums stay in registers", "[cpu]") {
  if (!is_x86()) return;
  const auto [family, pass] =
      GENERATE(table<std::string, Pass>({{"tile", Pass::forward},
                                         {"tile", Pass::input_gradient},
                                         {"planes", Pass::weight_gradient}}));
  const Target target = generic_target(GENERATE("x86-64-v3", "x86-64-v4"));
  Random random(1);
  for (const i64 side : {4, 10, 16, 32}) {
    const Mask mask = patterns::uniform({480, 480}, {side, side}, 0.2);
    const Problem problem{live_operation(pass, mask, {Arithmetic{DType::f32}}), 256};
    const Config config = random_config(family, problem, target, random);
    CAPTURE(side, target.arch, config.to_json());
    const std::string code =
        disassemble(problem, target, config, fmt::format("multiply{}", config.number("vectors")));
    CHECK_FALSE(std::regex_search(code, std::regex(R"([yz]mm\d+,[-\w]*\(%rsp\))")));
  }
}

TEST_CASE("dot multiplies weights from addresses without an index", "[cpu]") {
  if (!is_x86()) return;
  const Problem problem{std::make_shared<Linear>(patterns::uniform({480, 480}, {16, 16}, 0.2),
                                                 LinearParameters{Arithmetic{.dtype = DType::f32}}),
                        1};
  const Target target = generic_target("x86-64-v4");
  const Config config = all_candidates(problem, target).at(0).config;
  REQUIRE(config.family == "dot");
  CHECK_FALSE(std::regex_search(disassemble(problem, target, config, "multiply"),
                                std::regex(R"(vfmadd\w+ [-\w]*\(%\w+,)")));
}

}  // namespace maskforge::test
