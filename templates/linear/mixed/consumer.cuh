// The mixed kernel's products. A warpgroup unpacks its slab's codes into the A operand's registers,
// while its last products, and those of the other warpgroups, still run.
//
// X comes by TMA with its columns in order, so a lane needs one pair of every chunk's codes. The
// four lanes of a row read the same word, which shared memory broadcasts, and each picks its own.
#pragma once

#include "templates/linear/mixed/jobs.cuh"
#include "templates/linear/mixed/output.cuh"
#include "templates/ptx/wgmma.cuh"

namespace kernels {

template <MixedConfig C>
class MixedConsumer {
 public:
  INLINE MixedConsumer(const LinearOperands& operands, const MixedTables& tables, int warp)
      : operands_(operands), tables_(tables), warp_(warp), output_(operands, warp) {}

  INLINE void run() {
    for_each_job<C>(operands_, tables_, [&](const MixedJob& job) {
      Accumulators acc = {};
      run_narrowest<C.tokens>(acc, job);
      output_.store(acc, job, __ldg(job.record + MixedRecord::kOutputs + strip()) + warp_ % 2 * 16);
      __syncwarp();  // or the assembler would keep the descriptors out of the uniform registers
    });
  }

 private:
  static constexpr u32 kNoStage = 1;
  static constexpr int kBits = C.format.code_bits();
  static constexpr int kProducts = C.tile_cols / 16 / C.commits();  // of a commit
  using Codes = Vector<u32, kBits / 2>;                             // a chunk of a lane's two rows
  using Accumulators = float[C.tokens / 2];
  using Operands = u32[C.commits()][kProducts][4];

  INLINE int strip() const { return warp_ / 2; }
  // Of this lane's first row among those of a strip's chunk. Its second follows.
  INLINE int place() const { return lane_id() / 4 * 4 + warp_ % 2 * 2; }

  // An expert's last tile may have few tokens.
  template <int Width>
  INLINE void run_narrowest(Accumulators& acc, const MixedJob& job) {
    if constexpr (Width > C.min_tokens()) {
      if (job.tokens <= Width / 2) return run_narrowest<Width / 2>(acc, job);
    }
    for_each_steps(job, tables_, [&](u32 words, u32 count) {
      const u32 present = __ballot_sync(kAllLanes, (words >> strip() / 2 * 2 & 3) != 0);
      walk<Width>(acc, count, present, __ballot_sync(kAllLanes, (words >> strip() & 1) != 0));
    });
  }

  // The masks have a bit for each step in which the slab, and this warp's strip, has a tile. No
  // stage is held across a step without one, or the ring could fill up behind it.
  template <int Width>
  INLINE void walk(Accumulators& acc, u32 count, u32 of_slab, u32 of_strip) {
    const auto advance = [&] {
      ring_.advance();
      --count;
      of_slab >>= 1;
      of_strip >>= 1;
    };
#pragma unroll 1
    while (count > 0) {
      if (C.is_fp8() || of_slab % 2 == 0) {
        ring_.wait_full();
        if constexpr (C.is_fp8()) {
          if (of_slab % 2 != 0) multiply_fp8<Width>(acc);
        }
        ring_.release_if(ring_.stage(), true);
        advance();
        continue;
      }
      Operands a;
      u32 held = kNoStage;
      pin_registers(acc);
#pragma unroll 1
      do {
        multiply<Width>(acc, a, held, C.has_whole_slabs() || of_strip % 2 != 0);
        held = ring_.stage();
        advance();
      } while (of_slab % 2 != 0);
      wgmma_wait<0>();
      pin_registers(acc);
      ring_.release_if(held, true);
    }
  }

  template <class T>
  INLINE T read(int offset) const {
    return MixedRing<C>::template at<T>(ring_.stage() + offset);
  }

  INLINE void read_codes(Codes (&to)[2 * kProducts], int commit) const {
    UNROLL
    for (int i = 0; i < 2 * kProducts; ++i) {
      const int chunk = commit * 2 * kProducts + i;
      to[i] = read<Codes>(C.codes_offset() + strip() * C.code_bytes() +
                          (chunk * kCodeStrip + place()) * kBits);
    }
  }

  // A strip that has no tile where its slab has one gets the scale 0.
  INLINE void unpack_chunk(u32* pairs, const Codes& codes, u32 scales, u32 zero_points) const {
    const u32 own = lane_id() % 4;
    UNROLL
    for (int row = 0; row < 2; ++row) {
      const u32 halves =
          kBits == 4 ? codes.at[row] >> 4 * own
                     : __byte_perm(codes.at[row * kBits / 4], codes.at[row * kBits / 4 + kBits / 8],
                                   0x1100 + 0x2222 * own);
      pairs[row] = dequantize_pair<C.element, C.format>(
          offset_codes<C.element, kBits>(halves), repeat_half(scales, row),
          __byte_perm(zero_points, 0, 0x4040 + row * 0x101));
    }
  }

  template <int Width>
  INLINE void multiply(Accumulators& acc, Operands& a, u32 held, bool has_tile) {
    ring_.wait_full();
    u32 scales[C.scales()];
    u32 zero_points[C.scales()] = {};
    UNROLL
    for (int i = 0; i < C.scales(); ++i) {
      const int at = (strip() * C.scales() + i) * kCodeStrip + place();
      scales[i] = has_tile ? read<u32>(C.scales_offset() + 2 * at) : 0;
      if constexpr (C.format.zero_points) zero_points[i] = read<u16>(C.zero_points_offset() + at);
    }
    const u32 x16 = descriptor_address(ring_.stage());
    Codes codes[2 * kProducts];
    read_codes(codes, 0);
    UNROLL
    for (int commit = 0; commit < C.commits(); ++commit) {
      wgmma_wait<C.commits() - 1>();
      if (commit == C.commits() - 1) ring_.release_if(held, held != kNoStage);
      UNROLL
      for (int i = 0; i < 2 * kProducts; ++i) {
        const int group = (commit * 2 * kProducts + i) * kCodeChunk / C.format.group;
        unpack_chunk(a[commit][i / 2] + i % 2 * 2, codes[i], scales[group], zero_points[group]);
      }
      if (commit + 1 < C.commits()) read_codes(codes, commit + 1);
      UNROLL
      for (int k = 0; k < kProducts; ++k) pin_registers(a[commit][k]);
      wgmma_fence();
      UNROLL
      for (int k = 0; k < kProducts; ++k) {
        wgmma<C.element, Width>(
            acc, a[commit][k],
            tile_descriptor<C.tile_cols * 2>(x16 + 2 * (commit * kProducts + k)));
      }
      wgmma_commit();
    }
  }

  // The tensor cores keep few bits, and scales differ by step, so each has accumulators of its own.
  template <int Width>
  INLINE void multiply_fp8(Accumulators& acc) const {
    const u32 first_strip = warp_ / 4 * 2;
    const u32 x16 = descriptor_address(ring_.stage());
    const u32 w16 = x16 + (C.codes_offset() + first_strip * C.code_bytes()) / 16;
    const auto tile = [](u32 address16) { return tile_descriptor<C.x_row_bytes()>(address16); };
    float products[Width / 2];
    wgmma_fence();
    wgmma_fp8<Width, Into::nothing>(products, tile(w16), tile(x16));
    UNROLL
    for (int k = 1; k < C.tile_cols / 32; ++k)
      wgmma_fp8<Width, Into::accumulator>(products, tile(w16 + 2 * k), tile(x16 + 2 * k));
    wgmma_commit();
    const float w_scale = read<float>(C.scales_offset() + first_strip * C.scale_bytes());
    wgmma_wait<0>();
    pin_registers(products);
    UNROLL
    for (int first = 0; first < Width; first += 8) {
      const auto x_scales =
          read<Vector<float, 2>>(C.x_scales_offset() + 4 * (first + lane_id() % 4 * 2));
      UNROLL
      for (int i = 0; i < 4; ++i)
        acc[first / 2 + i] += w_scale * x_scales.at[i % 2] * products[first / 2 + i];
    }
    __syncwarp();  // before the stage is released
  }

  const LinearOperands& operands_;
  const MixedTables& tables_;
  const int warp_;
  MixedOutput<C> output_;
  MixedRing<C> ring_;
};

}  // namespace kernels
