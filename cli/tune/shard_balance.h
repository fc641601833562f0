// How evenly a layer's work falls on its tensor-parallel shards.
#pragma once

#include <algorithm>
#include <numeric>

#include "cache/records.h"
#include "cli/model.h"

namespace maskforge::cli {

// Of one layer at one batch. The lists have an item for each shard.
struct ShardBalance {
  std::string name;
  i64 batch = 0;
  std::vector<i64> blocks;
  std::vector<double> times_us;
};

// `chosen` has a winner for each batch of each layer.
std::vector<ShardBalance> shard_balances(const Model& model, std::span<const Winner* const> chosen);

// The largest over the mean: all shards wait for the slowest, so 1 is best.
template <class Number>
double imbalance(const std::vector<Number>& amounts) {
  const double mean = std::accumulate(amounts.begin(), amounts.end(), 0.0) / amounts.size();
  return mean > 0 ? std::ranges::max(amounts) / mean : 1;
}

}  // namespace maskforge::cli
