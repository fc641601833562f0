#include "runtime/os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <thread>

#include "runtime/os/fork_guard.h"
#include "runtime/os/log.h"

namespace maskforge {
namespace {

constexpr int kChildSocket = STDIN_FILENO;

bool should_retry(ssize_t result) { return result < 0 && (errno == EINTR || errno == EAGAIN); }

}  // namespace

Channel Channel::to_parent() {
  struct stat status {};
  if (::fstat(kChildSocket, &status) != 0 || !S_ISSOCK(status.st_mode)) {
    refuse("this command is for maskforge's own use");
  }
  std::thread([] {
    pollfd parent{kChildSocket, POLLRDHUP, 0};
    while (::poll(&parent, 1, -1) < 1) continue;
    ::_exit(0);
  }).detach();
  return Channel(Descriptor(::fcntl(kChildSocket, F_DUPFD_CLOEXEC, 0)));
}

bool Channel::wait_for(short events, Deadline deadline) const {
  constexpr std::chrono::milliseconds kLongestPoll{100};
  pollfd watched{socket_.number(), events, 0};
  for (auto now = Deadline::clock::now(); now < deadline; now = Deadline::clock::now()) {
    if (stop_.stop_requested()) return false;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(
        std::min<Deadline::duration>(deadline - now, kLongestPoll));
    if (::poll(&watched, 1, static_cast<int>(left.count())) > 0) return true;
  }
  return false;
}

bool Channel::send_all(ByteView bytes, Deadline deadline) {
  while (!bytes.empty() && wait_for(POLLOUT, deadline)) {
    const ssize_t sent =
        ::send(socket_.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (should_retry(sent)) continue;
    if (sent <= 0) break;
    bytes = bytes.subspan(sent);
  }
  return bytes.empty();
}

bool Channel::receive_all(std::span<std::uint8_t> bytes, Deadline deadline) {
  while (!bytes.empty() && wait_for(POLLIN, deadline)) {
    const ssize_t received = ::recv(socket_.number(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (should_retry(received)) continue;
    if (received <= 0) break;
    bytes = bytes.subspan(received);
  }
  return bytes.empty();
}

bool Channel::send(ByteView message, Deadline deadline) {
  const std::array<u64, 1> size{message.size()};
  return send_all(bytes_of(size), deadline) && send_all(message, deadline);
}

std::optional<Bytes> Channel::receive(Deadline deadline) {
  u64 size = 0;
  if (!receive_all({reinterpret_cast<std::uint8_t*>(&size), sizeof size}, deadline)) return {};
  Bytes message(size);
  if (!receive_all(message, deadline)) return {};
  return message;
}

void end_with_parent(pid_t parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) fail("the process that started this one has ended");
}

ChildProcess::ChildProcess(const std::vector<std::string>& command) {
  const ForkGuard guard;  // a fork that held the child's end would hide the child's death
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot make a socket pair: {}", system_error_text());
  }
  channel_ = Channel(Descriptor(ends[0]));
  const Descriptor childs_end(ends[1]);

  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, childs_end.number(), kChildSocket);
  ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  if (!logging()) ::posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  const int error = ::posix_spawn(&id_, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail("cannot start {}: {}", printable(command[0]), std::generic_category().message(error));
  }
}

std::string ChildProcess::stop() {
  const pid_t id = std::exchange(id_, -1);
  if (id < 0) return "stopped";
  // If the host program reaps its children itself, the id may be someone else's by now.
  int status = 0;
  if (::waitpid(id, &status, WNOHANG) == 0) {
    ::kill(id, SIGKILL);
    while (::waitpid(id, &status, 0) < 0 && errno == EINTR) continue;
  }
  return WIFSIGNALED(status) ? fmt::format("ended by signal {}", WTERMSIG(status))
                             : fmt::format("exited with status {}", WEXITSTATUS(status));
}

}  // namespace maskforge
