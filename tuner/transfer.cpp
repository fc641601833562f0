#include "tuner/transfer.h"

#include "tuner/criteria.h"

namespace maskforge {
namespace {

// Roughly what one transaction writes.
constexpr std::size_t kBytesAtOnce = std::size_t{4} << 20;

std::size_t size_of(const Record& record) {
  constexpr std::size_t kRowBytes = 512;
  std::size_t bytes = kRowBytes * (1 + record.winners.size() + record.trials.size());
  for (const Mask& mask : record.masks) bytes += mask.blocks();
  for (const Winner& winner : record.winners)
    bytes += winner.plan.size() + winner.fallback_plan.size();
  for (const Binary& binary : record.binaries) bytes += binary.code.size();
  return bytes;
}

}  // namespace

Transfer transfer(Store& from, std::span<const Key> keys, Store& to,
                  const std::function<void(Record&)>& trim) {
  Transfer done;
  for (auto key = keys.begin(); key != keys.end();) {
    // No lock on one file is held while waiting for the other, so opposite merges cannot deadlock.
    std::vector<Record> records;
    for (std::size_t bytes = 0; key != keys.end() && bytes < kBytesAtOnce; ++key) {
      Record record = revalidated_record(from, *key);
      if (!record.damage.empty())
        done.damage.push_back(fmt::format("{}: {}", key->text(record.names), record.damage));
      if (record.masks.empty()) continue;
      revalidated_record(to, *key);  // or its fresh winners would rank as stale
      if (trim) trim(record);
      bytes += size_of(records.emplace_back(std::move(record)));
    }
    done.problems += std::ssize(records);
    done.improved += to.merge(records, generator_version(), best_winners);
  }
  return done;
}

}  // namespace maskforge
