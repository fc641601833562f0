// Split-K: splits long rows into parts, so that no SM gets much more than its share, and packs the
// parts of a row into one cluster. See templates/linear/split_k_config.cuh.
#pragma once

#include <map>

#include "base/basics.h"

namespace maskforge {

// The work of some neighbouring outputs, in a kernel's own units.
struct WorkRow {
  i64 first = 0;
  i64 count = 0;
  i64 first_output = 0;
  i64 outputs = 0;
};

class Splitter {
 public:
  struct Rule {
    int cluster = 1;
    i64 ctas = 1;  // that should share the work

    auto operator<=>(const Rule&) const = default;
  };

  struct Summary {
    i64 units = 0;
    i64 ctas = 0;     // with work
    i64 longest = 0;  // work item
    int max_parts = 1;
    i64 empty_outputs = 0;
    std::vector<i64> lengths = {};  // of the work items, longest first
  };

  // The rows must ascend by output.
  explicit Splitter(std::span<const WorkRow> rows);

  i64 empty_outputs() const { return whole_.empty_outputs; }
  const Summary& summary(const Rule& rule);
  // Longest first. Rows without work come last, joined into work items of up to `empty_outputs`.
  std::vector<u32> table(const Rule& rule, i64 empty_outputs) const;

 private:
  struct Part {
    const WorkRow* row = nullptr;  // none, where it fills a cluster up
    i64 index = 0;
    i64 of = 1;
  };

  i64 limit_for(const Rule& rule) const;
  std::vector<Part> pack(int cluster, i64 limit) const;

  std::vector<WorkRow> used_;
  std::vector<WorkRow> empty_;  // whole runs of them
  Summary whole_;
  std::map<Rule, Summary> summaries_;
};

}  // namespace maskforge
