// The runs of the batch that experts take.
#pragma once

#include "generator/cpu/module.h"

namespace maskforge::cpu {

struct Run {
  Value expert = 0;
  Value begin = 0;
  std::optional<Value> last = {};  // its end, unless that is the batch's
  int batch_slot = 0;

  Value end(Routine& f) const { return last ? *last : f.scalar(batch_slot); }
};

// Generates `body` once. It runs for each expert, or without experts for the whole batch. Returns
// where the last run ends, if there are experts.
template <class Operation>
std::optional<Value> for_runs(Routine& f, const Operation& operation,
                              const std::function<void(const Run&)>& body) {
  const int experts = operation.options().experts;
  if (experts == 0) {
    body({.batch_slot = Operation::kBatch});
    return std::nullopt;
  }
  const Pointer ends = f.buffer(Operation::kEnds, Scalar::i32);
  const Value batch = f.scalar(Operation::kBatch);
  const Values last =
      f.loop(0, experts, 1, {f.constant({}, 0)}, [&](const Value& expert, const Values& begin) {
        const Value end =
            min(max(cast("sext", (ends + expert).load(0), Scalar::i64), begin[0]), batch);
        body({expert, begin[0], end});
        return Values{end};
      });
  return last[0];
}

// A routine's parameters or arguments, with one more that only kernels of experts have.
template <class Item>
std::vector<Item> and_for_experts(int experts, std::vector<Item> items,
                                  std::type_identity_t<Item> more) {
  if (experts > 0) items.push_back(std::move(more));
  return items;
}

}  // namespace maskforge::cpu
