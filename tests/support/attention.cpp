#include "support/attention.h"

namespace maskforge::test {
namespace {

template <class T>
T any_of(const std::vector<T>& values, Random& random) {
  return values[random.below(std::ssize(values))];
}

std::vector<Mask> random_masks(i64 count, Shape shape, Shape block, Random& random) {
  std::vector<Mask> masks;
  while (std::ssize(masks) < count) {
    Mask mask = random_mask(shape, block, random);
    if (mask.blocks() > 0 || random.below(4) == 0) masks.push_back(std::move(mask));
  }
  return masks;
}

Draw gpu_attention(AttentionPass pass, i64 longest) {
  const AttentionLimits limits{
      {16, 32, 48, 64, 64, 128, 128, 256}, {DType::f16, DType::bf16}, {64, 128}, longest};
  return [=](Random& random) {
    return Problem{random_attention(pass, limits, random), pick(random, {1, 4, 4})};
  };
}

}  // namespace

std::shared_ptr<const Attention> random_attention(AttentionPass pass, const AttentionLimits& limits,
                                                  Random& random) {
  const bool decodes = pass == AttentionPass::decode;
  const i64 side = any_of(limits.block_sides, random);
  const Shape block{side, random.below(2) == 0 ? side : any_of(limits.block_sides, random)};
  const auto length = [&](i64 unit) {
    const i64 drawn = 1 + std::max(random.below(limits.longest), random.below(limits.longest));
    return drawn > unit && random.below(2) == 0 ? drawn / unit * unit : drawn;
  };
  Shape shape{length(block.rows), length(block.cols)};
  if (random.below(2) == 0) shape.rows = shape.cols;

  AttentionParameters options{.dtype = any_of(limits.dtypes, random),
                              .key_heads = pick(random, {1, 1, 2, 3}),
                              .head_size = any_of(limits.head_sizes, random),
                              .causal = random.below(2) == 0};
  options.heads =
      options.key_heads * (decodes ? pick(random, {1, 2, 4, 5, 8, 20})
                                   : pick(random, {1, 1, 2, options.key_heads % 3 + 1}));
  if (random.below(3) == 0) {
    options.window = 1 + random.below(pick<i64>(random, {20, shape.cols, shape.cols}));
    options.sinks = pick<i64>(random, {0, 0, 4, random.below(shape.cols)});
  }
  options.source = pick(random, {MaskSource::baked, MaskSource::live, MaskSource::device});
  options.sm_limit = pick(random, {0, 0, 1, 2, 7});
  if (decodes) {
    options.queries = pick(random, {1, 1, 2, 3, 8, AttentionParameters::kMaxDecodeQueries});
    options.page_size = pick(random, {16, 16, 32, 48, 64, 256});
    options.chained = options.key_heads == 1;
    if (random.below(3) == 0) shape.rows = pick<i64>(random, {1, options.queries});
  } else {
    options.align_first = random.below(2) == 0;
    options.starts = shape.cols % 3 == 0;
  }
  if (limits.dtypes.size() > 2 && shape.rows % 3 == 0)  // on the CPU
    options.value_size = limits.head_sizes[shape.cols % std::ssize(limits.head_sizes)];
  const int masks = pick(random, {1, options.key_heads, options.heads});
  return std::make_shared<Attention>(pass, random_masks(masks, shape, block, random), options);
}

std::span<const std::string_view> sample_mods() {
  static constexpr std::array<std::string_view, 9> kMods{
      "score = add(score, mul(div(t0_f32(h), 16), sub(k, q)))",
      "score = mul(n0_f32, tanh(div(score, n0_f32))); sink = t2_bf16(b, h)",
      "mask = or(eq(t0_i64(b, floordiv(q, 9)), t0_i64(b, floordiv(k, 9))), lt(k, n1_i32))",
      "score = sub(score, mul(t3_f32(mod(q, 4)), div(abs(sub(q, k)), 64))); mask = or(and(ge(q, "
      "k), "
      "eq(t0_i32(h, mod(q, 7)), t0_i32(h, mod(k, 5)))), lt(t1_i8(shr(k, 4)), t2_i64(shr(row, 2))))",
      "mask = t1_bool(add(b, mod(k, -7))); sink = n0_f32",
      "score = where(t0_u8(mod(row, 5)), add(score, t1_f16(mod(sub(q, k), 11), h)), -inf)",
      "a = mul(score, score); score = add(log(add(a, 1)), sqrt(add(exp(neg(a)), log2(add(a, 2)))))",
      "mask = ne(and(xor(shr(shl(q, 3), h), mul(k, n0_i64)), 3), i32(floor(div(row, 30))))",
      "score = div(add(score, max(0.5, abs(t0_i8(neg(k))))), add(2, tanh(t1_i16))); mask = "
      "ge(add(q, t2_i32(h)), "
      "k)"};
  return kMods;
}

std::shared_ptr<const Attention> with_mod(const Attention& operation, std::string_view mod,
                                          Random& random) {
  AttentionParameters options = operation.options();
  options.mod = mod;
  options.full_lists = options.source == MaskSource::device && random.below(4) > 0;
  return std::make_shared<Attention>(operation.pass(), operation.masks(), options);
}

std::shared_ptr<const Attention> with_other_masks(const Attention& operation, Random& random) {
  const Mask& mask = operation.mask_of(0);
  return std::make_shared<Attention>(
      operation.pass(),
      random_masks(std::ssize(operation.masks()), mask.shape(), mask.block(), random),
      operation.options());
}

std::vector<std::pair<std::string, AttentionPass>> attention_families(const Target& target) {
  using enum AttentionPass;
  std::vector<std::pair<std::string, AttentionPass>> all;
  for (const AttentionPass pass : {forward, backward, decode}) {
    for (const std::string& family : families_taking(gpu_attention(pass, 170), target))
      all.emplace_back(family, pass);
  }
  return all;
}

std::pair<Problem, Config> random_attention_config(const std::string& family, AttentionPass pass,
                                                   const Target& target, i64 longest,
                                                   Random& random) {
  const Problem problem = draw_for(family, gpu_attention(pass, longest), target, random);
  return {problem, random_config(family, problem, target, random)};
}

std::optional<std::pair<Problem, Config>> random_config_with_sizes(const std::string& family,
                                                                   AttentionPass pass,
                                                                   const Target& target,
                                                                   std::pair<int, int> sizes,
                                                                   i64 longest, Random& random) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    Problem problem = gpu_attention(pass, longest)(random);
    AttentionParameters options = dynamic_cast<const Attention&>(*problem.operation).options();
    std::tie(options.head_size, options.value_size) = sizes;
    problem.operation = std::make_shared<Attention>(pass, problem.operation->masks(), options);
    const auto is_own = [&](const Candidate& each) { return each.config.family == family; };
    if (std::ranges::any_of(all_candidates(problem, target), is_own))
      return std::pair(problem, random_config(family, problem, target, random));
  }
  return std::nullopt;
}

std::pair<Problem, Config> random_config_with_knob(std::string_view knob, AttentionPass pass,
                                                   const Target& target, i64 longest,
                                                   Random& random) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const auto [size, value_size] = kOddHeadSizes.at(random.below(std::ssize(kOddHeadSizes)));
    const AttentionLimits limits{
        {64, 64, 128, 128, 192, 256}, {DType::f16, DType::bf16}, {64, 128}, longest};
    auto operation = random_attention(pass, limits, random);
    if (random.below(4) == 0) {
      AttentionParameters options = operation->options();
      options.head_size = size;
      options.value_size = value_size;
      operation = std::make_shared<Attention>(pass, operation->masks(), options);
    }
    if (random.below(4) == 0)
      operation =
          with_mod(*operation, sample_mods()[random.below(std::ssize(sample_mods()))], random);
    const Problem problem{operation, pick(random, {1, 4})};
    Candidates found = all_candidates(problem, target);
    std::erase_if(found, [&](const Candidate& each) {
      return !each.config.knobs.contains(std::string(knob));
    });
    if (!found.empty())
      return {problem, found[pick<i64>(random, {0, random.below(std::ssize(found))})].config};
  }
  fail("no config has the knob {}", knob);
}

std::string describe(const Attention& operation) {
  const Mask& mask = operation.mask_of(0);
  return fmt::format("{} under {} masks of {} in blocks of {}, the first with {}, {}",
                     operation.name(), operation.masks().size(), to_string(mask.shape()),
                     to_string(mask.block()), mask.blocks(), operation.parameters());
}

std::string attention_error(const Device& device, const Attention& operation,
                            const Program& program, Random& random) {
  return attention_error(device, operation, program.plan, *device.load(program), random);
}

std::string attention_error(const Device& device, const Attention& operation, const Plan& plan,
                            const Executable& executable, Random& random) {
  constexpr i64 kFence = 4096;
  std::string error;
  const auto launch = [&](Call call) {
    const i64 bytes = plan.workspace_for(call);
    const Memory workspace = device.allocate(bytes + kFence);
    auto* const end = static_cast<std::uint8_t*>(workspace.get()) + bytes;
    device.fill(workspace.get(), kNan, bytes);
    device.fill(end, kGuard, kFence);
    call.workspace = workspace.get();
    if (!plan.accepts(call)) {
      error = "the plan does not accept the call; ";
      return;
    }
    executable.launch(call, nullptr);
    device.synchronize();
    Bytes fence(kFence);
    device.copy(fence.data(), end, kFence);
    if (fence != Bytes(kFence, kGuard)) error = "it wrote past its workspace; ";
  };
  const std::string of_results = attention_error(device, operation, launch, random);
  return error + of_results;
}

}  // namespace maskforge::test
