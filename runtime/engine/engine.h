#pragma once

#include "generator/family.h"
#include "maskforge/library.h"
#include "runtime/engine/databases.h"
#include "runtime/engine/layout_choice.h"
#include "runtime/engine/loader.h"
#include "runtime/engine/shortlist.h"
#include "runtime/engine/stored_winner.h"

namespace maskforge {

struct Request {
  std::shared_ptr<const Operation> operation;
  std::vector<i64> batches;
  LayoutRules rules;
  std::string name;
};

// What a request comes to for one bucket.
struct Choice {
  Kernel kernel;
  ProgramPair programs;
  Target target;  // that they were planned for
};

// What stands behind a Library: it turns a request for any operation into loaded kernels.
class Engine {
 public:
  // `executable` is the command that tunes under MissPolicy::tune.
  Engine(std::shared_ptr<Device> device, const LibraryOptions& options,
         std::filesystem::path executable);

  const Device& device() const { return *device_; }
  const Loader& loader() const { return loader_; }
  // Does now what the first request would have to: makes the context.
  void warm_up();
  std::vector<Choice> resolve(const Request& request);
  // Replaces each choice by the best winner that is stored for one of the layouts, if any is.
  void refresh(const std::shared_ptr<const Operation>& operation, std::span<Choice> choices,
               const std::set<Layout>& layouts);
  // The batches at which the databases have winners for the operation on this device.
  std::vector<i64> tuned_batches(const std::shared_ptr<const Operation>& operation);

 private:
  // One way to serve a bucket.
  struct Option {
    Config config;
    Origin origin = Origin::tuned;
    double time_us = 0;                   // measured for a winner, else estimated
    std::optional<ProgramPair> programs;  // stored, or compiled once the option is chosen
    std::optional<Target> target;         // of stored programs
    Kernel kernel;                        // loaded once the option is chosen; without its info
    std::optional<double> cost_us;        // what it is ranked by, if that is not its time
  };
  struct Bucket {
    Problem problem;
    Key key;
    std::vector<Option> options;
    std::string miss;
    std::string failure;                 // the first in compiling or loading
    std::optional<Shortlist> shortlist;  // listed when first needed
  };
  enum class Readiness { ready, config_failed, layout_ruled_out };

  Bucket bucket_for(const Problem& problem) const {
    return {problem, Key::of(problem, device_->target())};
  }
  Shortlist& shortlist(Bucket& bucket);
  bool can_run(const Plan& plan) const;
  bool has_compiler() const;
  bool may_compile() const { return on_miss_ != MissPolicy::fail && has_compiler(); }
  std::optional<Option> stored_option(const Key& key, const Winner& winner);
  static bool settle(Bucket& bucket);
  void look_up(Bucket& bucket);
  // Says what it found, if anything.
  std::string look_up_unmeasured(Bucket& bucket);
  void guess(Bucket& bucket);
  void tune_misses(const Request& request, std::vector<Bucket>& buckets);
  void resolve_misses(const Request& request, std::vector<Bucket>& buckets);

  std::vector<Choice> choose(std::vector<Bucket>& buckets, const LayoutRules& rules);
  [[noreturn]] void give_up(std::span<const Bucket> buckets) const;
  Readiness load_stored(Bucket& bucket, Option& option);
  Readiness prepare(Bucket& bucket, Option& option);
  Readiness compile(Bucket& bucket, Option& option);
  // Gives the program its binaries and loads it, or strikes its config and returns null.
  std::shared_ptr<const LoadedProgram> build(Bucket& bucket, Program& program,
                                             std::vector<Binary>& fresh);
  void note_failure(Bucket& bucket, const Config& config, const Error& error) const;
  Choice choice_of(const Bucket& bucket, const Option& option) const;

  std::shared_ptr<Device> device_;
  MissPolicy on_miss_;
  std::filesystem::path executable_;
  Databases databases_;
  Loader loader_;
};

}  // namespace maskforge
