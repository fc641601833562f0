// The runs of the batch that experts take.
#pragma once

#include <limits>

#include "generator/cpu/ir/module.h"

namespace maskforge::cpu {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Run {
  Value expert = 0;
  Value begin = 0;
  std::optional<Value> last = {};  // its end, unless that is the batch's
  Value invalid = 0;               // the ends are, so that all runs are empty and all outputs NaN
  int batch_slot = 0;

  Value end(Routine& f) const { return last ? *last : f.scalar(batch_slot); }
  // Calls a routine of define_for_runs(), and tells it `of_run`, which by default is the expert.
  void call(Routine& f, std::string_view routine, Values arguments,
            const std::optional<Value>& of_run = {}) const {
    if (last) arguments.push_back(of_run.value_or(expert));
    f.call(routine, std::move(arguments));
  }
};

// Generates `body` once. It runs for each expert, or without experts for the whole batch. With
// experts, it returns the rows after the last run.
template <class Operation>
std::optional<Run> for_runs(Routine& f, const Operation& operation,
                            const std::function<void(const Run&)>& body) {
  const int experts = operation.options().experts;
  if (experts == 0) {
    body({.batch_slot = Operation::kBatch});
    return std::nullopt;
  }
  const Pointer ends = f.buffer(Operation::kEnds, Scalar::i32);
  const Value batch = f.scalar(Operation::kBatch);
  // An end that is negative or falls counts as past any batch, and so do all after it.
  const Values last =
      f.loop(0, experts, 1, {f.constant({}, 0)}, [&](const Value& expert, const Values& before) {
        const Value end = ends[expert];
        return Values{select(less(end, before[0]), INT64_MAX, end)};
      });
  const Value invalid = less(batch, last[0]);
  f.loop(0, experts, 1, {f.constant({}, 0)}, [&](const Value& expert, const Values& begin) {
    const Value end = select(invalid, 0, ends[expert]);
    body({expert, begin[0], end, invalid});
    return Values{end};
  });
  return Run{experts, select(invalid, 0, last[0]), batch, invalid};
}

// The routine has one more parameter, for what it is told of its run. Without experts that is 0.
inline void define_for_runs(Module& module, int experts, const std::string& name,
                            std::vector<std::string> parameters, const Module::Body& body) {
  if (experts > 0) parameters.emplace_back("of_run");
  module.define(name, parameters, [&](Routine& f, Values given) {
    if (experts == 0) given.emplace_back(0);
    body(f, given);
  });
}

}  // namespace maskforge::cpu
