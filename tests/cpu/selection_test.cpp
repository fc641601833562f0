#include "support/selection.h"

#include <cmath>

#include "cpu/programs.h"
#include "maskforge/library.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {

TEST_CASE("a selection gives the reference's lists between unmapped pages", "[cpu][selection]") {
  const int seed = GENERATE(range(0, seeds(24)));
  Random random(seed);
  const SelectionCase own = random_selection(random, seed % 3 == 0);
  const Target target = random_target(random);
  const Candidates all = all_candidates(own.problem, target);
  const Config& config = all.at(random.below(std::ssize(all))).config;
  CAPTURE(own.description, target.arch, config.to_json());
  const Program program = program_for(own.problem, target, config, Binding::baked);
  CHECK(fenced_error(*open_device("cpu")->load(program), program.plan, own.test, seed % 2 == 0) ==
        kNoError);
}

// Keys are alike within a block, and their values are the block's number.
TEST_CASE("attention takes the lists of a selector", "[cpu][selection]") {
  using Floats = std::vector<float>;
  using Integers = std::vector<i32>;
  const Scratch scratch;
  const Library library({.database = scratch / "kernels.db", .device = "cpu"});
  SelectionOptions options{
      .dtype = DType::f32, .head_size = 1, .shape = {32, 64}, .block = {16, 16}};
  const BlockSelector selector = library.block_selector(options).refresh();
  CHECK(selector.kernels().size() == 1);

  Floats q{1}, k(64), v(64), o(1);
  for (int key = 0; key < 64; ++key) {
    const int block = key / 16;
    k[key] = std::array{0.0F, -9.0F, 0.0F, 0.0F}.at(block);
    v[key] = static_cast<float>(block);
  }
  Integers counts(2, 9), indices(4, 9);
  SelectionOperands operands{.q = {q.data()},
                             .k = {k.data()},
                             .batch = {.queries = 1, .keys = 64},
                             .rule = {.count = 2},
                             .counts = counts.data(),
                             .indices = indices.data(),
                             .pitch = selector.pitch({.count = 2})};
  const Workspace workspace = selector.make_workspace(operands.batch);
  const BlockLists lists = selector.select(operands, workspace);
  CHECK(counts == Integers{2, 0});
  CHECK(indices == Integers{0, 2, -1, -1});

  const AttentionLayer layer =
      library.attention({patterns::uniform(options.shape, options.block, 0.5)},
                        {.dtype = DType::f32, .head_size = 1, .source = MaskSource::device});
  layer.forward({.q = {q.data()},
                 .k = {k.data()},
                 .v = {v.data()},
                 .o = {o.data()},
                 .batch = operands.batch,
                 .lists = lists},
                layer.make_workspace(operands.batch));
  CHECK(o[0] == 1);

  k[20] = NAN;
  selector.select(operands, workspace);
  CHECK(indices == Integers{0, 1, -1, -1});

  const auto select_with = [&](const auto& change) {
    SelectionOperands own = operands;
    change(own);
    selector.select(own, workspace);
  };
  CHECK_REFUSED(select_with([](auto& own) { own.rule.count = 3; }),
                "pitch is 2, but must be from 3");
  CHECK_REFUSED(select_with([](auto& own) { own.rule.count = 0; }), "by count or share");
  CHECK_REFUSED(select_with([](auto& own) { own.rule.share = NAN; }), "from 0 to 1");
  CHECK_REFUSED(select_with([](auto& own) { own.rule.local = -1; }), "local is -1");
  CHECK_REFUSED(select_with([](auto& own) { own.indices = nullptr; }), "indices is null");
  CHECK_REFUSED(select_with([](auto& own) { own.batch.keys = 65; }), "takes up to 32 and 64");
  CHECK_REFUSED(select_with([](auto& own) { own.batch.packed = true; }), "cannot be packed");
  const i32 too_long = 65;
  CHECK_REFUSED(select_with([&](auto& own) { own.batch.key_lengths = &too_long; }), "65");
  options.block = {16, 24};
  CHECK_REFUSED(library.block_selector(options), "multiples of 16");
}

}  // namespace maskforge::test
