#include "support/variants.h"

#include <cmath>

#include "base/dtype.h"
#include "maskforge/patterns.h"
#include "problem/ops/experts.h"

namespace maskforge::test {
namespace {

bool has_experts(Variant variant) {
  return variant == Variant::experts || variant == Variant::experts_dx ||
         variant == Variant::experts_dw;
}

LinearParameters random_options(bool any_type, Variant variant, Random& random) {
  const bool quantized = variant == Variant::integers || variant == Variant::fp8;
  LinearParameters options{Arithmetic{.dtype = pick(random, {DType::f16, DType::bf16})},
                           Resources{.sm_limit = pick(random, {0, 0, 2, 7})}};
  if (random.below(any_type ? 2 : 6) == 0) {
    options.dtype = quantized || !any_type ? DType::f32 : pick(random, {DType::f32, DType::f64});
    options.tf32 = !quantized && !any_type;
  }
  if (has_experts(variant)) options.experts = pick(random, {1, 3, 8, 33, 70});
  if (variant == Variant::experts_dw)
    options.f32_gradient = size_of(options.dtype) == 2 && random.below(2) == 0;
  if (variant == Variant::experts_dx || variant == Variant::experts_dw) return options;

  options.activation = static_cast<Activation>(random.below(Names<Activation>::kNames.size()));
  options.gated = variant == Variant::gated || random.below(quantized ? 3 : 2) == 0;
  if (quantized && random.below(3) == 0) options.experts = pick(random, {1, 3, 8, 33});
  if (variant == Variant::integers) {
    options.quantization = pick(random, {Quantization::int4, Quantization::int8});
    options.group = pick(random, {8, 24, 32, 64, 128, 128});
    options.zero_points = random.below(2) == 0;
  } else if (variant == Variant::fp8) {
    options.quantization = Quantization::fp8;
    options.fp8_output = !options.gated && options.experts == 0 && random.below(3) > 0;
  }
  options.bias = random.below(2) == 0;
  options.residual = options.experts == 0 && !options.fp8_output && random.below(2) == 0;
  return options;
}

// Any mixture of a norm, RoPE, a gate and integer weights.
std::shared_ptr<const Operation> random_fused(Random& random) {
  const bool any = random.below(2) == 0;
  LinearParameters options =
      random_options(any, random.below(5) == 0 ? Variant::integers : Variant::fused, random);
  options.experts = 0;
  options.gated = random.below(4) == 0;
  options.norm = pick(random, {Norm::none, Norm::rms, Norm::rms, Norm::layer});
  options.norm_after = options.norm != Norm::none && random.below(4) == 0;
  options.chained = random.below(2) == 0;
  options.keep_layout = random.below(2) == 0;
  Shape shape{1 + random.below(300),
              round_up(1 + random.below(pick(random, {300, 300, 2500})), any ? 1 : 8)};
  if (random.below(2) == 0) {
    options.rope_key_heads = pick(random, {1, 2});
    options.rope_heads = options.rope_key_heads * pick(random, {1, 3});
    options.qk_norm = random.below(3) == 0;
    shape.rows = options.all_heads() * pick<i64>(random, {2, 20, 32, 64, 64, 128});
  }
  const Shape block = pick<Shape>(
      random, {{8, 8}, {16, 64}, {32, 32}, {32, 32}, {64, 64}, {64, 64}, {48, 96}, {128, 128}});
  std::vector<Mask> parts{random_mask(shape, block, random)};
  if (options.gated) parts.push_back(random_mask(shape, block, random));
  return std::make_shared<Linear>(parts, options, false);
}

// Q, K and V whose heads an epilogue can rotate.
std::shared_ptr<const Operation> random_rotated(Random& random) {
  const Variant weights = pick(
      random, {Variant::fused, Variant::fused, Variant::fused, Variant::integers, Variant::fp8});
  LinearParameters options = random_options(false, weights, random);
  options.gated = options.residual = options.fp8_output = false;
  options.experts = 0;
  options.chained = random.below(2) == 0;
  options.rope_key_heads = pick(random, {1, 2});
  options.rope_heads = options.rope_key_heads * pick(random, {1, 3});
  options.qk_norm = random.below(2) == 0;
  const Shape shape{options.all_heads() * pick<i64>(random, {32, 64, 128, 128, 256}),
                    64 * (1 + random.below(6))};
  const Shape block = pick<Shape>(random, {{16, 64}, {32, 32}, {64, 64}, {64, 64}, {128, 128}});
  return std::make_shared<Linear>(random_mask(shape, block, random), options);
}

// Either end of a deferred norm, or both, with any weights.
std::shared_ptr<const Operation> random_deferred(Random& random) {
  const bool any = random.below(4) == 0;
  const Variant weights = pick(random, {Variant::fused, Variant::fused, Variant::fused,
                                        Variant::integers, Variant::integers, Variant::fp8});
  LinearParameters options = random_options(any, weights, random);
  options.dtype = size_of(options.dtype) == 2 ? DType::bf16 : DType::f32;
  options.fp8_output = false;
  options.experts = 0;
  options.gated = random.below(4) == 0;
  options.chained = random.below(2) == 0;
  options.two_of_four = weights == Variant::fused && random.below(4) == 0;
  options.norm_deferred = weights != Variant::fp8 && random.below(3) > 0;
  if (options.norm_deferred) options.norm = pick(random, {Norm::rms, Norm::layer});
  options.bias |= options.norm == Norm::layer;
  const i64 unit = any ? pick(random, {1, 8}) : pick(random, {16, 64});
  Shape shape{round_up(1 + random.below(400), unit),
              round_up(1 + random.below(pick(random, {400, 400, 2500})), unit)};
  if (!options.norm_deferred || random.below(3) == 0) {
    options.next_norm = pick(random, {Norm::rms, Norm::layer});
  } else if (random.below(2) == 0) {
    options.rope_heads = options.rope_key_heads = pick(random, {1, 2});
    options.residual = false;
    shape.rows = options.all_heads() * pick<i64>(random, {32, 64, 128});
  }
  const Shape block =
      pick<Shape>(random, {{8, 8}, {16, 64}, {32, 32}, {64, 64}, {64, 64}, {48, 96}, {128, 128}});
  std::vector<Mask> parts{random_mask(shape, block, random)};
  if (options.gated) parts.push_back(random_mask(shape, block, random));
  return std::make_shared<Linear>(parts, options, false);
}

std::shared_ptr<const Operation> random_operation(Variant variant, Random& random) {
  const bool any = random.below(2) == 0;
  const LinearParameters options = random_options(any, variant, random);
  Shape block =
      any || random.below(4) == 0
          ? pick<Shape>(random, {{1, 1}, {3, 3}, {10, 10}, {8, 8}, {24, 8}, {8, 64}, {32, 32}})
          : pick<Shape>(random, {{16, 16},
                                 {32, 32},
                                 {64, 64},
                                 {128, 128},
                                 {16, 128},
                                 {64, 16},
                                 {48, 96},
                                 {256, 128}});
  const i64 unit = pick<i64>(random, {1, 4, 8, 16, 64, 128});
  const i64 most = (any ? 300 : 900) / (options.experts > 8 ? 6 : options.experts > 1 ? 3 : 1);
  const Shape shape{round_up(1 + random.below(most / 2), unit),
                    round_up(1 + random.below(most), unit)};
  const bool dense = options.experts > 0 && random.below(4) == 0;
  if (dense) block = shape;
  std::vector<Mask> parts;
  parts.reserve(options.parts());
  for (int part = 0; part < options.parts(); ++part) {
    parts.push_back(dense ? Mask(shape, block, {0, 1}, {0}) : random_mask(shape, block, random));
  }
  if (variant == Variant::experts_dw) return std::make_shared<WeightGradient>(parts, options);
  return std::make_shared<Linear>(parts, options, variant == Variant::experts_dx);
}

std::vector<i32> random_ends(int experts, i64 batch, Random& random) {
  std::vector<i32> ends(experts);
  const i64 favourite = random.below(experts);
  const i64 tokens = random.below(2) == 0 ? random.below(batch + 1) : batch;
  for (i64 token = 0; token < tokens; ++token)
    ++ends[random.below(2) == 0 ? favourite : random.below(experts) / 2 * 2];
  for (int i = 1; i < experts; ++i) ends[i] += ends[i - 1];
  if (random.below(4) == 0) {
    const i64 wrong = random.below(experts);
    const i32 before = wrong > 0 ? ends[wrong - 1] : 0;
    ends[wrong] = pick(random, {before - 1, -5, static_cast<i32>(batch) + 1, 2'000'000'000});
  }
  return ends;
}

Draw draw_of(Variant variant) {
  return [variant](Random& random) {
    if (variant == Variant::rotated)
      return Problem{random_rotated(random), pick<i64>(random, {8, 16, 128, 512, 4096})};
    if (variant == Variant::deferred)
      return Problem{random_deferred(random), pick<i64>(random, {1, 16, 32, 128, 512, 4096})};
    if (variant == Variant::fused)
      return Problem{random_fused(random), pick<i64>(random, {1, 1, 2, 8, 16, 128, 4096})};
    return Problem{random_operation(variant, random),
                   pick<i64>(random, {variant == Variant::gated ? 16 : 4, 16, 128, 512, 4096})};
  };
}

}  // namespace

std::vector<std::string> families_of(Variant variant, const Target& target) {
  return families_taking(draw_of(variant), target);
}

VariantCase random_variant(const std::string& family, Variant variant, const Target& target,
                           Random& random) {
  const Problem problem = draw_for(family, draw_of(variant), target, random);
  const Mask first = problem.operation->masks().front();
  Config config = random_config(family, problem, target, random);
  for (int i = 0; variant == Variant::rotated && i < 8 && !config.knobs.contains("rope"); ++i)
    config = random_config(family, problem, target, random);
  return {problem, config, pick(random, {Binding::baked, Binding::baked, Binding::live}),
          fmt::format("{} of {} in blocks of {}, {}, planned for {}: {}", problem.operation->name(),
                      to_string(first.shape()), to_string(first.block()),
                      problem.operation->parameters(), problem.batch, config.to_json())};
}

VariantCase rotating_case(const std::string& family, Layout layout, const Target& target) {
  const Mask mask = patterns::uniform({512, 128}, {64, 64}, layout == Layout::bsr ? 0.25 : 0.75);
  const Problem problem{
      std::make_shared<Linear>(mask, LinearParameters{Epilogue{.bias = true}, Rope{4, 2, true}}),
      128};
  for (const Candidate& each : all_candidates(problem, target)) {
    const Config& config = each.config;
    if (config.family == family && config.layout == layout && config.knobs.contains("rope"))
      return {problem, config, Binding::baked, config.to_json()};
  }
  fail("the family {} does not rotate in the layout {}", family, name_of(layout));
}

std::string variant_error(const Device& device, const Operation& operation, const Program& program,
                          i64 batch, Random& random) {
  const int experts = parse_canonical_json<LinearParameters>(operation.parameters()).experts;
  const Placement placement{
      .padding = random.below(2) * 16,
      .ends = experts > 0 ? random_ends(experts, batch, random) : std::vector<i32>{}};
  const std::string error =
      pass_error(device, operation, program.plan, *device.load(program), batch, placement);
  std::string ends;
  for (const i32 end : placement.ends) ends += fmt::format(" {}", end);
  return error.empty() || ends.empty() ? error : error + ", with the ends" + ends;
}

// Equal inputs give equal bits, so the first run, which the reference checks, stands for it.
std::string slots_error(const Device& device, const Operation& operation, const Program& program,
                        i64 batch) {
  const auto& linear = dynamic_cast<const Linear&>(operation);
  const DType dtype = linear.options().dtype;
  const i64 size = size_of(dtype);
  const i64 row_bytes = linear.shape().rows * size;
  const i64 slot_bytes = linear.options().rope_key_heads * linear.head_size() * size;
  PlacedProduct product(device, linear, batch);
  Call call = product.call(program.plan.config.layout);
  const Memory workspace = device.allocate(program.plan.workspace_for(call));
  call.workspace = workspace.get();
  const auto executable = device.load(program);
  const auto run = [&] {
    Bytes y(batch * row_bytes);
    device.fill(const_cast<void*>(call.buffers[Linear::kY]), kGuard, std::ssize(y));
    executable->launch(call, nullptr);
    device.synchronize();
    device.copy(y.data(), call.buffers[Linear::kY], std::ssize(y));
    return y;
  };
  const Bytes right = run();
  if (std::string error = product.error(); !error.empty()) return error;

  for (const int buffer : {Linear::kSlots, Linear::kKeyCache, Linear::kValueCache})
    call.buffers.at(buffer) = nullptr;
  call.scalars[Linear::kCacheSlots] = 0;
  if (run() != right) return "Y differs without a cache";

  const auto capacity = static_cast<i32>(2 * batch);
  std::vector<i32> slots;
  for (i32 own = capacity - 1; own > 0; own -= 2) {
    const std::array kinds{
        own, -1, capacity, own, std::numeric_limits<i32>::min(), std::numeric_limits<i32>::max(),
        own};
    slots.push_back(kinds.at(slots.size() % kinds.size()));
  }
  // Each cache has a guard slot on either side.
  const i64 cache_bytes = (capacity + 2) * slot_bytes;
  const Memory caches = device.allocate(2 * cache_bytes);
  const Memory table = device.allocate(4 * batch);
  device.fill(caches.get(), kGuard, 2 * cache_bytes);
  device.copy(table.get(), slots.data(), 4 * batch);
  call.buffers[Linear::kSlots] = table.get();
  call.buffers[Linear::kKeyCache] = static_cast<char*>(caches.get()) + slot_bytes;
  call.buffers[Linear::kValueCache] = static_cast<char*>(caches.get()) + cache_bytes + slot_bytes;
  call.scalars[Linear::kCacheSlots] = capacity;
  const Bytes y = run();

  Bytes expected(2 * cache_bytes, kGuard);
  for (i64 token = 0; token < batch; ++token) {
    const i64 slot = slots[token];
    const i64 start = token * row_bytes;
    const i64 spoilt = slot >= capacity ? row_bytes - slot_bytes : 0;
    for (i64 at = start; at < start + row_bytes; at += size) {
      if (at < start + spoilt ? !std::isnan(load_element(dtype, &y[at], 0))
                              : !std::equal(&y[at], &y[at] + size, &right[at]))
        return fmt::format("output {} is wrong with the slot {}", (at - start) / size, slot);
    }
    for (int side = 0; side < 2 && slot >= 0 && slot < capacity; ++side) {
      std::copy_n(&right[start + row_bytes - (2 - side) * slot_bytes], slot_bytes,
                  &expected[side * cache_bytes + (slot + 1) * slot_bytes]);
    }
  }
  Bytes written(expected.size());
  device.copy(written.data(), caches.get(), std::ssize(written));
  return written == expected ? "" : "the caches, or their surroundings, are wrong";
}

}  // namespace maskforge::test
