// From the paths and flags of a command line to the requests that a program would make.
#pragma once

#include "cli/flags.h"
#include "cli/model.h"
#include "runtime/engine/engine.h"

namespace maskforge::cli {

struct Inputs {
  Model model;
  std::vector<LoggedMiss> misses;

  // The model's, in its order, and then the misses', most requested first.
  std::vector<Request> requests_on(const Target& target) const;
};

struct InputFlags : Command {
  std::string paths_help;
  const Text& batches =
      option("--batch", "M,M,...", "The layers' batches, unless a manifest has them");
  const std::string& max_density =
      option_or("--max-density", "D", "0.9", "Skip a checkpoint's matrices that are denser");
  LayerFlags layers{*this, paths_help};

  bool names_any() const { return !layers.paths.empty() || layers.shape; }

  enum class Batches { required, optional };
  // Without paths it gives nothing, and refuses flags that would describe their layers.
  Inputs load(Batches need) const;
};

// One of `count` disjoint parts of a list of problems.
struct Slice {
  i64 index = 0;
  i64 count = 1;

  static Slice parse(std::string_view text);

  // Depends on nothing but the set of keys, and spreads each batch's problems evenly.
  std::set<Key> of(std::vector<Key> keys) const;
  // Leaves out the batches of other slices, and then the requests that have none.
  void narrow(std::vector<Request>& requests, const Target& target) const;
};

}  // namespace maskforge::cli
