#include "generator/cuda/attention/family.h"

#include "base/dtype.h"
#include "generator/cuda/attention/mod_source.h"
#include "generator/cuda/attention/score_ring.h"
#include "generator/cuda/rates.h"

namespace maskforge {
namespace {

using kernels::AttentionConfig;
using kernels::Role;

constexpr std::string_view kKeyPrefix = "key_";
static_assert(kernels::kTermSlack == Attention::kScratchSlack);
static_assert(kernels::kStripRows == Attention::kGranule);
static_assert(kernels::kModTensors == Mod::kMaxTensors && kernels::kModWords == Mod::kMaxWords);

std::vector<Role> roles_of(const Attention& operation) {
  if (operation.pass() == AttentionPass::forward) return {Role::output};
  return {Role::query_gradient, Role::key_gradient};
}

Config key_part(const Config& config) {
  Config part{config.family};
  for (const auto& [knob, value] : config.knobs) {
    if (knob.starts_with(kKeyPrefix)) part.set(knob.substr(kKeyPrefix.size()), value);
  }
  return part;
}

// With the score ring, the queries' kernel only reads O and dO.
Candidate for_terms(Candidate queries, const Attention& operation, i64 batch) {
  const double bytes = 4.0 * static_cast<double>(batch * operation.mask_of(0).shape().rows) *
                       operation.options().heads * operation.options().size_of_values();
  queries.estimate_us = 3 * rates::kLaunchUs + bytes / rates::kMemoryBytesPerUs;
  queries.limits = {.memory_us = queries.limits.memory_us, .latency_us = 3 * rates::kLaunchUs};
  return queries;
}

// One after the other.
Candidate joined(Candidate first, const Candidate& keys) {
  for (const auto& [knob, value] : keys.config.knobs)
    first.config.set(std::string(kKeyPrefix) + knob, value);
  first.estimate_us += keys.estimate_us;
  for (double Limits::*part :
       {&Limits::l2_us, &Limits::arithmetic_us, &Limits::latency_us, &Limits::l2_bytes}) {
    first.limits.*part += keys.limits.*part;
  }
  return first;
}

void add_workspace(KernelBuilder& kernel, const AttentionConfig& c) {
  if (c.role != Role::output) {
    kernel.scalar("scratch_tokens", Attention::kScratchTokens);
    kernel.workspace(
        "workspace", kernels::kCounterBytes,
        {.scalar = Attention::kScratchTokens, .factor = i64{c.heads} * kernels::kTermBytes});
  } else if (c.decodes()) {
    if (c.splits == 1 || c.clustered) return;
    kernel.workspace("workspace", kernels::kCounterBytes,
                     {.scalar = Attention::kSequences,
                      .factor = i64{c.queries} * c.heads * c.splits * c.partial_floats() * 4});
  } else if (c.splits > 1 || c.persistent) {
    kernel.workspace("workspace", kernels::kCounterBytes);
  }
}

void add_mod(KernelBuilder& kernel, const Mod& mod, const AttentionConfig& c) {
  if (c.full_lists) MASKFORGE_FIELDS(kernel, c.full_lists);
  if (mod.text().empty()) return;
  MASKFORGE_FIELDS(kernel, c.mods_score, c.mods_slope, c.mods_mask, c.mask_terms, c.mask_in_bits,
                   c.mods_sink);
  kernel.define("mod", mod_source(mod, MaskParts(mod, c.role, c.decodes()), c.element), mod.text());
  kernel.begin_member("mod_tensors", true);
  for (int i = 0; i < Mod::kMaxTensors; ++i) {
    if (std::ranges::any_of(std::span(mod.tensors()).subspan(i), &Mod::Operand::is_used))
      kernel.input(std::to_string(i), Attention::kModTensors + i);
  }
  kernel.end_member();
  kernel.begin_member("mod_words", true);
  for (int i = 0; i < mod.words(); ++i) kernel.scalar(std::to_string(i), Attention::kModWords + i);
  kernel.end_member();
}

// A CTA for each job. The parts need a few more rows of them, but not with many sequences.
std::array<Quantity, 3> job_grid(const AttentionConfig& c, const JobSchedule& schedule) {
  const i64 whole = i64{c.tiles()} * c.own_heads();
  return {Quantity{.scalar = c.owns_keys() ? Attention::kKeys : Attention::kQueries,
                   .factor = c.own_heads(),
                   .divisor = c.tile},
          Quantity{.scalar = Attention::kSequences,
                   .limit = Attention::kMaxSequences,
                   .addend = ceil_div(schedule.sequences() * (schedule.jobs() - whole), whole)},
          Quantity{}};
}

Plan with_join(Plan plan, const Attention& operation, const JobSchedule& schedule,
               std::span<const u32> order, const Target& target, Binding binding) {
  using enum Attention::Buffer;
  const AttentionConfig& c = schedule.config();
  plan.workspace_bytes =
      std::max(plan.workspace_bytes, kernels::kCounterBytes + schedule.partial_bytes());
  KernelBuilder kernel(std::move(plan), "attention_join", binding);
  start_attention(kernel, operation, c, {{kO}, {kDq}, {kDk, kDv}});
  kernel.table("order", {order.begin(), order.begin() + schedule.split_jobs()});
  schedule.add_splits(kernel);
  return std::move(kernel).finish(join_geometry(
      c, target,
      {Quantity::constant(i64{c.outputs()} * c.tile), Quantity::constant(schedule.split_jobs()),
       Quantity{.scalar = Attention::kSequences, .limit = schedule.sequences()}}));
}

Plan with_sink_gradient(Plan plan, const Attention& operation, AttentionConfig c) {
  using enum Attention::Buffer;
  c.mods_sink = true;
  KernelBuilder kernel(std::move(plan), "attention_sinks", Binding::live);
  start_attention(kernel, operation, c, {{}, {kO, kDo}});
  kernel.output("d_sinks", kDsinks);
  return std::move(kernel).finish(
      {.grid = {Quantity::constant(c.heads), Quantity{.scalar = Attention::kSequences}},
       .threads = kernels::kSinkThreads});
}

}  // namespace

bool runs_on_tensor_cores(const Attention& operation, const Target& target) {
  return target.has(Feature::mma) && size_of(operation.options().dtype) == 2 &&
         operation.has_gpu_sizes();
}

const Attention* attention_of(const Problem& problem, const Target& target) {
  const auto* const operation = dynamic_cast<const Attention*>(problem.operation.get());
  return operation != nullptr && runs_on_tensor_cores(*operation, target) ? operation : nullptr;
}

void add_strides(KernelBuilder& kernel, int first_slot) {
  kernel.scalars({{"sequence_stride", first_slot},
                  {"head_stride", first_slot + 1},
                  {"token_stride", first_slot + 2}});
}

void add_tensors(KernelBuilder& kernel, const std::vector<Attention::Buffer>& tensors) {
  constexpr std::array kNames{"q", "k", "v", "o", "d_o", "d_q", "d_k", "d_v"};
  for (const Attention::Buffer tensor : tensors) {
    kernel.begin_member(kNames.at(tensor));
    kernel.input("data", tensor);
    add_strides(kernel, Attention::stride_slot(tensor, Attention::kSequence));
    kernel.end_member();
  }
}

void start_attention(KernelBuilder& kernel, const Attention& operation, const AttentionConfig& c,
                     const RoleTensors& tensors) {
  kernel.set_config("AttentionConfig");
  MASKFORGE_FIELDS(kernel, c.element, c.role, c.head_size, c.heads, c.key_heads, c.heads_per_mask,
                   c.causal, c.window, c.sinks, c.align_first, c.lists_in_call, c.own_tokens,
                   c.list_span, c.streamed_block, c.streamed_blocks, c.tile, c.chunk, c.step,
                   c.stages, c.splits, c.persistent, c.queries, c.page_size, c.first_position,
                   c.slices, c.tma, c.clustered, c.early);
  if (c.value_size > 0) MASKFORGE_FIELDS(kernel, c.value_size);
  if (c.sliced) MASKFORGE_FIELDS(kernel, c.sliced);
  if (c.own_in_registers) MASKFORGE_FIELDS(kernel, c.own_in_registers);
  if (c.ring > 0) MASKFORGE_FIELDS(kernel, c.ring, c.slots);
  add_tensors(kernel, tensors.at(static_cast<int>(c.role)));
  kernel.output("lse", Attention::kLse);
  if (c.role == Role::query_gradient) kernel.input("d_lse", Attention::kDlse);
  kernel.input("query_lengths", Attention::kQueryLengths);
  kernel.input("key_lengths", Attention::kKeyLengths);
  kernel.scalar("sequences", Attention::kSequences);
  kernel.scalar("queries", Attention::kQueries);
  kernel.scalar("keys", Attention::kKeys);
  if (operation.pass() != AttentionPass::decode) {
    kernel.scalar("query_tokens", Attention::kQueryTokens);
    kernel.scalar("key_tokens", Attention::kKeyTokens);
    kernel.scalar("packed", Attention::kPacked);
  }
  kernel.scalar("scale_bits", Attention::kScale);
  add_workspace(kernel, c);
  if (c.starts) {
    MASKFORGE_FIELDS(kernel, c.starts);
    kernel.input("query_starts", Attention::kQueryStarts);
    kernel.input("key_starts", Attention::kKeyStarts);
  }
  add_mod(kernel, operation.mod(), c);
  kernel.next_struct();
}

TensorMapArgument rows_map(Attention::Buffer tensor, int head_size, int heads, int rows) {
  constexpr i64 kAny = 0x7fff0000;
  const auto stride = [&](Attention::Dimension dimension, i64 times = 1) {
    return Quantity{.scalar = Attention::stride_slot(tensor, dimension), .factor = 2 * times};
  };
  return {.buffer = tensor,
          .sizes = {Quantity::constant(head_size), Quantity::constant(rows),
                    Quantity::constant(kAny), Quantity::constant(heads), Quantity::constant(kAny)},
          .stride_bytes = {stride(Attention::kToken), stride(Attention::kToken),
                           stride(Attention::kHead), stride(Attention::kSequence)},
          .box = {64, static_cast<u32>(rows), 1, 1, 1},
          .swizzle_bytes = 128,
          .offset_bytes = stride(Attention::kToken, -rows)};
}

KernelBuilder::Geometry join_geometry(const AttentionConfig& c, const Target& target,
                                      const std::array<Quantity, 3>& rows) {
  return {.grid = rows,
          .threads = c.join_warps() * kernels::kWarpSize,
          .shared_bytes = c.join_warps() * c.joined_size() * 4,
          .chained = target.has(Feature::dependent_launch)};
}

AttentionConfig TiledAttentionFamily::kernel_config(const AttentionSide& side,
                                                    const Config& config) const {
  AttentionConfig c = side.config(config.number("tile"), config.number("step"));
  c.stages = config.number("stages");
  c.splits = config.number("splits");
  c.persistent = config.number_or_zero("persistent") != 0;
  c.sliced = config.number_or_zero("sliced") != 0;
  c.own_in_registers = config.number_or_zero("own_in_registers") != 0;
  c.ring = config.number_or_zero("ring");
  c.slots = config.number_or_zero("slots");
  return c;
}

Candidate TiledAttentionFamily::estimated(const Config& config, const Attention& operation,
                                          const Pace& pace, const JobSchedule& schedule,
                                          const Target& target) {
  const AttentionConfig& c = schedule.config();
  const double sms = usable_processors(target, c.persistent ? operation.options().sm_limit : 0);
  const auto jobs = static_cast<double>(schedule.sequences() * schedule.jobs());
  // Half of a job's last step is filled up.
  const double tokens = static_cast<double>(schedule.sequences() * schedule.tokens()) +
                        jobs * std::max(0, (c.sliced ? 2 : 1) * c.step - c.streamed_block) / 2;
  double token_flop = (2.0 + static_cast<int>(c.role)) * c.tile * (c.size_of(0) + c.size_of(1));
  double token_bytes = 2.0 * (c.size_of(0) + c.size_of(1));
  double token_clocks =
      rates::overlapped(token_flop / pace.flop, token_bytes / rates::kL2Bytes / 1.3);
  double job_clocks = pace.job_clocks;
  if (c.stores_scores()) {  // dS goes out and comes back, and the products hide little of that
    const double flop = 2.0 * c.tile * c.size_of(0);
    const double bytes = 4.0 * c.tile;
    token_flop += flop;
    token_bytes += bytes + 2.0 * c.size_of(0);
    token_clocks += flop / rates::kWgmmaFlop + bytes / rates::kL2Bytes;
    job_clocks *= 2 + c.group();
  }
  const double busy = (tokens * token_clocks + jobs * job_clocks) / sms;
  // A buffer of the ring stays taken until its unit's longest job has ended.
  const double turns =
      c.stores_scores()
          ? std::max(1.5, static_cast<double>(schedule.sequences() * c.key_heads) / (c.ring - 1))
          : 1;
  const double longest =
      rates::kMemoryLatencyClocks * 3 +
      turns * static_cast<double>(schedule.longest()) * token_clocks * std::sqrt(pace.occupancy);
  const double launch_us =
      rates::kLaunchUs * (1 + (c.persistent ? 0.5 : 0) + (c.splits > 1 ? 1 : 0)) +
      2 * static_cast<double>(schedule.partial_bytes()) / rates::kMemoryBytesPerUs;
  const double per_sm_us = tokens / sms / rates::kClocksPerUs;
  return {config,
          launch_us + rates::overlapped(busy, longest) / rates::kClocksPerUs,
          true,
          {.memory_us = operation.bytes(schedule.sequences()) / rates::kMemoryBytesPerUs,
           .l2_us = per_sm_us * token_bytes / rates::kL2Bytes,
           .arithmetic_us = per_sm_us * token_flop / rates::kWgmmaFlop,
           .latency_us = launch_us + longest / rates::kClocksPerUs,
           .l2_bytes = tokens * token_bytes}};
}

Candidates TiledAttentionFamily::offer(const AttentionSide& side, i64 batch, const Target& target,
                                       bool ring) const {
  SearchSpace space({name()});
  vary(space);
  space.vary("splits", {1, 2, 4, 8, 16, 32});
  std::map<int, std::vector<i64>> tokens;  // by tile
  const i64 ring_limit = ring ? score_ring_limit(side.operation(), batch) : 0;
  Candidates found;
  for (Config config : space.configs()) {
    AttentionConfig c = kernel_config(side, config);
    if (!side.takes_tile(c.tile) || pace(c, target).occupancy == 0) continue;
    if (ring) {
      const i64 sms = usable_processors(target, side.operation().options().sm_limit);
      const auto ringed = with_score_ring(c, side, sms * pace(c, target).occupancy, ring_limit);
      if (!ringed) continue;
      c = *ringed;
      config.set("ring", c.ring).set("slots", c.slots);
    }
    const Pace own = pace(c, target);
    std::vector<i64>& of_jobs = tokens[c.tile];
    if (of_jobs.empty()) of_jobs = side.job_tokens(c, side.lists(c));
    const JobSchedule schedule(c, of_jobs, side.operation(), batch, target, own.occupancy);
    if (schedule.is_sensible())
      found.push_back(estimated(config, side.operation(), own, schedule, target));
  }
  std::ranges::stable_sort(found, {}, &Candidate::estimate_us);
  return found;
}

// The backward pass's kernels do not affect each other, so each is only paired with the other's few
// best guesses.
Candidates TiledAttentionFamily::candidates(const Problem& problem, const Target& target) const {
  constexpr std::size_t kBest = 4;
  const Attention* const operation = attention_of(problem, target);
  if (operation == nullptr || operation->pass() == AttentionPass::decode) return {};
  const std::vector<Role> roles = roles_of(*operation);
  Candidates first = offer({*operation, roles.front()}, problem.batch, target);
  if (roles.size() == 1) return first;
  const AttentionSide keys(*operation, roles.back());
  const Candidates second = offer(keys, problem.batch, target);
  Candidates pairs;
  for (std::size_t i = 0; i < first.size(); ++i) {
    for (std::size_t j = 0; j < second.size() && std::min(i, j) < kBest; ++j)
      pairs.push_back(joined(first[i], second[j]));
  }
  const auto plain = std::ranges::find_if(first, [](const Candidate& each) {
    return each.config.number("splits") == 1 && each.config.number_or_zero("persistent") != 0;
  });
  if (plain == first.end()) return pairs;
  for (const Candidate& each : offer(keys, problem.batch, target, true))
    pairs.push_back(joined(for_terms(*plain, *operation, problem.batch), each));
  return pairs;
}

Plan TiledAttentionFamily::plan(const Problem& problem, const Target& target, const Config& config,
                                Binding binding) const {
  const auto& operation = dynamic_cast<const Attention&>(*problem.operation);
  Plan plan{.config = config};
  const int ring = config.number_or_zero(std::string(kKeyPrefix) + "ring");
  bool is_reset = false;
  for (const Role role : roles_of(operation)) {
    const AttentionSide side(operation, role);
    AttentionConfig c = kernel_config(side, role == Role::key_gradient ? key_part(config) : config);
    c.ring = ring;
    const bool resets = c.persistent && !std::exchange(is_reset, true);
    if (resets && ring > 0) {
      const AttentionSide keys(operation, Role::key_gradient);
      plan = with_ring_reset(std::move(plan), kernel_config(keys, key_part(config)), keys, target,
                             binding);
    } else if (resets) {
      plan = with_reset(std::move(plan));
    }
    AttentionSide::Lists lists = side.lists(c);
    const std::vector<i64> tokens = side.job_tokens(c, lists);
    const JobSchedule schedule(c, tokens, operation, problem.batch, target,
                               pace(c, target).occupancy);
    const std::vector<u32> order = schedule.order();
    KernelBuilder kernel(std::move(plan), name(), binding);
    start_attention(kernel, operation, c, tensors(c));
    kernel.table("order", order);
    side.add_lists(kernel, c, std::move(lists));
    schedule.add_splits(kernel);
    kernel.next_struct();
    KernelBuilder::Geometry geometry = end(kernel, c);
    geometry.grid = c.persistent ? std::array<Quantity, 3>{Quantity::constant(schedule.ctas())}
                                 : job_grid(c, schedule);
    geometry.chained = resets;
    plan = std::move(kernel).finish(geometry);
    if (c.splits > 1)
      plan = with_join(std::move(plan), operation, schedule, order, target, binding);
  }
  if (operation.pass() != AttentionPass::backward || !operation.mod().sink()) return plan;
  // It is the same for all configs, and so is compiled once.
  const AttentionSide queries(operation, Role::query_gradient);
  return with_sink_gradient(std::move(plan), operation,
                            queries.config(kernels::kStripRows, kernels::kStripRows));
}

}  // namespace maskforge
