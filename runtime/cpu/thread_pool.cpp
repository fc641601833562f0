#include "runtime/cpu/thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>
#include <utility>

#include "problem/target.h"
#include "runtime/cpu/cores.h"

namespace maskforge::cpu {
namespace {

// Long enough to span the gap between two layers of a model. Waking from sleep takes longer than a
// small product does.
constexpr std::chrono::microseconds kSpinTime{100};
constexpr int kCacheLine = 64;

// `float_mode` is the rounding and the treatment of subnormal numbers. A worker takes its caller's,
// so that a result does not depend on who computed it.
#if defined(__x86_64__)
void relax() { __builtin_ia32_pause(); }
u64 float_mode() { return __builtin_ia32_stmxcsr() & ~u32{0x3f}; }  // without the sticky flags
void set_float_mode(u64 mode) { __builtin_ia32_ldmxcsr(static_cast<u32>(mode)); }
#elif defined(__aarch64__)
void relax() { __asm__ volatile("yield"); }
u64 float_mode() {
  u64 mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
void relax() {}
u64 float_mode() { return 0; }
void set_float_mode(u64 /*mode*/) {}
#endif

enum State : u32 { idle, reserved, posted, running, finished };

// A state that threads can wait for: first spinning, and then asleep.
class Signal {
 public:
  bool change(State from, State to) {
    u32 expected = from;
    return state_.compare_exchange_strong(expected, to);
  }

  void set(State state) { state_.store(state, std::memory_order_release); }

  bool has_sleepers() const { return sleepers_.load(std::memory_order_relaxed) > 0; }

  void announce(State state) {
    state_ = state;
    if (sleepers_ > 0) futex(FUTEX_WAKE_PRIVATE, 2);
  }

  // Also returns when it is woken for a state that has passed, so that a worker that came too late
  // for one job spins for the next.
  void await(State wanted) {
    if (spin(wanted)) return;
    ++sleepers_;
    if (const u32 seen = state_; seen != wanted) futex(FUTEX_WAIT_PRIVATE, seen);
    --sleepers_;
  }

 private:
  bool spin(State wanted) const {
    constexpr int kPolls = 128;
    const auto end = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < kPolls; ++i) {
        if (state_.load(std::memory_order_relaxed) == wanted) return true;
        relax();
      }
      ::sched_yield();  // the thread that it waits for may need this core
    } while (std::chrono::steady_clock::now() < end);
    return false;
  }

  void futex(int operation, u32 value) {
    ::syscall(SYS_futex, &state_, operation, value, nullptr, nullptr, 0);
  }

  std::atomic<u32> state_ = idle;
  std::atomic<u32> sleepers_ = 0;
};

// The tasks that one thread starts on.
struct Share {
  std::atomic<i64> next = 0;
  i64 end = 0;
};

struct Team;

struct alignas(kCacheLine) Worker {
  Signal signal;
  Team* team = nullptr;
  int thread = 0;
  Share share;
  pthread_t handle{};
  int avoided_core = -1;
  std::atomic<int> last_core = -1;
};

// Lets a thread run wherever the process may, except on one core if that leaves any.
void set_cores(pthread_t thread, int avoided) {
  std::optional<cpu_set_t> allowed = allowed_cores();
  if (!allowed) return;
  if (avoided >= 0 && CPU_COUNT(&*allowed) > 1) CPU_CLR(avoided, &*allowed);
  ::pthread_setaffinity_np(thread, sizeof *allowed, &*allowed);
}

// Linux may wake a worker on its caller's core, or the caller on its worker's, although another is
// idle, and leave both there for milliseconds. That is longer than most products take.
void keep_off_this_core(Worker& worker) {
  const int core = ::sched_getcpu();
  const bool may_share =
      worker.signal.has_sleepers() || worker.last_core.load(std::memory_order_relaxed) == core;
  if (may_share && std::exchange(worker.avoided_core, core) != core) set_cores(worker.handle, core);
}

// One run of a job. Thread 0 is the caller.
struct Team {
  Job job;
  u64 mode = float_mode();
  int size = 1;
  std::array<Worker*, kMaxThreads> workers;
  alignas(kCacheLine) Share callers_share;

  Share& share(int thread) { return thread == 0 ? callers_share : workers[thread]->share; }

  void work(int thread) {
    for (int i = 0; i < size; ++i) {
      Share& tasks = share((thread + i) % size);
      while (tasks.next.load(std::memory_order_relaxed) < tasks.end) {
        const i64 task = tasks.next.fetch_add(1, std::memory_order_relaxed);
        if (task < tasks.end) job.run(job.context, task, thread);
      }
    }
  }
};

void* serve(void* argument) {
  Worker& self = *static_cast<Worker*>(argument);
  ::pthread_setname_np(::pthread_self(), "maskforge");
  set_cores(::pthread_self(), -1);  // the thread that started this one may be pinned
  while (true) {
    self.signal.await(posted);
    self.last_core.store(::sched_getcpu(), std::memory_order_relaxed);
    if (!self.signal.change(posted, running)) continue;
    if (float_mode() != self.team->mode) set_float_mode(self.team->mode);
    self.team->work(self.thread);
    self.signal.announce(finished);
  }
}

// The process's signals are not for these threads.
bool start_thread(Worker& worker) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const bool started = ::pthread_create(&worker.handle, nullptr, serve, &worker) == 0;
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started && ::pthread_detach(worker.handle) == 0;
}

class Pool {
 public:
  // If the system refuses a thread, jobs make do with fewer.
  void grow(int workers) {
    if (asked_.load(std::memory_order_relaxed) >= workers) return;
    const std::scoped_lock lock(mutex_);
    while (started_ < workers && start_thread(workers_.at(started_))) ++started_;
    asked_ = std::max<int>(asked_, workers);
  }

  void recruit(Team& team, int threads) {
    const int started = started_;
    for (int i = 0; i < started && team.size < threads; ++i) {
      if (workers_[i].signal.change(idle, reserved)) team.workers[team.size++] = &workers_[i];
    }
  }

 private:
  std::mutex mutex_;
  std::atomic<int> asked_ = 0;
  std::atomic<int> started_ = 0;
  std::array<Worker, kMaxThreads - 1> workers_;
};

// Never destroyed, so a launch may outlast main(). A forked child has none of the threads, and may
// have been cut off in the middle of any job, so it starts anew.
Pool& pool() {
  static constinit Pool instance;
  [[maybe_unused]] static const int kRegistered =
      ::pthread_atfork(nullptr, nullptr, [] { new (&instance) Pool; });
  return instance;
}

}  // namespace

void reserve_threads(int threads) { pool().grow(threads - 1); }

void run_job(const Job& job) {
  Team team;
  team.job = job;
  const int threads = static_cast<int>(std::min<i64>(job.threads, job.tasks));
  reserve_threads(threads);
  pool().recruit(team, threads);
  for (int thread = 0; thread < team.size; ++thread) {
    team.share(thread).next.store(job.tasks * thread / team.size, std::memory_order_relaxed);
    team.share(thread).end = job.tasks * (thread + 1) / team.size;
  }
  for (int thread = 1; thread < team.size; ++thread) {
    Worker& worker = *team.workers[thread];
    worker.team = &team;
    worker.thread = thread;
    keep_off_this_core(worker);
    worker.signal.announce(posted);
  }
  team.work(0);
  // Workers look at each other's shares, so none is released until all have left the job.
  for (int thread = 1; thread < team.size; ++thread) {
    Signal& signal = team.workers[thread]->signal;
    if (signal.change(posted, reserved)) continue;
    while (!signal.change(finished, reserved)) signal.await(finished);
  }
  for (int thread = 1; thread < team.size; ++thread) team.workers[thread]->signal.set(idle);
}

}  // namespace maskforge::cpu
