// Child processes that talk in messages.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <stop_token>

#include "base/files.h"

namespace maskforge {

using Deadline = std::chrono::steady_clock::time_point;

// Never, without `seconds`.
inline Deadline after(Deadline start, std::optional<double> seconds) {
  if (!seconds) return Deadline::max();
  return start + std::chrono::ceil<Deadline::duration>(std::chrono::duration<double>(*seconds));
}

// One end of a socket that carries whole messages.
class Channel {
 public:
  explicit Channel(Descriptor socket = Descriptor()) : socket_(std::move(socket)) {}

  // A ChildProcess's own end. From here on the process exits as soon as its parent is gone, even
  // while it waits for a kernel that never ends.
  static Channel to_parent();

  void give_up_on(std::stop_token stop) { stop_ = std::move(stop); }

  // These fail quietly when the other end is closed, the deadline passes, or a stop is requested.
  bool send(ByteView message, Deadline deadline = Deadline::max());
  std::optional<Bytes> receive(Deadline deadline = Deadline::max());

 private:
  bool wait_for(short events, Deadline deadline) const;
  bool send_all(ByteView bytes, Deadline deadline);
  bool receive_all(std::span<std::uint8_t> bytes, Deadline deadline);

  Descriptor socket_;
  std::stop_token stop_;
};

// Has this process killed when the thread that started it ends, so that thread must wait for it.
// Fails if `parent` has gone already.
void end_with_parent(pid_t parent);

// Spawned and not forked, since CUDA does not survive a fork. It is killed with this object.
class ChildProcess {
 public:
  explicit ChildProcess(const std::vector<std::string>& command);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { stop(); }

  Channel& channel() { return channel_; }

  // Kills it if it still runs, and says how it ended.
  std::string stop();

 private:
  Channel channel_;
  pid_t id_ = -1;
};

}  // namespace maskforge
