#include "cli/tune/shard_balance.h"

namespace maskforge::cli {

std::vector<ShardBalance> shard_balances(const Model& model,
                                         std::span<const Winner* const> chosen) {
  std::vector<ShardBalance> balances;
  for (const Layer& layer : model.layers) {
    const std::vector<i64>& batches = layer.settings.batches;
    const std::size_t jobs = batches.size() * layer.settings.distinct_passes().size();
    if (layer.shard) {
      if (layer.shard->index == 0) {
        for (const i64 batch : batches) balances.push_back({layer.shard->whole, batch});
      }
      const auto own = std::span(balances).last(batches.size());
      for (std::size_t i = 0; i < own.size(); ++i) {
        own[i].blocks.push_back(0);
        for (const Mask& mask : layer.masks) own[i].blocks.back() += mask.blocks();
        own[i].times_us.push_back(0);
        for (std::size_t job = i; job < jobs; job += batches.size())
          own[i].times_us.back() += chosen[job]->time_us.value_or(0);
      }
    }
    chosen = chosen.subspan(jobs);
  }
  return balances;
}

}  // namespace maskforge::cli
