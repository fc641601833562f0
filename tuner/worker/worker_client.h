#pragma once

#include <mutex>
#include <set>
#include <shared_mutex>

#include "runtime/os/process.h"
#include "tuner/worker/protocol.h"

namespace maskforge {

// The work was asked to stop. It is no Error, so that no candidate gets the blame.
struct Stopped : std::exception {};

// What a kernel may take over `replays`. A slow device may need a hundred times the estimate, and
// a replay has a dozen launches.
inline std::chrono::duration<double, std::micro> time_allowed(double estimate_us, int replays) {
  return std::chrono::duration<double, std::micro>(estimate_us * 100 * 12 * (replays + 1));
}

// The tuner's side of a worker process, which it starts when needed and again after a fault.
// Threads may share it; the device then serves them in turn.
class WorkerClient {
 public:
  // `cores` is held while the worker measures. After `stop`, measuring throws Stopped.
  WorkerClient(std::vector<std::string> command, std::shared_mutex& cores,
               std::stop_token stop = {})
      : command_(std::move(command)), cores_(cores), stop_(std::move(stop)) {}

  // Keeps one problem's buffers and reference in the worker.
  class Session {
   public:
    Session(WorkerClient& client, Problem problem);
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    ~Session();

    // One trial for each of the order's programs. If they fault or outlast `limit`, all of them
    // are reported as crashed or hung.
    std::vector<Trial> measure(Order order, std::chrono::duration<double> limit);

   private:
    bool try_open();

    WorkerClient& client_;
    Problem problem_;
    int id_;
    bool preparing_ = false;
  };

 private:
  // Absent if the worker died or the deadline passed.
  std::optional<Report> exchange(Order& order, Deadline deadline);
  std::string stop();

  std::vector<std::string> command_;
  std::shared_mutex& cores_;
  std::stop_token stop_;
  std::mutex mutex_;
  std::optional<ChildProcess> process_;
  std::set<int> open_;
  std::vector<int> finished_;
  int sessions_ = 0;
};

}  // namespace maskforge
