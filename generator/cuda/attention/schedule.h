// Which of an attention kernel's jobs are split, and the order in which they start.
#pragma once

#include "generator/cuda/kernel_builder.h"
#include "problem/ops/attention.h"
#include "templates/attention/attention_config.cuh"

namespace maskforge {

class JobSchedule {
 public:
  // `tokens` are those that each job of one sequence streams. They must outlive this.
  JobSchedule(const kernels::AttentionConfig& c, std::span<const i64> tokens,
              const Attention& operation, i64 sequences, const Target& target, int occupancy);

  // False if fewer splits would do, or the parts would be too many or too short.
  bool is_sensible() const;

  // Of one sequence. A part counts as a job.
  i64 jobs() const { return std::ssize(tokens_) + split_jobs_ * (c_.splits - 1); }
  i64 split_jobs() const { return split_jobs_; }
  i64 tokens() const { return total_; }
  i64 longest() const;

  const kernels::AttentionConfig& config() const { return c_; }
  i64 ctas() const { return ctas_; }
  i64 sequences() const { return sequences_; }
  i64 partial_bytes() const;

  std::vector<u32> order() const;
  // The last members of kernels::AttentionLists.
  void add_splits(KernelBuilder& kernel) const;

 private:
  bool is_split(i64 tokens) const { return tokens > longest_whole_; }
  i64 half_share() const;

  kernels::AttentionConfig c_;
  std::span<const i64> tokens_;
  i64 ctas_;  // that run at once
  i64 sequences_;
  i64 total_;
  i64 longest_;
  i64 longest_whole_;
  i64 split_jobs_;
};

}  // namespace maskforge
