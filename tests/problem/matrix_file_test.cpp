#include "io/matrix_file.h"
#include "maskforge/patterns.h"

#include "samples.h"
#include "support/scratch.h"

namespace maskforge::test {

TEST_CASE("values and masks come back from every written format as they were", "[problem]") {
  const std::string name =
      GENERATE("a.npy", "a.npz", "a.mtx", "a.MTX.gz", "a.txt", "a.csv", "a.tsv.gz");
  const int seed = GENERATE(range(0, 15));
  CAPTURE(name, seed);
  Random random(seed);
  const Scratch scratch;
  const Mask mask = random_mask(random);
  const std::array<std::optional<DType>, 5> types{DType::f16, DType::bf16, DType::f32, DType::f64};
  const Matrix matrix = random_values(mask, types.at(seed % types.size()), random);
  write_matrix(scratch / name, matrix);
  CHECK(rows_of(read_matrix(scratch / name, {}, Content::values)) == rows_of(matrix));
  CHECK(Mask::load(scratch / name, {.block = mask.block()}).hash() == mask.hash());

  const bool grid = !is_ragged(mask.shape(), mask.block());
  write_mask(scratch / name, mask, grid);
  CHECK(Mask::load(scratch / name, {.block = mask.block(), .grid = grid}).hash() == mask.hash());
}

TEST_CASE("a BSR file keeps its own block, also transposed", "[problem]") {
  const Scratch scratch;
  write_mask(scratch / "a.npz", patterns::uniform({8, 12}, {2, 3}, 1), false);
  CHECK(Mask::load(scratch / "a.npz").block() == Shape{2, 3});
  CHECK(Mask::load(scratch / "a.npz", {.transpose = true}).block() == Shape{3, 2});
  CHECK(Mask::load(scratch / "a.npz", {.block = {4, 6}}).block() == Shape{4, 6});
  CHECK(Mask::load(scratch / "a.npz", {.block = {{4, 4}}}).blocks() == 6);
  CHECK(Mask::load(scratch / "a.npz", {.block = std::nullopt}).block() == Shape{2, 3});
}

TEST_CASE("a sparse file costs nothing for its empty places", "[problem]") {
  const Scratch scratch;
  const Mask mask = patterns::uniform({1000000, 1000000}, {1, 1}, 1e-9);
  for (const std::string name : {"a.npz", "a.mtx"}) {
    write_mask(scratch / name, mask, false);
    CHECK(Mask::load(scratch / name).hash() == mask.hash());
  }
  CHECK_REFUSED(write_mask(scratch / "a.npy", mask, false), "over the limit");
}

TEST_CASE("an error names the file", "[problem]") {
  const Scratch scratch;
  CHECK_REFUSED(Mask::load(scratch.write("a.csv", "1,0\n1,x\n")), "a.csv: line 2: 'x'");
  CHECK_REFUSED(Mask::load(scratch / "a.csv:w"), "a.csv:w: only a checkpoint");
  CHECK_REFUSED(Mask::load(scratch / "b.csv"), "b.csv: No such file");
  CHECK_REFUSED(Mask::load(scratch.write("c.npz", "1 0")), "c.npz: this is not a .npz file");
  CHECK_REFUSED(write_mask(scratch / "d.png", patterns::uniform({1, 1}, {1, 1}, 1), false),
                "must end in");
}

}  // namespace maskforge::test
