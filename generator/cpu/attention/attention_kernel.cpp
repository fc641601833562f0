#include "generator/cpu/attention/attention_kernel.h"

#include <cmath>
#include <numeric>

#include "generator/cpu/attention/attention_operands.h"
#include "generator/cpu/ir/elements.h"
#include "generator/cpu/ir/math.h"
#include "generator/cpu/ir/shuffles.h"

namespace maskforge::cpu {
namespace {

using A = Attention;

constexpr i64 kLongestRun = 64;

class AttentionKernel {
 public:
  AttentionKernel(const Attention& operation, const Target& target, const Config& config,
                  Binding binding)
      : operation_(operation),
        options_(operation.options()),
        config_(config),
        elements_(options_.dtype, cpu_architecture(target.arch)),
        module_(config, binding),
        lanes_(elements_.lanes()),
        width_(config.number("tile")),
        size_(options_.head_size),
        pitch_(round_up(size_, A::kGranule) + A::kGranule),
        block_(operation.mask_of(0).block()),
        group_(options_.heads / options_.key_heads),
        tile_heads_(heads_in_tile(operation)) {}

  Plan plan() && {
    add_block_tables(module_, operation_, false);
    if (is(AttentionPass::backward)) add_block_tables(module_, operation_, true);
    define_products();
    if (is(AttentionPass::backward)) {
      define_tiles("query_tile", false, [&](const Tile& tile) { query_gradient(tile); });
      define_tiles("key_tile", true, [&](const Tile& tile) { key_gradients(tile); });
    } else {
      define_tiles("query_tile", false, [&](const Tile& tile) { attend(tile); });
    }
    return std::move(module_).finish([&](Routine& routine, const Values& task) {
      if (is(AttentionPass::backward)) routine.call("key_tile", task);
      routine.call("query_tile", task);
    });
  }

 private:
  struct Tile {
    Routine& routine;
    const Sequence& sequence;
    Value first_head;
    Value block;  // its block row or column, except in decoding
    Value first;  // counts tokens, times the heads in a tile
    Value live;   // lanes within the sequence
    Value rows;   // lanes within the padding too
  };

  bool is(AttentionPass pass) const { return operation_.pass() == pass; }
  Type vector() const { return {elements_.accumulator(), lanes_}; }

  // Areas of scratch memory are known by their offsets in accumulators.
  i64 area(i64 count) {
    return module_.add_scratch(count * size_of(elements_.accumulator())) /
           size_of(elements_.accumulator());
  }
  Pointer at(Routine& routine, const Value& offset) const {
    return routine.scratch(0, elements_.accumulator()) + offset;
  }
  Pointer integers(Routine& routine, i64 area) const {
    return {at(routine, area).address, Scalar::i32};
  }
  void fill(Routine& routine, i64 area, i64 count, double value) const {
    routine.loop(0, count, lanes_, [&](const Value& i) {
      at(routine, area + i).store(routine.constant(vector(), value));
    });
  }

  Value scale(Routine& routine) const {
    const Value exact = cast("bitcast", routine.scalar(A::kScale), Scalar::f64);
    return elements_.accumulator() == Scalar::f64 ? exact : cast("fptrunc", exact, Scalar::f32);
  }

  Value token(const Tile& tile, const Value& lane) const {
    return (tile.first + lane) / tile_heads_;
  }
  Value head(const Tile& tile, const Value& lane) const {
    return tile.first_head + (tile.first + lane) % tile_heads_;
  }
  Pointer row(const Tile& tile, A::Buffer tensor, const Value& head, const Value& token) const {
    return tile.sequence.row(tensor, elements_.stored(), head, token);
  }

  // A tile of registers at a time: acc[row][lane] = the sum over i of run(row, i) * tile[i][lane].
  // Rows past the last, up to a multiple of 8, are computed from whatever is there, and never used.
  void multiply(Routine& routine, const Values& areas, const Value& rows, const Value& terms,
                i64 row_step, i64 term_step,
                const std::function<Value(const Pointer&, const Value&, const Value&)>& result) {
    const int height = config_.number("rows");
    const int vectors = config_.number("vectors");
    routine.loop(0, width_, vectors * lanes_, [&](const Value& lane) {
      routine.loop(0, rows, height, [&](const Value& top) {
        const Pointer run = at(routine, areas[1] + top * row_step);
        const Pointer tile = at(routine, areas[2] + lane);
        const Values zeros(height * vectors, routine.constant(vector(), 0));
        const Values acc = routine.loop(0, terms, 1, zeros, [&](const Value& i, Values so_far) {
          const Pointer factors = run + i * term_step;
          const Pointer own = tile + i * width_;
          Values loaded;
          for (int v = 0; v < vectors; ++v) loaded.push_back((own + v * lanes_).load(lanes_));
          for (int r = 0; r < height; ++r) {
            const Value factor = (factors + r * row_step).broadcast(lanes_);
            for (int v = 0; v < vectors; ++v)
              so_far[r * vectors + v] = multiply_add(factor, loaded[v], so_far[r * vectors + v]);
          }
          return so_far;
        });
        const Pointer corner = at(routine, areas[0] + top * width_ + lane);
        for (int i = 0; i < height * vectors; ++i) {
          const Pointer to = corner + (i / vectors * width_ + i % vectors * lanes_);
          to.store(result(to, lane + i % vectors * lanes_, acc[i]));
        }
      });
    });
  }

  void define_products() {
    const std::vector<std::string> parameters{"to", "run", "tile", "count"};
    module_.define("score", parameters, [&](Routine& routine, const Values& given) {
      multiply(routine, given, given[3], size_, pitch_, 1,
               [](const Pointer& /*to*/, const Value& /*lane*/, const Value& sum) { return sum; });
    });
    module_.define("accumulate", parameters, [&](Routine& routine, const Values& given) {
      multiply(routine, given, size_, given[3], 1, pitch_,
               [&](const Pointer& to, const Value& lane, const Value& sum) {
                 if (is(AttentionPass::backward)) return to.load(lanes_) + sum;
                 return multiply_add(to.load(lanes_), at(routine, decay_ + lane).load(lanes_), sum);
               });
    });
  }

  // Tasks take the tiles in turn, which evens out rows of different lengths.
  void define_tiles(const std::string& name, bool of_keys,
                    const std::function<void(const Tile&)>& work) {
    module_.define(name, {"task", "tasks"}, [&](Routine& routine, const Values& task) {
      const i64 heads = of_keys ? options_.key_heads : options_.heads / tile_heads_;
      const i64 side = is(AttentionPass::decode) ? width_ : of_keys ? block_.cols : block_.rows;
      const i64 per_block = ceil_div(side, width_);
      const Value maximum = routine.scalar(of_keys ? A::kKeys : A::kQueries) * tile_heads_;
      const Value per_head = (maximum + (side - 1)) / side * per_block;
      const Value all = routine.scalar(A::kSequences) * heads * per_head;
      routine.loop(0, (all + task[1] - 1 - task[0]) / task[1], 1, [&](const Value& iteration) {
        const Value index = iteration * task[1] + task[0];
        const Sequence sequence(routine, operation_, index / per_head / heads);
        const Side& own = of_keys ? sequence.keys() : sequence.queries();
        const Value block = index % per_head / per_block;
        const Value first = block * side + index % per_block * width_;
        const Value end = min(first + width_, (block + 1) * side);
        work({routine, sequence, index / per_head % heads * tile_heads_, block, first,
              min(end, own.length * tile_heads_) - first,
              min(end, own.extent * tile_heads_) - first});
      });
    });
  }

  // Calls visit(lane, head, token). Spare lanes repeat the last live one.
  void for_each_lane(const Tile& tile,
                     const std::function<void(const Value&, const Value&, const Value&)>& visit) {
    tile.routine.loop(0, width_, 1, [&](const Value& lane) {
      const Value source = min(lane, tile.live - 1);
      visit(lane, head(tile, source), token(tile, source));
    });
  }

  void load_tile(const Tile& tile, A::Buffer tensor, i64 to, const Value& factor) {
    Routine& routine = tile.routine;
    for_each_lane(tile, [&](const Value& lane, const Value& head, const Value& token) {
      elements_.widen(row(tile, tensor, head, token), at(routine, row_), size_);
      routine.loop(0, size_, 1, [&](const Value& i) {
        at(routine, to + i * width_ + lane).store(at(routine, row_ + i).load(0) * factor);
      });
    });
  }

  // Rows in the padding are zeros.
  void store_tile(const Tile& tile, A::Buffer tensor, i64 from,
                  const std::function<Value(const Value& lane)>& factor_of) {
    Routine& routine = tile.routine;
    routine.loop(0, tile.rows, 1, [&](const Value& lane) {
      const Value factor = factor_of(lane);
      routine.loop(0, size_, 1, [&](const Value& i) {
        const Value sum = at(routine, from + i * width_ + lane).load(0) * factor;
        at(routine, row_ + i).store(select(less(lane, tile.live), sum, 0));
      });
      const Pointer to = row(tile, tensor, head(tile, lane), token(tile, lane));
      routine.loop_by_vectors(size_, lanes_, [&](const Value& i, int lanes) {
        elements_.store(to + i, at(routine, row_ + i).load(lanes));
      });
    });
  }

  void load_run(const Tile& tile, A::Buffer tensor, i64 to, const Value& head, const Value& first,
                const Value& count) {
    const Pointer start = row(tile, tensor, head, first);
    const Value stride = tile.routine.scalar(A::stride_slot(tensor, A::kToken));
    tile.routine.loop(0, count, 1, [&](const Value& i) {
      elements_.widen(start + i * stride, at(tile.routine, to + i * pitch_), size_);
    });
  }

  static void put(const Pointer& to, const Value& integer) {
    to.store(cast("trunc", integer, Scalar::i32));
  }

  // Notes the positions of the tile's lanes, and calls visit(first, count) for each run that some
  // lane sees, with its positions noted too.
  void for_each_run(const Tile& tile, bool of_keys, const Value& head, const Value& block,
                    const Sequence::Visit& visit) {
    Routine& routine = tile.routine;
    const Sequence& sequence = tile.sequence;
    const auto own = [&](const Value& index) { return of_keys ? index : sequence.position(index); };
    const auto met = [&](const Value& index) { return of_keys ? sequence.position(index) : index; };
    for_each_lane(tile, [&](const Value& lane, const Value& /*head*/, const Value& token) {
      put(integers(routine, tile_positions_) + lane, own(token));
    });
    const Value low = own(token(tile, 0));
    const Value high = own(token(tile, tile.live - 1));
    const i64 step = is(AttentionPass::decode)
                         ? std::gcd(std::gcd(block_.cols, options_.page_size), kLongestRun)
                         : kLongestRun;
    sequence.for_each_run(of_keys, head, block, step, [&](const Value& first, const Value& count) {
      const Value begin = met(first);
      const Value last = begin + count - 1;
      routine.when(
          of_keys ? sequence.shows(begin, last, low, high) : sequence.shows(low, high, begin, last),
          [&] {
            routine.loop(0, count, 1, [&](const Value& i) {
              put(integers(routine, run_positions_) + i, begin + i);
            });
            visit(first, count);
          });
    });
  }

  // Which of a vector of the tile's lanes see a row of the run.
  Value sees(const Tile& tile, bool of_keys, const Value& lane, const Value& i) const {
    const Value own = (integers(tile.routine, tile_positions_) + lane).load(lanes_);
    const Value met = (integers(tile.routine, run_positions_) + i).broadcast(lanes_);
    return of_keys ? tile.sequence.shows(met, met, own, own)
                   : tile.sequence.shows(own, own, met, met);
  }

  // In decoding, which lanes lie in the current block row.
  Value takes_part(Routine& routine, const Value& lane) const {
    if (!is(AttentionPass::decode)) return 1;
    return equal((integers(routine, lags_) + lane).load(lanes_), 0);
  }

  // Zero if all of the run's elements are finite, and else NaN.
  Value zero_if_finite(Routine& routine, i64 run, const Value& count) const {
    const Value zero = routine.constant(vector(), 0);
    const Value acc = routine.loop(0, count, 1, {zero}, [&](const Value& i, Values all) {
      const Pointer start = at(routine, run + i * pitch_);
      const i64 whole = size_ / lanes_ * lanes_;
      Value own = routine.loop(0, whole, lanes_, {zero}, [&](const Value& j, Values so_far) {
        return Values{multiply_add((start + j).load(lanes_), zero, so_far[0])};
      })[0];
      if (whole < size_)
        own = multiply_add((start + whole).load_masked(static_cast<int>(size_ - whole), lanes_),
                           zero, own);
      return Values{all[0] + own};
    })[0];
    at(routine, row_).store(sum_segments({acc}, lanes_).front());
    return at(routine, row_).load(0);
  }

  // Adds the weighted rows of a run to the accumulators. A weight of zero does not hide what is not
  // finite, so such elements go to the lanes that see them one by one, and are zeros in the
  // product.
  void accumulate(const Tile& tile, bool of_keys, i64 acc, i64 run, i64 weights,
                  const Value& count) {
    Routine& routine = tile.routine;
    const auto unless_zero = [&](const Value& real, const std::function<void()>& then) {
      routine.when(
          equal(real, 0), [] {}, then);
    };
    const auto set_aside = [&](const Value& i, const Value& column) {
      const Pointer element = at(routine, run + i * pitch_ + column);
      unless_zero(element.load(0) * 0, [&] {
        routine.loop(0, width_, lanes_, [&](const Value& lane) {
          const Value term =
              at(routine, weights + i * width_ + lane).load(lanes_) * element.broadcast(lanes_);
          const Pointer sum = at(routine, acc + column * width_ + lane);
          sum.store(sum.load(lanes_) + select(takes_part(routine, lane),
                                              select(sees(tile, of_keys, lane, i), term, 0), 0));
        });
        element.store(routine.constant({elements_.accumulator()}, 0));
      });
    };
    routine.when(may_hide(tile, of_keys, count), [&] {
      unless_zero(zero_if_finite(routine, run, count), [&] {
        routine.loop(0, count, 1, [&](const Value& i) {
          routine.loop(0, size_, 1, [&](const Value& column) { set_aside(i, column); });
        });
      });
    });
    routine.call("accumulate", {acc, run, weights, count});
  }

  // Whether some lane may not see some row of the run.
  Value may_hide(const Tile& tile, bool of_keys, const Value& count) const {
    const auto entry = [&](i64 area, const Value& i) {
      return cast("sext", (integers(tile.routine, area) + i).load(0), Scalar::i64);
    };
    const Value low = entry(tile_positions_, 0);
    const Value high = entry(tile_positions_, width_ - 1);
    const Value first = entry(run_positions_, 0);
    const Value last = first + count - 1;
    if (of_keys) return tile.sequence.may_hide(first, last, low, high);
    const Value by_masking = tile.sequence.may_hide(low, high, first, last);
    return is(AttentionPass::decode) ? by_masking | less(entry(lags_, 0), entry(lags_, width_ - 1))
                                     : by_masking;
  }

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
                 [&](const Value& first, const Value& count) {
                   load_run(tile, A::kK, runs_[0], key_head, first, count);
                   load_run(tile, A::kV, runs_[1], key_head, first, count);
                   tile.routine.call("score", {scores_, runs_[0], inputs_[0], count});
                   soften(tile, count);
                   accumulate(tile, false, acc_[0], runs_[1], scores_, count);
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

  void attend(const Tile& tile) {
    Routine& routine = tile.routine;
    fill(routine, acc_[0], size_ * width_, 0);
    fill(routine, totals_, width_, 0);
    // Finite, so that a hidden score less this is minus infinity, and no NaN.
    fill(routine, largest_, width_,
         elements_.accumulator() == Scalar::f64 ? std::numeric_limits<double>::lowest()
                                                : std::numeric_limits<float>::lowest());
    routine.when(less(0, tile.live), [&] {
      load_tile(tile, A::kQ, inputs_[0], scale(routine));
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

  // Notes a query's log-sum-exp, and its dO times O less the gradient of that log-sum-exp.
  void load_statistics(const Tile& tile, const Value& slot, const Value& head, const Value& query) {
    Routine& routine = tile.routine;
    const Pointer o = row(tile, A::kO, head, query);
    const Pointer gradient = row(tile, A::kDo, head, query);
    const auto add = [&](const Value& i, int count, const Value& sum) {
      return multiply_add(elements_.load(o + i, count, lanes_),
                          elements_.load(gradient + i, count, lanes_), sum);
    };
    const i64 whole = size_ / lanes_ * lanes_;
    Value sum = routine.loop(
        0, whole, lanes_, {routine.constant(vector(), 0)},
        [&](const Value& i, Values so_far) { return Values{add(i, lanes_, so_far[0])}; })[0];
    if (whole < size_) sum = add(whole, static_cast<int>(size_ - whole), sum);
    const auto statistic = [&](A::Buffer buffer) {
      return tile.sequence.statistic(buffer, elements_.accumulator(), head, query).load(1);
    };
    const Pointer delta = at(routine, deltas_ + slot);
    delta.store(resize(sum_segments({sum}, lanes_).front(), 1));
    routine.when(tile.sequence.has(A::kDlse),
                 [&] { delta.store(delta.load(1) - statistic(A::kDlse)); });
    at(routine, lses_ + slot).store(statistic(A::kLse));
  }

  // From the runs and the tile's inputs, makes the weights P and the scores' gradients dS.
  void differentiate(const Tile& tile, bool of_keys, const Value& count) {
    Routine& routine = tile.routine;
    routine.call("score", {scores_, runs_[0], inputs_[0], count});
    routine.call("score", {slopes_, runs_[1], inputs_[1], count});
    routine.loop(0, count, 1, [&](const Value& i) {
      routine.loop(0, width_, lanes_, [&](const Value& lane) {
        const auto of_query = [&](i64 area) {
          return of_keys ? at(routine, area + i).broadcast(lanes_)
                         : at(routine, area + lane).load(lanes_);
        };
        const Pointer score = at(routine, scores_ + i * width_ + lane);
        const Pointer slope = at(routine, slopes_ + i * width_ + lane);
        const Value shown = sees(tile, of_keys, lane, i);
        const Value weight = exp_of_negative(min(0, score.load(lanes_) - of_query(lses_)));
        score.store(select(shown, weight, 0));
        slope.store(select(shown, weight * (slope.load(lanes_) - of_query(deltas_)), 0));
      });
    });
  }

  void query_gradient(const Tile& tile) {
    Routine& routine = tile.routine;
    fill(routine, acc_[0], size_ * width_, 0);
    routine.when(less(0, tile.live), [&] {
      load_tile(tile, A::kQ, inputs_[0], scale(routine));
      load_tile(tile, A::kDo, inputs_[1], 1);
      for_each_lane(tile, [&](const Value& lane, const Value& head, const Value& query) {
        load_statistics(tile, lane, head, query);
      });
      const Value key_head = tile.first_head / group_;
      for_each_run(tile, false, tile.first_head, tile.block,
                   [&](const Value& first, const Value& count) {
                     load_run(tile, A::kK, runs_[0], key_head, first, count);
                     load_run(tile, A::kV, runs_[1], key_head, first, count);
                     differentiate(tile, false, count);
                     accumulate(tile, false, acc_[0], runs_[0], slopes_, count);
                   });
    });
    store_tile(tile, A::kDq, acc_[0], [&](const Value& /*lane*/) { return scale(routine); });
  }

  void key_gradients(const Tile& tile) {
    Routine& routine = tile.routine;
    for (const i64 acc : acc_) fill(routine, acc, size_ * width_, 0);
    routine.when(less(0, tile.live), [&] {
      load_tile(tile, A::kK, inputs_[0], scale(routine));
      load_tile(tile, A::kV, inputs_[1], 1);
      routine.loop(0, group_, 1, [&](const Value& member) {
        const Value head = tile.first_head * group_ + member;
        for_each_run(tile, true, head, tile.block, [&](const Value& first, const Value& count) {
          load_run(tile, A::kQ, runs_[0], head, first, count);
          load_run(tile, A::kDo, runs_[1], head, first, count);
          routine.loop(0, count, 1,
                       [&](const Value& i) { load_statistics(tile, i, head, first + i); });
          differentiate(tile, true, count);
          accumulate(tile, true, acc_[0], runs_[0], slopes_, count);
          accumulate(tile, true, acc_[1], runs_[1], scores_, count);
        });
      });
    });
    store_tile(tile, A::kDk, acc_[0], [&](const Value& /*lane*/) { return scale(routine); });
    store_tile(tile, A::kDv, acc_[1], [](const Value& /*lane*/) { return 1; });
  }

  const Attention& operation_;
  const AttentionParameters& options_;
  const Config& config_;
  const Elements elements_;
  Module module_;
  const int lanes_;
  const i64 width_;  // lanes of a tile
  const i64 size_;   // of a head
  const i64 pitch_;  // of a run's rows, which so fall in different sets of the cache
  const Shape block_;
  const i64 group_;  // heads for each key head
  const i64 tile_heads_;

  // {head size, width}
  const std::array<i64, 2> inputs_{area(pitch_ * width_), area(pitch_* width_)};
  const std::array<i64, 2> acc_{area(pitch_ * width_), area(pitch_* width_)};
  // {run, pitch}
  const std::array<i64, 2> runs_{area(kLongestRun * pitch_), area(kLongestRun* pitch_)};
  // {run, width}
  const i64 scores_ = area(kLongestRun * width_);
  const i64 slopes_ = area(kLongestRun * width_);
  // One for each lane, or for each row of a run.
  const i64 largest_ = area(width_);
  const i64 totals_ = area(width_);
  const i64 decay_ = area(width_);
  const i64 lags_ = area(width_);  // of a query's block row behind the current one
  const i64 lses_ = area(std::max(width_, kLongestRun));
  const i64 deltas_ = area(std::max(width_, kLongestRun));
  const i64 tile_positions_ = area(width_);  // a query's position, or a key's number
  const i64 run_positions_ = area(kLongestRun);
  const i64 row_ = area(pitch_);
};

}  // namespace

i64 heads_in_tile(const Attention& operation) {
  const AttentionParameters& options = operation.options();
  if (operation.pass() != AttentionPass::decode) return 1;
  return std::min(operation.heads_per_mask(), options.heads / options.key_heads);
}

Plan attention_plan(const Attention& operation, const Target& target, const Config& config,
                    Binding binding) {
  return AttentionKernel(operation, target, config, binding).plan();
}

}  // namespace maskforge::cpu
