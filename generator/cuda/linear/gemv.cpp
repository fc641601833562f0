// The family for a few tokens in a chain of launches; see templates/linear/gemv.cuh.

#include <bit>
#include <numeric>
#include <queue>

#include "generator/cuda/linear/fused.h"
#include "generator/cuda/rates.h"
#include "generator/cuda/tensor_maps.h"
#include "generator/cuda/tiling.h"
#include "templates/linear/gemv_config.cuh"

namespace maskforge {
namespace {

using kernels::GemvConfig;

constexpr i64 kMaxTokens = 8;
constexpr int kMinTileRows = 16;

int tile_cols_of(const LinearProblem& problem) { return tile_side(problem.mask.block().cols, 64); }

GemvConfig kernel_config(const LinearProblem& problem, const Config& config) {
  GemvConfig c{problem.kernel,
               config.number("tile_rows"),
               tile_cols_of(problem),
               static_cast<int>(problem.shape().cols),
               static_cast<int>(std::bit_ceil<u64>(problem.batch)),
               config.number("warps"),
               config.number("stages"),
               config.number("flying")};
  if (problem.options().norms_x()) c.norm = norm_config(problem, c.threads());
  return c;
}

// Which strips, the tile rows of the mask, each CTA takes.
class Deal {
 public:
  struct Strip {
    i64 row;
    i64 first_output;
  };

  // The longest go first, each to the CTA with the least work.
  Deal(const LinearProblem& problem, int tile_rows)
      : tiling_(problem.mask, {tile_rows, tile_cols_of(problem)}) {
    const std::vector<std::vector<Strip>> units = units_of(problem, tile_rows);
    std::vector<std::pair<i64, std::size_t>> order;
    for (const std::vector<Strip>& unit : units) order.emplace_back(-tiles_of(unit), order.size());
    std::ranges::sort(order);
    // In a chain, even a CTA without work keeps its SM's place; see share_of_sm().
    const std::size_t processors = problem.processors();
    ctas_.resize(problem.options().chained ? processors : std::min(processors, units.size()));
    using Load = std::pair<i64, std::size_t>;
    std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
    for (std::size_t cta = 0; cta < ctas_.size(); ++cta) loads.emplace(0, cta);
    for (const auto& [fewer_tiles, unit] : order) {
      const auto [load, cta] = loads.top();
      loads.pop();
      loads.emplace(load + 1 - 4 * fewer_tiles, cta);
      std::ranges::copy(units[unit], std::back_inserter(ctas_[cta]));
    }
    for (const std::vector<Strip>& own : ctas_) {
      max_strips_ = std::max(max_strips_, std::ssize(own));
      max_tiles_ = std::max(max_tiles_, tiles_of(own));
    }
  }

  i64 ctas() const { return std::ssize(ctas_); }
  i64 max_tiles() const { return max_tiles_; }
  i64 pitch(const GemvConfig& c) const { return c.warps + max_strips_ + max_tiles_; }
  i64 shared_bytes(const GemvConfig& c) const {
    return c.entries_offset() + pitch(c) * kernels::kGemvEntryBytes +
           (max_strips_ + c.warps) * c.partial_floats() * 4;
  }

  std::vector<u32> table(const GemvConfig& c) const {
    std::vector<u32> words;
    for (const std::vector<Strip>& own : ctas_) {
      const std::size_t end = words.size() + pitch(c) * kernels::kGemvEntryBytes / sizeof(u32);
      add_entries(c, own, words);
      words.resize(end);
    }
    return words;
  }

 private:
  // The strips that one CTA must have together.
  static std::vector<std::vector<Strip>> units_of(const LinearProblem& problem, int tile_rows) {
    const i64 half = problem.kernel.rope.half();
    const i64 part_rows = problem.part_block_rows() * problem.mask.block().rows;
    std::vector<std::vector<Strip>> units;
    for (i64 output = 0; output < problem.shape().rows; output += tile_rows) {
      if (half > 0 && output / half % 2 == 1) continue;
      std::vector<Strip>& unit = units.emplace_back(1, Strip{output / tile_rows, output});
      if (half > 0) unit.push_back({(output + half) / tile_rows, output + half});
      if (problem.options().gated) unit.push_back({(part_rows + output) / tile_rows, output});
    }
    return units;
  }

  i64 tiles_of(std::span<const Strip> strips) const {
    i64 tiles = 0;
    for (const Strip& strip : strips) tiles += tiling_.length(strip.row);
    return tiles;
  }

  void add_entries(const GemvConfig& c, std::span<const Strip> own, std::vector<u32>& words) const {
    const auto narrow = [](i64 value) { return static_cast<kernels::u16>(value); };
    const i64 total = tiles_of(own);
    const auto start_of = [&](i64 warp) { return ceil_div(total * warp, c.warps); };
    std::vector<kernels::GemvStrip> strips;
    std::vector<kernels::GemvTile> tiles;
    std::vector<i64> slots;  // of each tile
    i64 slot = 0;
    i64 warp = 0;
    for (const Strip& strip : own) {
      const i64 first_slot = slot;
      const i64 end = std::ssize(tiles) + tiling_.length(strip.row);
      for (const Tiling::Tile& tile : tiling_.tiles(strip.row)) {
        const i64 next = std::ssize(tiles) + 1;
        while (start_of(warp + 1) < next) ++warp;
        const bool is_last = next == end || next == start_of(warp + 1);
        tiles.push_back(
            {static_cast<u32>(tile.offset / c.block_cols),
             static_cast<u32>(tile.col * c.tile_cols) | (is_last ? kernels::GemvTile::kLast : 0)});
        slots.push_back(is_last ? slot++ : slot);
      }
      strips.push_back(
          {static_cast<u32>(strip.first_output), narrow(first_slot), narrow(slot - first_slot)});
    }
    slots.push_back(slot);
    const auto add = [&](const auto& entry) {
      std::ranges::copy(std::bit_cast<std::array<u32, 2>>(entry), std::back_inserter(words));
    };
    for (warp = 0; warp < c.warps; ++warp) {
      const i64 first = start_of(warp);
      add(kernels::GemvRun{narrow(c.warps + std::ssize(strips) + first),
                           narrow(start_of(warp + 1) - first), narrow(slots[first]),
                           narrow(std::ssize(strips))});
    }
    std::ranges::for_each(strips, add);
    std::ranges::for_each(tiles, add);
  }

  Tiling tiling_;
  std::vector<std::vector<Strip>> ctas_;
  i64 max_strips_ = 0;
  i64 max_tiles_ = 0;
};

// The shared memory that a CTA of a chain takes, if it needs no more. An SM then holds two of
// different kernels, but never two of a layer with a residual, and beside one of those only one
// other. So every kernel gets one CTA on each SM, in whatever order the SMs fall free. Two on one
// SM would share its bandwidth, and take half as long again.
int share_of_sm(const LinearProblem& problem) {
  return problem.target.shared_bytes_each(2) + (problem.options().residual ? 1024 : -1024);
}

bool is_valid(const LinearProblem& problem, const GemvConfig& c, const Deal& deal) {
  constexpr int kMaxNormRuns = 16;  // that a thread holds, of X, the weight and the bias
  const bool has_use = c.stages <= std::max<i64>(1, ceil_div(deal.max_tiles(), c.warps));
  return has_use && deal.shared_bytes(c) <= problem.target.shared_bytes &&
         (c.norm.kind == Norm::none ||
          (c.tokens + 2) * c.norm.runs() * c.warps <= 8 * kMaxNormRuns);
}

// The plain numbers are fitted to measurements.
Candidate estimated(const LinearProblem& problem, const Config& config, const GemvConfig& c,
                    const Deal& deal) {
  constexpr double kLatencyUs = 0.85;  // of memory under load
  constexpr double kSmBytesPerUs = 9e4;
  constexpr double kTileUs = 0.02;  // of a warp
  const auto own_bytes = static_cast<double>(deal.max_tiles() * c.tile_bytes());
  const double sm_us = own_bytes / std::min(kSmBytesPerUs, c.x_offset() / kLatencyUs);
  const double stream_us = rates::overlapped(0.85 * problem.memory_us, sm_us) +
                           kTileUs * static_cast<double>(deal.max_tiles()) / c.warps;
  // Only a CTA that fits beside one of the kernel ahead fills its rings early.
  const bool is_early = problem.options().chained && deal.shared_bytes(c) <= share_of_sm(problem);
  const double early_us =
      is_early ? std::min(2.0, stream_us * std::min(1.0, c.x_offset() / std::max(1.0, own_bytes)))
               : 0;
  const double x_us =
      c.tokens * (c.cols * 2 / kSmBytesPerUs + (c.norm.kind == Norm::none ? 0 : 0.1));
  const double latency_us = rates::kLaunchUs + (is_early ? 0.5 : 1.5) + x_us;
  const double odd_us = 0.1 * (std::abs(std::log2(c.warps / 8.0)) +
                               std::abs(std::log2(c.warps * c.flying * c.tile_bytes() / 49152.0)));
  // It takes any call. But as another kernel's fallback, its table would dwarf that one's plan.
  const bool serves_as_fallback = problem.options().chained;
  return {config,
          latency_us + stream_us - early_us + odd_us,
          serves_as_fallback,
          {.memory_us = problem.memory_us, .l2_us = sm_us, .latency_us = latency_us}};
}

class GemvFamily final : public LinearFamily {
  std::string name() const override { return "gemv"; }
  Traits traits() const override { return {.needs = {Feature::tma}, .gated = true}; }
  // Behind its like, as the tuner times it, a kernel with a residual cannot start early.
  bool prevails(const Problem& problem) const override { return problem.operation->is_chained(); }
  // A CTA must have both halves of a head's pairs, which is easy, but all of a head for its norm.
  bool can_rotate(const LinearProblem& problem) const override {
    const LinearParameters& options = problem.options();
    return options.rotates() && !options.qk_norm && !options.gated && !options.norm_after &&
           problem.operation.head_size() / 2 % kMinTileRows == 0;
  }
  Companions companions(const LinearProblem& problem) const override {
    return {problem.options().norm_after, problem.options().rotates() && !can_rotate(problem)};
  }

  void offer(const LinearProblem& problem, SearchSpace base, Candidates& found) const override {
    if (problem.batch > kMaxTokens || !suits_tma(problem) || tile_cols_of(problem) < 32) return;
    // With all of X at hand, it has no use for deferring a norm.
    if (problem.options().norm_deferred || problem.options().next_norm != Norm::none) return;
    if (can_rotate(problem) && !problem.kernel.rope.exists()) return;  // which could only be slower
    const i64 unit = std::gcd(problem.mask.block().rows, problem.kernel.rope.half());
    for (int tile_rows = kMinTileRows; tile_rows <= 64 && unit % tile_rows == 0; tile_rows *= 2) {
      const Deal deal(problem, tile_rows);
      SearchSpace space = SearchSpace(base).set("tile_rows", tile_rows);
      space.vary("warps", {4, 8, 16}).vary("stages", {1, 2, 3, 4, 5, 6, 8, 10, 12});
      space.vary("flying", [&](const Config& so_far) {
        const int stages = so_far.number("stages");
        return problem.options().chained ? std::set{(stages + 3) / 4, (stages + 1) / 2, stages}
                                         : std::set{stages};
      });
      for (const Config& config : space.configs()) {
        const GemvConfig c = kernel_config(problem, config);
        if (is_valid(problem, c, deal)) found.push_back(estimated(problem, config, c, deal));
      }
    }
  }

  // The table is never baked. All layers of a shape then run the same code, which stays in the
  // caches.
  Plan build(const LinearProblem& problem, const Config& config,
             Binding /*binding*/) const override {
    const GemvConfig c = kernel_config(problem, config);
    const Deal deal(problem, c.tile_rows);
    KernelBuilder kernel(config, Binding::live);
    start_config(kernel, "GemvConfig", c);
    MASKFORGE_FIELDS(kernel, c.tile_rows, c.tile_cols, c.cols, c.tokens, c.warps, c.stages,
                     c.flying, c.norm.element, c.norm.kind, c.norm.length, c.norm.team);
    add_linear_operands(kernel, problem);
    kernel.tensor_map("tiles", values_map(problem, {c.tile_rows, c.tile_cols, false}));
    kernel.table("entries", deal.table(c));
    kernel.constant("pitch", deal.pitch(c));
    kernel.next_struct();
    if (c.norm.kind != Norm::none) add_norm_operands(kernel, problem);
    const int shared_bytes = std::max(static_cast<int>(deal.shared_bytes(c)),
                                      problem.options().chained ? share_of_sm(problem) : 0);
    return std::move(kernel).finish({.grid = token_grid(deal.ctas(), c.tokens),
                                     .threads = c.threads(),
                                     .shared_bytes = shared_bytes,
                                     .ctas_per_sm = c.warps <= 8 ? 2 : 1});
  }
};

}  // namespace

const Family& gemv_family() { return instance_of<GemvFamily>(); }

}  // namespace maskforge
