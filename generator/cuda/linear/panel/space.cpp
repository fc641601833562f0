#include "generator/cuda/linear/panel/space.h"

#include <bit>
#include <set>

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/panel/programs.h"
#include "generator/cuda/tensor_maps.h"

namespace maskforge {

using kernels::Feed;
using kernels::PanelConfig;
using kernels::Sharing;

namespace {

constexpr int kMaxGroup = 24;

// The registers that a consumer needs besides its accumulators and fragments.
constexpr int kWorkingRegisters = 24;

int largest_group(const PanelConfig& c) {
  const int fragments = c.feed == Feed::registers ? c.warpgroup_tokens() * c.panel_cols / 256 : 0;
  const int products = c.fp8 ? c.tile_rows / 2 + 8 : 0;
  const int spare =
      kernels::consumer_registers(c.warpgroups) - kWorkingRegisters - fragments - products - 2;
  return std::min({spare / c.accumulators_per_row(), 64 / c.tiles_per_panel(), kMaxGroup}) /
         c.stack();
}

int tile_cols_of(const LinearProblem& problem) {
  return tile_side(problem.mask.block().cols, 128 / problem.x_bytes());
}

// TMA moves a token's scales, and FP8 outputs, 16 bytes at a time. The tuner's are packed.
bool suits_panel(const LinearProblem& problem) {
  return suits_tma(problem) && problem.has_blocks_of(16) &&
         problem.shape().rows % (problem.options().fp8_output ? 16 : 8) == 0 &&
         (!problem.is_fp8() || (problem.mask.block().cols % 32 == 0 && problem.batch % 4 == 0));
}

bool has_instruction(const PanelConfig& c) {
  if (c.fp8 && c.feed != Feed::shared) return false;
  if (c.stack() == 0 || c.output_bytes() + c.addends_pitch() > kernels::kMaxStepBytes) return false;
  if (c.w_transposed && c.panel_bytes() % 1024 != 0) return false;  // its tiles would be misaligned
  if (c.feed != Feed::transposed) return c.tokens % (64 * c.warpgroups) == 0;
  return c.tile_rows >= 64 && c.warpgroups % c.row_parts() == 0 &&
         c.tokens * c.row_parts() % c.warpgroups == 0 && c.warpgroup_tokens() >= 16 &&
         std::has_single_bit(static_cast<u32>(c.warpgroup_tokens()));
}

// What wgmma reads from shared memory for one tile.
double operand_bytes(const PanelConfig& c) {
  const double w_reads = c.feed == Feed::transposed ? c.warpgroups / c.row_parts() : c.tokens / 64;
  const double x_reads = c.feed == Feed::registers ? 0 : c.row_parts();
  return w_reads * c.tile_bytes() + x_reads * c.tokens * c.tile_cols * c.value_bytes();
}

double product_clocks(const PanelConfig& c) {
  const double scaling =
      c.fp8 ? c.tokens * c.tile_rows / 128.0 * (c.slabs_at_once() > 1 ? 1.2 : 1.5) : 0;
  return std::max({1.0 * c.tokens * c.tile_bytes() / rates::kWgmmaFlop,
                   operand_bytes(c) / rates::kSharedBytes, scaling});
}

// How many panels a group of n rows touches, from a few runs of neighbouring rows.
class PanelCounts {
 public:
  PanelCounts(const PanelRows& tiling, int tiles_per_panel) : mean_(2 * kMaxGroup + 2) {
    constexpr i64 kSamples = 8;
    std::vector<i64> used;
    for (i64 row = 0; row < tiling.rows(); ++row) {
      if (tiling.length(row) > 0) used.push_back(row);
    }
    for (i64 sample = 0; sample < kSamples && !used.empty(); ++sample) {
      std::set<i64> touched;
      for (std::size_t n = 1; n < mean_.size(); ++n) {
        const i64 row = used[(sample * used.size() / kSamples + n - 1) % used.size()];
        for (const auto& tile : tiling.tiles(row)) touched.insert(tile.col / tiles_per_panel);
        mean_[n] += static_cast<double>(touched.size()) / kSamples;
      }
    }
  }

  double of(double rows) const {
    const auto whole = static_cast<std::size_t>(rows);
    return std::lerp(mean_[whole], mean_[whole + 1], rows - static_cast<double>(whole));
  }

 private:
  std::vector<double> mean_;
};

struct MaskFacts {
  PanelRows::Summary tiles;
  PanelCounts panels;
};

double shared_clocks(const PanelConfig& c, double panels, double tiles) {
  const double passes = c.feed == Feed::registers ? 2 : 1;
  return (tiles * (operand_bytes(c) + c.tile_bytes()) + passes * panels * c.panel_bytes()) /
         rates::kSharedBytes;
}

// Of a group's walk. With a partner's panels, it meets `widening` times as many.
double walk_clocks(const PanelChoice& choice, double panels, double tiles, double widening) {
  const PanelConfig& c = choice.kernel;
  const bool shares_x = c.sharing == Sharing::x;
  const double met = panels * std::lerp(1.0, widening, 0.26);
  // TMA moves a row at a time, so it is slow on narrow ones.
  const double box_rows = met * c.tokens * (shares_x ? 0.6 : 1) +
                          tiles * c.tile_rows * c.tile_cols / c.tile().box_cols();
  const double each_panel =
      180.0 / choice.step_panels + 10 * c.bits_per_panel() + (c.feed == Feed::registers ? 82 : 0);
  // The walk is unrolled, and runs slower where its code is long.
  const double code = c.bits_per_panel() * c.warpgroup_tokens() / 2048.0;
  const double each_tile =
      24 + 2.2 * code * code + (c.fp8 ? 170 : 0) + product_clocks(c) * (0.53 + 0.3 / c.warpgroups);
  return rates::overlapped_at(
      5, 0.014 * (met * c.panel_bytes() + tiles * c.tile_bytes()), 1.6 * box_rows,
      1.08 * tiles * c.tokens * c.tile_bytes() / rates::kWgmmaFlop,
      0.95 * shared_clocks(c, panels, tiles), met * each_panel + tiles * each_tile);
}

Candidate estimated(const LinearProblem& problem, const Config& config, const PanelChoice& choice,
                    const MaskFacts& facts) {
  const PanelConfig& c = choice.kernel;
  const auto groups = static_cast<double>(choice.groups(problem, facts.tiles.used_rows));
  const auto used_rows = static_cast<double>(std::max<i64>(1, facts.tiles.used_rows));
  const double rows = used_rows / groups;
  const double outputs = static_cast<double>(choice.tiling(problem).rows()) / groups;
  const double length = std::max(1.0, static_cast<double>(facts.tiles.tiles) / used_rows);
  const double visits = groups / c.groups_per_job() *
                        static_cast<double>(ceil_div(problem.batch, c.cluster_tokens()));
  const double waves = visits / static_cast<double>(choice.workers(problem));

  // Of a group that has work.
  const double own_rows = std::max(1.0, rows);
  const double panels = std::max(1.0, facts.panels.of(own_rows));
  const double widening =
      c.sharing == Sharing::x ? std::max(1.0, facts.panels.of(2 * own_rows) / panels) : 1;
  const double output = c.output_bytes() *
                        ((c.feed == Feed::transposed ? 0.0071 : 0) + (c.rope.exists() ? 0.024 : 0));
  constexpr rates::EpilogueCosts kEpilogue{.activation = 0.69, .bias = 0.026, .residual = 0.072};
  const double epilogue = kEpilogue.of(c.epilogue) * c.tokens * c.outputs();
  const double epilogues = (rates::has_addends(c.epilogue) ? outputs : rows) *
                           (epilogue + (c.epilogue.residual ? 380 : 0));
  constexpr double kVisitClocks = 750;
  const double visit = walk_clocks(choice, panels, own_rows * length, widening) * rows / own_rows +
                       outputs * output + epilogues + kVisitClocks;
  // Some groups have a row more than the mean, which only many waves even out.
  const double uneven = 1 + 0.6 * (std::ceil(rows) / own_rows - 1) / std::max(1.0, waves);
  const auto longest_row = static_cast<double>(facts.tiles.longest_row);
  const double longest =
      walk_clocks(choice, 0.88 * std::max(panels, longest_row * facts.panels.of(1) / length),
                  longest_row + 0.23 * (own_rows - 1) * length, widening) +
      own_rows * (output + epilogue) + kVisitClocks;
  const double serial = 4300 + 87 * c.bits_per_panel() + (c.cluster() > 1 ? 990 : 0) +
                        0.036 * c.output_bytes() * std::min(own_rows, 4.0);

  const double ctas = visits * c.cluster();
  const double x_bytes = panels * widening / c.groups_per_job() * c.panel_bytes();
  const double w_bytes = rows * length * c.tile_bytes() / (c.sharing == Sharing::w ? 2 : 1);
  const double waves_us = waves / rates::kClocksPerUs;
  const rates::Clocks clocks{
      .serial = serial,
      .busy = rates::overlapped_at(6, visit * uneven * rates::in_waves(waves, 0.61), longest),
      .l2 = ctas * (0.023 * w_bytes + 0.061 * outputs * c.output_bytes()) /
            problem.target.processors};
  // What the terms above leave unexplained.
  const double pace = c.tokens == 256 ? 1.016 : c.tokens == 192 ? 0.96 : 1;
  return {.config = config,
          .estimate_us = pace * rates::estimate_us(clocks, problem.memory_us),
          .limits = {.memory_us = problem.memory_us,
                     .l2_us = waves_us * (x_bytes + w_bytes) / rates::kL2Bytes,
                     .shared_us = waves_us * shared_clocks(c, panels, rows * length),
                     .arithmetic_us =
                         waves_us * rows * length * c.tokens * c.tile_bytes() / rates::kWgmmaFlop,
                     .latency_us = (serial + longest_row * product_clocks(c)) / rates::kClocksPerUs,
                     .l2_bytes = ctas * (x_bytes + w_bytes)}};
}

}  // namespace

PanelChoice::PanelChoice(const LinearProblem& problem, const Config& config)
    : kernel{problem.kernel},
      step_panels(config.number("step_panels")),
      zeros_at(config.number("zeros_at")),
      spread(config.number("spread") != 0) {
  kernel.tile_rows = config.number("tile_rows");
  kernel.tile_cols = tile_cols_of(problem);
  kernel.panel_cols = config.number("panel_cols");
  kernel.group = config.number("group");
  kernel.tokens = config.number("tokens");
  kernel.warpgroups = config.number("warpgroups");
  kernel.feed = config.choice<Feed>("feed");
  kernel.sharing = config.choice<Sharing>("sharing");
  kernel.fp8 = problem.is_fp8();
  kernel.fp8_output = problem.options().fp8_output;
  kernel.tiles_across = static_cast<int>(stored_block(problem).cols / kernel.tile().value_cols());
  if (kernel.fp8)
    kernel.tiles_per_block =
        static_cast<int>(problem.mask.block().rows / kernel.tile_rows * kernel.tiles_across);
}

PanelRows PanelChoice::tiling(const LinearProblem& problem) const {
  return {{problem.mask,
           {kernel.tile_rows, kernel.tile_cols},
           problem.slots(),
           problem.is_transposed()},
          kernel,
          problem.shape().rows};
}

// L2 and the SM's own work limit the kernel about equally, so each counts half.
PanelCosts PanelChoice::costs() const {
  constexpr double kPerByte = (1 / rates::kL2Bytes + 1 / rates::kSharedBytes) / 2;
  return {.panel = kernel.panel_bytes() * kPerByte,
          .tile = kernel.tile_bytes() * kPerByte + product_clocks(kernel) / 2,
          .output = kernel.output_bytes() * kPerByte * (kernel.rope.exists() ? 3 : 1) +
                    kernel.tokens * kernel.outputs() *
                        rates::activation_clocks(kernel.epilogue.activation)};
}

i64 PanelChoice::workers(const LinearProblem& problem) const {
  return problem.processors() / kernel.cluster();
}

i64 PanelChoice::groups(const LinearProblem& problem, i64 used_rows) const {
  const i64 per_job = kernel.groups_per_job();
  i64 jobs = std::max<i64>(1, ceil_div(used_rows, kernel.group * per_job));
  if (spread) {
    const i64 token_tiles = ceil_div(problem.batch, kernel.cluster_tokens());
    const i64 filling = round_up(jobs * token_tiles, workers(problem)) / token_tiles;
    jobs = std::min(filling, ceil_div(tiling(problem).rows(), per_job));
  }
  return jobs * per_job;
}

void offer_panels(const LinearProblem& problem, SearchSpace space, Candidates& found) {
  if (!suits_panel(problem)) return;
  const Shape block = problem.mask.block();
  const int tile_rows = tile_side(block.rows, 128);
  const int tile_cols = tile_cols_of(problem);
  // A panel lies within one tap.
  const int widest =
      tile_side(problem.window() ? problem.window()->pitch : 0, 128 / problem.x_bytes());

  // PanelChoice reads every knob, so those that vary last need a value from the start.
  space.set("group", 1)
      .set("sharing", "none")
      .set("step_panels", 1)
      .set("spread", 1)
      .set("zeros_at", 0);
  space.vary("tile_rows", std::set{tile_rows, std::min(tile_rows, 64)});
  space.vary("panel_cols", std::set{tile_cols, std::min(widest, 2 * tile_cols), widest});
  space.vary("feed", std::array{"shared", "registers", "transposed"});
  space.vary("tokens", {16, 32, 64, 128, 192, 256});
  space.vary("warpgroups", {1, 2, 3, 4});
  space.vary("group", [&](const Config& config) -> std::set<int> {
    const PanelConfig c = PanelChoice(problem, config).kernel;
    if (!has_instruction(c) ||
        c.tokens > std::max<i64>(problem.batch, c.tile_rows >= 64 && !c.fp8 ? 16 : 64) ||
        c.tokens < std::min<i64>(problem.batch / 16, 128) || (c.warpgroups == 1 && c.tokens > 64) ||
        largest_group(c) < 1) {
      return {};
    }
    // A convolution often has fewer rows than a group could hold.
    const auto rows = static_cast<int>(ceil_div(problem.shape().rows, c.tile_rows));
    const int maximum = problem.window() ? std::min(rows, largest_group(c)) : largest_group(c);
    return {maximum, (2 * maximum + 2) / 3, (maximum + 1) / 2, (maximum + 2) / 3,
            problem.batch <= 512 ? 1 : maximum};
  });
  space.vary("sharing", [&](const Config& config) {
    std::vector<std::string> modes{"none"};
    if (problem.processors() >= 2) modes.emplace_back("x");
    if (problem.processors() >= 2 && problem.batch >= 2 * config.number("tokens"))
      modes.emplace_back("w");
    return modes;
  });
  space.vary("step_panels", [&](const Config& config) {
    const PanelConfig c = PanelChoice(problem, config).kernel;
    std::vector<int> counts{1};
    for (const int count : {2, 4}) {
      if (count * c.x_bytes() <= 32 * 1024 && count * c.bits_per_panel() <= 64)
        counts.push_back(count);
    }
    return counts;
  });
  space.vary("spread", {1, 0});
  if (space.configs().empty()) return;
  const PanelChoice any(problem, space.configs().front());
  if (const PanelRows rows = any.tiling(problem);
      rows.summary().used_rows < rows.rows() && writes_zeros(any.kernel)) {
    space.vary("zeros_at", {1, 2, 0});
  }

  std::map<std::pair<int, int>, MaskFacts> facts;
  for (const Config& config : space.configs()) {
    const PanelChoice choice(problem, config);
    const std::pair key{choice.kernel.tile_rows, choice.kernel.panel_cols};
    if (!facts.contains(key)) {
      const PanelRows tiling = choice.tiling(problem);
      facts.emplace(key, MaskFacts{tiling.summary(), {tiling, choice.kernel.tiles_per_panel()}});
    }
    found.push_back(estimated(problem, config, choice, facts.at(key)));
  }
}

}  // namespace maskforge
