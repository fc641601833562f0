// How a band's accumulators leave. Each warp deals with its twins in the CTAs that split K: it
// sends them their pieces straight from its registers, adds what they sent of its own in a fixed
// order, and stores those. So no warp waits for another of its CTA.
#pragma once

#include "templates/linear/band/consumer.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/warp.cuh"

namespace kernels {

template <BandConfig C>
class BandOutput {
 public:
  INLINE BandOutput(const LinearOperands& operands, int warp)
      : operands_(operands),
        warp_(warp),
        token_(Cta::token() + warp / 4 % C.token_parts * C.slabs() * 64 + warp % 4 * 16),
        first_outputs_(band_control().head.first_output + warp / 4 / C.token_parts * C.rows),
        pieces_(kPerRow * __popc(__ballot_sync(kAllLanes, has_row(lane_id())))) {}

  INLINE void run(const BandAccumulators<C>& acc) const {
    if constexpr (C.splits > 1) wait_for_cluster();  // whose inboxes are then free
    if (token_ >= operands_.batch) return;
    Barrier& landed = band_control().inbox[warp_];
    constexpr BandConfig kConfig = C;
    if (C.splits > 1 && elect_one())
      landed.arrive_expecting(kConfig.pieces_of(Cta::split(), pieces_) * (C.splits - 1) *
                              C.piece_bytes());
    __syncwarp();
    TokenScale scales[2 * C.slabs()];
    if constexpr (C.epilogue.norm != Norm::none) wait_for_previous_kernel();
    UNROLL
    for (int i = 0; i < 2 * C.slabs(); ++i)
      scales[i] = load_scale<C.epilogue>(operands_, token_of({i / 2, i % 2, 0}));
    Piece own[kOwn] = {};
    UNROLL
    for (int index = 0; index < kPieces; ++index) {
      if (index % C.splits != Cta::split() && index < pieces_)
        send_piece(index % C.splits, index / C.splits, piece_of(acc, index));
    }
    UNROLL
    for (int index = 0; index < kPieces; ++index) {
      if (index % C.splits == Cta::split()) own[index / C.splits] = piece_of(acc, index);
    }
    // Addends are read ahead, and ever further as the finished pieces leave their registers.
    Addends addends[kOwn];
    UNROLL
    for (int i = 0; i < const_min(kOwn, kAhead); ++i) addends[i] = load_addends(i);
    if constexpr (C.splits > 1) landed.wait(0);
    UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (addends[i].output == BandHead::kNoOutput) break;
      add_inbox(i, own[i]);
      store(own[i], addends[i], scales);
      UNROLL
      for (int next = kAhead + 2 * i; next < kAhead + 2 * i + 2; ++next) {
        if (next < kOwn) addends[next] = load_addends(next);
      }
    }
  }

 private:
  using Cta = BandCta<C>;
  static constexpr int kSides = C.epilogue.sides();
  static constexpr int kPerRow = C.tile_rows / C.piece_outputs;
  static constexpr int kPieces = C.pieces();
  static constexpr int kOwn = C.pieces_of(0, kPieces);
  static constexpr int kEights = C.piece_outputs / 8;
  static constexpr int kQuads = C.slabs() * kSides * kEights;
  static constexpr int kStores = C.slabs() * kEights / 2;
  static constexpr int kLines = const_max(kSides, C.epilogue.bias_lines());
  static constexpr bool kLeaves = C.next_norm != Norm::none;
  static constexpr int kAhead =
      const_max(1, (consumer_registers(C.warpgroups()) - (kLeaves ? 56 : 40) - 4 * kQuads * kOwn) /
                       (4 * kStores + kLines * kEights + (kLeaves ? 5 : 1)));
  static_assert(kEights == 2 || kEights == 4, "a lane has the same outputs in each store");

  // A thread's part: for each slab, side and 8 outputs, two of each of two tokens.
  struct Piece {
    float quads[kQuads][4];
  };

  // Of a piece's 8 tokens by 8 outputs. Four make a store, in which each lane has a line of one.
  struct Square {
    int slab;
    int half;
    int eight;

    static INLINE Square of(int store, int index) {
      const int number = 4 * store + index;
      return {number / kEights / 2, number / kEights % 2, number % kEights};
    }
  };

  struct Addends {
    u32 output;  // the piece's first
    u32 bias[kLines][kEights];
    uint4 residual[kStores];
    Run<C.element, true> next_weights;
  };

  // Vacancies come last.
  INLINE bool has_row(int row) const {
    return row < C.rows && first_outputs_[row] != BandHead::kNoOutput;
  }

  static INLINE Piece piece_of(const BandAccumulators<C>& acc, int index) {
    Piece piece;
    UNROLL
    for (int i = 0; i < 4 * kQuads; ++i) {
      const int eight = index % kPerRow * kEights + i / 4 % kEights;
      const int line = index / kPerRow * kSides + i / 4 / kEights % kSides;
      // Rows that came in pairs were swizzled as such, which swaps them in every other eight.
      const int swap = C.pairs_rows() ? eight % 2 : 0;
      piece.quads[i / 4][i % 4] = acc[line][i / 4 / kEights / kSides][4 * eight + (i % 4 ^ swap)];
    }
    return piece;
  }

  // Of this thread's quad of the owner's i-th piece, from the split so many after the owner.
  INLINE u32 inbox_offset(int i, u32 after, int quad) const {
    return C.inboxes_offset() + warp_ * C.warp_inbox_bytes() +
           ((after - 1) * kOwn + i) * C.piece_bytes() + (quad * kWarpSize + lane_id()) * 16;
  }

  INLINE void send_piece(u32 owner, int i, const Piece& piece) const {
    const u32 after = (Cta::split() + C.splits - owner) % C.splits;
    UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      send(Cta::rank(Cta::sharer(), owner),
           shared_address(shared_memory) + inbox_offset(i, after, quad), piece.quads[quad],
           band_control().inbox[warp_]);
    }
  }

  INLINE void add_inbox(int i, Piece& piece) const {
    UNROLL
    for (int n = 0; n < (C.splits - 1) * kQuads; ++n) {
      const auto term = *reinterpret_cast<const Vector<float, 4>*>(
          shared_memory + inbox_offset(i, 1 + n / kQuads, n % kQuads));
      UNROLL
      for (int j = 0; j < 4; ++j) piece.quads[n % kQuads][j] += term.at[j];
    }
  }

  INLINE i64 token_of(Square square) const {
    return token_ + square.slab * 64 + square.half * 8 + lane_id() / 4;
  }

  // What this lane has of a store: where it lies in a matrix, and whether that is within Y.
  struct Line {
    i64 token;
    u32 output;
    bool exists;
  };

  INLINE Line line_of(int store, u32 first_output) const {
    const Square square = Square::of(store, lane_id() % 4);
    const u32 output = first_output + 8 * square.eight;
    return {token_of(square), output,
            token_of(square) < operands_.batch && output < operands_.rows};
  }

  INLINE Addends load_addends(int i) const {
    const u32 index = i * C.splits + Cta::split();
    Addends addends{index < pieces_
                        ? first_outputs_[index / kPerRow] + index % kPerRow * C.piece_outputs
                        : BandHead::kNoOutput};
    UNROLL
    for (int n = 0; n < C.epilogue.bias_lines() * kEights; ++n) {
      const u32 output = addends.output + n % kEights * 8 + lane_id() % 4 * 2;
      const auto* const bias = static_cast<const u16*>(operands_.bias);
      Words<4> pair;
      load_words(pair, bias + n / kEights * operands_.rows + output, output < operands_.rows);
      addends.bias[n / kEights][n % kEights] = pair.at[0];
    }
    UNROLL
    for (int store = 0; store < (C.epilogue.residual ? kStores : 0); ++store) {
      const Line line = line_of(store, addends.output);
      addends.residual[store] =
          load_cached(static_cast<const u16*>(operands_.residual) +
                          line.token * operands_.residual_stride + line.output,
                      line.exists);
    }
    if constexpr (kLeaves)
      addends.next_weights =
          operands_.next_norm.load_weights<C.element>(line_of(0, addends.output).output);
    return addends;
  }

  INLINE void store(const Piece& piece, const Addends& addends, const TokenScale* scales) const {
    UNROLL
    for (int store = 0; store < kStores; ++store) {
      const uint4 all = addends.residual[store];
      u32 pairs[4] = {all.x, all.y, all.z, all.w};
      if constexpr (C.epilogue.residual) transpose_in_quad(pairs);
      UNROLL
      for (int index = 0; index < 4; ++index) {
        const Square square = Square::of(store, index);
        float y[2];
        UNROLL
        for (int i = 0; i < 2; ++i) {
          y[i] = visit_output<C.element, C.epilogue>(
              scales[2 * square.slab + square.half],
              [&](int side) {
                return piece.quads[(square.slab * kSides + side) * kEights + square.eight]
                                  [2 * square.half + i];
              },
              [&](int line) {
                return static_cast<u16>(addends.bias[line][square.eight] >> 16 * i);
              },
              pairs[index] >> 16 * i);
        }
        pairs[index] = Number<C.element>::narrow_pair(y[0], y[1]);
      }
      const Line line = line_of(store, addends.output);
      const uint4 y = transpose_in_quad(pairs);
      store_if(static_cast<u16*>(operands_.y) + line.token * operands_.y_stride + line.output, y,
               line.exists);
      if constexpr (kLeaves) {
        operands_.next_norm.leave<C.next_norm>(line.token, line.output,
                                               Run<C.element>{{y.x, y.y, y.z, y.w}},
                                               addends.next_weights, line.exists);
      }
    }
  }

  const LinearOperands& operands_;
  const int warp_;
  const i64 token_;  // the warp's first
  const u32* const first_outputs_;
  const int pieces_;  // of the rows that the band has
};

}  // namespace kernels
