#include "generator/pieces/space.h"

#include "generator/rates.h"
#include "generator/tiling.h"

namespace maskforge {
namespace {

// A CTA writes so many outputs of empty rows sooner than another finishes any product. It takes
// more where that still leaves some for every SM.
i64 empty_piece_outputs(const LinearProblem& problem, const PieceShape& shape, i64 empty_outputs) {
  const i64 elements =
      std::clamp<i64>(empty_outputs * problem.batch / problem.target.processors, 4096, 32768);
  return std::max<i64>(round_up(elements / shape.tokens, 16), shape.tile_rows);
}

// A cluster lies within one GPC, so large ones leave a tenth of the SMs unused.
i64 processors_for(const LinearProblem& problem, int cluster) {
  return cluster > 2 ? problem.target.processors * 10 / 11 : problem.target.processors;
}

Cutter::Rule rule_of(const LinearProblem& problem, int tokens, int cluster, int ctas_per_sm) {
  const i64 token_tiles = ceil_div(problem.batch, tokens);
  return {cluster, std::max<i64>(1, processors_for(problem, cluster) * ctas_per_sm / token_tiles)};
}

// A last wave that is only part full costs more than its part.
double in_waves(double share) { return std::max(1.0, share + 0.7 * (std::ceil(share) - share)); }

// The plain numbers are fitted to measurements.
void estimate(const LinearProblem& problem, const PieceShape& shape, const PieceCosts& costs,
              const Cutter::Summary& pieces, int cluster, Candidate& candidate) {
  using rates::kClocksPerUs;
  const auto token_tiles = static_cast<double>(ceil_div(problem.batch, shape.tokens));
  const auto sms = static_cast<double>(processors_for(problem, cluster));
  const double units = token_tiles * static_cast<double>(pieces.units);
  const double ctas = std::max(1.0, token_tiles * static_cast<double>(pieces.ctas));
  const auto empty_outputs = static_cast<double>(pieces.empty_outputs);
  const double empty_ctas =
      token_tiles * empty_outputs /
      static_cast<double>(empty_piece_outputs(problem, shape, pieces.empty_outputs));
  const double outputs =
      static_cast<double>(std::min<i64>(shape.tokens, problem.batch) * shape.tile_rows);

  const double unit = rates::overlapped(
      rates::overlapped(costs.l2_bytes / 75, 0.8 * costs.shared_bytes / rates::kSharedBytes),
      rates::overlapped(0.8 * costs.arithmetic_clocks, costs.issue_clocks));
  constexpr double kCtaClocks = 550;
  const double end =
      kCtaClocks + 15 * costs.slices +
      outputs * (0.075 * costs.slices + (cluster > 1 ? 0.15 : 0) + (shape.y_vector < 4 ? 0.2 : 0));
  const double busy =
      in_waves(ctas / sms) * (units / ctas * unit + end) +
      (empty_ctas * kCtaClocks + 0.18 * empty_outputs * static_cast<double>(problem.batch)) / sms;

  const auto duration = [&](double length) {
    return costs.start_clocks + length * rates::overlapped(costs.wait_clocks, unit) + end +
           (cluster > 1 ? 1300 : 0);
  };
  const double waves = ctas / sms / costs.resident;
  const double waiting = std::max(duration(static_cast<double>(pieces.longest)),
                                  duration(units / ctas) * (waves > 1 ? in_waves(waves) : waves) +
                                      4300 * empty_ctas / sms / costs.resident);
  candidate.estimate_us =
      rates::kLaunchUs +
      rates::overlapped(rates::overlapped(busy, waiting) / kClocksPerUs, problem.memory_us);
  const double per_unit_us = units / sms / kClocksPerUs;
  candidate.limits = {
      .memory_us = problem.memory_us,
      .l2_us = per_unit_us * costs.l2_bytes / rates::kL2Bytes,
      .shared_us = per_unit_us * costs.shared_bytes / rates::kSharedBytes,
      .arithmetic_us = per_unit_us * costs.arithmetic_clocks,
      .latency_us = rates::kLaunchUs + duration(static_cast<double>(pieces.longest)) / kClocksPerUs,
      .l2_bytes = units * costs.l2_bytes};
}

}  // namespace

Cutter cutter_of_tiles(const LinearProblem& problem, Shape tile) {
  const Mask& mask = problem.mask;
  const Tiling tiling(mask, tile);
  std::vector<WorkRow> rows;
  for (i64 row = 0; row < tiling.rows(); ++row) {
    const i64 output = row * tile.rows;
    rows.push_back({mask.row_start()[output / mask.block().rows] * (mask.block().cols / tile.cols),
                    tiling.length(row), output, std::min(tile.rows, mask.shape().rows - output)});
  }
  return Cutter(rows);
}

std::vector<int> cluster_sizes(const LinearProblem& problem) {
  // A live grid has a CTA for each row, whatever the mask.
  if (problem.target.capability() < 90 || problem.is_live()) return {1};
  return {1, 2, 4, kernels::kMaxCluster};
}

void offer_pieces(const LinearProblem& problem, const Config& config, const PieceShape& shape,
                  const PieceCosts& costs, Cutter& cutter, std::vector<Candidate>& found) {
  const bool universal = shape.x_vector == 1 && shape.y_vector == 1;
  const int cluster = config.number("cluster");
  i64 ctas = -1;
  for (int per_sm = 1; per_sm <= (cluster > 1 ? std::min(4, costs.resident) : 1); per_sm *= 2) {
    const Cutter::Summary& pieces = cutter.summary(rule_of(problem, shape.tokens, cluster, per_sm));
    // A smaller cluster, or the last count, cuts the same.
    if (2 * pieces.most_parts <= cluster || std::exchange(ctas, pieces.ctas) == pieces.ctas)
      continue;
    found.push_back({.config = Config(config).set("ctas_per_sm", per_sm), .universal = universal});
    estimate(problem, shape, costs, pieces, cluster, found.back());
  }
}

KernelBuilder start_pieces(const LinearProblem& problem, const Config& config, Binding binding,
                           std::string type, const PieceShape& shape) {
  KernelBuilder kernel(config, binding);
  start_config(kernel, std::move(type), problem);
  kernel.field("block_rows", static_cast<int>(problem.mask.block().rows));
  kernel.field("block_cols", static_cast<int>(problem.mask.block().cols));
  kernel.field("tile_rows", shape.tile_rows);
  kernel.field("tokens", shape.tokens);
  kernel.field("cluster", config.number("cluster"));
  kernel.field("y_vector", shape.y_vector);
  return kernel;
}

KernelBuilder::Geometry add_pieces(KernelBuilder& kernel, const LinearProblem& problem,
                                   const Config& config, const PieceShape& shape,
                                   const Cutter& cutter, PieceList list) {
  const int cluster = config.number("cluster");
  std::vector<u32> pieces =
      cutter.table(rule_of(problem, shape.tokens, cluster, config.number("ctas_per_sm")),
                   empty_piece_outputs(problem, shape, cutter.empty_outputs()));
  while (problem.is_live() &&
         std::ssize(pieces) / 4 < ceil_div(problem.mask.shape().rows, shape.tile_rows))
    pieces.insert(pieces.end(), {0, 0, 0, kernels::Piece::word_of(0, 0, 1)});
  const i64 ctas = std::ssize(pieces) / 4;
  std::vector<u32> heads(ctas * list.head_words);
  for (i64 cta = 0; cta < ctas; ++cta) {
    const auto rest = std::span(list.table).subspan(pieces[4 * cta] / list.units * list.words);
    std::ranges::copy(rest.first(std::min(list.head_words, std::ssize(rest))),
                      heads.begin() + cta * list.head_words);
  }
  add_linear_operands(kernel, problem);
  kernel.table("pieces", std::move(pieces));
  kernel.table("list", std::move(list.table));
  if (list.head_words > 0) kernel.table("heads", std::move(heads));
  require_alignment(kernel, problem, shape.x_vector, shape.y_vector);
  return {.grid = token_grid(ctas, shape.tokens), .cluster = cluster};
}

PieceList list_of_tiles(const LinearProblem& problem, i64 tile_cols) {
  return {block_table(problem, problem.mask.columns()), problem.mask.block().cols / tile_cols};
}

}  // namespace maskforge
