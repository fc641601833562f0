// Attention on Hopper; see templates/attention/attention_wgmma.cuh.

#include "generator/cuda/attention/family.h"
#include "generator/cuda/rates.h"

namespace maskforge {
namespace {

using kernels::AttentionConfig;
using kernels::Role;

void add_maps(KernelBuilder& kernel, const AttentionConfig& c) {
  const auto add = [&](std::string_view name, bool of_keys, bool is_second, int rows) {
    const auto tensor = of_keys ? (is_second ? Attention::kV : Attention::kK)
                                : (is_second ? Attention::kDo : Attention::kQ);
    kernel.tensor_map(name, rows_map(tensor, c.size_of(is_second ? 1 : 0),
                                     of_keys ? c.key_heads : c.heads, rows));
  };
  add("own", c.owns_keys(), false, c.tile);
  if (c.own_matrices() == 2) add("own_second", c.owns_keys(), true, c.tile);
  add("streamed", !c.owns_keys(), false, c.chunk);
  add("streamed_second", !c.owns_keys(), true, c.chunk);
  if (c.stores_scores()) add("own_part", true, false, c.score_depth());
}

int ctas_per_sm(const AttentionConfig& c) { return 2 / c.warpgroups(); }

int stages_that_fit(AttentionConfig c, const Target& target) {
  c.stages = c.sliced ? 6 : 4;
  while (c.stages > 0 &&
         kernels::wgmma_layout(c).bytes() > target.shared_bytes_each(ctas_per_sm(c)))
    --c.stages;
  return c.stages;
}

// A thread's accumulators and fragments at their peak.
int held_registers(const AttentionConfig& c) {
  return c.accumulators() + (c.role == Role::output ? c.step * 3 / 4 : c.step) +
         (c.own_in_registers ? c.own_matrices() * c.width() / 4 : 0);
}

// For keys whose blocks a tile of 128 would cross. The warpgroups add up through their stages.
bool can_slice(const AttentionConfig& c) {
  return c.owns_keys() && c.tile == 64 && c.list_span % 128 != 0 && c.stages >= 4 &&
         c.chunk == c.step && c.step >= 64;
}

// Registers spare shared memory's bandwidth, which the forward pass gains from unless a mod or many
// chunks need them. Elsewhere the gain is small, and is left to the tuner.
double gain_from_registers(const AttentionConfig& c) {
  if (!c.own_in_registers) return 1;
  const bool is_light = c.chunks() == 1 && !c.mods_score && (!c.mods_mask || c.mask_in_bits);
  const bool has_room = c.step == 64 ? held_registers(c) <= 144 : is_light;
  return c.role == Role::output && has_room ? 1.03 : 0.99;
}

class AttentionWgmmaFamily final : public TiledAttentionFamily {
  std::string name() const override { return "attention_wgmma"; }

  void vary(SearchSpace& space) const override {
    space.vary("tile", {64, 128}).vary("step", {32, 64, 128}).vary("stages", {2, 3, 4, 5, 6});
    space.vary("persistent", {0, 1}).vary_optional("sliced").vary_optional("own_in_registers");
  }

  Pace pace(const AttentionConfig& c, const Target& target) const override {
    const bool is_forward = c.role == Role::output;
    if (!target.has(Feature::wgmma) || c.walks_twice() || c.stages != stages_that_fit(c, target) ||
        held_registers(c) > kernels::registers_of_two(c.warpgroups()) - 24 ||
        (c.sliced && !can_slice(c)) || (c.own_in_registers && c.owns_keys()) ||
        (c.step == 32 && (is_forward || c.tile == 128))) {
      return {};
    }
    // The plain numbers are fitted to measurements. The backward pass holds two stages at once.
    const double share =
        (is_forward ? 1.23 * c.step / (c.step + 56.0) : 1.08 * c.step / (c.step + 6.0)) *
        c.head_size / (c.head_size + 12.0) *
        (is_forward || c.tile == 128 ? 1
         : c.sliced                  ? 0.92
                                     : 0.8) *
        gain_from_registers(c) *
        (c.stages > 2    ? 1
         : c.step == 128 ? 0.97
                         : 0.85);
    return {ctas_per_sm(c), share * rates::kWgmmaFlop,
            (c.persistent ? 2000.0 : 7000.0) / ctas_per_sm(c) / ctas_per_sm(c)};
  }

  RoleTensors tensors(const AttentionConfig& c) const override {
    using enum Attention::Buffer;
    return {{kO}, {kO, kDo, kDq}, c.ring > 0 ? std::vector{kDq, kDk, kDv} : std::vector{kDk, kDv}};
  }

  KernelBuilder::Geometry end(KernelBuilder& kernel, const AttentionConfig& c) const override {
    add_maps(kernel, c);
    return {.threads = (c.warpgroups() + 1) * 4 * kernels::kWarpSize,
            .shared_bytes = kernels::wgmma_layout(c).bytes(),
            .ctas_per_sm = ctas_per_sm(c)};
  }
};

}  // namespace

const Family& attention_wgmma_family() { return instance_of<AttentionWgmmaFamily>(); }

}  // namespace maskforge
