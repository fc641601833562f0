#include "generator/cpu/linear/linear_parts.h"

#include "generator/cpu/ir/math.h"
#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/linear/quantized.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem) {
  return {problem.options().dtype, cpu_architecture(problem.target.arch)};
}

bool suits_cpu(Layout layout) { return layout == Layout::bsr || layout == Layout::dense; }

OutputRow::OutputRow(Routine& routine, const LinearProblem& problem, const Value& expert,
                     const Value& token, const Value& row)
    : problem_(problem), elements_(elements_of(problem)) {
  const auto row_of = [&](int buffer, int stride) {
    return routine.buffer(buffer, elements_.stored()) + (token * routine.scalar(stride) + row);
  };
  y_ = row_of(Linear::kY, Linear::kYStride);
  if (problem.options().bias) {
    bias_ = routine.buffer(Linear::kBias, elements_.stored()) +
            (expert * (problem.sides() * problem.shape().rows) + row);
  }
  if (problem.options().residual) residual_ = row_of(Linear::kResidual, Linear::kResidualStride);
  if (problem.options().norm_deferred) scale_ = token_scale(routine, problem, token);
}

Value OutputRow::finished(const Value& at,
                          const std::function<Value(int side)>& accumulator) const {
  const auto z = [&](int side) {
    Value own = accumulator(side);
    const auto bias = [&](int line) {
      return elements_.load(*bias_ + (at + line * problem_.shape().rows), own.lanes());
    };
    if (scale_) {
      if (problem_.options().norm == Norm::layer)
        own = own - repeat(scale_->mean, 1, own.lanes()) * bias(problem_.sides() + side);
      own = own * repeat(scale_->factor, 1, own.lanes());
    }
    return bias_ ? own + bias(side) : own;
  };
  Value y = activate(problem_.options().activation, z(0));
  if (problem_.options().gated) y = y * z(1);
  if (residual_) y = y + elements_.load(*residual_ + at, y.lanes());
  return y;
}

Plan finish_kernel(Module&& module, const LinearProblem& problem, i64 offset, i64 pitch,
                   const RunTask& run_task) {
  const Elements elements = elements_of(problem);
  const LinearParameters& options = problem.options();
  const std::vector<std::string> parameters{"token", "tokens", "row", "rows"};
  define_for_runs(
      module, options.experts, "finish", parameters, [&](Routine& f, const Values& given) {
        f.loop(0, given[1], 1, [&](const Value& index) {
          const Pointer acc = f.scratch(offset, elements.accumulator()) + index * pitch;
          const OutputRow y(f, problem, given[4], given[0] + index, given[2]);
          f.loop_by_vectors(given[3], elements.lanes(), [&](const Value& at, int lanes) {
            const Value outputs =
                y.finished(at, [&](int side) { return (acc + at + side * pitch / 2).load(lanes); });
            if (options.fp8_output) return (acc + at).store(outputs);
            y.store(at, outputs);
          });
          if (options.fp8_output)
            store_fp8_outputs(f, problem, acc, given[0] + index, given[2], given[3]);
        });
      });
  return std::move(module).finish([&](Routine& f, const Values& task) {
    const std::optional<Run> rest =
        for_runs(f, problem.operation, [&](const Run& run) { run_task(f, run, task[0], task[1]); });
    if (!rest) return;
    const Value count = rest->end(f) - rest->begin;
    const Value begin = count * task[0] / task[1];
    f.loop(begin, count * (task[0] + 1) / task[1], 1, [&](const Value& index) {
      const OutputRow y(f, problem, 0, rest->begin + index, 0);
      f.loop_by_vectors(problem.shape().rows, elements.lanes(), [&](const Value& at, int lanes) {
        y.store(at, select(rest->invalid, f.constant({elements.accumulator(), lanes}, kNan), 0));
      });
    });
  });
}

}  // namespace maskforge::cpu
