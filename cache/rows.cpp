#include "cache/rows.h"

#include <fmt/format.h>

#include <cmath>
#include <iterator>
#include <sstream>

#include "base/hash.h"

namespace maskforge {

i64 problem_id(sql::Connection& connection, const Key& key) {
  sql::Rows row = connection.query(
      "SELECT id FROM problems WHERE mask_hash = ? AND operation = ? AND parameters = ? AND "
      "arch = ? AND device = ? AND processors = ? AND batch = ?",
      key.mask_hash, key.operation, key.parameters, key.arch, key.device, key.processors,
      key.batch);
  return row.next() ? row.integer(0) : 0;
}

std::string checksum(const Key& key) {
  return hash_parts({key.mask_hash, key.operation, key.parameters, key.arch, key.device,
                     std::to_string(key.processors), std::to_string(key.batch)});
}

std::string checksum(const Binary& binary) {
  return hash_parts({binary.key, text_of(binary.code)});
}

std::string checksum(const Key& key, const Winner& winner) {
  // In thousandths, since a real number's last bit may not survive a dump as text.
  const auto real = [](std::optional<double> value) {
    return value ? std::to_string(std::llround(*value * 1000)) : "";
  };
  std::string row =
      hash_parts({checksum(key), winner.layout, winner.family, winner.config, real(winner.time_us),
                  real(winner.estimate_us), std::to_string(winner.shared_bytes), winner.generator,
                  winner.compiler, winner.effort, real(winner.budget_s), winner.tuned_at,
                  join_keys(winner.binaries), text_of(winner.plan), text_of(winner.fallback_plan)});
  if (!winner.energy) return row;
  return hash_parts({row, real(1e6 * winner.energy->joules), real(winner.energy->watts)});
}

std::string join_keys(std::span<const std::string> keys) {
  return fmt::format("{}", fmt::join(keys, " "));
}

std::vector<std::string> split_keys(const std::string& text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

}  // namespace maskforge
