// The split-K reduction, with which a work item ends. The warps' accumulators, perhaps of different
// slices of k, meet in shared memory. The parts of a row take its tokens in turn, and send each
// other the accumulators of those. All is added in a fixed order, and leaves in coalesced stores.
// In a gated layer, the first half of the slices is G's and the second U's, and no row is split.
// With RoPE, the owner of a token gets all rows of the cluster's head, and rotates it.
//
// Few warps run this, and only once, so every instruction adds to the kernel's time. Hence a thread
// keeps to the same outputs, and only steps through the tokens.
#pragma once

#include "templates/linear/work_item.cuh"
#include "templates/ptx/barrier.cuh"

namespace kernels {

// `C` is a SplitKConfig with threads() and staging(). The CTA's first `Threads` threads
// all construct this, once the memory is free, and all call store(). The others exit.
template <auto C, int Threads = C.threads()>
class Reduction {
 public:
  INLINE Reduction(const LinearOperands& operands, i64 token, const WorkItem& item)
      : operands_(operands), token_(token), item_(item) {
    if constexpr (kStaging.cluster > 1) {
      if (threadIdx.x == 0) {
        inbox().init(1);
        const u32 senders = item.parts() - (kStaging.by_heads ? 0 : 1);
        inbox().arrive_expecting(own_tokens() * senders * item.outputs() * 4);
        fence_barrier_init();
      }
      __syncwarp();
      arrive_at_cluster();
    }
  }

  using Scale = HeldScale<C.epilogue.norm, Threads, C.tokens>;

  // What deferred norms can do ahead of the products.
  static INLINE Scale begin_norms(const LinearOperands& operands, i64 token, const WorkItem& item) {
    if (kLeaves && threadIdx.x * kStatisticsGroup < item.outputs()) {
      prefetch_to_l2(
          static_cast<const Stored<C.element>*>(operands.next_norm.weight) +
          output_of<C.epilogue>(operands, item.first_output + threadIdx.x * kStatisticsGroup));
    }
    Scale scale;
    if constexpr (C.sums_statistics) scale.sum_up(operands.deferred, token, operands.batch);
    return scale;
  }

  INLINE void put(const Scale& scale) const {
    if constexpr (C.sums_statistics) scale.put(scales());
  }

  // A warp's accumulators of 16 rows by 8 columns, which start at `token` and `row` of the CTA's.
  INLINE void put(const float* acc, int slice, int token, int row) const {
    const int line = lane_id() / 4;
    const int pair = lane_id() % 4 * 2;
    if constexpr (kStaging.transposed) {
      float* const own = at(slice * C.tokens + token + pair, row + line);
      UNROLL
      for (int i = 0; i < 4; ++i) own[i % 2 * kStaging.stride() + i / 2 * 8] = acc[i];
    } else {
      float* const own = at(slice * C.tokens + token + line, row + pair);
      *reinterpret_cast<float2*>(own) = {acc[0], acc[1]};
      if (C.tokens > 8) *reinterpret_cast<float2*>(own + 8 * kStaging.stride()) = {acc[2], acc[3]};
    }
  }

  template <int TokenTiles, int RowTiles>
  INLINE void put(const float (&acc)[TokenTiles][RowTiles][4], int slice, int token,
                  int row) const {
    UNROLL
    for (int m = 0; m < TokenTiles; ++m) {
      UNROLL
      for (int n = 0; n < RowTiles; ++n) put(acc[m][n], slice, token + 16 * m, row + 8 * n);
    }
  }

  INLINE void store() const {
    if constexpr (kStaging.by_heads) {
      store_head();
    } else {
      store_rows();
    }
  }

 private:
  static constexpr Staging kStaging = C.staging();
  static constexpr int kSides = C.epilogue.sides();
  static_assert(kStaging.slices % kSides == 0 && (kSides == 1 || kStaging.cluster == 1),
                "a gate needs both whole accumulators");
  // Lanes that read more than 16 bytes each would meet in the banks. They read less where there
  // would be too few vectors to go round.
  static constexpr int kShare = C.tokens * kStaging.tile_rows / Threads;
  static constexpr int kSize = const_min(C.y_vector, kShare >= 4 ? 4 : kShare >= 2 ? 2 : 1);
  static constexpr u32 kAcross = const_min(kStaging.tile_rows / kSize, Threads);
  static constexpr u32 kDown = Threads / kAcross;
  // So many tokens are read before any is written, which the compiler cannot know that it may do.
  static constexpr int kAtOnce = const_max(
      1, const_min(kStaging.slices > 1 ? 1 : 4, C.tokens / kDown / const_min(kStaging.cluster, 4)));
  static constexpr bool kLeaves = C.next_norm != Norm::none;
  static constexpr u32 kRuns = const_max(1, kStaging.tile_rows / kRun);  // of a token
  using Accumulators = Vector<float, kSize>;
  using Column = OutputColumn<C.element, C.epilogue, kSize>;

  static INLINE float* at(u32 line, u32 row) {
    return reinterpret_cast<float*>(shared_memory) + line * kStaging.stride() + row;
  }

  static INLINE float* scales() {
    return reinterpret_cast<float*>(shared_memory + kStaging.scales_offset());
  }

  // Of one of the CTA's tokens.
  INLINE TokenScale scale_of(u32 token) const {
    if constexpr (C.sums_statistics) return Scale::get(scales(), token);
    return load_scale<C.epilogue>(operands_, token_ + token);
  }

  static INLINE Barrier& inbox() {
    return *reinterpret_cast<Barrier*>(shared_memory + kStaging.barrier_offset());
  }

  INLINE u32 part() const { return kStaging.cluster > 1 ? item_.part() : 0; }
  INLINE u32 parts() const { return kStaging.cluster > 1 ? item_.parts() : 1; }
  INLINE u32 over_parts(u32 small) const {
    return kStaging.cluster > 1 ? small * (65536 / parts() + 1) >> 16 : small;
  }
  INLINE u32 tokens() const { return tokens_from<C>(operands_, token_); }
  INLINE u32 own_tokens() const { return over_parts(tokens() + parts() - 1 - part()); }

  // Where the owner's n-th token has what the part so many ranks after the owner sent.
  INLINE float* in_inbox(u32 n, u32 after, u32 row) const {
    return at(kStaging.slices * C.tokens + n * (parts() - 1) + after - 1, row);
  }

  static INLINE void add(Accumulators& total, const float* more) {
    const Accumulators term = *reinterpret_cast<const Accumulators*>(more);
    UNROLL
    for (int i = 0; i < kSize; ++i) total.at[i] += term.at[i];
  }

  static INLINE Accumulators of_side(int side, u32 token, u32 row) {
    constexpr int kSlices = kStaging.slices / kSides;
    Accumulators total =
        *reinterpret_cast<const Accumulators*>(at(side * kSlices * C.tokens + token, row));
    UNROLL
    for (int slice = 1; slice < kSlices; ++slice)
      add(total, at((side * kSlices + slice) * C.tokens + token, row));
    return total;
  }

  template <class Action>
  INLINE void for_each_row(Action action) const {
    if (threadIdx.x >= kAcross * kDown) return;
#pragma unroll 1
    for (int row = threadIdx.x % kAcross * kSize; row < item_.outputs(); row += kAcross * kSize) {
      action(row);
      if (kAcross * kSize >= kStaging.tile_rows) break;
    }
  }

  static INLINE u32 first_line() { return threadIdx.x / kAcross; }

  // Calls write(n, read(n)) for this thread's share of the numbers below `count`, ascending.
  template <class Read, class Write>
  static INLINE void for_each(u32 count, Read read, Write write) {
    u32 n = first_line();
#pragma unroll 1
    for (; kAtOnce > 1 && n + (kAtOnce - 1) * kDown < count; n += kAtOnce * kDown) {
      decltype(read(0)) values[kAtOnce];
      UNROLL
      for (int i = 0; i < kAtOnce; ++i) values[i] = read(n + i * kDown);
      UNROLL
      for (int i = 0; i < kAtOnce; ++i) write(n + i * kDown, values[i]);
    }
#pragma unroll 1
    for (; n < count; n += kDown) write(n, read(n));
  }

  INLINE void send_to_others(u32 row) const {
    for_each(
        tokens(), [&](u32 token) { return of_side(0, token, row); },
        [&](u32 token, const Accumulators& acc) {
          const u32 n = over_parts(token);
          const u32 owner = token - n * parts();
          if (owner == part()) return;
          const u32 after = part() - owner + (part() < owner ? parts() : 0);
          send(blockIdx.x % kStaging.cluster - part() + owner,
               shared_address(in_inbox(n, after, row)), acc.at, inbox());
        });
  }

  INLINE void store_own(u32 row) const {
    struct Terms {
      Accumulators sides[kSides];
      typename Column::Values residual;
      TokenScale scale;
    };
    Column column(operands_, token_ + part() + first_line() * parts(),
                  output_of<C.epilogue>(operands_, item_.first_output + row), kDown * parts());
    for_each(
        own_tokens(),
        [&](u32 n) {
          Terms terms;
          UNROLL
          for (int side = 0; side < kSides; ++side)
            terms.sides[side] = of_side(side, part() + n * parts(), row);
          terms.residual = column.next_residual();
          terms.scale = scale_of(part() + n * parts());
          UNROLL
          for (int after = 1; after < kStaging.cluster; ++after) {
            if (after < parts()) add(terms.sides[0], in_inbox(n, after, row));
          }
          return terms;
        },
        [&](u32 n, const Terms& terms) {
          const Accumulators y = column.store_next(
              terms.scale, [&](int side, int i) { return terms.sides[side].at[i]; },
              terms.residual);
          if (kLeaves) *reinterpret_cast<Accumulators*>(at(part() + n * parts(), row)) = y;
        });
  }

  // The i-th run of the outputs that the CTA owns, which have taken their accumulators' places.
  struct OwnRun {
    u32 n;
    u32 row;
    u32 output;  // past the last, if the work item has no such row
  };

  INLINE OwnRun own_run(u32 i) const {
    const u32 row = i % kRuns * kRun;
    return {i / kRuns, row,
            row < item_.outputs() ? u32(output_of<C.epilogue>(operands_, item_.first_output + row))
                                  : u32(operands_.rows)};
  }

  INLINE auto load_next_weights(u32 i) const {
    return operands_.next_norm.template load_weights<C.element>(own_run(i).output);
  }

  INLINE void leave_for_next_norm(Run<C.element, true> weights) const {
    wait_at_named_barrier(1, Threads);
#pragma unroll 1
    for (u32 i = threadIdx.x; i - lane_id() < own_tokens() * kRuns; i += Threads) {
      const OwnRun run = own_run(i);
      const bool is_present = run.n < own_tokens() && run.output < operands_.rows;
      const u32 token = is_present ? part() + run.n * parts() : 0;
      const auto y = *reinterpret_cast<const Vector<float, kRun>*>(at(token, run.row));
      operands_.next_norm.template leave<C.next_norm>(token_ + token, run.output, y.at, weights,
                                                      is_present);
      if (Threads % kRuns != 0) weights = load_next_weights(i + Threads);
    }
  }

  INLINE void store_rows() const {
    [[maybe_unused]] Run<C.element, true> weights;
    if constexpr (kLeaves) weights = load_next_weights(threadIdx.x);
    wait_at_named_barrier(1, Threads);
    if constexpr (kStaging.cluster > 1) {
      wait_for_cluster();
      if (item_.parts() > 1) {
        for_each_row([&](int row) { send_to_others(row); });
        inbox().wait(0);
      }
    }
    for_each_row([&](int row) { store_own(row); });
    if constexpr (kLeaves) leave_for_next_norm(weights);
  }

  // The owner's n-th token has the tile of each rank. Those of a whole head lie together.
  static INLINE float* in_head_inbox(u32 n, u32 rank, u32 row) {
    return at(kStaging.slices * C.tokens, (n * kStaging.cluster + rank) * kStaging.tile_rows + row);
  }

  INLINE void store_head() const {
    using Share = HeadShare<C.element, C.rope>;
    constexpr u32 kCluster = kStaging.cluster;
    constexpr u32 kTeams = Threads / C.rope.team();
    static_assert(kCluster > 1 && kCluster * kStaging.tile_rows % C.rope.head_size == 0);
    const RopeOperands& rope = operands_.rope;
    const int head = item_.first_output / C.rope.head_size;
    const auto token_of = [&](u32 n) { return token_ + part() + n * kCluster; };
    const auto share_of = [&](u32 n) { return Share(rope, token_of(n), head, n < own_tokens()); };
    u32 n = threadIdx.x / C.rope.team();
    Share share = share_of(n);
    const auto weights = Share::load_weights(rope, head);
    typename Share::Halves bias[const_max(1, C.epilogue.bias_lines())];
    UNROLL
    for (int line = 0; line < C.epilogue.bias_lines(); ++line)
      bias[line] = Share::load(operands_.bias, line * operands_.rows + head * C.rope.head_size);

    wait_at_named_barrier(1, Threads);
    wait_for_cluster();
    for_each_row([&](int row) {
      for_each(
          tokens(), [&](u32 token) { return of_side(0, token, row); },
          [&](u32 token, const Accumulators& acc) {
            send(token % kCluster, shared_address(in_head_inbox(token / kCluster, part(), row)),
                 acc.at, inbox());
          });
    });
    inbox().wait(0);

#pragma unroll 1
    for (; from_lane(n, 0) < own_tokens(); n += kTeams, share = share_of(n)) {
      const bool is_present = n < own_tokens();
      const float* const sums = in_head_inbox(is_present ? n : 0, 0, 0);
      const TokenScale scale = scale_of(is_present ? part() + n * kCluster : 0);
      const auto value = [&](int half, int i) {
        float sum = 0;
        UNROLL
        for (int first = 0; first < kCluster * kStaging.tile_rows; first += C.rope.head_size)
          sum += reinterpret_cast<const Vector<float, 4>*>(sums + first + Share::first(half))[i / 4]
                     .at[i % 4];
        return visit_output<C.element, C.epilogue>(
            scale, [&](int) { return sum; },
            [&](int line) { return bias[line].of[half].stored(i); });
      };
      Stored<C.element>* const y = static_cast<Stored<C.element>*>(operands_.y) +
                                   token_of(n) * operands_.y_stride + head * C.rope.head_size;
      share.finish(rope, head, weights, value, [&](int half, const auto& values) {
        if (is_present) Share::write(y + Share::first(half), values);
      });
    }
  }

  const LinearOperands& operands_;
  const i64 token_;
  const WorkItem item_;
};

}  // namespace kernels
