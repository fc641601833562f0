// The threads that all CPU kernels of the process share.
#pragma once

#include "base/basics.h"

namespace maskforge::cpu {

struct Job {
  // No two calls that run at once have the same `thread`, which is below `threads`.
  void (*run)(const void* context, i64 task, int thread);
  const void* context;
  i64 tasks;
  int threads;  // at most, the caller included
};

// Starts now the threads that such a job could use.
void reserve_threads(int threads);

// Returns when every task is done. Each thread starts on the same tasks in every run, whose data
// its caches may still hold, and then takes what the others have not begun. So a job never waits
// for a thread that is asleep or serves another caller. A forked child starts threads of its own.
void run_job(const Job& job);

}  // namespace maskforge::cpu
