// The mixed kernel's config, and the format of its table `jobs`.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

// The rows of a strip of the packed codes. Two strips are a slab, which is wgmma's A operand.
constexpr int kCodeStrip = 32;
constexpr int kMaxStrips = 8;       // of a job
constexpr int kMixedProducers = 4;  // warps, which take the steps in turn
constexpr int kPieceTokens = 16;    // that a warpgroup finishes at a time
constexpr int kPieceBytes = kPieceTokens * 2 * kCodeStrip * 4;

// A record of the table has a fixed length, so that nothing must be read to find it. It starts with
// these words, and goes on with one for each step, and then with zeros.
struct MixedRecord {
  static constexpr int kSteps = 0;
  static constexpr int kOutputs = 1;  // each strip's first, which may lie past the last row
  static constexpr int kTiles = kOutputs + kMaxStrips;  // its first, counted along the BSR values
  static constexpr int kHeader = kTiles + kMaxStrips;

  // A step is a tile of X's columns, and a bit for each strip that has its next tile there.
  static constexpr u32 step(u32 tile_col, u32 strips) { return tile_col << kMaxStrips | strips; }
  static constexpr u32 tile_col(u32 step) { return step >> kMaxStrips; }
};

struct MixedConfig : LinearConfig {
  int tile_cols;
  int tokens;
  int warpgroups;
  int split;  // CTAs of a cluster, among which a job's steps are split
  int stages;

  constexpr int threads() const { return 128 * (warpgroups + 1); }
  constexpr bool is_fp8() const { return format.kind == Quantization::fp8; }
  constexpr int x_row_bytes() const { return tile_cols * (is_fp8() ? 1 : 2); }
  // Of a step's products. Each has A registers of its own. Narrow products end too soon to hide a
  // wait.
  constexpr int commits() const {
    return const_min(tile_cols / 16, tokens <= 32 ? 1 : tokens * warpgroups < 512 ? 2 : 4);
  }
  constexpr int strips() const { return 2 * warpgroups; }
  constexpr int tiles_per_block() const { return block_cols / tile_cols; }
  constexpr int launch_registers() const { return 512 / (warpgroups + 1) / 8 * 8; }
  constexpr int wanted_registers() const {
    if (is_fp8()) return tokens + 48;
    return tokens / 2 + (format.code_bits() == 4 ? 48 : 56);
  }
  constexpr bool moves_registers() const { return wanted_registers() + 8 > launch_registers(); }
  constexpr int producer_registers() const { return warpgroups == 4 ? 32 : kHelperRegisters; }
  constexpr int registers() const {
    if (!moves_registers()) return launch_registers();
    return (launch_registers() * (warpgroups + 1) - producer_registers()) / warpgroups / 8 * 8;
  }
  // An expert's last tile may take narrower products. The assembler gives each width A registers
  // of its own.
  constexpr int min_tokens() const {
    int width = tokens;
    int spare = registers() - wanted_registers() - 8;
    for (; experts > 0 && width % 64 == 0 && spare >= 16; spare -= 16) width /= 2;
    return width;
  }

  // Of one strip in one stage.
  constexpr int scales() const { return const_max(1, tile_cols / format.group); }  // of a row
  constexpr int code_bytes() const { return kCodeStrip * tile_cols * format.code_bits() / 8; }
  constexpr int scale_bytes() const { return kCodeStrip * scales() * 2; }
  constexpr int zero_point_bytes() const { return format.zero_points ? kCodeStrip * scales() : 0; }
  constexpr int strip_bytes() const { return code_bytes() + scale_bytes() + zero_point_bytes(); }
  // Whether a slab lies in one block, and whether its tile is then contiguous.
  constexpr bool has_whole_slabs() const { return block_rows % (2 * kCodeStrip) == 0; }
  constexpr int strips_per_copy() const {
    return has_whole_slabs() && block_cols == tile_cols ? 2 : 1;
  }

  // A stage has X, all strips' codes, their scales, their zero points, the scales of an FP8 X, and
  // its two barriers. An FP8 slab's one scale lies where its first strip's would.
  constexpr int codes_offset() const { return tokens * x_row_bytes(); }
  constexpr int scales_offset() const { return codes_offset() + strips() * code_bytes(); }
  constexpr int zero_points_offset() const { return scales_offset() + strips() * scale_bytes(); }
  constexpr int x_scales_offset() const { return codes_offset() + strips() * strip_bytes(); }
  constexpr int barriers_offset() const { return x_scales_offset() + (is_fp8() ? 4 * tokens : 0); }
  constexpr int stage_bytes() const { return (barriers_offset() + 16 + 1023) / 1024 * 1024; }

  constexpr int pieces() const { return tokens / kPieceTokens; }
  // For each warpgroup, what the job's other CTAs send of the pieces that this one finishes.
  constexpr int inbox_pieces() const { return (pieces() + split - 1) / split * (split - 1); }
  constexpr int inbox_offset() const { return stages * stage_bytes(); }
  // Two pieces for each warpgroup that has U.
  constexpr int handover_offset() const {
    return inbox_offset() + warpgroups * inbox_pieces() * kPieceBytes;
  }
  constexpr int inbox_barriers_offset() const {
    return handover_offset() + (epilogue.gated ? warpgroups * kPieceBytes : 0);
  }
  constexpr int shared_bytes() const { return inbox_barriers_offset() + 8 * warpgroups; }
};

}  // namespace kernels
