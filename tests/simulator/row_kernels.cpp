// Runs the tables of the kernels whose grids cover rows by tiles of tokens.

#include <bit>

#include "simulator/kernel_text.h"
#include "templates/fma_config.cuh"
#include "templates/gather_config.cuh"
#include "templates/stream_config.cuh"

namespace maskforge::test {
namespace {

// One row of W as (column, value).
using Terms = std::vector<std::pair<i64, double>>;

// `length` values of a block's row, from column `inner` of the block on, which is `col` of X.
void add_run(const KernelText& kernel, i64 col, i64 index, i64 row, i64 inner, i64 length,
             Terms& terms) {
  const Shape block{kernel.field("block_rows"), kernel.field("block_cols")};
  const bool transposed = kernel.field_is("w_transposed", "true");
  const i64 first =
      transposed ? (kernel.table("block_index").at(index) * block.cols + inner) * block.rows + row
                 : (index * block.rows + row) * block.cols + inner;
  for (i64 k = 0; k < std::min(length, kernel.number("cols") - col); ++k) {
    terms.emplace_back(col + k, kernel.load("w", first + k * (transposed ? block.rows : 1)));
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

// add_unit(unit, first_output, row, terms) adds what a unit of work has of one of a piece's rows.
template <class AddUnit>
void interpret_pieces(const KernelText& kernel, AddUnit add_unit) {
  const std::vector<u32>& words = kernel.table("pieces");
  const auto piece_at = [&](i64 i) {
    return kernels::Piece{words.at(4 * i), words.at(4 * i + 1), words.at(4 * i + 2),
                          words.at(4 * i + 3)};
  };
  const int cluster = kernel.field("cluster");
  expect(kernel.grid(0) % cluster == 0, "the grid is whole clusters");
  expect(kernel.order_rows() % kernel.field("y_vector") == 0, "a vector's outputs stay together");
  for (i64 cta = 0; cta < kernel.grid(0); cta += piece_at(cta).parts()) {
    const kernels::Piece first = piece_at(cta);
    expect(cta % cluster + first.parts() <= cluster, "a row's parts share a cluster");
    expect(first.outputs() % kernel.field("y_vector") == 0 &&
               first.first_output % kernel.field("y_vector") == 0,
           "outputs are whole vectors");
    expect(first.count == 0 || first.outputs() <= kernel.field("tile_rows"), "a piece fits a tile");
    for (i64 row = 0; row < first.outputs(); ++row) {
      Terms terms;
      for (int part = 0; part < first.parts(); ++part) {
        const kernels::Piece piece = piece_at(cta + part);
        expect(piece.word == kernels::Piece::word_of(first.outputs(), part, first.parts()) &&
                   piece.first_output == first.first_output &&
                   (piece.count > 0 || first.parts() == 1),
               "a row's parts agree, and each has work");
        for (i64 i = 0; i < piece.count; ++i)
          add_unit(piece.first + i, piece.first_output, row, terms);
      }
      store_row(kernel, first.first_output + row, terms, kernel.field("tokens"));
    }
  }
}

// Each `units` units share `words` words of the list.
void check_heads(const KernelText& kernel, i64 units, i64 words, i64 head_words) {
  const std::vector<u32>& pieces = kernel.table("pieces");
  for (i64 cta = 0; cta < kernel.grid(0); ++cta) {
    const i64 first = pieces.at(4 * cta) / units * words;
    const i64 end = ceil_div(pieces.at(4 * cta) + pieces.at(4 * cta + 1), units) * words;
    for (i64 i = 0; i < head_words; ++i) {
      const u32 word = kernel.table("heads").at(cta * head_words + i);
      expect(first + i >= end || word == kernel.table("list").at(first + i),
             "heads repeat the list");
    }
  }
}

void interpret_tiles(const KernelText& kernel, i64 tile_cols) {
  const Shape block{kernel.field("block_rows"), kernel.field("block_cols")};
  interpret_pieces(kernel, [&](i64 tile, i64 first_output, i64 row, Terms& terms) {
    const i64 index = tile * tile_cols / block.cols;
    const i64 inner = tile * tile_cols % block.cols;
    const i64 col = kernel.table("list").at(index) * block.cols + inner;
    expect(col < kernel.number("cols"), "a tile starts within X");
    add_run(kernel, col, index, first_output % block.rows + row, inner, tile_cols, terms);
  });
}

}  // namespace

void interpret_mma(const KernelText& kernel) {
  expect(kernel.number("cols") % kernel.field("x_vector") == 0,
         "no vector crosses the end of a row");
  interpret_tiles(kernel, kernel.field("tile_cols"));
}

void interpret_strip(const KernelText& kernel) {
  const i64 cols = kernel.field("tile_cols");
  const kernels::TileShape tile{kernel.field("tile_rows"), kernel.field("tile_cols"),
                                kernel.field_is("w_transposed", "true")};
  expect(kernel.box("x_boxes") == Shape{kernel.field("tokens"), cols} &&
             kernel.box("w_boxes") == Shape{tile.value_rows(), tile.box_cols()},
         "the boxes are tiles");
  check_heads(kernel, kernel.field("block_cols") / cols, 1, kernels::kHeadWords);
  interpret_tiles(kernel, cols);
}

void interpret_stream(const KernelText& kernel) {
  const i64 chunk = kernels::kChunkBytes / kernel.element_bytes();
  expect(kernel.number("cols") % chunk == 0, "a chunk lies within X");
  check_heads(kernel, kernel.field("block_cols") / chunk, 1, kernels::kHeadWords);
  interpret_tiles(kernel, chunk);
}

void interpret_gather(const KernelText& kernel) {
  const kernels::GatherConfig c{.block_rows = kernel.field("block_rows"),
                                .block_cols = kernel.field("block_cols"),
                                .tile_rows = kernel.field("tile_rows"),
                                .tokens = kernel.field("tokens"),
                                .cluster = kernel.field("cluster"),
                                .warpgroups = kernel.field("warpgroups"),
                                .stages = kernel.field("stages")};
  expect(c.barriers_offset() + 16 * c.stages <= kernel.launch().shared_bytes &&
             c.staging().bytes() <= c.runs_offset(),
         "the stages and the sums fit");
  check_heads(kernel, 1, 4 * c.runs(), 4 * c.runs());
  const auto run_at = [&](i64 step, i64 index) {
    const auto words = std::span(kernel.table("list")).subspan(4 * (step * c.runs() + index), 4);
    return kernels::GatherRun{words[0], words[1], words[2], words[3]};
  };
  interpret_pieces(kernel, [&](i64 step, i64 /*first_output*/, i64 row, Terms& terms) {
    const i64 own = row / c.block_rows;
    const kernels::GatherRun run = run_at(step, own);
    const i64 end = run.offset + std::popcount(run.bits) * c.block_bytes();
    expect(end <= (own + 1 < c.runs() ? run_at(step, own + 1).offset : c.stage_bytes()),
           "a run's blocks have room of their own");
    i64 block = run.first_block;
    for (u32 bits = run.bits; bits != 0; ++block) {
      const int bit = std::countl_zero(bits);
      bits ^= kernels::GatherRun::bit_at(bit);
      const int panel = bit / c.blocks_per_panel();
      expect(run_at(step, panel).panel != kernels::GatherRun::kNoPanel &&
                 (panel + 1U) * c.panel_bytes() <= run_at(step, 0).offset,
             "a block's panel is loaded, ahead of the blocks");
      add_run(kernel,
              i64{run_at(step, panel).panel} * kernels::kGatherPanelCols +
                  bit % c.blocks_per_panel() * c.block_cols,
              block, row % c.block_rows, 0, c.block_cols, terms);
    }
  });
}

void interpret_finish(const KernelText& kernel) {
  const i64 rows = std::min(kernel.number("rows"), kernel.grid(0) * kernel.launch().threads);
  for (i64 token = 0; token < std::min(kernel.number("batch"), kernel.grid(1)); ++token) {
    for (i64 row = 0; row < rows; ++row) {
      kernel.store_output(token, row, kernel.load("y", token * kernel.number("y_stride") + row));
    }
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
        add_run(kernel, i64{kernel.table("columns").at(block)} * c.block_cols, block, r, 0,
                c.block_cols, terms);
      }
      store_row(kernel, block_row * c.block_rows + r, terms, c.tokens());
    }
  }
}

}  // namespace maskforge::test
