// The FMA kernel's config. Its tables are the mask in compressed rows: `row_start` and `columns`.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

struct FmaConfig : LinearConfig {
  int strip_rows;     // rows of one block row that a warp takes
  int thread_tokens;  // tokens whose accumulators a thread holds
  int lanes;          // that split a strip's stored columns; the warp's others take more tokens
  int vector;         // neighbouring columns that a lane loads at once
  int warps;          // of a CTA, one strip each

  constexpr int threads() const { return kWarpSize * warps; }
  constexpr int tokens() const { return thread_tokens * kWarpSize / lanes; }
  constexpr int strips_per_block() const { return (block_rows + strip_rows - 1) / strip_rows; }
};

}  // namespace kernels
