#include "cli/flags.h"
#include "cli/output.h"
#include "cli/tune/tune_report.h"
#include "cli/tune/tune_setup.h"
#include "maskforge/patterns.h"

namespace maskforge::cli {
namespace {

struct AdviseFlags {
  std::string shape;
  std::string batch;
  Text blocks;
  Text densities;
  OperationFlags operation;
  DatabaseFlag database;
  Text device;
  Text effort;
  bool json = false;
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

struct Point {
  Shape block;
  double density;  // of the mask, which has whole blocks
  const Winner* sparse = nullptr;
  std::optional<double> dense_us;
};

void note_winners(Point& point, const Operation& operation, const TuneResult& result) {
  point.dense_us = dense_time(result.winners);
  point.sparse = &*std::ranges::find_if(result.winners, [&](const Winner& winner) {
    return !operation.is_dense(parse_name<Layout>(winner.layout));
  });
}

void print_as_json(const Target& target, i64 batch, std::span<const Point> points) {
  Json results = Json::array();
  for (const auto& [block, density, sparse, dense_us] : points) {
    results.push_back(
        {{"block", to_json(block)},
         {"density", density},
         {"family", sparse->family},
         {"time_us", to_json(sparse->time_us)},
         {"dense_us", to_json(dense_us)},
         {"speedup", dense_us && sparse->time_us ? Json(*dense_us / *sparse->time_us) : Json()}});
  }
  print_json({{"device", target.device}, {"batch", batch}, {"results", results}});
}

std::string percent(double density) { return fmt::format("{:.3g}%", 100 * density); }

void print_as_table(const Target& target, i64 batch, std::span<const Point> points,
                    std::span<const double> densities) {
  std::vector<std::vector<std::string>> rows{{"block"}};
  for (const double density : densities) rows[0].push_back(percent(density));
  for (std::size_t i = 0; i < points.size(); ++i) {
    const Point& point = points[i];
    const double wanted = densities[i % densities.size()];
    if (i % densities.size() == 0) rows.push_back({to_string(point.block)});
    std::string& cell =
        rows.back().emplace_back(format_speedup(point.sparse->time_us, point.dense_us));
    if (std::abs(point.density - wanted) > wanted / 20) cell += " at " + percent(point.density);
  }
  fmt::print("Speed-up over dense by density, for random masks at batch {} on {}:\n", batch,
             printable(target.device));
  print_table(rows);
}

void advise(const AdviseFlags& flags, const Environment& environment) {
  const Shape shape = parse_shape("--shape", flags.shape);
  const i64 batch = parse_batch("advise", flags.batch);
  const auto blocks =
      parse_list("--block", flags.blocks.value_or("8,16,32,64,128"),
                 [](std::string_view item) { return parse_shape("--block", item); });
  const auto densities =
      parse_list("--density", flags.densities.value_or("0.5,0.25,0.1"),
                 [](std::string_view item) { return parse_real("--density", item, 0, 1); });
  const LayerSettings settings = flags.operation.parse();
  const auto effort = parse_name<Effort>(flags.effort.value_or("quick"));
  const std::filesystem::path database = flags.database.parse();
  Store::open_to_read(database);  // refuses a foreign file, even where there is no device
  const std::array devices{open_worker_device(environment, flags.device.value_or(""))};
  const Target& target = devices[0].device->target();

  std::vector<Point> points;
  std::vector<TuneJob> jobs;
  for (const Shape block : blocks) {
    for (const double density : densities) {
      const Mask mask = patterns::uniform(shape, block, density);
      points.push_back({block, mask.density()});
      jobs.push_back(
          {fmt::format("advise {} at {:g}", to_string(block), density),
           {std::make_shared<Linear>(mask, settings_on(target, settings).linear_parameters()),
            batch}});
    }
  }
  const TuneSummary summary =
      tune(devices, *Store::open_to_write(database), jobs,
           {.effort = effort, .progress = progress_printer(jobs.size(), flags.json)});
  for (std::size_t i = 0; i < points.size(); ++i)
    note_winners(points[i], *jobs[i].problem.operation, summary.results[i]);
  if (flags.json) return print_as_json(target, batch, points);
  print_as_table(target, batch, points, densities);
}

}  // namespace

void add_advise_command(const Command& root, const Environment& environment) {
  const Command command =
      root.command("advise", "Before pruning: measure what each block size and density gains");
  auto& flags = command.on_run<AdviseFlags>(advise, environment);
  command.required("--shape", "NxK", flags.shape, "The layer's outputs and inputs");
  command.required("--batch", "M", flags.batch, "The batch");
  command.option("--block", "R[xC],...", flags.blocks, "8,16,32,64,128 by default");
  command.option("--density", "D,...", flags.densities, "0.5,0.25,0.1 by default");
  flags.operation.add_to(command,
                         {"op", "passes", "live", "f32_gradient", "compact", "layouts",
                          "quantization", "group", "zero_points", "fp8_output"},
                         {LayerKind::linear});
  flags.database.add_to(command);
  add_device_flag(command, flags.device);
  command.option("--effort", "LEVEL", flags.effort, all_names<Effort>() + "; quick by default");
  add_json_flag(command, flags.json);
}

}  // namespace maskforge::cli
