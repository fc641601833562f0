// Generated masks. Equal arguments give the same mask on every platform.
#pragma once

#include <cstdint>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/mask.h"

namespace maskforge::patterns {

// Stores round(density x all blocks) blocks, at random places.
MASKFORGE_API Mask uniform(Shape shape, Shape block, double density, std::uint64_t seed = 0);

// Each block row has round(density x block columns) blocks, at random places.
MASKFORGE_API Mask equal_rows(Shape shape, Shape block, double density, std::uint64_t seed = 0);

// The blocks that come within `width` columns of the diagonal, which runs from corner to corner.
MASKFORGE_API Mask banded(Shape shape, Shape block, std::int64_t width);

// Rows and columns of blocks each fall into `groups` runs, and only equal runs meet.
MASKFORGE_API Mask block_diagonal(Shape shape, Shape block, std::int64_t groups);

// Undirected graphs with one block for each edge, and the diagonal. There is a node for each block
// of the grid's shorter side, and the graph is stretched along the longer one.

// Each node joins `links` earlier ones, preferring those that have many edges.
MASKFORGE_API Mask barabasi_albert(Shape shape, Shape block, std::int64_t links,
                                   std::uint64_t seed = 0);

// A ring with `links` neighbours on each side; each edge then moves with the probability `rewire`.
MASKFORGE_API Mask watts_strogatz(Shape shape, Shape block, std::int64_t links, double rewire,
                                  std::uint64_t seed = 0);

// Joins the nodes whose numbers differ in one of their lowest `levels` bits.
MASKFORGE_API Mask butterfly(Shape shape, Shape block, std::int64_t levels);

// Attention: rows are queries and columns are keys, and the last query is at the last key. Sizes
// count tokens. A block is stored if any of its queries sees any of its keys.

MASKFORGE_API Mask causal(Shape shape, Shape block);

// Causal: the last `window` keys, the query's own included, and the first `sinks`.
MASKFORGE_API Mask sliding_window(Shape shape, Shape block, std::int64_t window,
                                  std::int64_t sinks = 0);

// Causal: the keys up to `stride` back, and every one that is a multiple of `stride` back.
MASKFORGE_API Mask strided(Shape shape, Shape block, std::int64_t stride);

// window / 2 keys on either side. The first `globals` tokens see all, and are seen by all.
MASKFORGE_API Mask longformer(Shape shape, Shape block, std::int64_t window, std::int64_t globals);

// Longformer, and in each block row `random_blocks` more where there is room.
MASKFORGE_API Mask bigbird(Shape shape, Shape block, std::int64_t window, std::int64_t globals,
                           std::int64_t random_blocks, std::uint64_t seed = 0);

// Attention over a video. The shape is square, and any tokens after the video's are text, which
// sees all and is seen by all.

// In tokens.
struct Volume {
  std::int64_t frames = 1;
  std::int64_t height = 1;
  std::int64_t width = 1;
};

// The video's tokens tile by tile, each as its index in the order of frames, rows and columns. The
// tiles that an edge cuts come last, so that the whole ones stay aligned with blocks.
MASKFORGE_API std::vector<std::int64_t> tile_order(Volume video, Volume tile);

// For tokens in `tile_order`. Each tile sees a window of whole tiles around it, which is moved
// inwards at the video's edges.
MASKFORGE_API Mask sliding_tile(Shape shape, Shape block, Volume video, Volume tile, Volume window);

// For tokens in the order of frames. A token sees its own frame and the first. In a frame that is
// from 2^r to less than 2^(r+1) away, it sees the tokens less than width / 2^r from its own place;
// if 2^r exceeds the width, its own place alone, at every multiple of ceil(2^r / width) frames.
// A width of 0 stands for a frame's tokens.
MASKFORGE_API Mask radial(Shape shape, Shape block, Volume video, std::int64_t width = 0);

}  // namespace maskforge::patterns
