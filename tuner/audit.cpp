#include "tuner/audit.h"

#include "runtime/engine/stored_winner.h"
#include "tuner/worker/worker_client.h"

namespace maskforge {
namespace {

class Auditor {
 public:
  Auditor(Store& store, const WorkerDevice* worker_device)
      : store_(store), worker_device_(worker_device) {
    if (worker_device != nullptr) worker_.emplace(worker_device->worker_command, cores_);
  }

  Audit run() {
    try {
      audit_.faults = store_.damage();
      for (const Key& key : store_.keys()) check(revalidated_record(store_, key));
    } catch (const InputError& error) {
      audit_.faults.emplace_back(error.what());  // SQLite could read no further
    }
    return std::move(audit_);
  }

 private:
  void note(const Record& record, std::string_view fault) {
    audit_.faults.push_back(fmt::format("{}: {}", record.key.text(record.names), fault));
  }

  void check(const Record& record) {
    ++audit_.problems;
    audit_.winners += std::ssize(record.winners);
    if (!record.damage.empty()) return note(record, record.damage);
    if (worker_device_ == nullptr || record.key.arch != worker_device_->device->target().arch)
      return;
    std::optional<WorkerClient::Session> session;
    for (const Winner& winner : record.winners) {
      const std::optional<ProgramPair> programs = stored_programs(winner, [&](const auto& key) {
        return *std::ranges::find(record.binaries, key, &Binary::key);
      });
      if (!programs || !worker_device_->device->can_run(programs->main.plan)) continue;
      if (!session) session.emplace(*worker_, problem_of(record));
      ++audit_.ran;
      check_result(record, *session, programs->main, winner);
      if (programs->fallback) check_result(record, *session, *programs->fallback, winner);
    }
  }

  void check_result(const Record& record, WorkerClient::Session& session, const Program& program,
                    const Winner& winner) {
    const auto limit = TuneOptions().timeout + time_allowed(winner.expected_us(), 0);
    const Trial trial = session.measure({.programs = {program}}, limit).at(0);
    if (trial.status == TrialStatus::ok) return;
    note(record, printable(fmt::format(
                     "its kernel {} {}: {}", trial.config,
                     trial.status == TrialStatus::wrong ? "is wrong" : name_of(trial.status),
                     trial.message)));
  }

  Store& store_;
  const WorkerDevice* worker_device_;
  std::shared_mutex cores_;
  std::optional<WorkerClient> worker_;
  Audit audit_;
};

}  // namespace

Audit audit(Store& store, const WorkerDevice* worker_device) {
  return Auditor(store, worker_device).run();
}

}  // namespace maskforge
