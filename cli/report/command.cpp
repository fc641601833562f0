
#include "cli/db/db_common.h"
#include "cli/mask/picture.h"
#include "cli/report/page.h"
#include "cli/tune/tune_report.h"
#include "maskforge/library.h"

namespace maskforge::cli {
namespace {

struct ReportFlags : Command {
  const std::string& output = required("-o,--output", "FILE", "The page to write");
  DatabaseFlag database{*this};
  AllFilterFlags filter{{*this}};
  const bool& json = json_flag();
};

std::string base64(ByteView bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t start = 0; start < bytes.size(); start += 3) {
    const std::size_t count = std::min<std::size_t>(3, bytes.size() - start);
    u32 group = 0;
    for (std::size_t i = 0; i < count; ++i) group |= u32{bytes[start + i]} << (16 - 8 * i);
    for (std::size_t i = 0; i < 4; ++i)
      text += i > count ? '=' : kDigits[group >> (18 - 6 * i) & 63];
  }
  return text;
}

Json describe_masks(std::span<const Mask> masks, i64 pixels) {
  return {{"density", mean_density(masks)},
          {"mask_count", masks.size()},
          {"picture", "data:image/png;base64," + base64(draw_png(masks.front(), pixels))}};
}

Json work_of(const Key& key, const std::vector<Mask>& masks) {
  const auto operation = make_operation(key.operation, key.parameters, masks);
  return {{"flop", operation->flop(key.batch)}, {"bytes", operation->bytes(key.batch)}};
}

Json describe_trials(std::span<const Trial> trials) {
  Json times = Json::array();
  std::map<std::string, i64> rejected;
  for (const Trial& trial : trials) {
    if (trial.time_us) {
      times.push_back(std::round(*trial.time_us * 1e3) / 1e3);
    } else {
      ++rejected[name_of(trial.status)];
    }
  }
  return {{"times_us", times}, {"rejected", rejected}};
}

// What the page shows: `problems`, and their `masks` by hash. Every entry must have a winner.
Json report_data(Database& database, std::span<const Entry> entries) {
  // The picture of a mask without structure takes about half a byte for each pixel.
  const i64 pixels = entries.size() <= 200 ? 256 : 128;
  std::map<std::string, Json> masks;
  Json problems = Json::array();
  for (const Entry& entry : entries) {
    const Key& key = entry.key;
    Json& problem = problems.emplace_back(describe(entry));
    problem["device_text"] = key.device_text();
    problem["dense_us"] = to_json(dense_time(entry.winners));
    for (const Winner& winner : entry.winners)
      problem["winners"].push_back(describe_winner(entry, winner, database));
    problem.update(describe_trials(database.store->trials(key, entry.winners.front().generator)));
    try {
      const std::vector<Mask> stored = database.store->masks(key);
      if (stored.empty()) refuse("the problem was removed while the report was made");
      if (!masks.contains(key.mask_hash)) masks[key.mask_hash] = describe_masks(stored, pixels);
      problem["work"] = work_of(key, stored);
      if (dense_time(entry.winners)) {
        const Mask full(entry.shape, entry.shape, {0, 1}, {0});
        problem["dense_work"] = work_of(key, std::vector(stored.size(), full));
      }
    } catch (const InputError& error) {
      problem["trouble"] = error.what();
    }
  }
  return {{"problems", std::move(problems)}, {"masks", masks}};
}

// Inside a script element only a `<` can start markup, and JSON has those only in its strings.
std::string page_with(const Json& data) {
  return replaced(empty_report_page(), kReportDataMark, replaced(one_line(data), "<", "\\u003c"));
}

void report(const ReportFlags& flags) {
  constexpr std::size_t kMaxProblems = 20'000;
  const Filter filter = flags.filter.parse();
  check_output(flags.output, {}, flags.database.parse());
  Database database(flags.database);
  std::vector<Entry> entries = database.tuned_entries(filter);
  // The page counts a problem once for each of its names.
  const auto is_unasked = [&](const std::string& name) { return !filter.matches_name(name); };
  for (Entry& entry : entries) std::erase_if(entry.names, is_unasked);
  if (entries.empty()) {
    fail("{} has no {}winners; see 'maskforge db list'", shown(database.path),
         flags.filter.given() ? "such " : "");
  }
  if (entries.size() > kMaxProblems) {
    refuse("{} problems are over a page's limit of {}; choose some with --name or --device",
           entries.size(), kMaxProblems);
  }

  Json data = report_data(database, entries);
  data.update({{"database", database.path.filename().string()}, {"version", version()}});
  const std::string page = page_with(data);
  write_file(flags.output, bytes_of(page));
  if (!std::filesystem::is_regular_file(flags.output)) return;  // such as /dev/stdout
  print_result({{"output", flags.output}, {"problems", entries.size()}, {"bytes", page.size()}},
               flags.json);
}

}  // namespace

void add_report_command(const Command& root) {
  root.add("report", "Draw a database's winners on one HTML page", report);
}

}  // namespace maskforge::cli
