#include <fnmatch.h>

#include "base/files.h"
#include "cli/report/data.h"
#include "cli/report/page.h"
#include "maskforge/library.h"

namespace maskforge::cli {
namespace {

namespace fs = std::filesystem;

struct ReportFlags {
  std::string output;
  DatabaseFlag database;
  FilterFlags filter;
  bool json = false;
};

// Inside a script element only a `<` can start markup, and JSON has those only in its strings.
std::string page_with(const Json& data) {
  const std::string_view empty = empty_report_page();
  const std::size_t mark = empty.find(kReportDataMark);
  std::string page(empty.substr(0, mark));
  for (const char letter : one_line(data)) {
    if (letter == '<') {
      page += "\\u003c";
    } else {
      page += letter;
    }
  }
  return page.append(empty.substr(mark + kReportDataMark.size()));
}

void report(const ReportFlags& flags, const Environment& environment) {
  constexpr std::size_t kMaxProblems = 20'000;
  const Filter filter = flags.filter.parse(environment);
  const fs::path database = flags.database.parse();
  check_output(flags.output, database, /*is_database=*/false);
  const std::unique_ptr<Store> store = open_existing(flags.database);
  std::vector<Entry> entries = store ? store->entries(filter) : std::vector<Entry>();
  std::erase_if(entries, [](const Entry& entry) { return entry.winners.empty(); });
  // The page counts a problem once for each of its names.
  const auto is_unasked = [&](const std::string& name) {
    return !filter.name.empty() && name != filter.name &&
           ::fnmatch(filter.name.c_str(), name.c_str(), FNM_NOESCAPE) != 0;
  };
  for (Entry& entry : entries) std::erase_if(entry.names, is_unasked);
  if (entries.empty()) {
    fail("{} has no {}winners; see 'maskforge db list'", printable(database.string()),
         flags.filter.given() ? "such " : "");
  }
  if (entries.size() > kMaxProblems) {
    refuse("{} problems are over a page's limit of {}; choose some with --name or --device",
           entries.size(), kMaxProblems);
  }

  Freshness freshness(environment, store.get());
  Json data = report_data(*store, entries, freshness);
  data.update({{"database", database.filename().string()}, {"version", version()}});
  const std::string page = page_with(data);
  write_file(flags.output, bytes_of(page));
  if (!fs::is_regular_file(flags.output)) return;  // such as /dev/stdout
  print_result({{"output", flags.output}, {"problems", entries.size()}, {"bytes", page.size()}},
               flags.json);
}

}  // namespace

void add_report_command(const Command& root, const Environment& environment) {
  const Command command = root.command("report", "Draw a database's winners on one HTML page");
  auto& flags = command.on_run<ReportFlags>(report, environment);
  command.required("-o,--output", "FILE", flags.output, "The page to write");
  flags.database.add_to(command);
  flags.filter.add_to(command);
  add_json_flag(command, flags.json);
}

}  // namespace maskforge::cli
