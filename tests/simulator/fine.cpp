// Runs the tables of the kernels for 2:4 and for bitmaps, and unpacks their tiles lane by lane.

#include <cstring>

#include "base/dtype.h"
#include "simulator/factors.h"
#include "templates/fine/fine_config.cuh"

namespace maskforge::test {
namespace {

using kernels::kTileSide;
using kernels::WorkItem;
using Tile = std::array<std::array<double, kTileSide>, kTileSide>;

u32 word_at(const std::uint8_t* bytes, i64 offset) {
  u32 word = 0;
  std::memcpy(&word, bytes + offset, sizeof word);
  return word;
}

// As mma.sp reads kernels::Fragments.
void unpack_two_of_four(const std::uint8_t* bytes, DType dtype, Tile& tile) {
  for (i64 word = 0; word < kernels::kPlacesOffset / 4; ++word) {
    const i64 strip = word / 256;
    const i64 lane = word / 4 % 32;
    const i64 upper = word % 2;
    const i64 group = word / 128 % 2 * 8 + word / 2 % 2 * 4 + lane % 4;
    const u32 places =
        word_at(bytes, kernels::kPlacesOffset + 4 * (32 * strip + lane / 4 * 4 + group / 4)) >>
        (16 * upper + group % 4 * 4);
    expect((places & 3) < (places >> 2 & 3), "a group's places ascend");
    for (i64 i = 0; i < 2; ++i) {
      tile.at(16 * strip + 8 * upper + lane / 4).at(4 * group + (places >> 2 * i & 3)) =
          load_element(dtype, bytes, 2 * word + i);
    }
  }
}

void unpack_bitmap(const std::uint8_t* bytes, i64 size, DType dtype, Tile& tile) {
  std::array<u32, kernels::kTileStrips> banks{};
  for (i64 index = 0; index < i64{32} * kernels::kTileStrips; ++index) {
    const u32 bits = word_at(bytes, 4 * index);
    const u32 start =
        word_at(bytes, kernels::kStartsOffset + index / 2 * 4) >> index % 2 * 16 & 0xffff;
    const i64 stride = start % 2 != 0 ? 1 : 32;
    i64 next = start / 4;
    expect(stride == 1 || (banks.at(index / 32) >> next % 32 & 1) == 0,
           "a strip's runs lie in different banks");
    banks.at(index / 32) |= 1U << next % 32;
    double left_over = 0;
    bool is_open = false;
    for (i64 pair = 0; pair < 16; ++pair) {
      double* const own = &tile.at(index / 32 * 16 + pair % 2 * 8 + index % 32 / 4)
                               .at(pair / 2 * 8 + index % 4 * 2);
      const u32 second = bits >> 2 * pair & 1;
      const bool is_single = ((bits >> 2 * pair & 2) != 0) != is_open;
      if (is_single && is_open) {
        own[second] = left_over;
      } else if (is_single || second != 0) {
        expect(4 * next < size, "a word lies within its tile");
        const double low = load_element(dtype, bytes, 2 * next);
        own[second] = load_element(dtype, bytes, 2 * next + 1);
        next += stride;
        if (is_single) {
          left_over = low;
        } else {
          own[0] = low;
        }
      }
      is_open ^= is_single;
    }
  }
}

class FineInterpreter {
 public:
  FineInterpreter(const SimulatedKernel& kernel, const kernels::FineConfig& c)
      : kernel_(kernel), c_(c) {}

  void run(i64 items, i64 tokens) const {
    expect(items % c_.cluster == 0 && c_.tile_rows == c_.side_slabs() * c_.x_sharers * kTileSide,
           "the grid is whole clusters, and a CTA has whole slabs");
    const Factors factors(kernel_);
    for (i64 index = 0; index < items; index += item_at(index).parts()) {
      const WorkItem first = item_at(index);
      expect(index % c_.cluster + first.parts() <= c_.cluster, "a row's parts share a cluster");
      expect(first.outputs() <= c_.tile_rows && first.outputs() % c_.y_vector == 0,
             "a work item is whole vectors within a tile");
      std::vector<Terms> rows(i64{c_.slabs} * c_.x_sharers * kTileSide);
      for (int part = 0; part < first.parts(); ++part) {
        const WorkItem item = item_at(index + part);
        expect(item.word == WorkItem::word_of(first.outputs(), part, first.parts()) &&
                   item.first_output == first.first_output &&
                   (item.count > 0 || first.parts() == 1),
               "a row's parts agree, and each has work");
        for (i64 step = item.first; step < item.first + item.count; ++step) add_step(step, rows);
      }
      for (i64 token = 0; token < std::min(tokens, kernel_.number("batch")); ++token) {
        for (i64 row = 0; row < first.outputs(); ++row) {
          kernel_.store_output(
              0, token, first.first_output + row,
              {factors.dot(token, rows.at(row)),
               c_.epilogue.gated ? factors.dot(token, rows.at(c_.tile_rows + row)) : 0});
        }
      }
    }
  }

  void run_grid() const {
    expect(kernel_.grid(0) % c_.group_m == 0 && (c_.group_m == 1 || c_.cluster == 1),
           "each work item has all its CTAs, and a cluster's take the same tokens");
    run(kernel_.grid(0) / c_.group_m, kernel_.grid(1) * kernel_.grid(2) * c_.group_m * c_.tokens);
  }

 private:
  WorkItem item_at(i64 index) const {
    const std::vector<u32>& words = kernel_.table("items");
    return {words.at(4 * index), words.at(4 * index + 1), words.at(4 * index + 2),
            words.at(4 * index + 3)};
  }

  Tile tile_at(i64 index) const {
    const auto* const w = static_cast<const std::uint8_t*>(kernel_.pointer("w"));
    Tile tile{};
    if (!c_.bitmap) {
      unpack_two_of_four(w + index * kernels::kTwoOfFourBytes, c_.element, tile);
      return tile;
    }
    const i64 start = i64{word_at(w, 4 * index)} * kernels::kTileUnit;
    const i64 size = i64{word_at(w, 4 * index + 4)} * kernels::kTileUnit - start;
    expect(size >= kernels::kValuesOffset && size <= c_.tile_bytes(), "a tile fits its stage");
    unpack_bitmap(w + start, size, c_.element, tile);
    return tile;
  }

  void add_step(i64 step, std::vector<Terms>& rows) const {
    const auto word = [&](i64 i) { return kernel_.table("list").at(step * c_.step_words() + i); };
    const i64 col = i64{word(0)} * kTileSide;
    const i64 width = std::min<i64>(kTileSide, kernel_.number("cols") - col);
    expect(width > 0 && width % c_.x_vector == 0, "a panel is whole vectors of X");
    for (i64 slab = 0; slab + 1 < c_.step_words(); ++slab) {
      expect(c_.gaps || word(1 + slab) != kernels::kNoTile, "only a kernel with gaps meets one");
      if (word(1 + slab) == kernels::kNoTile) continue;
      const Tile tile = tile_at(word(1 + slab));
      for (i64 i = 0; i < kTileSide * width; ++i) {
        const double value = tile.at(i / width).at(i % width);
        if (value != 0) rows.at(slab * kTileSide + i / width).emplace_back(col + i % width, value);
      }
    }
  }

  const SimulatedKernel& kernel_;
  const kernels::FineConfig& c_;
};

void read_base(const SimulatedKernel& kernel, kernels::FineConfig& c) {
  READ_FIELDS(kernel, c.element, c.epilogue.gated, c.tile_rows, c.tokens, c.cluster, c.group_m,
              c.x_vector, c.y_vector, c.bitmap, c.gaps, c.slabs, c.x_sharers, c.slices, c.stages);
  expect(c.stages >= 2 && c.stages <= kernels::kWarpSize, "a warp looks up a whole ring at once");
}

}  // namespace

void interpret_fine_mma(const SimulatedKernel& kernel) {
  kernels::FineMmaConfig c{};
  read_base(kernel, c);
  READ_FIELDS(kernel, c.row_warps, c.token_warps);
  expect(c.threads() == kernel.launch().threads && c.shared_bytes() <= kernel.launch().shared_bytes,
         "the launch has the teams and their rings");
  expect(c.warp_tokens() % 8 == 0 && c.slices <= 14, "whole products, and a barrier for each team");
  FineInterpreter(kernel, c).run_grid();
}

void interpret_fine_wgmma(const SimulatedKernel& kernel) {
  kernels::FineWgmmaConfig c{};
  read_base(kernel, c);
  READ_FIELDS(kernel, c.persistent, c.w_sharers);
  expect(c.threads() == kernel.launch().threads && c.shared_bytes() <= kernel.launch().shared_bytes,
         "the launch has the warpgroups and their rings");
  expect(kernel.box("x_boxes") == Shape{c.tokens / c.x_sharers, kTileSide},
         "a box of X is a CTA's part of a panel");
  const FineInterpreter interpreter(kernel, c);
  expect(c.sharers() <= (c.persistent ? 2 : 1), "only persistent CTAs come in pairs");
  if (!c.persistent) return interpreter.run_grid();
  expect(c.slices == 1 && c.cluster == 1 && !c.epilogue.gated,
         "a persistent warpgroup has whole accumulators");
  expect(kernel.grid(0) > 0 && kernel.grid(0) % c.sharers() == 0, "the grid is whole pairs");
  expect(kernel.box("y_boxes") == Shape{c.box_tokens(), kTileSide}, "a box of Y is a slab's");
  interpreter.run(kernel.number("item_count"), kernel.number("batch"));
}

}  // namespace maskforge::test
