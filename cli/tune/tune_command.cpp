#include <future>

#include "base/json.h"
#include "cli/tune/tune_inputs.h"
#include "cli/tune/tune_report.h"
#include "cli/tune/tune_setup.h"
#include "tuner/bench.h"

namespace maskforge::cli {
namespace {

namespace fs = std::filesystem;

struct TuneFlags : Command {
  InputFlags inputs{
      *this,
      "Mask or weight files, checkpoints, folders of them, JSON manifests, or "
      ".jsonl files of misses. With another --op than linear, files are the masks of one layer"};
  DatabaseFlag database{*this};
  DeviceFlags devices{*this};
  SearchFlags search{*this, "Cut the searches short to end in about this time"};
  const Text& shard =
      option("--shard", "I/N", "Take only the Ith of N parts of the work; count from 0 or from 1");
  const bool& stale =
      flag("--stale", "Renew what another compiler or version made; without paths, all of it");
  const bool& check = flag("--check", "Change nothing, and exit 1 if anything is not tuned");
  const Text& miss_file =
      option("--miss-file", "FILE", "With --check: append what is not tuned to this .jsonl file");
  const bool& no_measure = flag("--no-measure", "Run nothing, and store the best guesses");
  const Text& arch = option("--arch", "ARCH",
                            "With --no-measure: for a device that is not present, such as sm_80");
  const Text& processors =
      option("--processors", "N", "With --no-measure: the SMs or cores to plan for");
  const bool& verify = flag("--verify", "Then load each layer, run it, and check its result");
  const bool& json = json_flag();
};

void check_combination(const TuneFlags& flags) {
  if (!flags.inputs.names_any() && !flags.stale)
    refuse("paths is required, unless --shape or --stale is given; see 'maskforge tune --help'");
  if ((flags.arch || flags.processors) && !flags.no_measure)
    refuse("--arch and --processors describe a device that is not present; add --no-measure");
  if (flags.miss_file && !flags.check) refuse("--miss-file takes what --check finds; add that");
  if (flags.arch && flags.devices.given()) refuse("give either --arch or a device");
  if (flags.verify && (flags.no_measure || flags.check))
    refuse("--verify runs kernels, so it does not go with --no-measure or --check");
}

// One for each kind of device, as yet without requests.
std::vector<Campaign> plan_campaigns(const TuneFlags& flags) {
  std::vector<Campaign> campaigns;
  const auto campaign_for = [&](Target target) -> Campaign& {
    if (flags.no_measure) target.device.clear();
    if (flags.processors) {
      target.processors =
          static_cast<int>(parse_integer("--processors", *flags.processors, 1, kMaxThreads));
    }
    const auto found = std::ranges::find(campaigns, target, &Campaign::target);
    return found != campaigns.end() ? *found : campaigns.emplace_back(Campaign{target});
  };
  if (flags.arch) return {campaign_for(generic_target(*flags.arch))};
  for (WorkerDevice& worker_device : flags.devices.open()) {
    Campaign& campaign = campaign_for(worker_device.device->target());
    if (!flags.no_measure) campaign.devices.push_back(std::move(worker_device));
  }
  return campaigns;
}

void note_unserved(std::span<const LoggedMiss> misses, std::span<const Campaign> campaigns) {
  std::set<std::string> unserved;
  for (const LoggedMiss& miss : misses) {
    const auto serves = [&](const Campaign& each) {
      return each.devices.empty() ? miss.key.arch == each.target.arch
                                  : miss.key.is_for(each.target);
    };
    if (std::ranges::none_of(campaigns, serves)) unserved.insert(miss.key.device_text());
  }
  for (const std::string& device : unserved)
    print_note(device, "its misses are tuned for another device, so it will miss them again");
}

class TuneCommand {
 public:
  // Every input is checked before the database is opened to write.
  explicit TuneCommand(const TuneFlags& flags)
      : flags_(flags),
        options_(flags.search.parse()),
        slice_(flags.shard ? Slice::parse(*flags.shard) : Slice()),
        database_(flags.database.parse()),
        inputs_(flags.inputs.load(InputFlags::Batches::required)),
        stored_(Store::open_to_read(database_)),
        campaigns_(plan_campaigns(flags)) {
    options_.renew = flags.stale;
    if (!flags.inputs.names_any()) {
      ask_for_stale();
      return;
    }
    for (const Layer& layer : inputs_.model.layers) check_name(layer.name);
    for (Campaign& campaign : campaigns_) {
      campaign.requests = inputs_.requests_on(campaign.target);
      for (const Request& request : campaign.requests)
        check_runs_on(campaign.target, *request.operation, request.name);
      slice_.narrow(campaign.requests, campaign.target);
    }
    note_unserved(inputs_.misses, campaigns_);
  }

  void run() {
    if (flags_.check) {
      check();
    } else {
      tune_all();
    }
    if (!lost_.empty()) fail("{}; tune it from its file, or prune it", lost_.front());
  }

 private:
  const Compiler& compiler_of(const Campaign& campaign) const {
    return flags_.environment().compiler_for(campaign.target);
  }

  void ask_for_stale() {
    flags_.database.require_file();
    if (stored_ && !flags_.check) stored_ = Store::open_to_write(database_);  // to keep new stamps
    const std::vector<Entry> entries = stored_ ? stored_->entries() : std::vector<Entry>();
    if (!flags_.search.effort) options_.effort = Effort::quick;
    for (Campaign& campaign : campaigns_) ask_for_stale(entries, campaign);
    std::set<std::string> others;
    for (const Entry& entry : entries) {
      const auto serves = [&](const Campaign& each) { return entry.key.is_for(each.target); };
      if (!entry.winners.empty() && std::ranges::none_of(campaigns_, serves))
        others.insert(entry.key.device_text());
    }
    for (const std::string& device : others) print_note(device, "its winners are left as they are");
  }

  // All tuned problems are sliced, since those that are stale get fewer while other slices run.
  void ask_for_stale(std::span<const Entry> entries, Campaign& campaign) {
    std::vector<Key> keys;
    for (const Entry& entry : entries) {
      if (!entry.winners.empty() && entry.key.is_for(campaign.target)) keys.push_back(entry.key);
    }
    const std::set<Key> own = slice_.of(std::move(keys));
    for (const Entry& entry : entries) {
      if (!own.contains(entry.key)) continue;
      const Record record = revalidated_record(*stored_, entry.key);
      if (!retune_reason(record, {.compiler = compiler_of(campaign).identity()})) continue;
      try {
        campaign.requests.push_back({problem_of(record).operation,
                                     {entry.key.batch},
                                     {},
                                     entry.names.empty() ? "" : entry.names.front()});
      } catch (const InputError& error) {
        lost_.emplace_back(error.what());
      }
      const auto effort = find_name<Effort>(entry.winners.front().effort);
      if (!flags_.search.effort)
        options_.effort = std::max(options_.effort, effort.value_or(Effort::normal));
    }
  }

  std::string explain(RetuneReason reason, const Record& record) const {
    if (reason == RetuneReason::missing)
      return Databases(database_, {}).describe_nearest(record.key);
    if (reason == RetuneReason::damaged) return record.damage;
    if (reason == RetuneReason::effort)
      return "its search had less effort or time than is asked for";
    return fmt::format("it is stale: another {} made it", name_of(reason));
  }

  void check() const {
    Json results = Json::array();
    Table missing{{"layer", "batch", "device", "why it is not tuned"}};
    std::optional<MissFile> misses;
    if (flags_.miss_file) misses.emplace(*flags_.miss_file);
    for (const Campaign& campaign : campaigns_) {
      AcceptanceCriteria criteria;
      if (flags_.search.effort) criteria = {options_.effort, options_.budget_s};
      if (flags_.stale) criteria.compiler = compiler_of(campaign).identity();
      for (const TuneJob& job : campaign.jobs()) {
        const Key key = Key::of(job.problem, campaign.target);
        const Record record = stored_ ? revalidated_record(*stored_, key) : Record{key};
        const std::optional<RetuneReason> reason = retune_reason(record, criteria);
        const std::string why = reason ? explain(*reason, record) : "";
        results.emplace_back(describe(job, key))
            .update({{"status", reason ? "missing" : "cached"}, {"reason", text_or_null(why)}});
        if (!reason) continue;
        missing.push_back({label_of(job), std::to_string(key.batch), key.device_text(), why});
        if (misses) misses->append(job.problem, campaign.target, job.name);
      }
    }
    if (flags_.json) print_json({{"database", database_.string()}, {"results", results}});
    if (missing.size() > 1) {
      if (!flags_.json) print_table(missing);
      fail("{} of {} cases are not tuned in {}", missing.size() - 1, results.size(),
           shown(database_));
    }
    if (!flags_.json) fmt::print("All {} cases are in {}\n", results.size(), shown(database_));
  }

  void tune_all() {
    const std::unique_ptr<Store> store = Store::open_to_write(database_);
    std::size_t jobs = 0;
    for (const Campaign& campaign : campaigns_) jobs += campaign.jobs().size();
    options_.progress = progress_printer(jobs, flags_.json);
    std::vector<std::future<TuneSummary>> summaries;
    for (const Campaign& campaign : campaigns_) {
      summaries.push_back(std::async(std::launch::async, [&] {
        return campaign.devices.empty() ? guess(campaign.target, compiler_of(campaign), *store,
                                                campaign.jobs(), options_)
                                        : tune(campaign.devices, *store, campaign.jobs(), options_);
      }));
    }
    for (std::size_t i = 0; i < summaries.size(); ++i) campaigns_[i].summary = summaries[i].get();
    if (flags_.verify) {
      for (const Campaign& campaign : campaigns_) verify(campaign);
      fmt::print(stderr, "Every layer was loaded from the database, and matches the reference.\n");
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began_;
    print_report({database_, inputs_.model, slice_.count == 1, campaigns_, elapsed.count()},
                 flags_.json);
  }

  // Requests each layer from the database as a program would, and runs it against the reference.
  void verify(const Campaign& campaign) const {
    const std::shared_ptr<Device>& device = campaign.devices.front().device;
    Engine engine(device, {.database = database_, .on_miss = MissPolicy::fail}, {});
    Bench::Staging staging;
    for (const Request& request : campaign.requests) {
      for (const auto& [kernel, programs, planned_for] : engine.resolve(request)) {
        Bench bench(*device, {request.operation, kernel.info.batch});
        if (const auto error =
                bench.find_error(kernel.main->plan, *kernel.main->executable, staging)) {
          fail("the stored kernel of {} at batch {} is wrong: {}", excerpt(request.name),
               kernel.info.batch, *error);
        }
      }
    }
  }

  const TuneFlags& flags_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  TuneOptions options_;
  const Slice slice_;
  const fs::path database_;
  const Inputs inputs_;
  std::unique_ptr<Store> stored_;  // null if there is nothing yet
  std::vector<Campaign> campaigns_;
  std::vector<std::string> lost_;  // why some stale problems cannot be tuned again
};

void run_tune(const TuneFlags& flags) {
  check_combination(flags);
  TuneCommand(flags).run();
}

}  // namespace

void add_tune_command(const Command& root) {
  root.add("tune", "Find the best kernels and store them", run_tune);
}

}  // namespace maskforge::cli
