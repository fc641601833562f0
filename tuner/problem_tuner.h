#pragma once

#include "tuner/builder.h"
#include "tuner/criteria.h"
#include "tuner/worker/worker_client.h"

namespace maskforge {

// What the problems of one run share.
struct TuningContext {
  Store& store;
  Builder& builder;
  WorkerClient& worker;
  AcceptanceCriteria criteria;
  std::chrono::duration<double> timeout;  // for one candidate, on top of what it should need
};

// Fails if the key is for energy, and the device does not count that.
void check_objective(const Key& key, const Device& device);

// Searches with live kernels until done or until `stop`, bakes each layout's best, and commits the
// winners. Returns how many trials it ran. With a `leader`, a like problem in the store, it only
// tries what was fastest there. If it is Stopped, the trials so far are kept.
int tune_problem(const TuningContext& context, const Problem& problem,
                 const std::optional<Key>& leader, Deadline stop);

}  // namespace maskforge
