#include "runtime/os/fork_guard.h"

#include <pthread.h>

namespace maskforge {
namespace {

// A fork that waits goes before new guards, or busy threads would starve it.
constexpr pthread_rwlock_t kOpen = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

pthread_rwlock_t gate = kOpen;
thread_local int depth = 0;

// A thread that forks under its own guard does not wait. That is a library which runs a program, as
// the CUDA driver does, and the other threads may be waiting for it.
void before_fork() {
  if (depth == 0) ::pthread_rwlock_wrlock(&gate);
}

void in_parent() {
  if (depth == 0) ::pthread_rwlock_unlock(&gate);
}

void in_child() {
  gate = kOpen;
  if (depth > 0) ::pthread_rwlock_rdlock(&gate);
}

[[maybe_unused]] const int kRegistered = ::pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

ForkGuard::ForkGuard() {
  if (depth++ == 0) ::pthread_rwlock_rdlock(&gate);
}

ForkGuard::~ForkGuard() {
  if (--depth == 0) ::pthread_rwlock_unlock(&gate);
}

}  // namespace maskforge
