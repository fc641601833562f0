#include "generator/cpu/linear_parts.h"

#include "generator/cpu/math.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem) {
  return {problem.options().dtype, cpu_architecture(problem.target.arch)};
}

bool suits_cpu(Layout layout) { return layout == Layout::bsr || layout == Layout::dense; }

void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch) {
  const Elements elements = elements_of(problem);
  const LinearParameters& options = problem.options();
  module.define("finish", {"token", "tokens", "row", "rows"}, [&](Routine& f, const Values& given) {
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

      f.loop_by_vectors(given[3], elements.lanes(), [&](const Value& at, int lanes) {
        Value z = (sums + at).load(lanes);
        if (bias) z = z + elements.load(*bias + at, lanes);
        z = activate(options.activation, z);
        if (residual) z = z + elements.load(*residual + at, lanes);
        elements.store(y + at, z);
      });
    });
  });
}

}  // namespace maskforge::cpu
