#include "generator/cpu/linear/linear_parts.h"

#include "generator/cpu/ir/math.h"
#include "generator/cpu/linear/quantized.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem) {
  return {problem.options().dtype, cpu_architecture(problem.target.arch)};
}

bool suits_cpu(Layout layout) { return layout == Layout::bsr || layout == Layout::dense; }

void for_all_rows(Routine& f, const LinearProblem& problem, const Value& task, const Value& tasks,
                  const std::function<void(const Run&)>& body) {
  const std::optional<Run> rest = for_runs(f, problem.operation, body);
  if (!rest) return;
  const Elements elements = elements_of(problem);
  const Value count = rest->end(f) - rest->begin;
  const Value begin = count * task / tasks;
  f.loop(begin, count * (task + 1) / tasks, 1, [&](const Value& index) {
    const OutputRow y(f, problem, rest->begin + index, 0);
    f.loop_by_vectors(problem.shape().rows, elements.lanes(), [&](const Value& at, int lanes) {
      y.store(at, select(rest->invalid, f.constant({elements.sum(), lanes}, kNan), 0));
    });
  });
}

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

Value OutputRow::finished(const Value& at, Value sums) const {
  if (bias_) sums = sums + elements_.load(*bias_ + at, sums.lanes());
  sums = activate(activation_, sums);
  if (residual_) sums = sums + elements_.load(*residual_ + at, sums.lanes());
  return sums;
}

void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch) {
  const Elements elements = elements_of(problem);
  const LinearParameters& options = problem.options();
  module.define("finish", {"token", "tokens", "row", "rows"}, [&](Routine& f, const Values& given) {
    f.loop(0, given[1], 1, [&](const Value& index) {
      const Pointer sums = f.scratch(offset, elements.sum()) + index * pitch;
      const OutputRow y(f, problem, given[0] + index, given[2]);
      f.loop_by_vectors(given[3], elements.lanes(), [&](const Value& at, int lanes) {
        Value outputs = y.finished(at, (sums + at).load(lanes));
        if (options.gated) outputs = outputs * (sums + at + pitch / 2).load(lanes);
        if (options.fp8_output) return (sums + at).store(outputs);
        y.store(at, outputs);
      });
      if (options.fp8_output)
        store_fp8_outputs(f, problem, sums, given[0] + index, given[2], given[3]);
    });
  });
}

}  // namespace maskforge::cpu
