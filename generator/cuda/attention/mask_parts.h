// The parts of a mod's mask that a kernel finds for many scores at once; see
// templates/attention/mods.cuh.
#pragma once

#include <map>

#include "problem/ops/mod/mod.h"
#include "templates/attention/attention_config.cuh"

namespace maskforge {

// Whether the node is `first` - `second`, which are variables.
bool is_difference(const Mod& mod, int index, Mod::Op first, Mod::Op second);

struct MaskParts {
  struct Term {
    int node;
    std::optional<int> group;  // the one value through which it depends on the own token
  };

  // A comparison of what rises or falls by 1 with the streamed token, and what is fixed in a row.
  struct Edge {
    int moving;
    int bound;
    bool rises;
    bool is_first;  // `moving` is the comparison's first operand
  };

  MaskParts(const Mod& mod, kernels::Role role, bool decodes);

  std::vector<Term> terms;
  // Whether the mask is a logical combination of terms, edges and what is fixed in a row.
  bool is_in_bits = false;
  std::map<int, Edge> edges;
  std::vector<int> fixed;
};

}  // namespace maskforge
