#include "base/json.h"
#include "base/limits.h"
#include "io/matrix_file.h"
#include "support/catch.h"
#include "support/needs.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

i64 number(const JsonValue& object, std::string_view key) {
  return object.at(key).integer(0, kMaxEntries);
}

void check_blocks(const Mask& elements, const JsonValue& expected) {
  CHECK(elements.shape() == Shape{number(expected, "rows"), number(expected, "cols")});
  const JsonValue* const with_zeros = expected.find("nonempty_blocks_counting_explicit_zeros");
  const JsonValue& counts = with_zeros != nullptr ? *with_zeros : expected.at("nonempty_blocks");
  for (const i64 side : {8, 16, 32}) {
    CHECK(reblock(elements, {side, side}).blocks() == number(counts, std::to_string(side)));
  }
}

}  // namespace

TEST_CASE("every public file has its expected shape, entries and blocks", "[data]") {
  const JsonValue files = JsonValue::parse(read_text(data_folder() / "expected.json"));
  REQUIRE_FALSE(files.members().empty());
  for (const JsonValue& expected : files.members()) {
    CAPTURE(expected.key());
    const auto path = data_folder() / expected.key();
    const Mask elements = Mask::load(path, {.block = {1, 1}});
    check_blocks(elements, expected);
    CHECK(elements.blocks() == number(expected, "nnz") + number(expected, "explicit_zeros"));
    if (const JsonValue* const grid = expected.find("as_block_mask")) {
      const i64 side = number(*grid, "block");
      check_blocks(Mask::load(path, {.block = {side, side}, .grid = true}), *grid);
    }
    const JsonValue* const kind = expected.find("kind");
    if (kind != nullptr && contains(kind->string(), "complex")) {
      CHECK_REFUSED(SparseMatrix::load(path), "complex");
    } else {
      CHECK(std::ranges::count(read_matrix(path, {}, Content::values).values, 0) ==
            number(expected, "explicit_zeros"));
    }
  }
}

TEST_CASE("the blocks of trained models are detected", "[data]") {
  CHECK(Mask::load(data_folder() / "npy/wavernn_finelogit_4x4.npy").block() == Shape{4, 4});
  CHECK(Mask::load(data_folder() / "npz/lyra_conv_to_gates_mask_csr.npz").block() == Shape{4, 4});
  CHECK(Mask::load(data_folder() / "npz/lyra_gru_mask_bsr16.npz").block() == Shape{16, 16});
  CHECK(Mask::load(data_folder() / "npy/mobilenet_contraction_1x1_4.npy").block() == Shape{1, 1});
}

}  // namespace maskforge::test
