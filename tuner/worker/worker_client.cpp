#include "tuner/worker/worker_client.h"

#include <thread>

namespace maskforge {

std::optional<Report> WorkerClient::exchange(Order& order, Deadline deadline) {
  if (!process_) process_.emplace(command_).channel().give_up_on(stop_);
  order.finished = std::exchange(finished_, {});
  Channel& channel = process_->channel();
  const std::optional<Bytes> answer =
      channel.send(encode(order), deadline) ? channel.receive(deadline) : std::nullopt;
  if (stop_.stop_requested()) throw Stopped();
  if (!answer) return std::nullopt;
  Report report = decode_report(*answer);
  if (!report.error.empty()) fail("the tuner's worker failed: {}", report.error);
  return report;
}

std::string WorkerClient::stop() {
  std::string ending = process_->stop();
  process_.reset();
  open_.clear();
  return ending;
}

WorkerClient::Session::Session(WorkerClient& client, Problem problem)
    : client_(client), problem_(std::move(problem)) {
  const std::scoped_lock lock(client_.mutex_);
  id_ = ++client_.sessions_;
}

WorkerClient::Session::~Session() {
  const std::scoped_lock lock(client_.mutex_);
  if (client_.open_.erase(id_) > 0) client_.finished_.push_back(id_);
}

// No candidate runs here, so there is no deadline: a large reference takes as long as it takes.
bool WorkerClient::Session::try_open() {
  if (client_.open_.contains(id_) && !preparing_) return true;
  Order order{.bench = id_};
  // After an error the worker has nothing of it.
  if (client_.open_.erase(id_) == 0) order.problem = problem_;
  const std::optional<Report> report = client_.exchange(order, Deadline::max());
  if (!report) {
    fail("the tuner's worker {} while it prepared a problem; set MASKFORGE_LOG=1 to see its output",
         client_.stop());
  }
  client_.open_.insert(id_);
  preparing_ = report->preparing;
  return !preparing_;
}

std::vector<Trial> WorkerClient::Session::measure(Order order,
                                                  std::chrono::duration<double> limit) {
  constexpr std::chrono::milliseconds kPollInterval{5};
  std::unique_lock lock(client_.mutex_);
  while (!try_open()) {
    lock.unlock();
    std::this_thread::sleep_for(kPollInterval);
    lock.lock();
  }
  order.bench = id_;
  const std::scoped_lock undisturbed(client_.cores_);
  const Deadline deadline = after(Deadline::clock::now(), limit.count());
  std::optional<Report> report = client_.exchange(order, deadline);

  std::vector<Trial> trials;
  if (report) {
    trials = std::move(report->trials);
    if (std::ranges::count(trials, TrialStatus::crashed, &Trial::status) > 0) client_.stop();
  } else {
    const bool late = Deadline::clock::now() >= deadline;
    const std::string ending = client_.stop();
    trials.assign(order.programs.size(),
                  {.status = late ? TrialStatus::hung : TrialStatus::crashed,
                   .message = late ? fmt::format("no result after {:.1f} s", limit.count())
                                   : "the worker " + ending});
  }
  for (std::size_t i = 0; i < trials.size(); ++i) {
    trials[i].config = order.programs.at(i).plan.config.to_json();
  }
  return trials;
}

}  // namespace maskforge
