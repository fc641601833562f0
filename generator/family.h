#pragma once

#include "generator/plan.h"
#include "problem/operation.h"
#include "problem/target.h"

namespace maskforge {

// For how long each of a device's resources would be busy, were it the only one. All are estimates,
// and 0 where a family does not know.
struct Limits {
  double memory_us = 0;
  double l2_us = 0;  // bringing operands to the SMs
  double shared_us = 0;
  double arithmetic_us = 0;
  double latency_us = 0;  // the longest chain of waits, the launch included
  double l2_bytes = 0;
};

struct Candidate {
  Config config;
  double estimate_us = 0;  // orders the search, and picks the kernel on a miss
  bool universal = false;  // may be the fallback: it runs any call, however it is aligned
  Limits limits = {};
};

using Candidates = std::vector<Candidate>;

// Where a kernel finds its tables. The source of a live kernel does not depend on which blocks are
// stored, so many masks share its binary. Tables too large to compile quickly stay live.
enum class Binding { baked, live };

// A kind of kernel. All of this is pure: no device, no files, no clock.
class Family {
 public:
  virtual ~Family() = default;
  virtual std::string name() const = 0;
  // Empty when this family cannot run the problem on the target.
  virtual Candidates candidates(const Problem& problem, const Target& target) const = 0;
  // Whether it has no rivals in the layouts for which it has candidates.
  virtual bool prevails(const Problem& /*problem*/) const { return false; }
  // `config` must be among the candidates. Equal inputs give identical sources.
  virtual Plan plan(const Problem& problem, const Target& target, const Config& config,
                    Binding binding) const = 0;
};

// Families have no state, so one of each kind serves all.
template <class Kind>
const Family& instance_of() {
  static const Kind kFamily;
  return kFamily;
}

const Family& panel_family();
const Family& grouped_family();
const Family& mixed_family();
const Family& strip_family();
const Family& band_family();
const Family& gather_family();
const Family& stream_family();
const Family& gemv_family();
const Family& fine_wgmma_family();
const Family& fine_mma_family();
const Family& mma_family();
const Family& sgemm_family();
const Family& fma_family();
const Family& cublas_family();
const Family& outer_family();
const Family& outer_mma_family();
const Family& outer_sgemm_family();
const Family& outer_fma_family();
const Family& unpacked_family();
const Family& attention_wgmma_family();
const Family& attention_mma_family();
const Family& attention_decode_family();
const Family& token_walk_family();
const Family& pooled_family();

namespace cpu {
const Family& tile_family();
const Family& dot_family();
const Family& planes_family();
const Family& attention_family();
const Family& token_rows_family();
const Family& greedy_family();
}  // namespace cpu

// Those of the target's back end.
std::span<const Family* const> families(const Target& target);

// Of all families, best guess first. Each of the operation's layouts has a universal one.
Candidates all_candidates(const Problem& problem, const Target& target);

// A live operation is never baked. Nor is a chained one: a model's layers of one shape then share
// their code, which is compiled once and stays in the caches.
Plan make_plan(const Problem& problem, const Target& target, const Config& config, Binding binding);

// The best guess for the calls that a layout's winner does not accept.
const Config& fallback_config(std::span<const Candidate> candidates, Layout layout);

bool is_candidate(std::span<const Candidate> candidates, const Config& config);

}  // namespace maskforge
