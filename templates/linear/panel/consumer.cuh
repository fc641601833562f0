// The consumers hold the accumulators of a group of tile rows in registers, and do what each step
// says.
#pragma once

#include "templates/common/epilogue.cuh"
#include "templates/common/weight_tile.cuh"
#include "templates/linear/panel/staged.cuh"
#include "templates/ptx/fp8.cuh"
#include "templates/ptx/warp.cuh"

namespace kernels {

template <PanelConfig C>
class PanelConsumer {
 public:
  INLINE PanelConsumer(const PanelOperands& operands, int warpgroup)
      : operands_(operands),
        first_token_(warpgroup / C.row_parts() * C.warpgroup_tokens()),
        first_row_(warpgroup % C.row_parts() * C.warpgroup_rows()) {}

  INLINE void run() {
    if constexpr (C.sums_statistics) scale_.sum_up(operands_.deferred, 0, operands_.batch);
    while (true) {
      for_each_accumulator([](float& sum) {
        sum = 0;
        pin_register(sum);
      });
      Step step = next_step();
      while (true) {
        // The products need a loop to themselves. In one with the zeros, the assembler takes their
        // descriptors out of the uniform registers, and narrow products run a sixth slower.
        for (; step.info.kind() == StepKind::multiply; step = next_step()) {
          multiply(step);
          wgmma_wait<0>();
          release_slot<C>(slot_of(step_), 1);
        }
        if (step.info.kind() != StepKind::zeros) break;
        write_zeros(step.offset);
        pass_to_storer();
        step = next_step();
      }
      if (step.info.kind() == StepKind::exit) break;
      for_each_accumulator(pin_register);
      output<0>(step);
    }
    pass_to_storer();
  }

 private:
  static constexpr bool kTransposed = C.feed == Feed::transposed;
  static constexpr int kOutputRows = C.output_rows();
  static constexpr int kXRowBytes = C.panel_cols * C.value_bytes();
  static constexpr int kYRowBytes = C.output_box_cols() * C.y_bytes();
  static constexpr int kSlabs = kTransposed ? 1 : C.warpgroup_tokens() / 64;
  static constexpr int kWidth = kTransposed ? C.warpgroup_tokens() : C.tile_rows;
  static constexpr int kSlab16 = 64 * kXRowBytes / 16;
  using Scale = HeldScale<C.epilogue.norm, kConsumerWarps<C> * kWarpSize, C.tokens>;
  using Tile = WeightTile<C.tile()>;
  using Accumulators = float[C.accumulators_per_row()];
  using Fragments = u32[kSlabs][C.panel_cols / 16][4];

  static INLINE int warp() { return threadIdx.x / kWarpSize % 4; }

  template <class Action>
  INLINE void for_each_accumulator(Action action) {
    UNROLL
    for (int row = 0; row < C.slots(); ++row) {
      UNROLL
      for (int i = 0; i < C.accumulators_per_row(); ++i) action(acc_[row][i]);
    }
  }

  struct Step {
    u64 bits;
    StepInfo info;
    u32 offset;
  };

  INLINE Step next_step() {
    const u32 slot = slot_of(++step_);
    ring().full[slot].wait(phase_of(step_));
    const uint4 head = *reinterpret_cast<const uint4*>(&ring().records[slot]);
    return {u64{head.y} << 32 | head.x, {head.z}, ring().locations[slot].offset};
  }

  INLINE void pass_to_storer() {
    if (threadIdx.x == 0) ring().staged_slot[staged_slot_of(outputs_)] = slot_of(step_);
    fence_shared_for_tma();
    __syncwarp();
    if (lane_id() == 0) ring().staged[staged_slot_of(outputs_)].arrive();
    ++outputs_;
  }

  INLINE void multiply(const Step& step) {
    u64 bits = step.bits;
    u32 panel = step.offset + first_token_ * kXRowBytes;
    const u32 panels_bytes = step.info.panels() * C.panel_bytes();
    u32 w16 = Tile::address16(ring_address(step.offset + panels_bytes), first_row_);
    const u32* scale = ring().records[slot_of(step_)].list + step.info.panels();
#pragma unroll 1
    for (int left = step.info.panels(); left != 0; --left) {
      Fragments x;
      if constexpr (C.feed == Feed::registers) load_fragments(x, panel);
      const u32 x16 = descriptor_address(ring_address(panel));
      UNROLL
      for (int bit = 0; bit < C.bits_per_panel(); ++bit) {
        if ((bits >> bit & 1) == 0) continue;
        if constexpr (C.fp8) {
          multiply_fp8(acc_[bit % C.slots()], panel, bit / C.slots(), w16,
                       __uint_as_float(*scale++));
        } else {
          wgmma_fence();
          multiply_tile(acc_[bit % C.slots()], x, x16, bit / C.slots(), w16);
          wgmma_commit();
        }
        w16 += C.tile_bytes() / 16;
      }
      if constexpr (C.feed == Feed::registers) wgmma_wait<0>();
      panel += C.panel_bytes();
      bits >>= C.bits_per_panel() % 64;
    }
  }

  INLINE void load_fragments(Fragments& x, u32 panel) const {
    const u32 own = (warp() * 16 + lane_id() % 16) * kXRowBytes + lane_id() / 16 * 16;
    UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL
      for (int k = 0; k < C.panel_cols / 16; ++k) {
        load_matrices(x[slab][k], ring_address(panel) + slab * kSlab16 * 16 +
                                      swizzle<kXRowBytes>(own + k * 32));
      }
    }
  }

  static INLINE void multiply_tile(Accumulators& acc, const Fragments& x, u32 x16, int part,
                                   u32 w16) {
    UNROLL
    for (int k = 0; k < C.tile_cols / 16; ++k) {
      const int panel_k = part * C.tile_cols / 16 + k;
      const u64 w_tile = Tile::descriptor(w16, k);
      UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        float* const d = acc + slab * kWidth / 2;
        const u64 x_tile = tile_descriptor<kXRowBytes>(x16 + slab * kSlab16 + 2 * panel_k);
        if constexpr (kTransposed) {
          wgmma<C.element, kWidth, C.w_transposed>(d, w_tile, x_tile);
        } else if constexpr (C.feed == Feed::registers) {
          wgmma<C.element, kWidth, C.w_transposed>(d, x[slab][panel_k], w_tile);
        } else {
          wgmma<C.element, kWidth, false, C.w_transposed>(d, x_tile, w_tile);
        }
      }
    }
  }

  // Each slab's product is scaled and added while the next one's is under way, or another
  // warpgroup's.
  INLINE void multiply_fp8(Accumulators& acc, u32 panel, int part, u32 w16, float w_scale) const {
    constexpr int kAtOnce = C.slabs_at_once();
    constexpr int kSteps = C.tile_cols / 32;
    const u32 x16 = descriptor_address(ring_address(panel)) + 2 * part * kSteps;
    const float* const x_scales =
        reinterpret_cast<float*>(ring().bytes + panel - first_token_ * kXRowBytes + C.x_bytes()) +
        first_token_ + warp() * 16 + lane_id() / 4;
    UNROLL
    for (int first = 0; first < kSlabs; first += kAtOnce) {
      float products[kAtOnce][kWidth / 2];
      float scales[kAtOnce][2];
      wgmma_fence();
      UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const auto x_tile = [&](int k) {
          return tile_descriptor<kXRowBytes>(x16 + (first + i) * kSlab16 + 2 * k);
        };
        wgmma_fp8<kWidth, Into::nothing>(products[i], x_tile(0), Tile::descriptor(w16, 0));
        UNROLL
        for (int k = 1; k < kSteps; ++k)
          wgmma_fp8<kWidth, Into::accumulator>(products[i], x_tile(k), Tile::descriptor(w16, k));
        wgmma_commit();
      }
      UNROLL
      for (int i = 0; i < 2 * kAtOnce; ++i)
        scales[i / 2][i % 2] = w_scale * x_scales[(first + i / 2) * 64 + i % 2 * 8];
      UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (i + 1 < kAtOnce) {
          wgmma_wait<kAtOnce / 2>();
        } else {
          wgmma_wait<0>();
        }
        pin_registers(products[i]);
        UNROLL
        for (int j = 0; j < kWidth / 2; ++j)
          acc[(first + i) * kWidth / 2 + j] += scales[i][j / 2 % 2] * products[i][j];
      }
    }
  }

  static INLINE void write_zeros(u32 offset) {
    for (int i = threadIdx.x * 16; i < C.output_bytes(); i += kConsumerWarps<C> * kWarpSize * 16) {
      *reinterpret_cast<uint4*>(ring().bytes + offset + i) = {};
    }
  }

  // Recursion, since the accumulators stay in registers only if every index into them is a
  // constant.
  template <int First>
  INLINE void output(const Step& step) {
    constexpr int kRows = const_min(kOutputRows, C.group - First);
    const u32 addends = step.offset + step.info.rows() * C.output_bytes();
    auto* const scales =
        reinterpret_cast<float*>(ring().bytes + addends + C.lines() * C.line_bytes());
    if constexpr (C.sums_statistics) put_scales(scales);
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (i >= step.info.rows()) continue;
      const u32 offset = step.offset + i * C.output_bytes();
      const u32 lines = addends + i * C.addends_pitch();
      if constexpr (C.fp8_output) {
        write_fp8(First + i, offset, lines, ring().records[slot_of(step_)].list[i]);
      } else {
        write_output(First + i, offset, lines, scales);
        if constexpr (C.rope.exists()) {
          rotate_staged_head<C>(operands_, offset, in_batch(0),
                                ring().records[slot_of(step_)].list[i] / C.rope.head_size);
        }
      }
    }
    if constexpr (C.next_norm != Norm::none)
      leave_staged_rows<C>(operands_.next_norm, ring().records[slot_of(step_)], step.offset,
                           in_batch(0), operands_.batch);
    pass_to_storer();
    if constexpr (First + kRows < C.group) {
      if (step.info.kind() != StepKind::last_output) output<First + kRows>(next_step());
    }
  }

  // Such a kernel is meant for one tile of tokens, whose scales it holds from the start.
  INLINE void put_scales(float* scales) const {
    Scale own = scale_;
    if (in_batch(0) != 0) own.sum_up(operands_.deferred, in_batch(0), operands_.batch);
    own.put(scales);
    wait_for_consumers<C>();
  }

  INLINE u32 in_batch(int token) const { return ring().locations[slot_of(step_)].token + token; }

  // A token's outputs lie in one quad of lanes, which finds their scale.
  INLINE void write_fp8(int row, u32 offset, u32 bias_offset, u32 column) const {
    const u16* const bias = reinterpret_cast<u16*>(ring().bytes + bias_offset) + lane_id() % 4 * 2;
    UNROLL
    for (int line = 0; line < 2 * kSlabs; ++line) {
      const int token = first_token_ + line / 2 * 64 + warp() * 16 + line % 2 * 8 + lane_id() / 4;
      float y[kFp8Group / 4];
      float largest = 0;
      UNROLL
      for (int i = 0; i < kFp8Group / 4; ++i) {
        const int col = i / 2 * 8 + i % 2;
        const float sum = acc_[col / kWidth * C.group + row]
                              [line / 2 * kWidth / 2 + col % kWidth / 8 * 4 + line % 2 * 2 + i % 2];
        y[i] = visit_output<C.element, C.epilogue>(
            {}, [&](int) { return sum; }, [&](int) { return bias[col]; });
        largest = fmaxf(largest, fabsf(y[i]));
      }
      const float scale = fp8_scale(largest_of_quad(largest));
      const float factor = fast_reciprocal(scale);
      UNROLL
      for (int i = 0; i < kFp8Group / 4; i += 2) {
        *reinterpret_cast<u16*>(ring().bytes + offset +
                                swizzle<128>(token * 128 + 4 * i + lane_id() % 4 * 2)) =
            narrow_to_fp8(y[i] * factor, y[i + 1] * factor);
      }
      const u32 own = in_batch(token);
      if (lane_id() % 4 == 0 && own < operands_.batch) {
        static_cast<float*>(
            operands_.y_scales)[column / kFp8Group * operands_.y_scales_stride + own] = scale;
      }
    }
  }

  // Every eight accumulators of a thread are its part of 16 tokens by 16 outputs.
  INLINE void write_output(int row, u32 offset, u32 bias_offset, const float* scales) const {
    constexpr int kSquares = C.accumulators_per_row() / 8;
    UNROLL
    for (int square = 0; square < C.outputs() / C.tile_rows * kSquares; ++square) {
      const int layer = square / kSquares;
      const int i = square % kSquares;
      const int along = i % (kWidth / 16) * 16;
      const int across = i / (kWidth / 16) * 64 + warp() * 16;
      write_square(layer * C.group + row, 8 * i, offset, bias_offset, scales,
                   first_token_ + (kTransposed ? along : across),
                   layer * C.tile_rows + first_row_ + (kTransposed ? across : along));
    }
  }

  // The eight from `first` on. A gate's second side is the next layer of the row's stack.
  INLINE void write_square(int row, int first, u32 offset, u32 bias_offset, const float* scales,
                           int token, int col) const {
    const int lane = lane_id();
    const int own_token = kTransposed ? lane / 16 * 8 + lane % 8 : lane % 16;
    const int own_col = col + (kTransposed ? lane / 8 % 2 : lane / 16) * 8;
    const u32 address = ring_address(offset) +
                        (col / C.output_box_cols() * C.tokens + token) * kYRowBytes +
                        swizzle<kYRowBytes>(own_token * kYRowBytes + own_col * 2 % kYRowBytes);
    const u16* const bias = reinterpret_cast<u16*>(ring().bytes + bias_offset) + col;

    u32 pairs[4] = {};
    if constexpr (C.epilogue.residual) load_matrices<kTransposed>(pairs, address);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      float y[2];
      UNROLL
      for (int j = 0; j < 2; ++j) {
        const int in_a = i % 2 * 8 + lane / 4;
        const int in_b = i / 2 * 8 + lane % 4 * 2 + j;
        y[j] = visit_output<C.element, C.epilogue>(
            Scale::get(scales, token + (kTransposed ? in_b : in_a)),
            [&](int side) { return acc_[side * C.group + row][first + 2 * i + j]; },
            [&](int line) { return bias[line * C.line_bytes() / 2 + (kTransposed ? in_a : in_b)]; },
            pairs[i] >> 16 * j);
      }
      pairs[i] = Number<C.element>::narrow_pair(y[0], y[1]);
    }
    store_matrices<kTransposed>(address, pairs);
  }

  const PanelOperands& operands_;
  const int first_token_;
  const int first_row_;
  u32 step_ = ~0U;
  u32 outputs_ = 0;
  Scale scale_;
  Accumulators acc_[C.slots()];
};

}  // namespace kernels
