// What the database holds. Configs and plans are opaque here.
#pragma once

#include <optional>

#include "problem/operation.h"
#include "problem/target.h"

namespace maskforge {

// One problem on one kind of device. Times are comparable only between records with equal keys.
struct Key {
  std::string mask_hash;  // of the ordered list, where there are several masks
  std::string operation;
  std::string parameters;
  std::string arch;
  std::string device;  // empty for one that was not present, whose winners are unmeasured
  i64 processors = 0;
  i64 batch = 0;

  static Key of(const Problem& problem, const Target& target);
  static std::string hash_of(std::span<const Mask> masks);

  bool is_for(const Target& target) const;
  // Whether its winners are those of least energy, and not of least time.
  bool is_for_energy() const;
  // Whether this is the key of unmeasured winners that can run for `other`.
  bool stands_in_for(const Key& other) const;
  // Whether they are one problem on one kind of CPU, with different counts of threads.
  bool differs_only_in_cores(const Key& other) const;
  // Such as "NVIDIA H200 (sm_90a, 132 SMs)".
  std::string device_text() const;
  // Names the problem in a message, with the first of its layers' names if it has any.
  std::string text(std::span<const std::string> names = {}) const;

  // Names each field in which `other` differs, with its value there.
  std::vector<std::string> differences(const Key& other) const;

  auto operator<=>(const Key&) const = default;
};

struct Binary {
  std::string key;  // the hash of all that went into the compiler
  Bytes code;
};

// Of the whole device, while it runs one kernel over and over.
struct Energy {
  double joules = 0;  // for each launch
  double watts = 0;

  auto operator<=>(const Energy&) const = default;
};

// The best kernel for one weight layout. It has a time only if its output matched the reference.
// Without one it is unmeasured: the best guess for a device that was not present.
struct Winner {
  std::string layout;
  std::string family;
  std::string config;
  std::optional<double> time_us;
  std::string generator;
  std::string compiler;
  std::string effort;
  std::optional<double> budget_s;  // if a budget cut the search short
  std::string tuned_at;            // UTC; set by the store if empty
  double estimate_us = 0;          // by the cost model
  i64 shared_bytes = 0;            // of the target, which the key does not give

  // Empty if they did not match their checksum, or were not asked for.
  Bytes plan;
  Bytes fallback_plan;                // for the calls that `plan` does not accept
  std::vector<std::string> binaries;  // keys: for the kernels of `plan`, then of `fallback_plan`

  std::optional<Energy> energy;  // if it is measured, and its key is for energy

  double expected_us() const { return time_us.value_or(estimate_us); }
  // What a problem's winners are ranked by.
  double cost() const { return energy ? energy->joules : expected_us(); }

  bool operator==(const Winner&) const = default;
};

enum class TrialStatus { ok, wrong, crashed, hung, failed };
constexpr std::string_view noun_of(TrialStatus /*any*/) { return "trial status"; }

struct Trial {
  std::string config;
  TrialStatus status = TrialStatus::failed;
  std::optional<double> time_us;  // if the status is ok
  std::string message;
  std::string generator;         // set by the store
  std::optional<Energy> energy;  // if it was asked for; it is not stored

  bool operator==(const Trial&) const = default;
};

// A problem as `db list` shows it.
struct Entry {
  i64 id = 0;
  Key key;
  Shape shape;  // this and the next two describe the first mask
  Shape block;
  i64 blocks = 0;
  std::vector<std::string> names;
  std::vector<Winner> winners;  // best first, without plans
  i64 misses = 0;
};

}  // namespace maskforge
