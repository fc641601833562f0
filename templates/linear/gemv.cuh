// The kernel for a few tokens in a chain of launches, for Hopper.
//
// One CTA for each SM holds all of X in shared memory, so it can take the norm itself. Its warps
// share its tiles evenly, and each streams its own through a private ring by TMA. The rings fill
// while the kernel ahead still runs, which keeps memory busy across the wait for X.
#pragma once

#include "templates/linear/fused/token_norm.cuh"
#include "templates/linear/gemv_config.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/ptx/tma.cuh"

namespace kernels {

struct GemvTable {
  const TensorMap* tiles;
  const u32* entries;
  i64 pitch;
};

template <class T>
INLINE T* in_shared(int offset) {
  return reinterpret_cast<T*>(shared_memory + offset);
}

template <GemvConfig C>
class GemvWarp {
 public:
  INLINE GemvWarp(const TensorMap* map, bool reads_once)
      : map_(map),
        reads_once_(reads_once),
        warp_(from_lane(threadIdx.x / kWarpSize, 0)),
        run_(in_shared<GemvRun>(C.entries_offset())[warp_]),
        tiles_(in_shared<GemvTile>(C.entries_offset()) + run_.first) {}

  // More loads under way would delay those of the kernel ahead.
  INLINE void fill_ring() const {
#pragma unroll 1
    for (int i = 0; i < min(int{run_.tiles}, C.stages); ++i) {
      if (i >= C.flying) landed(i - C.flying).wait(0);
      start_load(i, i);
    }
  }

  INLINE void multiply(float* partials) const {
    float acc[C.tile_rows / 16][kSteps][4] = {};
    float* partial = partials + run_.slot * C.partial_floats();
    int stage = 0;
    u32 phase = 0;
#pragma unroll 1
    for (int i = 0; i < run_.tiles; ++i) {
      const GemvTile tile = tiles_[i];
      add_tile(acc, tile.col(), stage, phase);
      __syncwarp();
      if (i + C.stages < run_.tiles) start_load(i + C.stages, stage);
      if (++stage == C.stages) {
        stage = 0;
        phase ^= 1;
      }
      if (!tile.is_last()) continue;
      leave(acc, partial);
      partial += C.partial_floats();
    }
  }

 private:
  static constexpr int kSteps = C.tile_cols / 32;
  static constexpr int kRowBytes = C.tile_cols * 2;
  using Accumulators = float[C.tile_rows / 16][kSteps][4];

  INLINE int offset(int stage) const { return (warp_ * C.stages + stage) * C.tile_bytes(); }
  INLINE Barrier& landed(int stage) const {
    return in_shared<Barrier>(C.barriers_offset())[warp_ * C.stages + stage];
  }

  INLINE void start_load(int tile, int stage) const {
    const u32 col = from_lane(tiles_[tile].col() % C.block_cols, 0);
    const u32 row = from_lane(tiles_[tile].row, 0);
    if (!elect_one()) return;
    landed(stage).arrive_expecting(C.tile_bytes());
    load_box(shared_address(shared_memory) + offset(stage), map_, col, row, landed(stage),
             reads_once_);
  }

  // As in the stream kernel, a lane takes 16 neighbouring bytes of a row, and X's to match. Which
  // ones is chosen so that no two lanes meet in a bank.
  INLINE void add_tile(Accumulators& acc, u32 col, int stage, u32 phase) const {
    const int line = lane_id() / 4;
    const int chunk = lane_id() % 4 * kSteps;
    uint4 x[kSteps] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (line < C.tokens)
        x[step] = in_shared<uint4>(C.x_offset() + (line * C.x_pitch() + col) * 2)[chunk + step];
    }
    landed(stage).wait(phase);
    UNROLL
    for (int m = 0; m < C.tile_rows / 16; ++m) {
      UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int own = offset(stage) + 16 * m * kRowBytes +
                        swizzle<kRowBytes>(line * kRowBytes + (chunk + step) * 16);
        const uint4 low = *in_shared<uint4>(own);
        const uint4 high = *in_shared<uint4>(own + 8 * kRowBytes);
        mma_16x8<C.element>(acc[m][step], {low.x, high.x, low.y, high.y}, x[step].x, x[step].y);
        mma_16x8<C.element>(acc[m][step], {low.z, high.z, low.w, high.w}, x[step].z, x[step].w);
      }
    }
  }

  static INLINE void leave(Accumulators& acc, float* partial) {
    UNROLL
    for (int i = 0; i < C.tile_rows / 4; ++i) {
      float sum = 0;
      UNROLL
      for (int step = 0; step < kSteps; ++step) {
        sum += acc[i / 4][step][i % 4];
        acc[i / 4][step][i % 4] = 0;
      }
      const int token = lane_id() % 4 * 2 + i % 2;
      if (token < C.tokens) partial[token * C.tile_rows + i / 2 * 8 + lane_id() / 4] = sum;
    }
  }

  const TensorMap* const map_;
  const bool reads_once_;
  const int warp_;
  const GemvRun run_;
  const GemvTile* const tiles_;
};

// One row of all sides of some strips, for one token. Its operands are loaded when it is made, so
// that they arrive while the warps multiply.
template <GemvConfig C>
class GemvOutput {
 public:
  static INLINE int count() {
    return in_shared<GemvRun>(C.entries_offset())->strips / C.sides() * C.partial_floats();
  }

  INLINE GemvOutput(const LinearOperands& operands, i64 first_token, int index)
      : strips_(in_shared<GemvStrip>(C.entries_offset()) + C.warps +
                index / C.partial_floats() * C.sides()),
        inner_(index % C.partial_floats()),
        token_(first_token + inner_ / C.tile_rows),
        is_present_(index < count() && token_ < operands.batch && output(0) < operands.rows) {
    if (!is_present_) return;
    const RopeOperands& rope = operands.rope;
    const auto at = [](const void* base, i64 place) {
      return static_cast<const u16*>(base)[place];
    };
    UNROLL
    for (int side = 0; side < C.sides(); ++side) {
      const i64 row = output(side);
      if constexpr (C.epilogue.bias)
        bias_[side] = at(operands.bias, row + (kRotates ? 0 : side * operands.rows));
      if constexpr (C.epilogue.residual)
        residual_[side] = at(operands.residual, token_ * operands.residual_stride + row);
      if constexpr (kRotates) {
        cos_[side] = at(rope.cos, token_ * rope.stride + output(side) % C.rope.head_size);
        sin_[side] = at(rope.sin, token_ * rope.stride + output(side) % C.rope.head_size);
      }
    }
    if constexpr (kRotates) slot_ = rope.slot(token_);
  }

  INLINE void store(const LinearOperands& operands, const float* partials) const {
    if (!is_present_) return;
    const RopeOperands& rope = operands.rope;
    // With RoPE each side is an output of its own.
    constexpr int kOutputs = kRotates ? 2 : 1;
    float y[kOutputs];
    UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      y[i] = visit_output<C.element, C.epilogue>(
          {}, [&](int side) { return sum(i + side, partials); },
          [&](int side) { return bias_[i + side]; }, residual_[i]);
    }
    if constexpr (kRotates) {
      const auto widen = [](u16 bits) { return Number<C.element>::widen(bits); };
      if (output(0) < (C.rope.heads + C.rope.key_heads) * C.rope.head_size)
        rope.rotate<float>(y, {widen(cos_[0]), widen(cos_[1])}, {widen(sin_[0]), widen(sin_[1])},
                           slot_);
    }
    UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      const u16 rounded = Number<C.element>::narrow(y[i]);
      static_cast<u16*>(operands.y)[token_ * operands.y_stride + output(i)] = rounded;
      if constexpr (kRotates) {
        if (u16* const cached = rope.in_cache<C.element, C.rope>(slot_, output(i)))
          *cached = rounded;
      }
    }
  }

 private:
  static constexpr bool kRotates = C.rope.exists();

  INLINE u32 output(int side) const { return strips_[side].first_output + inner_ % C.tile_rows; }

  INLINE float sum(int side, const float* partials) const {
    const GemvStrip strip = strips_[side];
    float total = 0;
    UNROLL
    for (int i = 0; i < C.warps; ++i) {
      if (i < strip.slots) total += partials[(strip.slot + i) * C.partial_floats() + inner_];
    }
    return total;
  }

  const GemvStrip* strips_;
  u32 inner_;
  i64 token_;
  bool is_present_;
  u16 bias_[2] = {};
  u16 residual_[2] = {};
  u16 cos_[2] = {};
  u16 sin_[2] = {};
  int slot_ = -1;
};

// Brings X to shared memory. Construct it before waiting for the kernel ahead.
template <GemvConfig C, bool Norms = C.norm.kind != Norm::none>
class GemvInput {
 public:
  INLINE explicit GemvInput(const NormOperands& /*norm*/) {}

  template <class Meanwhile>
  INLINE auto load(const LinearOperands& operands, i64 first_token, Meanwhile meanwhile) const {
#pragma unroll 1
    for (int token = 0; token < C.tokens && first_token + token < operands.batch; ++token) {
      const u16* const from =
          static_cast<const u16*>(operands.x) + (first_token + token) * operands.x_stride;
      u16* const to = in_shared<u16>(C.x_offset()) + token * C.x_pitch();
      if (is_aligned(from)) {
        for (int col = threadIdx.x * kRun; col < C.cols; col += C.threads() * kRun)
          copy_async<16>(shared_address(to + col), from + col, true);
      } else {
#pragma unroll 1
        for (int col = threadIdx.x; col < C.cols; col += C.threads()) to[col] = from[col];
      }
    }
    commit_copies();
    const auto made = meanwhile();
    wait_for_copies<0>();
    return made;
  }
};

// The first CTA also leaves the normalized X to the caller.
template <GemvConfig C>
class GemvInput<C, true> {
 public:
  INLINE explicit GemvInput(const NormOperands& norm) : norm_(norm) {}

  template <class Meanwhile>
  INLINE auto load(const LinearOperands& operands, i64 first_token, Meanwhile meanwhile) const {
    typename TokenNorm<C.norm>::Row rows[C.tokens];
    UNROLL
    for (int token = 0; token < C.tokens; ++token)
      rows[token] = norm_.load(min(first_token + token, operands.batch - 1));
    const auto made = meanwhile();
    UNROLL
    for (int token = 0; token < C.tokens; ++token) {
      norm_.apply(rows[token], shared_memory + C.sums_offset() + token * C.norm.sums_bytes(),
                  [&](int first, const auto& values, int count) {
                    store_rounded<C.element, kRun>(
                        in_shared<u16>(C.x_offset()) + token * C.x_pitch() + first, values);
                    if (blockIdx.x == 0 && first_token + token < operands.batch)
                      norm_.store(first_token + token, first, values, count);
                  });
    }
    return made;
  }

 private:
  const TokenNorm<C.norm> norm_;
};

template <GemvConfig C>
INLINE void gemv(const LinearOperands& operands, const GemvTable& table,
                 const NormOperands& norm = {}) {
  const i64 token = token_tile() * C.tokens;
  if (token >= operands.batch) return;
  let_next_kernel_start();
  if (threadIdx.x == 0) prefetch_map(table.tiles);
  const int pitch = static_cast<int>(table.pitch);
  for (int i = threadIdx.x; i < pitch; i += C.threads())
    in_shared<uint2>(C.entries_offset())[i] =
        __ldg(reinterpret_cast<const uint2*>(table.entries) + i64{blockIdx.x} * pitch + i);
  const GemvInput<C> x(norm);
  for (int i = threadIdx.x; i < C.warps * C.stages; i += C.threads())
    in_shared<Barrier>(C.barriers_offset())[i].init(1);
  fence_barrier_init();
  if constexpr (C.padded_cols() > C.cols) {
    constexpr int kPadding = C.padded_cols() - C.cols;
    for (int i = threadIdx.x; i < C.tokens * kPadding; i += C.threads())
      in_shared<u16>(C.x_offset())[i / kPadding * C.x_pitch() + C.cols + i % kPadding] = 0;
  }
  __syncthreads();
  const GemvWarp<C> warp(table.tiles, operands.batch <= C.tokens);
  warp.fill_ring();

  wait_for_previous_kernel();
  const auto output = [&](int index) { return GemvOutput<C>(operands, token, index); };
  GemvOutput<C> own = x.load(operands, token, [&] { return output(threadIdx.x); });
  __syncthreads();
  float* const partials = in_shared<float>(C.entries_offset() + pitch * kGemvEntryBytes);
  warp.multiply(partials);
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < GemvOutput<C>::count(); index += C.threads()) {
    const GemvOutput<C> next = output(index + C.threads());
    own.store(operands, partials);
    own = next;
  }
}

}  // namespace kernels
