#include "generator/cpu/linear_parts.h"

#include "generator/cpu/math.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem) {
  return {problem.options().dtype, cpu_architecture(problem.target.arch)};
}

bool suits_cpu(Layout layout) { return layout == Layout::bsr || layout == Layout::dense; }

OutputRow::OutputRow(Routine& routine, const LinearProblem& problem, const Value& token,
                     const Value& row)
    : elements_(elements_of(problem)), activation_(problem.options().activation) {
  const auto row_of = [&](int buffer, int stride) {
    return routine.buffer(buffer, elements_.stored()) + (token * routine.scalar(stride) + row);
  };
  y_ = row_of(Linear::kY, Linear::kYStride);
  if (problem.options().bias) bias_ = routine.buffer(Linear::kBias, elements_.stored()) + row;
  if (problem.options().residual) residual_ = row_of(Linear::kResidual, Linear::kResidualStride);
}

void OutputRow::write(const Value& at, Value sums) const {
  if (bias_) sums = sums + elements_.load(*bias_ + at, sums.lanes());
  sums = activate(activation_, sums);
  if (residual_) sums = sums + elements_.load(*residual_ + at, sums.lanes());
  elements_.store(*y_ + at, sums);
}

void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch) {
  const Elements elements = elements_of(problem);
  module.define("finish", {"token", "tokens", "row", "rows"}, [&](Routine& f, const Values& given) {
    f.loop(0, given[1], 1, [&](const Value& index) {
      const Pointer sums = f.scratch(offset, elements.sum()) + index * pitch;
      const OutputRow y(f, problem, given[0] + index, given[2]);
      f.loop_by_vectors(given[3], elements.lanes(),
                        [&](const Value& at, int lanes) { y.write(at, (sums + at).load(lanes)); });
    });
  });
}

}  // namespace maskforge::cpu
