#include "generator/family.h"

#include <set>

#include "generator/cuda/rates.h"

namespace maskforge {

std::span<const Family* const> families(const Target& target) {
  static const std::array kCpuFamilies{&cpu::tile_family(),       &cpu::dot_family(),
                                       &cpu::planes_family(),     &cpu::attention_family(),
                                       &cpu::token_rows_family(), &cpu::greedy_family()};
  static const std::array kGpuFamilies{&panel_family(),         &grouped_family(),
                                       &mixed_family(),         &strip_family(),
                                       &band_family(),          &gather_family(),
                                       &stream_family(),        &gemv_family(),
                                       &fine_wgmma_family(),    &fine_mma_family(),
                                       &mma_family(),           &sgemm_family(),
                                       &fma_family(),           &cublas_family(),
                                       &outer_family(),         &outer_mma_family(),
                                       &outer_sgemm_family(),   &outer_fma_family(),
                                       &unpacked_family(),      &attention_wgmma_family(),
                                       &attention_mma_family(), &attention_decode_family(),
                                       &token_walk_family(),    &pooled_family()};
  if (target.is_cpu()) return kCpuFamilies;
  return kGpuFamilies;
}

Candidates all_candidates(const Problem& problem, const Target& target) {
  Candidates all;
  std::set<Layout> settled;
  for (const Family* family : families(target)) {
    if (family->prevails(problem))
      std::ranges::move(family->candidates(problem, target), std::back_inserter(all));
  }
  for (const Candidate& each : all) settled.insert(each.config.layout);
  const bool is_settled = !settled.empty() && settled.size() == problem.operation->layouts().size();
  for (const Family* family : families(target)) {
    if (is_settled || family->prevails(problem)) continue;
    for (Candidate& each : family->candidates(problem, target)) {
      if (!settled.contains(each.config.layout)) all.push_back(std::move(each));
    }
  }
  if (problem.operation->is_chained() && target.has(Feature::dependent_launch)) {
    const std::size_t count = all.size();
    for (std::size_t i = 0; i < count; ++i) {
      Candidate plain = all[i];
      plain.config.set(Config::kChain, 0);
      plain.estimate_us += rates::kLaunchUs;
      all[i].config.set(Config::kChain, 1);
      all.push_back(std::move(plain));
    }
  }
  std::ranges::stable_sort(all, {}, &Candidate::estimate_us);
  return all;
}

Plan make_plan(const Problem& problem, const Target& target, const Config& config,
               Binding binding) {
  if (problem.operation->is_live() || problem.operation->is_chained()) binding = Binding::live;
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
