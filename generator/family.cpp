#include "generator/family.h"

namespace maskforge {

std::span<const Family* const> families(const Target& target) {
  static const std::array kCpuFamilies{&cpu::tile_family(), &cpu::dot_family(),
                                       &cpu::planes_family(), &cpu::attention_family()};
  static const std::array kGpuFamilies{
      &panel_family(),         &grouped_family(),         &strip_family(),
      &gather_family(),        &stream_family(),          &mma_family(),
      &fma_family(),           &cublas_family(),          &outer_family(),
      &outer_mma_family(),     &outer_fma_family(),       &attention_wgmma_family(),
      &attention_mma_family(), &attention_decode_family()};
  if (target.is_cpu()) return kCpuFamilies;
  return kGpuFamilies;
}

Candidates all_candidates(const Problem& problem, const Target& target) {
  Candidates all;
  for (const Family* family : families(target)) {
    std::ranges::move(family->candidates(problem, target), std::back_inserter(all));
  }
  std::ranges::stable_sort(all, {}, &Candidate::estimate_us);
  return all;
}

Plan make_plan(const Problem& problem, const Target& target, const Config& config,
               Binding binding) {
  if (problem.operation->is_live()) binding = Binding::live;
  for (const Family* family : families(target)) {
    if (family->name() == config.family) return family->plan(problem, target, config, binding);
  }
  fail("there is no kernel family {}", excerpt(config.family));
}

const Config& fallback_config(std::span<const Candidate> candidates, Layout layout) {
  for (const Candidate& candidate : candidates) {
    if (candidate.universal && candidate.config.layout == layout) return candidate.config;
  }
  fail("no working kernel takes every call in the layout {}", name_of(layout));
}

bool is_candidate(std::span<const Candidate> candidates, const Config& config) {
  return std::ranges::find(candidates, config, &Candidate::config) != candidates.end();
}

}  // namespace maskforge
