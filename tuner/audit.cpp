#include "tuner/audit.h"

#include "runtime/engine/stored_winner.h"
#include "tuner/worker/worker_client.h"

namespace maskforge {
namespace {

void note(Audit& audit, const Record& record, std::string_view fault) {
  audit.faults.push_back(fmt::format("{}: {}", record.key.text(record.names), fault));
}

void run_winners(Audit& audit, const Record& record, const Device& device, WorkerClient& worker) {
  std::optional<WorkerClient::Session> session;
  for (const Winner& winner : record.winners) {
    const std::optional<ProgramPair> programs = stored_programs(winner, [&](const auto& key) {
      return *std::ranges::find(record.binaries, key, &Binary::key);
    });
    if (!programs || !device.can_run(programs->main.plan)) continue;
    if (!session) session.emplace(worker, problem_of(record));
    const auto check = [&](const Program& program) {
      const auto limit = TuneOptions().timeout + time_allowed(winner.expected_us(), 0);
      const Trial trial = session->measure({.programs = {program}}, limit).at(0);
      if (trial.status == TrialStatus::ok) return;
      const std::string how =
          trial.status == TrialStatus::wrong ? "is wrong" : name_of(trial.status);
      note(audit, record,
           printable(fmt::format("its kernel {} {}: {}", trial.config, how, trial.message)));
    };
    ++audit.ran;
    check(programs->main);
    if (programs->fallback) check(*programs->fallback);
  }
}

}  // namespace

Audit audit(Store& store, const WorkerDevice* worker_device) {
  Audit found;
  std::shared_mutex cores;
  std::optional<WorkerClient> worker;
  if (worker_device != nullptr) worker.emplace(worker_device->worker_command, cores);
  try {
    found.faults = store.damage();
    for (const Key& key : store.keys()) {
      const Record record = revalidated_record(store, key);
      ++found.problems;
      found.winners += std::ssize(record.winners);
      if (!record.damage.empty()) {
        note(found, record, record.damage);
      } else if (worker && key.arch == worker_device->device->target().arch) {
        run_winners(found, record, *worker_device->device, *worker);
      }
    }
  } catch (const InputError& error) {
    found.faults.emplace_back(error.what());  // SQLite could read no further
  }
  return found;
}

}  // namespace maskforge
