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
  // The batches at which the databases have winners for the operation on this device.
  std::vector<i64> tuned_batches(const std::shared_ptr<const Operation>& operation);

 private:
  // One way to serve a bucket.
  struct Option {
    Config config;
    Origin origin = Origin::tuned;
    double time_us = 0;                   // measured for a winner, else estimated
    std::optional<ProgramPair> programs;  // stored, or compiled once the option is chosen
  };
  struct Bucket {
    Problem problem;
    std::vector<Option> options;
    std::string miss;
    std::vector<Candidate> candidates;  // listed when first needed
  };

  const std::vector<Candidate>& trusted_candidates(Bucket& bucket);
  void look_up(Bucket& bucket);
  std::string describe_miss(const Key& key, bool has_unusable_winner);
  void guess(Bucket& bucket);
  void resolve_misses(const Request& request, std::vector<Bucket>& buckets);
  std::vector<const Option*> choose(std::vector<Bucket>& buckets, const LayoutRules& rules);
  ProgramPair compile(Bucket& bucket, const Config& config);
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
