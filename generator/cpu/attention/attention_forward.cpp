// The forward pass and decoding: an online softmax over the runs of keys that a tile of queries
// sees.

#include <cmath>
#include <limits>

#include "generator/cpu/attention/attention_kernel.h"
#include "generator/cpu/attention/attention_tiles.h"
#include "generator/cpu/ir/math.h"

namespace maskforge::cpu {
namespace {

class ForwardKernel : public AttentionTiles {
 public:
  using AttentionTiles::AttentionTiles;

  Plan plan() && {
    add_block_tables(module_, operation_, false);
    define_products();
    define_tiles("query_tile", false, [&](const Tile& tile) { attend(tile); });
    return std::move(module_).finish(
        [](Routine& routine, const Values& task) { routine.call("query_tile", task); });
  }

 private:
  // Turns scores into weights relative to the largest so far.
  void soften(const Tile& tile, const Value& count) {
    Routine& routine = tile.routine;
    routine.loop(0, width_, lanes_, [&](const Value& lane) {
      const Value before = at(routine, largest_ + lane).load(lanes_);
      const Value is_current = takes_part(routine, lane);
      const auto place = [&](const Value& i) { return at(routine, scores_ + i * width_ + lane); };
      const Value largest =
          routine.loop(0, count, 1, {before}, [&](const Value& i, Values maximum) {
            const Value shown =
                select(sees(tile, false, lane, i), place(i).load(lanes_), -HUGE_VAL);
            const Value score = select(is_current, shown, -HUGE_VAL);
            place(i).store(score);
            return Values{max(score, maximum[0])};
          })[0];
      const Value zero = routine.constant(vector(), 0);
      const Value added = routine.loop(0, count, 1, {zero}, [&](const Value& i, Values sum) {
        const Value weight = exp_of_negative(place(i).load(lanes_) - largest);
        place(i).store(weight);
        return Values{sum[0] + weight};
      })[0];
      const Value decay = exp_of_negative(before - largest);
      const Pointer total = at(routine, totals_ + lane);
      total.store(multiply_add(total.load(lanes_), decay, added));
      at(routine, decay_ + lane).store(decay);
      at(routine, largest_ + lane).store(largest);
    });
  }

  void attend_to_row(const Tile& tile, const Value& block_row) {
    const Value key_head = tile.first_head / group_;
    for_each_run(tile, false, tile.first_head, block_row,
                 [&](const Value& first, const Value& count, const Value& is_partial) {
                   load_run(tile, A::kK, runs_[0], key_head, first, count);
                   load_run(tile, A::kV, runs_[1], key_head, first, count);
                   tile.routine.call("score", {scores_, runs_[0], inputs_[0], count});
                   modify(tile, {}, count, is_partial);
                   soften(tile, count);
                   accumulate(tile, false, A::kV, acc_[0], runs_[1], scores_, count);
                 });
  }

  // The queries that are being decoded may lie in two block rows, which are done one by one.
  void attend_to_rows(const Tile& tile) {
    const Shape shape = operation_.mask_of(0).shape();
    const auto block_row = [&](const Value& query) {
      return max(tile.sequence.position(query) - (shape.cols - shape.rows), 0) / block_.rows;
    };
    tile.routine.loop(block_row(token(tile, 0)), block_row(token(tile, tile.live - 1)) + 1, 1,
                      [&](const Value& current) {
                        for_each_lane(
                            tile, [&](const Value& lane, const Value&, const Value& query) {
                              put(integers(tile.routine, lags_) + lane, block_row(query) - current);
                            });
                        attend_to_row(tile, current);
                      });
  }

  // A sink is a first key, whose value is zero.
  void add_sinks(const Tile& tile) {
    Routine& routine = tile.routine;
    for_each_lane(tile, [&](const Value& lane, const Value& head, const Value& /*token*/) {
      const Value sink = sink_of(routine, tile.sequence, head);
      const Pointer largest = at(routine, largest_ + lane);
      const Value top = max(sink, largest.load(1));
      largest.store(top);
      at(routine, totals_ + lane).store(exp_of_negative(sink - top));
    });
  }

  void attend(const Tile& tile) {
    Routine& routine = tile.routine;
    fill(routine, acc_[0], size_like(A::kO) * width_, 0);
    fill(routine, totals_, width_, 0);
    // Finite, so that a hidden score less this is minus infinity, and no NaN.
    fill(routine, largest_, width_,
         elements_.accumulator() == Scalar::f64 ? std::numeric_limits<double>::lowest()
                                                : std::numeric_limits<float>::lowest());
    routine.when(less(0, tile.live), [&] {
      load_tile(tile, A::kQ, inputs_[0], scale(routine));
      if (operation_.mod().sink()) add_sinks(tile);
      is(AttentionPass::decode) ? attend_to_rows(tile) : attend_to_row(tile, tile.block);
    });
    store_tile(tile, A::kO, acc_[0], [&](const Value& lane) {
      const Value total = at(routine, totals_ + lane).load(0);
      return select(equal(total, 0), 0, 1 / total);
    });
    routine.when(tile.sequence.has(A::kLse), [&] {
      routine.loop(0, tile.rows, 1, [&](const Value& lane) {
        const Value total = at(routine, totals_ + lane).load(1);
        const Value lse = at(routine, largest_ + lane).load(1) + log_of_positive(total);
        tile.sequence
            .statistic(A::kLse, elements_.accumulator(), head(tile, lane), token(tile, lane))
            .store(
                select(less(lane, tile.live), select(equal(total, 0), -HUGE_VAL, lse), -HUGE_VAL));
      });
    });
  }
};

}  // namespace

Plan attention_forward_plan(const Attention& operation, const Target& target, const Config& config,
                            Binding binding) {
  return ForwardKernel(operation, target, config, binding).plan();
}

}  // namespace maskforge::cpu
