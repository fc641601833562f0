#pragma once

#include "generator/family.h"
#include "maskforge/library.h"
#include "runtime/databases.h"
#include "runtime/kernel_set.h"
#include "runtime/layout_choice.h"
#include "runtime/stored_winner.h"

namespace maskforge {

struct Request {
  std::shared_ptr<const Operation> operation;
  std::vector<i64> batches;
  LayoutRules rules;
  std::string name;
};

// What a request comes to for one bucket, before it is loaded.
struct Choice {
  KernelInfo info;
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
  // Does now what the first request would have to: makes the context, and opens the databases.
  void warm_up();
  KernelSet request(const Request& request);
  // The same without loading.
  std::vector<Choice> resolve(const Request& request);
  // Replaces each kernel by the fastest winner that is stored for one of the layouts, if any is.
  KernelSet refresh(const std::shared_ptr<const Operation>& operation, KernelSet kernels,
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
  };
  struct Bucket {
    Problem problem;
    std::vector<Option> options;
    std::string miss;
    std::vector<Candidate> candidates;  // listed when first needed
  };

  const std::vector<Candidate>& trusted_candidates(Bucket& bucket);
  bool has_compiler() const;
  std::optional<Option> stored_option(const Key& key, const Winner& winner);
  static bool settle(Bucket& bucket);
  void look_up(Bucket& bucket);
  // Says what it found, if anything.
  std::string look_up_unmeasured(Bucket& bucket);
  void guess(Bucket& bucket);
  void resolve_misses(const Request& request, std::vector<Bucket>& buckets);
  std::vector<const Option*> choose(std::vector<Bucket>& buckets, const LayoutRules& rules);
  ProgramPair compile(Bucket& bucket, const Config& config);
  Choice choice_of(const Bucket& bucket, const Option& option) const;
  Kernel load(const Choice& choice);
  std::shared_ptr<const LoadedProgram> load(const Program& program);

  std::shared_ptr<Device> device_;
  MissPolicy on_miss_;
  std::filesystem::path executable_;
  Databases databases_;
  std::mutex mutex_;
  // Never emptied: a captured graph may outlive the layer whose launches it holds.
  std::map<std::string, std::shared_ptr<const LoadedProgram>> loaded_;
};

}  // namespace maskforge
