// Which chunks a tile visits, and which of their tokens its own ones see.
#pragma once

#include "templates/attention/mods.cuh"
#include "templates/ptx/shared.cuh"

namespace kernels {

// A chunk's word is its first token over kStripRows, the list's hidden bits, kPartialBit and these.
constexpr u32 kNeedsMaskBit = 1U << 23;  // masking, or the sequence's end, hides part of it
constexpr u32 kLastBit = 1U << 22;       // only in a step's summary, which has no kPartialBit
constexpr u32 kFaultBit = 1;             // in the last step's summary: the job's lists are faulty
INLINE int start_of(u32 word) { return static_cast<int>(word % kLastBit) * kStripRows; }

template <AttentionConfig C>
INLINE Masking masking_of(const Sequence& sequence) {
  constexpr AttentionConfig kConfig = C;
  return kConfig.masking(sequence.queries.length, sequence.keys.length);
}

// A bit for each of a thread's columns of a chunk.
struct MaskBits {
  u32 of_row[2];
};

// A thread's two rows of the scores. Its accumulators are laid out as mma and wgmma leave them.
template <AttentionConfig C>
struct Sight {
  Masking masking;
  int own[2];
  u32 hidden_bit[2];
  // For the mod.
  const AttentionOperands* operands;
  int sequence;
  int head[2];

  static INLINE Sight of_strip(const AttentionOperands& operands, const Job<C>& job, int strip) {
    const int own = job.start + strip * kStripRows + lane_id() / 4;
    const u32 bit = 1U << (kHiddenShift + strip);
    Sight sight{masking_of<C>(job.sequence), {own, own + 8}, {bit, bit}};
    if constexpr (C.stores_scores()) {  // then dS must be 0 for the keys past the end too
      UNROLL
      for (int h = 0; h < 2; ++h)
        sight.hidden_bit[h] |= sight.own[h] < job.own().length ? 0 : kNeedsMaskBit;
    }
    if constexpr (C.mods_keys()) {
      sight.operands = &operands;
      sight.sequence = job.sequence.index;
      sight.head[0] = sight.head[1] = job.head;
    }
    return sight;
  }

  // Calls keep(i, seen) for each of the thread's scores in a step.
  template <class Keep>
  INLINE void for_each(const u32* words, Keep keep) const {
    UNROLL
    for (int p = 0; p < C.chunks(); ++p) {
      const u32 word = words[p];
      UNROLL
      for (int h = 0; h < 2; ++h) {
        const int first =
            (word & hidden_bit[h]) != 0 ? masking.length : start_of(word) + lane_id() % 4 * 2;
        UNROLL
        for (int i = 0; i < C.chunk / 4; ++i) {
          const int streamed = first + i / 2 * 8 + i % 2;
          keep(p * C.chunk / 2 + i / 2 * 4 + 2 * h + i % 2,
               masking.any(own[h], own[h], streamed, streamed));
        }
      }
    }
  }

  // Calls use(i, score, slope) with what the mod makes of each of the thread's products.
  template <class Use>
  INLINE void for_each_modified(const float (&products)[C.step / 2], const u32* words,
                                Use use) const {
    const float scale = operands->scale();
    UNROLL
    for (int p = 0; p < C.chunks(); ++p) {
      for_each_place(words, p, [&](int i, ModPlace at) {
        float slope = 1;
        const float score = mod_score<C>(*operands, at, products[i] * scale, slope);
        use(i, score, slope);
      });
    }
  }

  // The mod's mask in a partial chunk, if it has mask_in_bits.
  INLINE MaskBits mask_bits(const u32* words, int p) const {
    u32 terms[2][kModTerms];
    find_terms(terms, words, p);
    MaskBits bits;
    UNROLL
    for (int h = 0; h < 2; ++h)
      bits.of_row[h] = mod_mask_bits<C>(*operands, place(h, words, p, lane_id() % 4 * 2), terms[h]);
    return bits;
  }

  // Calls keep(i, seen) by the mod's mask, for the chunks in which it may hide something. The
  // caller may have `found` their bits already.
  template <class Keep>
  INLINE void for_each_partial(const u32* words, Keep keep, const MaskBits* found = nullptr) const {
    UNROLL
    for (int p = 0; p < C.chunks(); ++p) {
      if ((words[p] & kPartialBit) == 0) continue;
      if constexpr (C.mask_in_bits) {
        keep_by_bits(found != nullptr ? found[p] : mask_bits(words, p), p, keep);
      } else {
        u32 terms[2][kModTerms];
        find_terms(terms, words, p);
        for_each_place(words, p, [&](int i, ModPlace at) {
          const int column = i % (C.chunk / 2) / 4 * 2 + i % 2;
          bool own_terms[kModTerms];
          UNROLL
          for (int t = 0; t < C.mask_terms; ++t)
            own_terms[t] = (terms[i / 2 % 2][t] & 1U << column) != 0;
          keep(i, mod_mask<C>(*operands, at, own_terms));
        });
      }
    }
  }

 private:
  static constexpr int kColumns = C.chunk / 4;  // that a thread has of a chunk

  // Of row `h`, and the token that is `column` after the chunk's first.
  INLINE ModPlace place(int h, const u32* words, int p, int column) const {
    const int streamed = start_of(words[p]) + column;
    ModPlace at{sequence, head[h], own[h] + masking.shift, streamed, own[h]};
    if constexpr (C.owns_keys())
      at = {sequence, int(words[kMaxChunks + p]), streamed + masking.shift, own[h], streamed};
    at.ahead = at.k - at.q;
    at.real_ahead = float(at.ahead);
    return at;
  }

  template <class Visit>
  INLINE void for_each_place(const u32* words, int p, Visit visit) const {
    constexpr bool kFloatsAreExact =
        C.own_tokens + i64{C.streamed_blocks} * C.streamed_block <= 1 << 23;
    const int first = lane_id() % 4 * 2;
    UNROLL
    for (int i = 0; i < C.chunk / 2; ++i) {
      const int h = i / 2 % 2;
      const int column = i / 4 * 8 + i % 2;
      ModPlace at = place(h, words, p, first + column);
      // Except in decoding, the second row's token is 8 after the first's.
      const ModPlace corner = place(C.decodes() ? h : 0, words, p, first);
      const int more = (C.owns_keys() ? -1 : 1) * (column - (C.decodes() ? 0 : 8 * h));
      at.ahead = corner.ahead + more;
      at.real_ahead = kFloatsAreExact ? corner.real_ahead + float(more) : float(at.ahead);
      visit(p * C.chunk / 2 + i, at);
    }
  }

  template <class Keep>
  static INLINE void keep_by_bits(const MaskBits& bits, int p, Keep keep) {
    if (__all_sync(kAllLanes, ~(bits.of_row[0] & bits.of_row[1]) << (32 - kColumns) == 0)) return;
    UNROLL
    for (int h = 0; h < 2; ++h) {
      UNROLL
      for (int i = 0; i < kColumns; ++i)
        keep(p * C.chunk / 2 + i / 2 * 4 + 2 * h + i % 2, (bits.of_row[h] & 1U << i) != 0);
    }
  }

  // For each row and term, a bit for each of the thread's columns. The warp goes through the groups
  // that its rows have, which are mostly one or two.
  template <int Number = 0>
  INLINE void find_terms(u32 (&terms)[2][kModTerms], const u32* words, int p) const {
    if constexpr (Number < C.mask_terms) {
      using Term = ModTerm<Number>;
      const auto first = Term::group(*operands, place(0, words, p, 0));
      const auto second = Term::group(*operands, place(1, words, p, 0));
      terms[0][Number] = terms[1][Number] = 0;
      u32 lacking = 3;  // a bit for each row
      int lane = 0;
#pragma unroll 1
      do {
        const auto group = __shfl_sync(kAllLanes, lacking % 2 != 0 ? first : second, lane);
        const u32 found = columns_where(
            [&](int column) { return Term::holds(*operands, place(0, words, p, column), group); });
        if (first == group) terms[0][Number] = found;
        if (second == group) terms[1][Number] = found;
        lacking &= u32(first != group) | u32(second != group) << 1;
        lane = Term::kHasGroups ? 31 - __clz(__ballot_sync(kAllLanes, lacking != 0)) : -1;
      } while (lane >= 0);
      find_terms<Number + 1>(terms, words, p);
    }
  }

  // The lanes share a chunk's tokens, in an order that puts each thread's columns side by side.
  template <class Test>
  static INLINE u32 columns_where(Test test) {
    const int first = lane_id() % 4 * kColumns;
    u32 bits = 0;
    UNROLL
    for (int i = 0; i < C.chunk; i += kWarpSize) {
      const int owner = (i / kColumns + lane_id() / kColumns) % 4;
      const int column = lane_id() % kColumns;
      const u32 votes = __ballot_sync(kAllLanes, test(column / 2 * 8 + column % 2 + 2 * owner));
      if (first / kWarpSize == i / kWarpSize) bits = votes;
    }
    return bits >> first % kWarpSize;
  }
};

// The rows of a chunk that lie behind the window of every query.
template <AttentionConfig C>
struct RowsBehind {
  int first;
  int end;

  INLINE RowsBehind(const Masking& masking, u32 word)
      : first(max(0, C.sinks - start_of(word))),
        end(min(C.chunk, masking.first_in_window() - start_of(word))) {}

  INLINE bool any() const { return first < end; }

  // In the step's matrix at `offset`. The swizzle keeps within each row's halves of 128 bytes.
  INLINE void clear(u32 offset, int chunk, int thread, int threads) const {
    auto* const rows = reinterpret_cast<uint4*>(shared_memory + offset) + chunk * C.chunk * 8;
#pragma unroll 1
    for (int i = first * 8 + thread; i < end * 8; i += threads) {
      UNROLL
      for (int half = 0; half < C.width() / 64; ++half) rows[half * C.step * 8 + i] = uint4{};
    }
  }
};

struct Visit {
  u32 word;
  int tag;       // the route's
  u32 note = 0;  // for the consumers
};

// A warp goes through a route's lists, 32 chunks at a time, and leaves out those that masking
// hides. A route has lists(), list(i), first_own(), last_own(), and tag(i, token), which is
// negative for a chunk to leave out. Of a list the walk takes every stride()-th chunk from
// offset(i) on.
template <AttentionConfig C, class Route, int Chunk = C.chunk>
class Walk {
 public:
  INLINE Walk(const Route& route, const Sequence& sequence)
      : route_(route), masking_(masking_of<C>(sequence)) {}

  INLINE const Masking& masking() const { return masking_; }

  INLINE bool has_next() {
    while (pending_ == 0) {
      if (position_ >= list_.count * kPerBlock) {
        if (index_ + 1 >= route_.lists()) return false;
        list_ = route_.list(++index_);
        position_ = route_.offset(index_);
      }
      look();
    }
    return true;
  }

  // After the end, this repeats the last chunk, hidden from all.
  INLINE Visit next() {
    if (!has_next()) return {last_.word | kHiddenBits, last_.tag};
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    last_ = {from_lane(found_.word, lane), static_cast<int>(from_lane(found_.tag, lane))};
    return last_;
  }

 private:
  static constexpr u32 kPerBlock = C.streamed_block / Chunk;

  INLINE void look() {
    u32 position = position_ + lane_id() * route_.stride();
    position_ += kWarpSize * route_.stride();
    bool wanted = position < list_.count * kPerBlock;
    if constexpr (C.walks_backwards()) position = list_.count * kPerBlock - 1 - position;
    const u32 word = wanted ? list_.words[position / kPerBlock] : 0;
    const u32 block = C.lists_in_call ? word : word & ~kHiddenBits;
    const int start =
        min(block, C.streamed_blocks) * C.streamed_block + position % kPerBlock * Chunk;
    const int end = start + Chunk - 1;
    wanted = wanted && masking_.any(route_.first_own(), route_.last_own(), start, end);
    const bool whole = masking_.all(route_.first_own(), route_.last_own(), start, end);
    found_ = {start / kStripRows | (word - block) | list_.hidden | (whole ? 0 : kNeedsMaskBit),
              wanted ? route_.tag(index_, start) : -1};
    pending_ = __ballot_sync(kAllLanes, found_.tag >= 0);
  }

  const Route& route_;
  const Masking masking_;
  int index_ = -1;
  List list_{};
  u32 position_ = 0;
  u32 pending_ = 0;
  Visit found_{};
  Visit last_{};
};

// A job's lists: its head's, or for keys those of all the heads that share them. The tag is the
// head of the streamed tensors.
template <AttentionConfig C>
struct JobRoute {
  const Job<C>& job;
  const AttentionLists& tables;

  INLINE int lists() const {
    return job.start >= job.own().length ? 0 : (C.owns_keys() ? C.group() : 1) * C.list_kinds();
  }
  // A job's first step hides least of a mask's cost, so the full blocks come first.
  INLINE List list(int i) const {
    constexpr bool kFullFirst = C.full_lists && C.role == Role::output && !C.walks_backwards();
    return tables.of<C>(job.sequence.index, C.owns_keys() ? tag(i, 0) : job.head, job.start,
                        (i % C.list_kinds() != 0) != kFullFirst);
  }
  // It rotates, since a list may have fewer chunks than the job has parts.
  INLINE u32 offset(int i) const { return job.is_part() ? u32(job.part + i) % C.splits : 0; }
  INLINE u32 stride() const { return job.is_part() ? C.splits : 1; }
  INLINE int first_own() const { return job.start; }
  INLINE int last_own() const { return job.start + C.tile - 1; }
  INLINE int tag(int i, int /*token*/) const {
    return C.owns_keys() ? job.head * C.group() + i / C.list_kinds() : u32(job.head) / C.group();
  }
};

}  // namespace kernels
