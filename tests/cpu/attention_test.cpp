#include "support/attention.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/programs.h"
#include "maskforge/library.h"
#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using A = Attention;

const AttentionLimits kLimits{{16, 16, 32, 48, 80, 128},
                              {DType::f16, DType::bf16, DType::f32, DType::f64},
                              {1, 5, 16, 24, 64, 70},
                              200};

AttentionOptions options_of(const Attention& operation) {
  const AttentionParameters& own = operation.options();
  return {.dtype = own.dtype,
          .heads = own.heads,
          .key_heads = own.key_heads,
          .head_size = own.head_size,
          .causal = own.causal,
          .window = own.window,
          .sinks = own.sinks,
          .align_last = !own.align_first,
          .source = own.source,
          .passes = {operation.pass()},
          .queries = own.queries,
          .page_size = own.page_size,
          .starts = own.starts,
          .mod = own.mod,
          .full_lists = own.full_lists,
          .value_size = own.value_size};
}

void launch(const AttentionLayer& layer, AttentionPass pass, const Call& call) {
  const auto& number = call.scalars;
  const auto integers = [&](int slot) { return static_cast<const i32*>(call.buffers[slot]); };
  const auto input = [&](A::Buffer slot) {
    const i64* const strides = &number[A::stride_slot(slot, A::kSequence)];
    return AttentionTensor<const void*>{call.buffers[slot], {{strides[0], strides[1], strides[2]}}};
  };
  const auto output = [&](A::Buffer slot) {
    return AttentionTensor<void*>{const_cast<void*>(call.buffers[slot]), input(slot).strides};
  };
  const AttentionOperands operands{
      input(A::kQ),
      input(A::kK),
      input(A::kV),
      output(A::kO),
      const_cast<void*>(call.buffers[A::kLse]),
      {number[A::kSequences], number[A::kQueries], number[A::kKeys], integers(A::kQueryLengths),
       integers(A::kKeyLengths), number[A::kPacked] != 0, number[A::kQueryTokens],
       number[A::kKeyTokens], integers(A::kQueryStarts), integers(A::kKeyStarts)},
      std::bit_cast<double>(number[A::kScale]),
      {integers(A::kCounts), integers(A::kIndices), number[A::kListPitch],
       number[A::kListSequences] > 1}};
  const Workspace workspace = layer.make_workspace(operands.batch);
  if (pass == AttentionPass::forward) return layer.forward(operands, workspace);
  if (pass == AttentionPass::decode) {
    return layer.decode(operands,
                        {integers(A::kPageTable), number[A::kPageTablePitch], number[A::kPages]},
                        workspace);
  }
  layer.backward(operands,
                 {input(A::kDo),
                  call.buffers[A::kDlse],
                  output(A::kDq),
                  output(A::kDk),
                  output(A::kDv),
                  {integers(A::kTransposedStarts), integers(A::kTransposedIndices),
                   number[A::kTransposedEntries]}},
                 workspace);
}

}  // namespace

TEST_CASE("CPU attention is right for any config, call and vector width", "[cpu]") {
  const auto pass =
      GENERATE(AttentionPass::forward, AttentionPass::backward, AttentionPass::decode);
  const std::shared_ptr<Device> device = open_device("cpu");
  for (int seed = 0; seed < 30; ++seed) {
    Random random(seed);
    const Problem problem{random_attention(pass, kLimits, random), 1 + seed % 2};
    const auto& operation = static_cast<const Attention&>(*problem.operation);
    const Target target = random_target(random);
    const Config config = random_config("lanes", problem, target, random);
    CAPTURE(seed, describe(operation), target.arch, config.to_json());
    const Program program =
        program_for(problem, target, config, pick(random, {Binding::baked, Binding::live}));
    const auto executable = device->load(program);
    for (int call = 0; call < 3; ++call)
      CHECK(attention_error(*device, operation, program.plan, *executable, random) == kNoError);
    CHECK(fenced_error(*executable, program.plan, operation.test_case(problem.batch),
                       seed % 2 == 0) == kNoError);
  }
}

TEST_CASE("CPU attention is right under any mod", "[cpu][mods]") {
  const auto pass =
      GENERATE(AttentionPass::forward, AttentionPass::backward, AttentionPass::decode);
  const std::shared_ptr<Device> device = open_device("cpu");
  Random random(static_cast<int>(pass));
  for (const std::string_view mod : sample_mods()) {
    const auto operation = with_mod(*random_attention(pass, kLimits, random), mod, random);
    const Problem problem{operation, 2};
    const Target target = random_target(random);
    const Config config = random_config("lanes", problem, target, random);
    CAPTURE(describe(*operation), target.arch, config.to_json());
    const Program program = program_for(problem, target, config, Binding::baked);
    const auto executable = device->load(program);
    for (int call = 0; call < 2; ++call)
      CHECK(attention_error(*device, *operation, program.plan, *executable, random) == kNoError);
    CHECK(fenced_error(*executable, program.plan, operation->test_case(2), true) == kNoError);
  }
}

TEST_CASE("the tuner's test case notices another mod", "[cpu][mods]") {
  const auto pass = GENERATE(AttentionPass::forward, AttentionPass::backward);
  const auto with = [&](const char* mod) {
    return attention_operation(pass, {patterns::uniform({64, 64}, {16, 16}, 1)},
                               {.dtype = DType::f32, .head_size = 16, .mod = mod});
  };
  const Program program = best_program("lanes", {with("mask = ge(q, k)"), 1}, cramped("x86-64"));
  const auto executable = open_device("cpu")->load(program);
  CHECK(fenced_error(*executable, program.plan, with("mask = gt(q, k)")->test_case(1), true) !=
        kNoError);
}

TEST_CASE("a layer passes its mod the operands", "[cpu][mods]") {
  const Scratch scratch;
  const Library library({.database = scratch / "kernels.db", .device = "cpu"});
  const AttentionLayer layer = library.attention(
      {patterns::uniform({16, 16}, {16, 16}, 1)},
      {.dtype = DType::f32, .head_size = 1, .mod = "mask = eq(k, add(t0_i32(q), n0_i32))"});
  const std::array<float, 4> values{10, 11, 12, 13};
  const std::array<i32, 4> keys{2, 7, 0, 7};
  std::array<float, 2> o{};
  AttentionOperands operands{.q = {values.data()},
                             .k = {values.data()},
                             .v = {values.data()},
                             .o = {o.data()},
                             .batch = {.queries = 2, .keys = 4},
                             .mod_tensors = {{keys.data(), {2}, {2}}}};
  const Workspace workspace = layer.make_workspace(operands.batch);
  CHECK_THROWS_AS(layer.forward(operands, workspace), InputError);
  operands.mod_numbers = {1};
  layer.forward(operands, workspace);
  CHECK(o == std::array<float, 2>{13, 11});
}

TEST_CASE("the check of attention notices a window that is one key too wide", "[cpu]") {
  const auto pass =
      GENERATE(AttentionPass::forward, AttentionPass::backward, AttentionPass::decode);
  const auto with_window = [&](i64 window) {
    return attention_operation(
        pass, {patterns::uniform({200, 200}, {16, 16}, 1)},
        {.heads = 4, .head_size = 64, .window = window, .queries = 4, .page_size = 16});
  };
  const Program program = best_program("lanes", {with_window(31), 1}, cramped("x86-64"));
  const std::shared_ptr<Device> device = open_device("cpu");
  Random random(1);
  const auto executable = device->load(program);
  const Memory workspace = device->allocate(program.plan.workspace_bytes);
  for (int checked = 0; checked < 5;) {
    bool reaches_edge = false;
    const auto run = [&](Call call) {
      reaches_edge = call.buffers[A::kQueryLengths] == nullptr &&
                     call.buffers[A::kKeyLengths] == nullptr && call.scalars[A::kKeys] > 40;
      call.workspace = workspace.get();
      executable->launch(call, nullptr);
    };
    const std::string error = attention_error(*device, *with_window(30), run, random);
    if (!reaches_edge) continue;
    CAPTURE(pass);
    CHECK(error != kNoError);
    ++checked;
  }
}

// It would fault at an unmapped page.
TEST_CASE("no integer in a buffer leads CPU attention outside its operands", "[cpu]") {
  const auto pass =
      GENERATE(AttentionPass::forward, AttentionPass::backward, AttentionPass::decode);
  const bool decodes = pass == AttentionPass::decode;
  const auto operation =
      std::make_shared<Attention>(pass, std::vector{patterns::uniform({70, 90}, {16, 32}, 0.7)},
                                  AttentionParameters{.dtype = DType::f32,
                                                      .heads = 2,
                                                      .head_size = 8,
                                                      .source = MaskSource::device,
                                                      .queries = decodes ? 3 : 0,
                                                      .page_size = decodes ? 16 : 0});
  const Program program = best_program("lanes", {operation, 2}, cramped("x86-64"));
  const auto executable = open_device("cpu")->load(program);
  Random random(1);
  int spoilt = 0;
  for (int i = 0; i < 40; ++i) {
    TestCase test = operation->test_case(2);
    std::erase_if(test.inputs,
                  [](const TestInput& input) { return input.buffer == A::kKeyLengths; });
    for (const int buffer : {A::kQueryLengths, A::kKeyLengths})
      test.inputs.push_back({buffer, Bytes(12), 12});
    for (TestInput& input : test.inputs) {
      for (i64 at = 0; input.buffer >= A::kQueryLengths && at < input.bytes; at += 4) {
        const i32 value = pick(random, {INT32_MIN, -1, 0, 1, 2, 5, 60, 100, 200, INT32_MAX});
        std::memcpy(&input.pattern[at], &value, sizeof value);
      }
    }
    if (!decodes && i % 2 == 0) {
      // The same memory, as {heads, tokens, head size}.
      test.call.scalars[A::kPacked] = 1;
      for (const A::Buffer tensor : {A::kQ, A::kO, A::kDo, A::kDq})
        test.call.scalars[A::stride_slot(tensor, A::kHead)] *= 2;
    }
    if (!fenced_error(*executable, program.plan, test, i % 4 < 2).empty()) ++spoilt;
  }
  CHECK(spoilt > 30);
}

TEST_CASE("an attention layer takes any call, and a live one other masks", "[cpu]") {
  const auto pass =
      GENERATE(AttentionPass::forward, AttentionPass::backward, AttentionPass::decode);
  const Scratch scratch;
  const Library library({.database = scratch / "kernels.db", .device = "cpu"});
  const std::shared_ptr<Device> device = open_device("cpu");
  for (int seed = 100; seed < 108; ++seed) {
    Random random(seed);
    auto operation = random_attention(pass, kLimits, random);
    CAPTURE(seed, describe(*operation));
    AttentionLayer layer = library.attention(operation->masks(), options_of(*operation));
    for (int call = 0; call < 3; ++call) {
      const auto run = [&](const Call& given) { launch(layer, pass, given); };
      CHECK(attention_error(*device, *operation, run, random) == kNoError);
      if (!operation->is_live()) continue;
      operation = with_other_masks(*operation, random);
      layer.set_masks(operation->masks());
    }
  }
}

TEST_CASE("an attention layer refuses bad operands, and takes empty ones", "[cpu]") {
  const Scratch scratch;
  const Library library({.database = scratch / "kernels.db", .device = "cpu"});
  const Mask mask = patterns::causal({32, 32}, {16, 16});
  AttentionLayer layer =
      library.attention({mask}, {.dtype = DType::f32,
                                 .head_size = 4,
                                 .passes = {AttentionPass::forward, AttentionPass::backward}});
  const std::vector<float> ones(128, 1);
  std::vector<float> o(128, 7), lse(32, 7), dk(128, 7), dv(128, 7);
  const AttentionOperands good{{ones.data()}, {ones.data()}, {ones.data()},
                               {o.data()},    lse.data(),    {1, 32, 32}};
  const Workspace workspace = layer.make_workspace(good.batch);
  const auto with = [&](const auto& change) {
    AttentionOperands operands = good;
    change(operands);
    layer.forward(operands, workspace);
  };
  using Catch::Contains;
  const i32 zero = 0;
  CHECK_THROWS_WITH(with([](auto& it) { it.batch.keys = 33; }), Contains("up to 32 and 32"));
  CHECK_THROWS_WITH(with([](auto& it) { it.batch.sequences = -1; }), Contains("sequences"));
  CHECK_THROWS_WITH(with([](auto& it) { it.scale = 0; }), Contains("positive"));
  CHECK_THROWS_WITH(with([](auto& it) { it.v.data = nullptr; }), Contains("v is null"));
  CHECK_THROWS_WITH(with([&](auto& it) { it.q.data = &o[4]; }), Contains("o overlaps q"));
  CHECK_THROWS_WITH(with([](auto& it) {
                      it.o.strides = {0, 0, 3};
                    }),
                    Contains("rows of o overlap"));
  CHECK_THROWS_WITH(with([](auto& it) { it.k.strides = {0, 0, -4}; }), Contains("stride of -4"));
  CHECK_THROWS_WITH(with([&](auto& it) { it.lists.counts = &zero; }), Contains("MaskSource"));
  CHECK_THROWS_WITH(with([](auto& it) { it.batch = {1, 32, 32, nullptr, nullptr, true, 32, 32}; }),
                    Contains("query_lengths is null"));
  CHECK_THROWS_WITH(layer.forward(good), Contains("workspace"));
  CHECK_THROWS_WITH(layer.decode(good, {}), Contains("add decode to its passes"));
  CHECK_THROWS_WITH(layer.set_masks({mask}), Contains("MaskSource::live"));
  const i32 too_long = 33;
  CHECK_THROWS_WITH(with([&](auto& it) { it.batch.key_lengths = &too_long; }),
                    Contains("has 33 keys"));
  const auto packed = [&](std::array<i32, 2> offsets, i64 longest) {
    with([&](auto& it) {
      it.batch = {1, longest, longest, offsets.data(), offsets.data(), true, 32, 32};
    });
  };
  CHECK_THROWS_WITH(packed({0, 17}, 16), Contains("has 17 queries"));
  CHECK_THROWS_WITH(packed({9, 8}, 16), Contains("from 9 to 8"));
  CHECK_THROWS_WITH(packed({30, 33}, 16), Contains("at most 32 tokens"));
  CHECK(o == std::vector<float>(128, 7));

  packed({2, 5}, 16);
  for (std::size_t token = 0; token < 32; ++token) {
    const bool is_spare = token < 2 || token >= 5;
    CHECK(o[4 * token + 3] == (is_spare ? 0 : 1));
    CHECK(std::isinf(lse[token]) == is_spare);
  }

  layer.forward({.q = good.q, .o = good.o, .lse = good.lse, .batch = {1, 32, 0}}, workspace);
  CHECK(o == std::vector<float>(128, 0));
  CHECK(lse == std::vector<float>(32, -std::numeric_limits<float>::infinity()));
  layer.backward({.k = good.k, .v = good.v, .batch = {1, 0, 32}},
                 {.dk = {dk.data()}, .dv = {dv.data()}}, workspace);
  CHECK(dk == o);
  CHECK(dv == o);
  with([](auto&) {});
  CHECK(o == ones);
}

}  // namespace maskforge::test
