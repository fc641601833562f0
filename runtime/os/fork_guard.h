#pragma once

namespace maskforge {

// While one lives, fork() waits in every other thread. A child has only the thread that forked, so
// it could never finish another's work, or release its locks: ours, SQLite's or LLVM's.
// Guards nest, and any number of threads may hold one. Take it before any mutex.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace maskforge
