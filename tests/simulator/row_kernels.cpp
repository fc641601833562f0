// Runs the tables of the kernels whose grids cover rows by tiles of tokens.

#include "simulator/kernel_text.h"
#include "templates/fma_config.cuh"
#include "templates/mma_config.cuh"
#include "templates/stream_config.cuh"

namespace maskforge::test {
namespace {

// One row of W as (column, value).
using Terms = std::vector<std::pair<i64, double>>;

void add_run(const KernelText& kernel, i64 col, i64 offset, i64 length, Terms& terms) {
  for (i64 k = 0; k < std::min(length, kernel.number("cols") - col); ++k) {
    terms.emplace_back(col + k, kernel.load("w", offset + k));
  }
}

// For the tokens that the grid reaches.
void store_row(const KernelText& kernel, i64 row, const Terms& terms, i64 cta_tokens) {
  const i64 tokens = std::min(kernel.number("batch"), kernel.grid(1) * kernel.grid(2) * cta_tokens);
  const i64 stride = kernel.number("x_stride");
  const std::string x = "x";
  for (i64 token = 0; token < tokens; ++token) {
    double sum = 0;
    for (const auto& [col, w] : terms) sum += w * kernel.load(x, token * stride + col);
    kernel.store_output(token, row, sum);
  }
}

}  // namespace

void interpret_mma(const KernelText& kernel) {
  expect(kernel.number("cols") % kernel.field("x_vector") == 0 &&
             kernel.number("rows") % kernel.field("y_vector") == 0,
         "no vector crosses the end of a row");
  const std::vector<u32>& rows = kernel.table("tile_rows");
  const std::vector<u32>& tiles = kernel.table("tiles");
  for (i64 cta = 0; cta < kernel.grid(0); ++cta) {
    const kernels::MmaRow row{rows.at(4 * cta), rows.at(4 * cta + 1), rows.at(4 * cta + 2), 0};
    for (i64 r = 0; r < kernel.field("tile_rows"); ++r) {
      Terms terms;
      for (i64 i = row.first_tile; i < row.first_tile + row.tiles; ++i) {
        add_run(kernel, tiles.at(2 * i),
                i64{tiles.at(2 * i + 1)} * kernels::kMmaOffsetUnit + r * kernel.field("block_cols"),
                kernel.field("tile_cols"), terms);
      }
      store_row(kernel, row.first_output + r, terms, kernel.field("tokens"));
    }
  }
}

void interpret_stream(const KernelText& kernel) {
  using kernels::kChunkCols;
  const i64 block_rows = kernel.field("block_rows");
  const i64 block_cols = kernel.field("block_cols");
  const std::vector<u32>& rows = kernel.table("block_rows");
  for (i64 line = 0; line < kernel.grid(0) * kernel.field("tile_rows"); ++line) {
    const i64 entry = 4 * (line / block_rows);
    const kernels::StreamRow row{rows.at(entry), rows.at(entry + 1), rows.at(entry + 2), 0};
    Terms terms;
    for (i64 k = 0; k < i64{row.chunks} * kChunkCols; k += kChunkCols) {
      const i64 block = row.first_block + k / block_cols;
      const i64 col = kernel.table("columns").at(block) * block_cols + k % block_cols;
      expect(col + kChunkCols <= kernel.number("cols"), "a chunk lies within X");
      add_run(kernel, col, (block * block_rows + line % block_rows) * block_cols + k % block_cols,
              kChunkCols, terms);
    }
    store_row(kernel, row.first_output + line % block_rows, terms, kernel.field("tokens"));
  }
}

void interpret_fma(const KernelText& kernel) {
  const kernels::FmaConfig c{.block_rows = kernel.field("block_rows"),
                             .block_cols = kernel.field("block_cols"),
                             .strip_rows = kernel.field("strip_rows"),
                             .thread_tokens = kernel.field("thread_tokens"),
                             .lanes = kernel.field("lanes"),
                             .vector = kernel.field("vector"),
                             .warps = kernel.field("warps")};
  expect(c.block_cols % c.vector == 0 && kernel.number("cols") % c.vector == 0,
         "no vector crosses the end of a block");
  const std::vector<u32>& row_start = kernel.table("row_start");
  for (i64 strip = 0; strip < kernel.grid(0) * c.warps; ++strip) {
    const i64 block_row = strip / c.strips_per_block();
    const i64 first = strip % c.strips_per_block() * c.strip_rows;
    if (block_row * c.block_rows + first >= kernel.number("rows")) continue;
    for (i64 r = first; r < std::min<i64>(first + c.strip_rows, c.block_rows); ++r) {
      Terms terms;
      for (i64 block = row_start.at(block_row); block < row_start.at(block_row + 1); ++block) {
        add_run(kernel, i64{kernel.table("columns").at(block)} * c.block_cols,
                (block * c.block_rows + r) * c.block_cols, c.block_cols, terms);
      }
      store_row(kernel, block_row * c.block_rows + r, terms, c.tokens());
    }
  }
}

}  // namespace maskforge::test
