// How a job of the mixed kernel ends. Every eight accumulators of a thread are its part of a piece
// of 16 tokens. The CTAs of a split job take the pieces in turn, and send each other their sums.
// In a gated layer, the warpgroup with U then hands its own to the one before it, which has G.
#pragma once

#include "templates/linear/mixed/jobs.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/warp.cuh"
#include "templates/ptx/wgmma.cuh"

namespace kernels {

template <MixedConfig C>
class MixedOutput {
 public:
  INLINE MixedOutput(const LinearOperands& operands, int warp)
      : operands_(operands), warpgroup_(warp / 4) {}

  // One thread calls this for each warpgroup, before the cluster's barrier.
  static INLINE void open_inbox(int warpgroup) {
    const u32 own_pieces = (C.pieces() + C.split - 1 - rank()) / C.split;
    inbox(warpgroup).init(1);
    inbox(warpgroup).arrive_expecting(own_pieces * (C.split - 1) * kPieceBytes);
  }

  // `first` is that of the warp's 16 outputs.
  INLINE void store(const float* acc, const MixedJob& job, u32 first) {
    if constexpr (C.split > 1) send_to_others(acc);
    wait_for_previous_kernel();
    const Addends addends = load_addends(job, first);
    if constexpr (C.split > 1) inbox(warpgroup_).wait(0);
    UNROLL
    for (int piece = 0; piece < C.pieces(); ++piece) {
      if (piece % C.split != rank() || piece * kPieceTokens >= job.tokens) continue;
      Piece sides[2] = {};
      UNROLL
      for (int i = 0; i < 8; ++i) sides[0].at[i] = acc[8 * piece + i];
      UNROLL
      for (int other = 0; other < C.split - 1; ++other) add(sides[0], in_inbox(piece, other));
      if (!C.epilogue.gated || hand_over(sides)) finish(sides, addends, job, piece, first);
    }
  }

 private:
  using Piece = Vector<float, 8>;
  static constexpr int kHalf = kPieceBytes / 2;

  static constexpr int kScales = (C.tokens + kWarpSize - 1) / kWarpSize;

  struct Addends {
    u16 biases[const_max(1, C.epilogue.bias_lines())][2];  // of the thread's two rows
    TokenScale scales[kScales];                            // the lanes take the tokens in turn
    Run<C.element, true> next_weights;
  };

  static INLINE u32 rank() { return blockIdx.x % C.split; }

  static INLINE Barrier& inbox(int warpgroup) {
    return reinterpret_cast<Barrier*>(shared_memory + C.inbox_barriers_offset())[warpgroup];
  }

  // Of this thread's first four sums in a piece of shared memory. The others lie kHalf later.
  static INLINE u32 own_part(u32 offset, u32 piece) {
    return offset + piece * kPieceBytes + threadIdx.x % kWarpgroupSize * 16;
  }

  INLINE u32 in_inbox(int piece, u32 other) const {
    return own_part(C.inbox_offset(),
                    warpgroup_ * C.inbox_pieces() + piece / C.split * (C.split - 1) + other);
  }

  static INLINE Vector<float, 4>& four_at(u32 offset) {
    return *reinterpret_cast<Vector<float, 4>*>(shared_memory + offset);
  }

  static INLINE void add(Piece& total, u32 offset) {
    const Vector<float, 4> halves[2] = {four_at(offset), four_at(offset + kHalf)};
    UNROLL
    for (int i = 0; i < 8; ++i) total.at[i] += halves[i / 4].at[i % 4];
  }

  INLINE void send_to_others(const float* acc) const {
    wait_for_cluster();
    UNROLL
    for (int half = 0; half < 2 * C.pieces(); ++half) {
      const u32 owner = half / 2 % C.split;
      if (owner == rank()) continue;
      const u32 to = in_inbox(half / 2, rank() - (rank() > owner ? 1 : 0)) + half % 2 * kHalf;
      const float* const own = acc + 4 * half;
      send(owner, shared_address(shared_memory) + to, {own[0], own[1], own[2], own[3]},
           inbox(warpgroup_));
    }
  }

  // True in the warpgroup with G. The two buffers alternate, so one barrier for each piece will do.
  INLINE bool hand_over(Piece (&sides)[2]) {
    const bool is_first = warpgroup_ % 2 == 0;
    const u32 offset = own_part(C.handover_offset(), warpgroup_ / 2 * 2 + buffer_);
    buffer_ ^= 1;
    if (!is_first) {
      const float* const own = sides[0].at;
      four_at(offset) = {own[0], own[1], own[2], own[3]};
      four_at(offset + kHalf) = {own[4], own[5], own[6], own[7]};
    }
    wait_at_named_barrier(1 + warpgroup_ / 2, 2 * kWarpgroupSize);
    if (is_first) add(sides[1], offset);
    return is_first;
  }

  // A row past the last reads the last one's, and is not stored.
  INLINE Addends load_addends(const MixedJob& job, u32 first) const {
    Addends addends = {};
    if constexpr (C.epilogue.bias) {
      const u16* const bias = bias_of<C.element, C.epilogue>(operands_, job.expert);
      UNROLL
      for (int i = 0; i < 2 * C.epilogue.bias_lines(); ++i) {
        const u32 row = first + i % 2 * 8 + lane_id() / 4;
        addends.biases[i / 2][i % 2] =
            bias[i / 2 * operands_.rows + min(row, u32(operands_.rows) - 1)];
      }
    }
    UNROLL
    for (int i = 0; i < kScales; ++i)
      addends.scales[i] =
          load_scale<C.epilogue>(operands_, job.first_token + i * kWarpSize + lane_id());
    if constexpr (C.next_norm != Norm::none)
      addends.next_weights = operands_.next_norm.load_weights<C.element>(first + lane_id() % 2 * 8);
    return addends;
  }

  static INLINE TokenScale scale_of(const Addends& addends, int piece, int token) {
    if constexpr (C.epilogue.norm == Norm::none) return {};
    const TokenScale& held = addends.scales[piece * kPieceTokens / kWarpSize];
    const int lane = piece * kPieceTokens % kWarpSize + token;
    return {__shfl_sync(kAllLanes, held.factor, lane),
            C.epilogue.norm == Norm::layer ? __shfl_sync(kAllLanes, held.shift, lane) : 0};
  }

  // Two transposes give a lane eight neighbouring outputs of one token. Each is its own inverse, so
  // the residual comes the same way back.
  INLINE void finish(const Piece (&sides)[2], const Addends& addends, const MixedJob& job,
                     int piece, u32 first) const {
    const u32 row = first + lane_id() % 2 * 8;
    const u32 own = piece * kPieceTokens + lane_id() / 2 % 2 * 8 + lane_id() / 4;
    const bool is_inside = row < operands_.rows && own < job.tokens;
    const i64 token = job.first_token + own;
    u32 words[4] = {};
    if constexpr (C.epilogue.residual) {
      const uint4 eight = load_cached(
          static_cast<const u16*>(operands_.residual) + token * operands_.residual_stride + row,
          is_inside);
      words[0] = eight.x, words[1] = eight.y, words[2] = eight.z, words[3] = eight.w;
      transpose_in_quad(words);
    }
    UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const u32 residuals = C.epilogue.residual ? transpose_8x8(words[pair]) : 0;
      const auto output = [&](int i) {
        return visit_output<C.element, C.epilogue>(
            scale_of(addends, piece, pair / 2 * 8 + lane_id() % 4 * 2 + i),
            [&](int side) { return sides[side].at[2 * pair + i]; },
            [&](int line) { return addends.biases[line][pair % 2]; },
            static_cast<u16>(residuals >> 16 * i));
      };
      words[pair] = transpose_8x8(Number<C.element>::narrow_pair(output(0), output(1)));
    }
    const uint4 y = transpose_in_quad(words);
    store_if(static_cast<u16*>(operands_.y) + token * operands_.y_stride + row, y, is_inside);
    if constexpr (C.next_norm != Norm::none) {
      operands_.next_norm.leave<C.next_norm>(token, row, Run<C.element>{{y.x, y.y, y.z, y.w}},
                                             addends.next_weights, is_inside);
    }
  }

  const LinearOperands& operands_;
  const int warpgroup_;
  u32 buffer_ = 0;
};

}  // namespace kernels
