#include "support/attention.h"
#include "maskforge/patterns.h"
#include "problem/ops/causal_window.h"
#include "support/catch.h"

namespace maskforge::test {
namespace {

const AttentionLimits kLimits{{16, 48}, {DType::bf16, DType::f64}, {3, 64}, 200};

Mask full(Shape shape, Shape block) { return patterns::uniform(shape, block, 1); }

TEST_CASE("an attention operation survives its encoding", "[problem]") {
  Random random(1);
  for (int i = 0; i < 60; ++i) {
    const auto operation = random_attention(static_cast<AttentionPass>(i % 3), kLimits, random);
    const auto copy = decode_operation(encode_operation(*operation));
    CHECK(describe(dynamic_cast<const Attention&>(*copy)) == describe(*operation));
  }
  CHECK(
      canonical_json(AttentionParameters{.causal = true, .source = MaskSource::live}) ==
      R"({"causal":true,"dtype":"bf16","head_size":128,"heads":1,"key_heads":1,"source":"live"})");
}

TEST_CASE("attention refuses what it cannot do, and names the limit", "[problem]") {
  const Mask mask = full({64, 64}, {16, 16});
  const auto make = [](std::vector<Mask> masks, const AttentionParameters& options,
                       AttentionPass pass = AttentionPass::forward) {
    return Attention(pass, std::move(masks), options);
  };
  CHECK_THROWS_WITH(make({full({64, 64}, {8, 16})}, {}), Catch::Contains("multiples of 16"));
  CHECK_THROWS_WITH(make({}, {}), Catch::Contains("got 0 masks"));
  CHECK_THROWS_WITH(make({mask}, {.heads = 3, .key_heads = 2}), Catch::Contains("do not divide"));
  CHECK_THROWS_WITH(make({mask, full({64, 32}, {16, 16})}, {.heads = 2}), Catch::Contains("alike"));
  CHECK_THROWS_WITH(make({mask}, {.sinks = 4}), Catch::Contains("window"));
  CHECK_THROWS_WITH(make({mask}, {.queries = 17, .page_size = 16}, AttentionPass::decode),
                    Catch::Contains("queries is 17, but must be from 0 to 16"));
  CHECK_THROWS_WITH(make({mask}, {.queries = 1, .page_size = 24}, AttentionPass::decode),
                    Catch::Contains("multiple of 16"));
  CHECK_THROWS_WITH(parse_canonical_json<AttentionParameters>(R"({"dropout":1})"),
                    Catch::Contains("dropout"));

  const Target gpu = generic_target("sm_80");
  CHECK_NOTHROW(make({mask}, {}).check_target(gpu));
  CHECK_THROWS_WITH(make({mask}, {}).check_target(generic_target("sm_75")),
                    Catch::Contains("sm_80"));
  CHECK_THROWS_WITH(make({mask}, {.dtype = DType::f32}).check_target(gpu), Catch::Contains("bf16"));
  CHECK_THROWS_WITH(make({mask}, {.head_size = 72}).check_target(gpu),
                    Catch::Contains("multiples of 16 up to 256"));
}

TEST_CASE("attention counts the blocks that its edges leave", "[problem]") {
  const Mask mask = full({64, 64}, {16, 16});
  constexpr double kPerBlock = 4 * 16 * 16 * 128;
  CHECK(Attention(AttentionPass::forward, {mask}, {.heads = 2}).flop(3) == 6 * 16 * kPerBlock);
  CHECK(Attention(AttentionPass::backward, {mask}, {.causal = true}).flop(1) == 25 * kPerBlock);
  CHECK(Attention(AttentionPass::forward, {mask}, {.window = 17}).flop(1) == 10 * kPerBlock);
  const Attention decode(AttentionPass::decode, {mask},
                         {.heads = 4, .window = 16, .sinks = 1, .queries = 1, .page_size = 16});
  CHECK(decode.bytes(1) == (2 * 4 + 2 * 32) * 128 * 2);
}

TEST_CASE("the edges show a rectangle as they show its elements", "[problem]") {
  Random random(2);
  int wrong = 0;
  for (int i = 0; i < 3000; ++i) {
    const CausalWindow window(
        {.causal = i % 2 == 0, .window = random.below(8), .sinks = random.below(8)},
        {random.below(12), random.below(12)});
    const auto draw = [&] {
      const i64 begin = random.below(12);
      return Range{begin, begin + 1 + random.below(4)};
    };
    const Range queries = draw();
    const Range keys = draw();
    bool any = false;
    bool all = true;
    for (i64 query = queries.begin; query < queries.end; ++query) {
      for (i64 key = keys.begin; key < keys.end; ++key) {
        any |= window.shows(query, key);
        all &= window.shows(query, key);
      }
    }
    if (any != window.shows_any(queries, keys) || all != window.shows_all(queries, keys)) ++wrong;
  }
  CHECK(wrong == 0);
}

// A kernel with one block missing or misplaced gives the results of that other mask.
TEST_CASE("attention's test case notices one wrong block", "[problem]") {
  const auto pass = GENERATE(AttentionPass::forward, AttentionPass::backward);
  const bool misplaced = GENERATE(false, true);
  const auto striped = [&](bool is_right) {
    std::vector<i64> row_start{0};
    std::vector<i32> columns;
    for (i32 row = 0; row < 64; ++row) {
      for (i32 col = row % 2; col < 64; col += 2) {
        const bool is_spoilt = !is_right && row == 20 && col == 40;
        if (!is_spoilt || misplaced) columns.push_back(is_spoilt ? col + 1 : col);
      }
      row_start.push_back(std::ssize(columns));
    }
    const Mask mask({8192, 8192}, {128, 128}, row_start, columns);
    return Attention(pass, {mask}, {}).test_case(1);
  };
  const TestCase right = striped(true);
  const TestCase wrong = striped(false);
  double worst = 0;
  for (std::size_t i = 0; i < right.outputs.size(); ++i) {
    const TestOutput& output = right.outputs[i];
    for (std::size_t j = 0; j < output.expected.size(); ++j) {
      worst = std::max(
          worst, std::abs(output.expected[j] - wrong.outputs[i].expected[j]) / output.tolerance[j]);
    }
  }
  // The kernel's own rounding may hide one tolerance of the difference.
  CAPTURE(pass, misplaced);
  CHECK(worst > 2);
}

}  // namespace
}  // namespace maskforge::test
