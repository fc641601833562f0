#include "generator/cpu/linear_parts.h"

#include "generator/cpu/math.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem) {
  return {problem.options().dtype, cpu_architecture(problem.target.arch)};
}

bool suits_cpu(Layout layout) { return layout == Layout::bsr || layout == Layout::dense; }

void vary_threads(SearchSpace& space, const LinearProblem& problem) {
  const int asked = problem.options().threads;
  const int most = asked > 0 ? asked : problem.target.processors;
  std::set<int> counts{most, (most + 1) / 2};
  for (int count = 1; count < most; count *= 4) counts.insert(count);
  space.vary("threads", [&](const Config& /*so_far*/) { return counts; });
  space.vary("tasks", [](const Config& so_far) {
    return so_far.number("threads") == 1 ? std::vector{1} : std::vector{1, 4};
  });
}

i64 tasks_of(const Config& config) { return config.number("threads") * config.number("tasks"); }

double launch_us(const Config& config, double clocks, double repeated_clocks) {
  constexpr double kClocksPerUs = 3000;
  constexpr double kTaskClocks = 300;
  constexpr double kHandOverClocks = 700;
  const double threads = config.number("threads");
  const double tasks = config.number("tasks");
  // Cores are never quite equally fast, and all wait for the last task.
  const double imbalance = threads > 1 ? 1 + 0.04 / tasks : 1;
  return (clocks / threads * imbalance + tasks * (kTaskClocks + repeated_clocks) +
          (threads - 1) * kHandOverClocks) /
         kClocksPerUs;
}

void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch) {
  const Elements elements = elements_of(problem);
  const LinearParameters& options = problem.options();
  module.define("finish", {"token", "tokens", "row", "rows"}, [&](Routine& f, const Values& given) {
    const Value& rows = given[3];
    f.loop(0, given[1], 1, [&](const Value& index) {
      const auto row_of = [&](int buffer, int stride) {
        return f.buffer(buffer, elements.stored()) +
               ((given[0] + index) * f.scalar(stride) + given[2]);
      };
      const Pointer sums = f.scratch(offset, elements.sum()) + index * pitch;
      const Pointer y = row_of(Linear::kY, Linear::kYStride);
      std::optional<Pointer> bias;
      std::optional<Pointer> residual;
      if (options.bias) bias = f.buffer(Linear::kBias, elements.stored()) + given[2];
      if (options.residual) residual = row_of(Linear::kResidual, Linear::kResidualStride);

      const auto run = [&](const Value& begin, const Value& end, int lanes) {
        f.loop(begin, end, lanes, [&](const Value& at) {
          Value z = (sums + at).load(lanes);
          if (bias) z = z + elements.load(*bias + at, lanes);
          z = activate(options.activation, z);
          if (residual) z = z + elements.load(*residual + at, lanes);
          elements.store(y + at, z);
        });
      };
      const Value whole = rows / elements.lanes() * elements.lanes();
      run(0, whole, elements.lanes());
      run(whole, rows, 1);
    });
  });
}

}  // namespace maskforge::cpu
