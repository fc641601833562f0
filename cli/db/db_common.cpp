#include "cli/db/db_common.h"

namespace maskforge::cli {

// An empty value would select everything, which an unset variable in a script must not.
Filter FilterFlags::parse(const Text& op) const {
  const auto value = [](std::string_view flag, const Text& text) {
    if (text && text->empty()) refuse("{} takes a value, but got an empty one", flag);
    return text.value_or("");
  };
  Filter filter{value("--name", name), value("--mask", mask), value("--device", device),
                value("--op", op)};
  if (filter.mask.find_first_not_of("0123456789abcdef") != std::string::npos) {
    refuse("--mask takes the start of a hash, as 'mask info' prints it, not {}",
           excerpt(filter.mask));
  }
  if (filter.device.starts_with("cuda:"))
    filter.device = environment().open_device(filter.device)->target().device;
  return filter;
}

Database::Database(const DatabaseFlag& flag)
    : path(flag.parse()), store(Store::open_to_read(path)), environment_(flag.environment()) {
  if (!store) flag.require_file();
}

std::vector<Entry> Database::tuned_entries(const Filter& filter) const {
  std::vector<Entry> found = entries(filter);
  std::erase_if(found, [](const Entry& entry) { return entry.winners.empty(); });
  return found;
}

bool Database::is_current(const Key& key, const Winner& winner) {
  if (winner.generator == generator_version()) return true;
  const auto [verdict, is_new] = revalidated_.try_emplace(key);
  if (is_new) verdict->second = !retune_reason(revalidated_record(*store, key), {});
  return verdict->second;
}

std::optional<RetuneReason> Database::staleness_of(const Key& key, const Winner& winner) {
  if (!is_current(key, winner)) return RetuneReason::generator;
  const Target target{key.arch};
  const auto [compiler, is_new] = compilers_.try_emplace(target.is_cpu());
  try {
    if (is_new) compiler->second = environment_.compiler_for(target).identity();
  } catch (const Error&) {
    compiler->second.clear();
  }
  if (compiler->second.empty() || compiler->second == winner.compiler) return std::nullopt;
  return RetuneReason::compiler;
}

bool Database::is_stale(const Entry& entry) {
  return std::ranges::any_of(entry.winners, [&](const Winner& winner) {
    return staleness_of(entry.key, winner).has_value();
  });
}

std::string brief_names(const std::vector<std::string>& names) {
  constexpr std::size_t kWidth = 48;
  if (names.empty()) return "";
  std::string text = names.front();
  if (text.size() > kWidth) {
    // Layers differ most at the end. The cut falls between UTF-8 characters.
    std::size_t start = text.size() - (kWidth - 3);
    while (start < text.size() && (text[start] & 0xc0) == 0x80) ++start;
    text = "..." + text.substr(start);
  }
  std::size_t listed = 1;
  for (; listed < names.size() && text.size() + names[listed].size() < kWidth; ++listed)
    text += "," + names[listed];
  return listed == names.size() ? text : fmt::format("{} +{}", text, names.size() - listed);
}

Json describe(const Counts& counts) {
  return {{"masks", counts.masks},
          {"problems", counts.problems},
          {"winners", counts.winners},
          {"trials", counts.trials},
          {"misses", counts.misses},
          {"binaries", counts.binaries},
          {"binary_bytes", counts.binary_bytes}};
}

Json describe(const Entry& entry) {
  return {{"id", entry.id},
          {"names", entry.names},
          {"mask_hash", entry.key.mask_hash},
          {"rows", entry.shape.rows},
          {"cols", entry.shape.cols},
          {"block", to_json(entry.block)},
          {"blocks", entry.blocks},
          {"op", entry.key.operation},
          {"parameters", parse_or_text(entry.key.parameters)},
          {"arch", entry.key.arch},
          {"device", entry.key.device},
          {"processors", entry.key.processors},
          {"batch", entry.key.batch}};
}

Json describe_winner(const Entry& entry, const Winner& winner, Database& database) {
  const std::optional<RetuneReason> staleness = database.staleness_of(entry.key, winner);
  Json fields{{"family", winner.family},
              {"layout", winner.layout},
              {"config", parse_or_text(winner.config)},
              {"time_us", to_json(winner.time_us)},
              {"measured", winner.time_us.has_value()},
              {"stale", staleness.has_value()},
              {"stale_by", staleness ? Json(name_of(*staleness)) : Json()},
              {"effort", winner.effort},
              {"compiler", winner.compiler},
              {"tuned_at", winner.tuned_at}};
  add_energy(fields, winner.energy, dense_energy(entry.winners));
  return fields;
}

Json describe(const Entry& entry, const Winner& winner, Database& database) {
  Json fields = describe(entry);
  fields.update(describe_winner(entry, winner, database));
  fields["dense_us"] = to_json(dense_time(entry.winners));
  return fields;
}

void add_db_commands(const Command& root) {
  const Command group = root.group("db", "Inspect, check, merge and export databases");
  add_db_view_commands(group);
  add_db_upkeep_commands(group);
  add_db_export_command(group);
}

}  // namespace maskforge::cli
