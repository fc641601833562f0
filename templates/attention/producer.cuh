// The producer of attention_wgmma is one warp. It takes jobs, walks their lists, and loads by TMA.
#pragma once

#include "templates/attention/walk.cuh"
#include "templates/common/pipeline.cuh"
#include "templates/common/reset.cuh"

namespace kernels {

// Maps for load_rows(). The second own one is only the backward pass's.
struct AttentionMaps {
  const TensorMap* own;
  const TensorMap* own_second;
  const TensorMap* streamed;
  const TensorMap* streamed_second;
};

enum class JobKind : u32 { steps, empty, exit };

// What the producer and the consumers share. Each warp keeps its own stage indices and phases.
template <AttentionConfig C>
struct AttentionRing {
  static constexpr AttentionLayout kLayout = wgmma_layout(C);
  static constexpr int kJobRecords = 4;

  using Own = Pipeline<1, kLayout.barriers()>;

  struct JobRecord {
    Job<C> job;
    JobKind kind;
  };
  struct StepRecord {
    u32 summary;  // all the words' bits, and kLastBit
    u32 words[C.record_words()];
  };
  struct Records {
    JobRecord jobs[kJobRecords];  // the consumers may be two jobs behind
    StepRecord steps[C.stages];
    Barrier detour;  // for a step that the producer must see before the consumers do
  };
  static_assert(sizeof(Records) <= kLayout.barriers() - kLayout.records(),
                "the records do not fit");

  static INLINE void init(int warp) {
    Own::template init<C.warps()>(warp, 1);
    decltype(first)::template init<C.warps()>(warp, 1);
    decltype(second)::template init<C.warps()>(warp, 1);
  }

  static INLINE u32 address(int offset) { return shared_address(shared_memory) + offset; }
  static INLINE int streamed_offset(int stage, int matrix) {
    return kStreamed + (2 * stage + matrix) * C.step_bytes();
  }
  static INLINE u32 streamed_address(int stage, int matrix) {
    return address(streamed_offset(stage, matrix));
  }
  static INLINE TermPair* terms(int stage) {
    return reinterpret_cast<TermPair*>(shared_memory + kTerms + stage * C.terms_bytes());
  }

  INLINE JobRecord& job_record() const { return records().jobs[jobs % kJobRecords]; }
  INLINE StepRecord& step_record() const { return records().steps[first.stage()]; }

  static INLINE Barrier& detour() { return records().detour; }

  INLINE Own own() const { return Own(jobs); }

  Pipeline<C.stages, kLayout.barriers() + 16> first;  // with terms and the record
  Pipeline<C.stages, kLayout.barriers() + 16 * (1 + C.stages)> second;
  u32 jobs = 0;

 private:
  static constexpr int kStreamed = kLayout.streamed(0, 0);
  static constexpr int kTerms = kLayout.terms(0);
  static constexpr int kRecords = kLayout.records();

  static INLINE Records& records() { return *reinterpret_cast<Records*>(shared_memory + kRecords); }
};

template <AttentionConfig C>
class AttentionProducer {
 public:
  INLINE AttentionProducer(const AttentionOperands& operands, const AttentionLists& lists,
                           const AttentionMaps& maps)
      : operands_(operands), lists_(lists), maps_(maps) {}

  INLINE void run() {
    if constexpr (C.clears_behind_window()) {
      if (lane_id() == 0) ring_.detour().init(1);
      fence_barrier_init();
      __syncwarp();
    }
    for (u32 n = cta_number(); n < Job<C>::count(operands_, lists_); n = next_number()) {
      Job<C> found = Job<C>::number(n, operands_, lists_);
      if (found.start >= found.own().capacity) continue;
      found.check_list(lists_);
      // The warp has few registers, so it reads the job back when it needs it.
      if (lane_id() == 0) ring_.job_record().job = found;
      __syncwarp();
      run(ring_.job_record().job);
      ++ring_.jobs;
    }
    announce(JobKind::exit, 0);
  }

 private:
  static constexpr int kHalves = C.width() / 64;

  INLINE u32 next_number() const {
    return C.persistent ? take_job(operands_.workspace, C.owns_keys() ? 1 : 0) : ~0U;
  }

  // The first step goes ahead of the own matrices, whose buffer the job before may still need.
  INLINE void run(const Job<C>& job) {
    const JobRoute<C> route{job, lists_};
    Walk<C, JobRoute<C>> walk(route, job.sequence);
    if (!walk.has_next()) return announce(JobKind::empty, 0);
    bool is_first = true;
    do {
      Visit own{};
      u32 summary = 0;
#pragma unroll 1
      for (int p = 0; p < C.chunks(); ++p) {
        const Visit visit = walk.next();
        summary |= C.mods_mask ? visit.word & ~kPartialBit : visit.word;
        if (lane_id() / kHalves == p) own = visit;
      }
      load_first(job, own, summary | (walk.has_next() ? 0 : kLastBit));
      if (is_first) load_own(job);
      is_first = false;
      load_second(job, own);
    } while (walk.has_next());
  }

  INLINE void announce(JobKind kind, u32 bytes) const {
    ring_.own().wait_empty();
    if (lane_id() == 0) {
      ring_.job_record().kind = kind;
      ring_.own().full_barrier().arrive_expecting(bytes);
    }
    __syncwarp();
  }

  INLINE void load_own(const Job<C>& job) const {
    announce(JobKind::steps, C.own_matrices() * C.tile_bytes());
    if (lane_id() >= C.own_matrices() * kHalves) return;
    load_rows<C.tile>(ring_.address(lane_id() * C.tile * 128),
                      lane_id() < kHalves ? maps_.own : maps_.own_second, lane_id() % kHalves * 64,
                      job.own().first + job.start, job.own().length - job.start, job.head,
                      job.sequence.slot, ring_.own().full_barrier());
  }

  // A lane has one half of one chunk.
  INLINE void load_chunk(const Job<C>& job, Visit visit, u32 to, const TensorMap* map,
                         const Barrier& landed) const {
    if (lane_id() >= C.chunks() * kHalves) return;
    const int half = lane_id() % kHalves;
    const int start = start_of(visit.word);
    load_rows<C.chunk>(to + (half * C.step + lane_id() / kHalves * C.chunk) * 128, map, half * 64,
                       job.streamed().first + start, job.streamed().length - start, visit.tag,
                       job.sequence.slot, landed);
  }

  // A step with keys behind every query's window lands at the detour, and is passed on once they
  // are cleared.
  template <int Matrix>
  INLINE void load_step(const Job<C>& job, Visit visit, int stage, Barrier& full) {
    bool clears = false;
    if constexpr (C.clears_behind_window() && Matrix == C.weighted_matrix()) {
      clears =
          __any_sync(kAllLanes, lane_id() < C.chunks() * kHalves &&
                                    RowsBehind<C>(masking_of<C>(job.sequence), visit.word).any());
    }
    Barrier& landed = clears ? ring_.detour() : full;
    if (lane_id() == 0)
      landed.arrive_expecting(C.step_bytes() + (Matrix == 0 ? C.terms_bytes() : 0));
    __syncwarp();
    load_chunk(job, visit, ring_.streamed_address(stage, Matrix),
               Matrix == 0 ? maps_.streamed : maps_.streamed_second, landed);
    if (!clears) return;
    landed.wait(detours_++ % 2);
#pragma unroll 1
    for (int chunk = 0; chunk < C.chunks(); ++chunk) {
      RowsBehind<C>(masking_of<C>(job.sequence), from_lane(visit.word, chunk * kHalves))
          .clear(ring_.streamed_offset(stage, Matrix), chunk, lane_id(), kWarpSize);
    }
    fence_shared_for_tma();  // wgmma reads through the same proxy
    __syncwarp();
    if (lane_id() == 0) full.arrive();
  }

  INLINE void load_first(const Job<C>& job, Visit visit, u32 summary) {
    const int chunk = lane_id() / kHalves;
    const bool leads = chunk < C.chunks() && lane_id() % kHalves == 0;
    ring_.first.wait_empty();
    if (leads) ring_.step_record().words[chunk] = visit.word;
    if constexpr (C.notes_heads()) {
      if (leads) ring_.step_record().words[kMaxChunks + chunk] = visit.tag;
    }
    __syncwarp();
    if (lane_id() == 0) ring_.step_record().summary = summary;
    load_step<0>(job, visit, ring_.first.stage(), ring_.first.full_barrier());
    if (C.owns_keys() && leads) {
      load_range(shared_address(ring_.terms(ring_.first.stage()) + chunk * C.chunk / 2),
                 operands_.terms(job.sequence, visit.tag) + start_of(visit.word) / 2,
                 C.chunk * kTermBytes, ring_.first.full_barrier());
    }
    ring_.first.advance();
  }

  INLINE void load_second(const Job<C>& job, Visit visit) {
    ring_.second.wait_empty();
    load_step<1>(job, visit, ring_.second.stage(), ring_.second.full_barrier());
    ring_.second.advance();
  }

  const AttentionOperands& operands_;
  const AttentionLists& lists_;
  const AttentionMaps& maps_;
  AttentionRing<C> ring_;
  u32 detours_ = 0;
};

}  // namespace kernels
