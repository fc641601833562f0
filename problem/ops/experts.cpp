#include "problem/ops/experts.h"

#include <algorithm>
#include <numeric>

#include "base/random.h"

namespace maskforge {

std::shared_ptr<const Operation> experts_operation(Pass pass, const std::vector<Mask>& parts,
                                                   LinearParameters options) {
  if (options.experts < 1) refuse("there must be at least one expert");
  if (pass != Pass::forward) options.bias = false;
  if (pass == Pass::weight_gradient) return std::make_shared<WeightGradient>(parts, options);
  options.f32_gradient = false;
  return std::make_shared<Linear>(parts, options, pass == Pass::input_gradient);
}

std::vector<i32> test_ends(int experts, i64 batch) {
  Random random(2);
  std::vector<i32> ends(experts);
  for (i64 token = 0; token < batch; ++token) ++ends[random.below(experts)];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  return ends;
}

bool are_valid_ends(std::span<const i32> ends, i64 batch) {
  return std::ranges::is_sorted(ends) && ends.front() >= 0 && ends.back() <= batch;
}

std::vector<Range> runs_of(std::span<const i32> ends, i64 batch) {
  if (!are_valid_ends(ends, batch)) return std::vector<Range>(ends.size());
  std::vector<Range> runs;
  for (const i32 end : ends) runs.push_back({runs.empty() ? 0 : runs.back().end, end});
  return runs;
}

}  // namespace maskforge
