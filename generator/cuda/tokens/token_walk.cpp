// The family for attention with blocks for each token; see templates/tokens/. The backward pass
// has a second large kernel, token_keys, whose knobs start with "key_".

#include <numeric>
#include <set>

#include "generator/cuda/attention/family.h"
#include "generator/cuda/rates.h"
#include "problem/ops/tokens/token_attention.h"
#include "templates/tokens/token_config.cuh"

namespace maskforge {
namespace {

using kernels::kStripRows;
using kernels::kWarpSize;
using kernels::Role;
using kernels::TokenConfig;
using A = Attention;
using T = TokenAttention;

static_assert(kernels::kInvertedTokens == T::kSectorTokens);
static_assert(sizeof(kernels::RowTerms) == T::kRecordBytes);
static_assert(sizeof(kernels::InvertedList) == T::kRecordBytes);

constexpr int kMaxStep = 64;

TokenConfig base_config(const TokenAttention& operation, Role role) {
  TokenConfig c{};
  copy_fields<TokenParameters>(operation.options(), c);
  c.element = operation.options().dtype;
  c.role = role;
  c.block = operation.block();
  c.count = operation.options().list_length;
  return c;
}

TokenConfig walk_config(const TokenAttention& operation, const Config& config) {
  TokenConfig c = base_config(
      operation, operation.pass() == AttentionPass::backward ? Role::query_gradient : Role::output);
  c.tile = config.number("warps") * kStripRows;
  c.step = config.number("step");
  c.chunk = config.number("chunk");
  c.stages = config.number("stages");
  c.splits = config.number("splits");
  c.shared_own = config.number("shared");
  c.tma = config.number("tma") != 0;
  return c;
}

TokenConfig keys_config(const TokenAttention& operation, const Config& config) {
  TokenConfig c = base_config(operation, Role::key_gradient);
  c.tile = std::gcd(c.block, kMaxStep);
  c.step = config.number("key_step");
  c.stages = config.number("key_stages");
  c.wgmma = config.number("key_wgmma") != 0;
  return c;
}

// Of a consumer, with room to load operands ahead. More warps with fewer registers are slower.
int walk_registers(const TokenConfig& c) {
  int registers = c.output_size(0) / 2 + c.own_matrices() * c.chunk / 2 + 40;
  for (int matrix = 0; matrix < c.own_matrices(); ++matrix)
    registers += c.is_shared(matrix) ? 0 : c.size_of(matrix) / 4;
  return registers + (c.strips_have_one_token() ? 0 : 12);
}

// Each quarter of an SM has 512 registers for a lane.
int walk_occupancy(const TokenConfig& c, const Target& target) {
  const int registers = static_cast<int>(round_up(walk_registers(c), 8));
  if (registers > 248) return 0;
  return std::min(target.occupancy(c.walk_bytes()), 512 / registers * 4 / (c.warps() + 1));
}

int keys_occupancy(const TokenConfig& c, const Target& target) {
  const int accumulators = c.walks_twice() ? c.width() / 2 : c.accumulators();
  const bool fits = accumulators + c.step <= (c.wgmma ? 192 : 160);
  const bool suits_wgmma = target.has(Feature::wgmma) && c.tile == 64 && c.width() <= 128;
  if (!fits || (c.wgmma && !suits_wgmma)) return 0;
  return std::min(target.occupancy(c.keys_bytes()), 8 / c.warps());
}

// The lists are taken to be random.
Candidate estimated_walk(const Config& config, const TokenConfig& c,
                         const TokenAttention& operation, i64 batch, const Target& target) {
  const i64 rows = operation.typical_lengths().rows * c.group();
  const double choice = operation.typical_choice();
  const auto steps_of = [&](i64 of_rows) {
    const auto tokens = static_cast<double>(ceil_div(std::min(of_rows, rows), c.group()));
    const double missed = std::pow(1 - std::min(1.0, c.count / choice), tokens);
    return std::ceil(choice * (1 - missed) * c.block / c.step / c.splits);
  };
  const double steps = steps_of(c.tile);
  const double own_steps = steps_of(kStripRows);
  const auto ctas = static_cast<double>(batch * c.key_heads * c.splits * ceil_div(rows, c.tile));
  const double warps = std::min<double>(c.warps(), static_cast<double>(ceil_div(rows, kStripRows)));
  const double step_bytes = 2.0 * c.step * (c.size_of(0) + c.size_of(1));
  const double step_flop =
      2.0 * kStripRows * c.step * (c.own_matrices() * c.size_of(0) + c.size_of(1));
  // A stage is held while it lands, and while one warp works on it.
  const double use_clocks = 250.0 * c.chunks() + step_flop * 4 / rates::kMmaFlop;
  const double load_clocks = rates::kMemoryLatencyClocks * (c.tma ? 1 : 1.5);
  const double cta_clocks =
      3 * rates::kMemoryLatencyClocks +
      rates::overlapped(own_steps * use_clocks, steps * (load_clocks + 2 * use_clocks) / c.stages);
  const double waves = std::ceil(ctas / target.processors / walk_occupancy(c, target));
  const double per_sm_us = std::ceil(ctas / target.processors) / rates::kClocksPerUs;
  const Limits limits{.memory_us = operation.bytes(batch) / rates::kMemoryBytesPerUs,
                      .l2_us = per_sm_us * steps * step_bytes / rates::kL2Bytes,
                      .arithmetic_us = per_sm_us * warps * own_steps * step_flop / rates::kMmaFlop,
                      .latency_us = rates::kLaunchUs * (c.splits > 1 ? 1.7 + c.splits / 100.0 : 1) +
                                    waves * cta_clocks / rates::kClocksPerUs,
                      .l2_bytes = ctas * steps * step_bytes};
  // Short chunks and steps, own matrices in shared memory, and cp.async all make the waits longer.
  const double waits =
      1 + 4.0 * c.own_matrices() / c.chunk + 8.0 / c.step + 0.06 * c.shared_own + (c.tma ? 0 : 0.5);
  const double busy_us =
      0.75 * waits *
      std::max(limits.memory_us, rates::overlapped(limits.l2_us, limits.arithmetic_us));
  return {config, rates::overlapped(busy_us, limits.latency_us), true, limits};
}

Candidates walks(const TokenAttention& operation, const Config& base, i64 batch,
                 const Target& target) {
  const bool decodes = operation.pass() == AttentionPass::decode;
  const int longest =
      std::gcd(std::gcd(operation.block(), kMaxStep), operation.options().page_size);
  const i64 strips = ceil_div(operation.typical_lengths().rows * operation.group(), kStripRows);
  SearchSpace space(base);
  space.vary("warps", decodes ? std::vector{1, 2, 4, 7} : std::vector{3, 7, 11});
  space.vary("step", {16, 32, 64}).vary("chunk", {16, 32, 64}).vary("tma", {0, 1});
  space.vary("shared", operation.pass() == AttentionPass::backward ? std::vector{0, 1, 2}
                                                                   : std::vector{0, 1});
  space.vary("splits", decodes ? std::vector{1, 2, 4, 8, 16, 32} : std::vector{1});
  // As many as fit, with so many CTAs on an SM.
  space.vary("stages", [&](const Config& so_far) {
    constexpr int kMaxStages = 32;
    TokenConfig c = walk_config(operation, Config(so_far).set("stages", 0));
    std::set<int> counts;
    for (const int ctas : {1, 2, 4}) {
      c.stages = kMaxStages;
      while (c.stages > 2 && c.walk_bytes() > target.shared_bytes_each(ctas)) --c.stages;
      if (walk_occupancy(c, target) >= ctas) counts.insert(c.stages);
    }
    return counts;
  });
  Candidates found;
  for (const Config& config : space.configs()) {
    const TokenConfig c = walk_config(operation, config);
    const bool is_too_wide = decodes && c.warps() >= 2 * strips;
    if (c.step > longest || c.chunk > c.step || (c.tma && !target.has(Feature::tma)) ||
        is_too_wide || c.key_heads * c.splits > A::kMaxSequences) {
      continue;
    }
    found.push_back(estimated_walk(config, c, operation, batch, target));
  }
  std::ranges::stable_sort(found, {}, &Candidate::estimate_us);
  return found;
}

Candidates key_kernels(const TokenAttention& operation, i64 batch, const Target& target) {
  SearchSpace space({});
  space.vary("key_step", {16, 32, 64}).vary("key_stages", {2, 3, 4}).vary("key_wgmma", {0, 1});
  Candidates found;
  for (const Config& config : space.configs()) {
    const TokenConfig c = keys_config(operation, config);
    const int occupancy = keys_occupancy(c, target);
    if (occupancy == 0) continue;
    const double flop = operation.flop(batch) * 0.8;
    const double rate = (c.wgmma ? rates::kWgmmaFlop : rates::kMmaFlop) * c.step / (c.step + 32) *
                        (0.4 + 0.075 * occupancy * c.warps()) * (1 - 0.1 / c.stages);
    const Limits limits{.memory_us = flop / 2 / c.tile / rates::kMemoryBytesPerUs,
                        .arithmetic_us = flop / rate / target.processors / rates::kClocksPerUs};
    found.push_back(
        {config, 4 * rates::kLaunchUs + rates::overlapped(limits.memory_us, limits.arithmetic_us),
         true, limits});
  }
  std::ranges::stable_sort(found, {}, &Candidate::estimate_us);
  return found;
}

// A kernel of the plan, with its config. Its structs of arguments are added in their order.
class TokenKernel {
 public:
  TokenKernel(Plan earlier, std::string name, const TokenConfig& c)
      : kernel_(std::move(earlier), std::move(name), Binding::live), c_(c) {
    kernel_.set_config("TokenConfig");
    MASKFORGE_FIELDS(kernel_, c.element, c.role, c.head_size, c.value_size, c.heads, c.key_heads,
                     c.causal, c.align_first, c.page_size, c.block, c.count, c.tile, c.chunk,
                     c.step, c.stages, c.splits, c.shared_own, c.tma, c.wgmma);
  }

  // kernels::AttentionOperands. The tensors are in the order of their slots.
  TokenKernel& operands(const std::vector<A::Buffer>& tensors) {
    add_tensors(kernel_, tensors);
    kernel_.output("lse", A::kLse);
    if (c_.role == Role::query_gradient) kernel_.input("d_lse", A::kDlse);
    kernel_.input("query_lengths", A::kQueryLengths);
    kernel_.input("key_lengths", A::kKeyLengths);
    kernel_.scalars({{"sequences", A::kSequences},
                     {"queries", A::kQueries},
                     {"keys", A::kKeys},
                     {"query_tokens", A::kQueryTokens},
                     {"key_tokens", A::kKeyTokens},
                     {"packed", A::kPacked},
                     {"scale_bits", A::kScale}});
    if (c_.splits > 1) {
      kernel_.workspace("workspace", 0,
                        {.scalar = A::kQueryTokens,
                         .factor = i64{c_.heads} * c_.splits * c_.partial_floats() * 4});
    }
    return next();
  }

  TokenKernel& lists() {
    kernel_.input("indices", T::kLists);
    add_strides(kernel_, T::kListStrides);
    return next();
  }

  TokenKernel& key_sources() {
    kernel_.input("page_table", A::kPageTable);
    kernel_.scalars({{"page_table_pitch", A::kPageTablePitch}, {"pages", A::kPages}});
    if (c_.tma) {
      kernel_.tensor_map("key_map", rows_map(A::kK, c_.size_of(0), c_.key_heads, c_.step));
      kernel_.tensor_map("value_map", rows_map(A::kV, c_.size_of(1), c_.key_heads, c_.step));
    }
    return next();
  }

  TokenKernel& inversion() {
    kernel_.workspace("workspace", 0, {.scalar = T::kWorkspaceBytes});
    kernel_.scalars({{"terms_at", T::kTermsAt},
                     {"bitmaps_at", T::kBitmapsAt},
                     {"lists_at", T::kListsAt},
                     {"tokens_at", T::kTokensAt},
                     {"parts_at", T::kPartsAt},
                     {"partials_at", T::kPartialsAt},
                     {"list_count", T::kInvertedLists},
                     {"bitmap_sectors", T::kBitmapSectors},
                     {"part_tokens", T::kPartTokens},
                     {"max_parts", T::kMaxParts}});
    return next();
  }

  Plan finish(const KernelBuilder::Geometry& geometry) {
    return std::move(kernel_).finish(geometry);
  }

 private:
  TokenKernel& next() {
    kernel_.next_struct();
    return *this;
  }

  KernelBuilder kernel_;
  TokenConfig c_;
};

Plan with_key_gradients(Plan plan, const TokenAttention& operation, const TokenConfig& c,
                        const Target& target) {
  // The small kernels are the same for all configs, and so are compiled once.
  const TokenConfig plain = base_config(operation, Role::key_gradient);
  plan = TokenKernel(std::move(plan), "token_invert", plain)
             .operands({})
             .lists()
             .inversion()
             .finish({.grid = {Quantity{.scalar = T::kQuerySectors},
                               Quantity::constant(c.key_heads), Quantity{.scalar = A::kSequences}},
                      .threads = kernels::kInvertedTokens});
  plan =
      TokenKernel(std::move(plan), "token_deal", plain)
          .operands({})
          .inversion()
          .finish(
              {.grid = {Quantity{.scalar = T::kInvertedLists, .divisor = kernels::kDealingWarps}},
               .threads = kernels::kDealingWarps * kWarpSize});
  plan = TokenKernel(std::move(plan), "token_keys", c)
             .operands({A::kQ, A::kK, A::kV, A::kDo, A::kDk, A::kDv})
             .inversion()
             .finish({.grid = {Quantity{.scalar = T::kKeyJobs, .factor = c.block / c.tile}},
                      .threads = c.warps() * kWarpSize,
                      .shared_bytes = c.keys_bytes(),
                      .ctas_per_sm = keys_occupancy(c, target)});
  return TokenKernel(std::move(plan), "token_sum", plain)
      .operands({A::kDk, A::kDv})
      .inversion()
      .finish({.grid = {Quantity{.scalar = T::kMaxParts}, Quantity::constant(c.block / kStripRows)},
               .threads = kernels::kSumThreads});
}

class TokenWalkFamily final : public Family {
  std::string name() const override { return "token_walk"; }

  // The backward pass's kernels do not affect each other, so each is only paired with the other's
  // few best guesses.
  Candidates candidates(const Problem& problem, const Target& target) const override {
    constexpr std::size_t kBest = 2;
    const auto* const operation = dynamic_cast<const TokenAttention*>(problem.operation.get());
    if (operation == nullptr || !runs_on_tensor_cores(operation->dense(), target)) return {};
    Candidates first = walks(*operation, {name()}, problem.batch, target);
    if (operation->pass() != AttentionPass::backward) return first;
    const Candidates second = key_kernels(*operation, problem.batch, target);
    Candidates pairs;
    for (std::size_t i = 0; i < first.size(); ++i) {
      for (std::size_t j = 0; j < second.size() && std::min(i, j) < kBest; ++j) {
        Candidate& pair = pairs.emplace_back(first[i]);
        pair.config.knobs.insert(second[j].config.knobs.begin(), second[j].config.knobs.end());
        pair.estimate_us += second[j].estimate_us;
        pair.limits.arithmetic_us += second[j].limits.arithmetic_us;
      }
    }
    return pairs;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding /*binding*/) const override {
    const auto& operation = dynamic_cast<const TokenAttention&>(*problem.operation);
    const TokenConfig c = walk_config(operation, config);
    const bool is_backward = c.role == Role::query_gradient;
    const Quantity sequences{.scalar = A::kSequences};
    std::vector tensors =
        c.tma ? std::vector{A::kQ, A::kO} : std::vector{A::kQ, A::kK, A::kV, A::kO};
    if (is_backward) tensors.insert(tensors.end(), {A::kDo, A::kDq});

    TokenKernel walk({.config = config}, name(), c);
    walk.operands(tensors).lists().key_sources();
    if (is_backward) walk.inversion();
    Plan plan = walk.finish({.grid = {Quantity{.scalar = T::kGroupRows, .divisor = c.tile},
                                      Quantity::constant(i64{c.key_heads} * c.splits), sequences},
                             .threads = (c.warps() + 1) * kWarpSize,
                             .shared_bytes = c.walk_bytes(),
                             .ctas_per_sm = walk_occupancy(c, target)});
    if (is_backward)
      return with_key_gradients(std::move(plan), operation, keys_config(operation, config), target);
    if (c.splits == 1) return plan;
    return TokenKernel(std::move(plan), "token_join", c)
        .operands({A::kO})
        .finish({.grid = {Quantity{.scalar = A::kQueries}, Quantity::constant(c.heads), sequences},
                 .threads = kWarpSize,
                 .chained = target.has(Feature::dependent_launch)});
  }
};

}  // namespace

const Family& token_walk_family() { return instance_of<TokenWalkFamily>(); }

}  // namespace maskforge
