#include "cli/output.h"
#include "cli/tune/tune_setup.h"
#include "maskforge/patterns.h"

namespace maskforge::cli {
namespace {

struct AdviseFlags : Command {
  const std::string& shape = required("--shape", "NxK", "The layer's outputs and inputs");
  const std::string& batch = required("--batch", "M", "The batch");
  const std::string& blocks = option_or("--block", "R[xC],...", "8,16,32,64,128");
  const std::string& densities = option_or("--density", "D,...", "0.5,0.25,0.1");
  OperationFlags operation{*this,
                           {"op", "passes", "live", "f32_gradient", "compact", "layouts",
                            "quantization", "group", "zero_points", "fp8_output", "objective"},
                           kinds(LayerKind::linear)};
  DatabaseFlag database{*this};
  DeviceFlag device{*this};
  const std::string& effort = option_or("--effort", "LEVEL", "quick", all_names<Effort>());
  const bool& json = json_flag();
};

template <class Parse>
auto parse_list(std::string_view flag, std::string_view text, Parse parse) {
  constexpr std::size_t kLongest = 16;
  std::vector<decltype(parse(text))> values;
  for (const std::string_view item : split_list(text)) {
    if (values.size() == kLongest) refuse("{} takes up to {} values", flag, kLongest);
    values.push_back(parse(item));
  }
  return values;
}

Json describe(const Operation& operation, std::span<const Winner> winners) {
  const Mask mask = operation.masks().front();
  const Winner& sparse = *std::ranges::find_if(winners, [&](const Winner& winner) {
    return !operation.is_dense(parse_name<Layout>(winner.layout));
  });
  const std::optional<double> dense_us = dense_time(winners);
  return {{"block", to_json(mask.block())},
          {"density", mask.density()},
          {"family", sparse.family},
          {"time_us", to_json(sparse.time_us)},
          {"dense_us", to_json(dense_us)},
          {"speedup", dense_us && sparse.time_us ? Json(*dense_us / *sparse.time_us) : Json()}};
}

std::string percent(double density) { return fmt::format("{:.3g}%", 100 * density); }

// `results` has each density of the first block, then of the next.
Table table_of(const Json& results, std::span<const Shape> blocks,
               std::span<const double> densities) {
  Table rows{{"block"}};
  for (const double density : densities) rows[0].push_back(percent(density));
  auto result = results.begin();
  for (const Shape block : blocks) {
    rows.push_back({to_string(block)});
    for (const double wanted : densities) {
      const Json& speedup = result->at("speedup");
      const double density = result->at("density");  // of the mask, which has whole blocks
      std::string& cell = rows.back().emplace_back(speedup.is_null() ? "-" : format_ratio(speedup));
      if (std::abs(density - wanted) > wanted / 20) cell += " at " + percent(density);
      ++result;
    }
  }
  return rows;
}

void advise(const AdviseFlags& flags) {
  const Shape shape = parse_shape("--shape", flags.shape);
  const i64 batch = parse_batch("advise", flags.batch);
  const auto blocks = parse_list(
      "--block", flags.blocks, [](std::string_view item) { return parse_shape("--block", item); });
  const auto densities = parse_list("--density", flags.densities, [](std::string_view item) {
    return parse_real("--density", item, 0, 1);
  });
  const LayerSettings settings = flags.operation.parse();
  const auto effort = parse_name<Effort>(flags.effort);
  const std::filesystem::path database = flags.database.parse();
  Store::open_to_read(database);  // refuses a foreign file, even where there is no device
  const std::array devices{open_worker_device(flags, flags.device.spec.value_or(""))};
  const Target& target = devices[0].device->target();

  std::vector<TuneJob> jobs;
  for (const Shape block : blocks) {
    for (const double density : densities) {
      const Mask mask = patterns::uniform(shape, block, density);
      jobs.push_back(
          {fmt::format("advise {} at {:g}", to_string(block), density),
           {std::make_shared<Linear>(mask, settings_on(target, settings).linear_parameters()),
            batch}});
    }
  }
  const TuneSummary summary =
      tune(devices, *Store::open_to_write(database), jobs,
           {.effort = effort, .progress = progress_printer(jobs.size(), flags.json)});
  Json results = Json::array();
  for (std::size_t i = 0; i < jobs.size(); ++i)
    results.push_back(describe(*jobs[i].problem.operation, summary.results[i].winners));
  if (flags.json)
    return print_json({{"device", target.device}, {"batch", batch}, {"results", results}});
  fmt::print("Speed-up over dense by density, for random masks at batch {} on {}:\n", batch,
             printable(target.device));
  print_table(table_of(results, blocks, densities));
}

}  // namespace

void add_advise_command(const Command& root) {
  root.add("advise", "Before pruning: measure what each block size and density gains", advise);
}

}  // namespace maskforge::cli
