#pragma once

#include <mutex>
#include <set>
#include <shared_mutex>

#include "runtime/process.h"
#include "tuner/protocol.h"

namespace maskforge {

// The tuner's side of a worker process, which it starts when needed and again after a fault.
// Threads may share it; the device then serves them in turn.
class WorkerClient {
 public:
  // `cores` is held while the worker measures.
  WorkerClient(std::vector<std::string> command, std::shared_mutex& cores)
      : command_(std::move(command)), cores_(cores) {}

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
    void open();

    WorkerClient& client_;
    Problem problem_;
    int id_;
  };

 private:
  // Absent if the worker died or the deadline passed.
  std::optional<Report> exchange(Order& order, Deadline deadline);
  std::string stop();

  std::vector<std::string> command_;
  std::shared_mutex& cores_;
  std::mutex mutex_;
  std::optional<ChildProcess> process_;
  std::set<int> open_;
  std::vector<int> finished_;
  int sessions_ = 0;
};

}  // namespace maskforge
