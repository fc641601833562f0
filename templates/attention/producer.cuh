// The producer of attention_wgmma is one warp. It takes jobs, walks their lists, and loads by TMA.
#pragma once

#include "templates/attention/list_check.cuh"
#include "templates/attention/score_ring.cuh"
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
  const TensorMap* own_part;  // of K, for dQ = dS K
};

enum class JobKind : u32 {
  steps,
  empty,
  exit,
  // With the score ring.
  terms,        // the queries' kernel finds only those
  query_steps,  // the keys' kernel makes a tile of dQ
  query_empty,
};

// What the producer and the consumers share. Each warp keeps its own stage indices and phases.
template <AttentionConfig C>
struct AttentionRing {
  static constexpr AttentionLayout kLayout = wgmma_layout(C);
  static constexpr int kJobRecords = 4;

  using Own = Pipeline<1, kLayout.barriers()>;

  struct JobRecord {
    Job<C> job;
    JobKind kind;
    u32* finished;  // with the score ring: where each consumer warp reports the job
  };
  struct StepRecord {
    u32 summary;  // the words' bits of masking, kLastBit and kFaultBit
    u32 words[C.record_words()];
  };
  static constexpr int kNote = 1;  // among the words; a step with a note has one chunk
  struct Records {
    JobRecord jobs[kJobRecords];  // the consumers may be two jobs behind
    StepRecord steps[C.stages];
    Barrier detour;  // for a step that the producer must see before the consumers do
  };
  static_assert(sizeof(Records) <= kLayout.barriers() - kLayout.records(),
                "the records do not fit");

  static INLINE void init(int warp) {
    constexpr int kConsumers = 4 * C.warpgroups();
    Own::template init<kConsumers>(warp, 1);
    decltype(first)::template init<C.sliced ? 4 : kConsumers>(warp, 1);
    decltype(second)::template init<C.sliced ? 4 : kConsumers>(warp, 1);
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

  static INLINE u32* bitmap() { return reinterpret_cast<u32*>(shared_memory + kBitmap); }

  INLINE Own own() const { return Own(jobs); }

  Pipeline<C.stages, kLayout.barriers() + 16> first;  // with terms and the record
  Pipeline<C.stages, kLayout.barriers() + 16 * (1 + C.stages)> second;
  u32 jobs = 0;

 private:
  static constexpr int kStreamed = kLayout.streamed(0, 0);
  static constexpr int kTerms = kLayout.terms(0);
  static constexpr int kRecords = kLayout.records();
  static constexpr int kBitmap = kLayout.bitmap();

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
      const Job<C> found = Job<C>::number(n, operands_, lists_);
      if (found.start >= found.own().capacity) continue;
      const Job<C>& job = record(found);
      if (C.ring > 0 && uses_score_ring(operands_)) {
        announce(JobKind::terms, 0);
      } else {
        const JobRoute<C> route{job, lists_};
        run(job, Walk<C, JobRoute<C>>(route, job.sequence));
      }
      ++ring_.jobs;
    }
    announce(JobKind::exit, 0);
  }

 protected:
  static constexpr int kHalves = C.width() / 64;

  INLINE u32 next_number() const {
    return C.persistent ? take_job(operands_.workspace, C.owns_keys() ? 1 : 0) : ~0U;
  }

  // The warp has few registers, so it reads the job back when it needs it.
  INLINE const Job<C>& record(const Job<C>& job, u32* finished = nullptr) const {
    if (lane_id() == 0) ring_.job_record().job = job;
    if (C.stores_scores() && lane_id() == 0) ring_.job_record().finished = finished;
    __syncwarp();
    return ring_.job_record().job;
  }

  // One warp runs at a fraction of an instruction a clock, which short steps would feel. So one
  // lane issues all loads of a step with few chunks, from uniform registers. With many, the lanes
  // share them, and each has one half of one chunk.
  static constexpr bool kOneLane = C.chunks() <= 2;

  struct Step {
    Visit visits[kOneLane ? C.chunks() : 1];
    u32 summary;
  };

  // What all of a job's steps need of it.
  struct Source {
    int first;
    int length;
    int slot;
    u32 first_terms;  // pairs, from those of the head's first sequence
  };

  INLINE Source source_of(const Job<C>& job) const {
    return {job.streamed().first, job.streamed().length, job.sequence.slot,
            C.owns_keys() ? u32(operands_.first_terms(job.sequence)) : 0};
  }

  template <class Chunks>
  static INLINE Step gather(Chunks& walk) {
    Step step{};
#pragma unroll(kOneLane ? 2 : 1)
    for (int p = 0; p < C.chunks(); ++p) {
      const Visit visit = walk.next();
      step.summary |= visit.word & (kHiddenBits | kNeedsMaskBit);
      if (kOneLane || lane_id() / kHalves == p) step.visits[kOneLane ? p : 0] = visit;
    }
    return step;
  }

  INLINE bool has_faulty_lists(const Job<C>& job) const {
    constexpr int kWords = AttentionRing<C>::kLayout.bitmap_words;
    return is_faulty<C, kWords>(job, lists_, ring_.bitmap());
  }

  // The first step goes ahead of the own matrices, whose buffer the job before may still need. The
  // lists are checked once the pipeline is full, when the warp would only wait.
  template <class Chunks>
  INLINE void run(const Job<C>& job, Chunks walk) {
    if (!walk.has_next()) {
      const bool has_fault = has_faulty_lists(job);
      if constexpr (C.checks_lists()) __syncwarp();
      if (has_fault && lane_id() == 0) ring_.job_record().job.sequence.invalidate();
      return announce(JobKind::empty, 0);
    }
    int unchecked_steps = C.stages + 1;
    u32 last = kLastBit;
    const Source source = source_of(job);
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      const Step step = gather(walk);
      const Step other = C.sliced ? gather(walk) : Step{};  // the second warpgroup's
      is_last = !walk.has_next();
      if constexpr (C.checks_lists()) {
        const bool checks = is_last ? unchecked_steps >= 0 : unchecked_steps == 0;
        if (checks && has_faulty_lists(job)) last |= kFaultBit;
        --unchecked_steps;
      }
      load<0>(ring_.first, job, source, step, is_last ? last : 0);
      if (is_first) load_own(job);
      load<1>(ring_.second, job, source, step);
      if constexpr (C.sliced) {
        load<0>(ring_.first, job, source, other, is_last ? kLastBit : 0);
        load<1>(ring_.second, job, source, other);
      }
    }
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

  // Calls use(chunk, half, visit) for those that the calling lane loads.
  template <class Use>
  static INLINE void for_own_boxes(const Step& step, Use use) {
    if constexpr (kOneLane) {
      UNROLL
      for (int i = 0; i < C.chunks() * kHalves; ++i)
        use(i / kHalves, i % kHalves, step.visits[i / kHalves]);
    } else if (lane_id() < C.chunks() * kHalves) {
      use(lane_id() / kHalves, lane_id() % kHalves, step.visits[0]);
    }
  }

  // The first matrix comes with the record and the terms. A step with keys behind every query's
  // window lands at the detour, and is passed on once they are cleared.
  template <int Matrix, class Stages>
  INLINE void load(Stages& stages, const Job<C>& job, const Source& source, const Step& step,
                   u32 last = 0) {
    bool clears = false;
    if constexpr (C.clears_behind_window() && Matrix == C.weighted_matrix()) {
      for_own_boxes(step, [&](int /*chunk*/, int /*half*/, Visit visit) {
        clears |= RowsBehind<C>(masking_of<C>(job.sequence), visit.word).any();
      });
      clears = __any_sync(kAllLanes, clears);
    }
    const int stage = stages.stage();
    Barrier& landed = clears ? ring_.detour() : stages.full_barrier();
    stages.wait_empty();
    if (!kOneLane || elect_one()) {
      if constexpr (Matrix == 0) write_record(step, last);
      if constexpr (!kOneLane) __syncwarp();
      if (kOneLane || lane_id() == 0)
        landed.arrive_expecting(C.step_bytes() + (Matrix == 0 ? C.terms_bytes() : 0));
      if constexpr (!kOneLane) __syncwarp();
      for_own_boxes(step, [&](int chunk, int half, Visit visit) {
        const int start = start_of(visit.word);
        load_rows<C.chunk>(
            ring_.streamed_address(stage, Matrix) + (half * C.step + chunk * C.chunk) * 128,
            Matrix == 0 ? maps_.streamed : maps_.streamed_second, half * 64, source.first + start,
            source.length - start, visit.tag, source.slot, landed);
        if (C.owns_keys() && Matrix == 0 && half == 0) {
          load_range(shared_address(ring_.terms(stage) + chunk * C.chunk / 2),
                     operands_.terms(visit.tag) + (source.first_terms + u32(start) / 2),
                     C.chunk * kTermBytes, landed);
        }
      });
    }
    if (clears) {
      __syncwarp();
      clear_behind_window(job, step, ring_.streamed_offset(stage, Matrix));
      if (lane_id() == 0) stages.full_barrier().arrive();
    }
    stages.advance();
  }

  INLINE void write_record(const Step& step, u32 last) const {
    auto& record = ring_.step_record();
    for_own_boxes(step, [&](int chunk, int half, Visit visit) {
      if (half != 0) return;
      record.words[chunk] = visit.word;
      if (C.stores_scores()) record.words[ring_.kNote] = visit.note;
      if constexpr (C.notes_heads()) record.words[kMaxChunks + chunk] = visit.tag;
      if (chunk == 0) record.summary = step.summary | last;
    });
  }

  INLINE void clear_behind_window(const Job<C>& job, const Step& step, int offset) {
    ring_.detour().wait(detours_++ % 2);
#pragma unroll(kOneLane ? 2 : 1)
    for (int chunk = 0; chunk < C.chunks(); ++chunk) {
      const u32 word = kOneLane ? step.visits[kOneLane ? chunk : 0].word
                                : from_lane(step.visits[0].word, chunk * kHalves);
      RowsBehind<C>(masking_of<C>(job.sequence), word).clear(offset, chunk, lane_id(), kWarpSize);
    }
    fence_shared_for_tma();  // wgmma reads through the same proxy
    __syncwarp();
  }

  const AttentionOperands& operands_;
  const AttentionLists& lists_;
  const AttentionMaps& maps_;
  AttentionRing<C> ring_;
  u32 detours_ = 0;
};

}  // namespace kernels
