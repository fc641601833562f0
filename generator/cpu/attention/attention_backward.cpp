// The backward pass has tiles of queries for dQ, and tiles of keys for dK and dV. It computes the
// scores twice, and so no task waits for another or adds to its output.

#include <cmath>

#include "generator/cpu/attention/attention_kernel.h"
#include "generator/cpu/attention/attention_tiles.h"
#include "generator/cpu/ir/math.h"
#include "generator/cpu/ir/shuffles.h"

namespace maskforge::cpu {
namespace {

class BackwardKernel : public AttentionTiles {
 public:
  using AttentionTiles::AttentionTiles;

  Plan plan() && {
    add_block_tables(module_, operation_, false);
    add_block_tables(module_, operation_, true);
    define_products();
    define_tiles("query_tile", false, [&](const Tile& tile) { query_gradient(tile); });
    define_tiles("key_tile", true, [&](const Tile& tile) { key_gradients(tile); });
    return std::move(module_).finish([&](Routine& routine, const Values& task) {
      routine.call("key_tile", task);
      routine.call("query_tile", task);
      if (operation_.mod().sink()) sink_gradients(routine, task);
    });
  }

 private:
  // Notes a query's log-sum-exp, and its dO times O less the gradient of that log-sum-exp.
  void load_statistics(Routine& routine, const Sequence& sequence, const Value& slot,
                       const Value& head, const Value& query) {
    const Pointer o = sequence.row(A::kO, elements_.stored(), head, query);
    const Pointer gradient = sequence.row(A::kDo, elements_.stored(), head, query);
    const auto add = [&](const Value& i, int count, const Value& sum) {
      return multiply_add(elements_.load(o + i, count, lanes_),
                          elements_.load(gradient + i, count, lanes_), sum);
    };
    const i64 size = size_like(A::kO);
    const i64 whole = size / lanes_ * lanes_;
    Value sum = routine.loop(
        0, whole, lanes_, {routine.constant(vector(), 0)},
        [&](const Value& i, Values so_far) { return Values{add(i, lanes_, so_far[0])}; })[0];
    if (whole < size) sum = add(whole, static_cast<int>(size - whole), sum);
    const auto statistic = [&](A::Buffer buffer) {
      return sequence.statistic(buffer, elements_.accumulator(), head, query).load(1);
    };
    const Pointer delta = at(routine, deltas_ + slot);
    delta.store(resize(sum_segments({sum}, lanes_).front(), 1));
    routine.when(sequence.has(A::kDlse), [&] { delta.store(delta.load(1) - statistic(A::kDlse)); });
    at(routine, lses_ + slot).store(statistic(A::kLse));
  }

  // A sink is a key whose value is zero.
  void sink_gradients(Routine& routine, const Values& task) {
    const int heads = operation_.options().heads;
    routine.loop_in_turns(task, routine.scalar(A::kSequences) * heads, [&](const Value& number) {
      const Sequence sequence(routine, operation_, number / heads);
      const Value head = number % heads;
      routine.when(sequence.has(A::kDsinks), [&] {
        const Value sink = sink_of(routine, sequence, head);
        const Value zero = routine.constant({elements_.accumulator(), 1}, 0);
        const Value sum = routine.loop(
            0, sequence.queries().length, 1, {zero}, [&](const Value& query, Values so_far) {
              load_statistics(routine, sequence, 0, head, query);
              const Value lse = at(routine, lses_).load(1);
              const Value term = exp_of_negative(min(0, sink - lse)) * at(routine, deltas_).load(1);
              return Values{so_far[0] - select(equal(lse, -HUGE_VAL), 0, term)};
            })[0];
        (routine.buffer(A::kDsinks, elements_.accumulator()) + number).store(sum);
      });
    });
  }

  // From the runs and the tile's inputs, makes the weights P and the scores' gradients dS.
  // Keys give the head of the run's queries.
  void differentiate(const Tile& tile, const std::optional<Value>& run_head, const Value& count,
                     const Value& is_partial) {
    const bool of_keys = run_head.has_value();
    const Mod& mod = operation_.mod();
    Routine& routine = tile.routine;
    routine.call("score", {scores_, runs_[0], inputs_[0], count});
    routine.call(product("score", A::kV), {slopes_, runs_[1], inputs_[1], count});
    modify(tile, run_head, count, is_partial);
    routine.loop(0, count, 1, [&](const Value& i) {
      routine.loop(0, width_, lanes_, [&](const Value& lane) {
        const auto of_query = [&](i64 area) {
          return of_keys ? at(routine, area + i).broadcast(lanes_)
                         : at(routine, area + lane).load(lanes_);
        };
        const Pointer score = at(routine, scores_ + i * width_ + lane);
        const Pointer slope = at(routine, slopes_ + i * width_ + lane);
        Value shown = sees(tile, of_keys, lane, i);
        if (mod.score() || mod.mask()) {
          const Value is_hidden = equal(score.load(lanes_), -HUGE_VAL);
          shown = select(is_hidden, 0, shown.literal() ? equal(is_hidden, 0) : shown);
        }
        const Value weight = exp_of_negative(min(0, score.load(lanes_) - of_query(lses_)));
        score.store(select(shown, weight, 0));
        Value gradient = weight * (slope.load(lanes_) - of_query(deltas_));
        if (mod.slope())
          gradient = gradient * at(routine, factors_ + i * width_ + lane).load(lanes_);
        slope.store(select(shown, gradient, 0));
      });
    });
  }

  void query_gradient(const Tile& tile) {
    Routine& routine = tile.routine;
    fill(routine, acc_[0], size_like(A::kQ) * width_, 0);
    routine.when(less(0, tile.live), [&] {
      load_tile(tile, A::kQ, inputs_[0], scale(routine));
      load_tile(tile, A::kDo, inputs_[1], 1);
      for_each_lane(tile, [&](const Value& lane, const Value& head, const Value& query) {
        load_statistics(routine, tile.sequence, lane, head, query);
      });
      const Value key_head = tile.first_head / group_;
      for_each_run(tile, false, tile.first_head, tile.block,
                   [&](const Value& first, const Value& count, const Value& is_partial) {
                     load_run(tile, A::kK, runs_[0], key_head, first, count);
                     load_run(tile, A::kV, runs_[1], key_head, first, count);
                     differentiate(tile, {}, count, is_partial);
                     accumulate(tile, false, A::kK, acc_[0], runs_[0], slopes_, count);
                   });
    });
    store_tile(tile, A::kDq, acc_[0], [&](const Value& /*lane*/) { return scale(routine); });
  }

  void key_gradients(const Tile& tile) {
    Routine& routine = tile.routine;
    for (const i64 acc : acc_)
      fill(routine, acc, std::max(size_like(A::kK), size_like(A::kV)) * width_, 0);
    routine.when(less(0, tile.live), [&] {
      load_tile(tile, A::kK, inputs_[0], scale(routine));
      load_tile(tile, A::kV, inputs_[1], 1);
      routine.loop(0, group_, 1, [&](const Value& member) {
        const Value head = tile.first_head * group_ + member;
        for_each_run(tile, true, head, tile.block,
                     [&](const Value& first, const Value& count, const Value& is_partial) {
                       load_run(tile, A::kQ, runs_[0], head, first, count);
                       load_run(tile, A::kDo, runs_[1], head, first, count);
                       routine.loop(0, count, 1, [&](const Value& i) {
                         load_statistics(routine, tile.sequence, i, head, first + i);
                       });
                       differentiate(tile, head, count, is_partial);
                       accumulate(tile, true, A::kQ, acc_[0], runs_[0], slopes_, count);
                       accumulate(tile, true, A::kDo, acc_[1], runs_[1], scores_, count);
                     });
      });
    });
    store_tile(tile, A::kDk, acc_[0], [&](const Value& /*lane*/) { return scale(routine); });
    store_tile(tile, A::kDv, acc_[1], [](const Value& /*lane*/) { return 1; });
  }
};

}  // namespace

Plan attention_backward_plan(const Attention& operation, const Target& target, const Config& config,
                             Binding binding) {
  return BackwardKernel(operation, target, config, binding).plan();
}

}  // namespace maskforge::cpu
