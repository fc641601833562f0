#include "generator/cpu/attention/attention_tiles.h"

#include <cmath>
#include <numeric>

#include "generator/cpu/attention/attention_kernel.h"
#include "generator/cpu/attention/attention_mod.h"
#include "generator/cpu/ir/shuffles.h"

namespace maskforge::cpu {

AttentionTiles::AttentionTiles(const Attention& operation, const Target& target,
                               const Config& config, Binding binding)
    : operation_(operation),
      options_(operation.options()),
      config_(config),
      architecture_(cpu_architecture(target.arch)),
      elements_(options_.dtype, architecture_),
      module_(config, binding),
      lanes_(elements_.lanes()),
      width_(config.number("tile")),
      pitch_(round_up(std::max(size_like(A::kK), size_like(A::kV)), A::kGranule) + A::kGranule),
      block_(operation.mask_of(0).block()),
      group_(options_.heads / options_.key_heads),
      tile_heads_(heads_in_tile(operation)) {}

Value AttentionTiles::scale(Routine& routine) const {
  const Value exact = cast("bitcast", routine.scalar(A::kScale), Scalar::f64);
  return elements_.accumulator() == Scalar::f64 ? exact : cast("fptrunc", exact, Scalar::f32);
}

i64 AttentionTiles::area(i64 count) {
  return module_.add_scratch(count * size_of(elements_.accumulator())) /
         size_of(elements_.accumulator());
}

Value AttentionTiles::sink_of(Routine& routine, const Sequence& sequence, const Value& head) const {
  return ModWriter(routine, operation_, architecture_,
                   {mod_variable(routine, sequence.index()), mod_variable(routine, head)})
      .result(operation_.mod().sink().value(), 1);
}

Pointer AttentionTiles::at(Routine& routine, const Value& offset) const {
  return routine.scratch(0, elements_.accumulator()) + offset;
}

Pointer AttentionTiles::integers(Routine& routine, i64 area) const {
  return {at(routine, area).address, Scalar::i32};
}

void AttentionTiles::fill(Routine& routine, i64 area, i64 count, double value) const {
  routine.loop(0, count, lanes_, [&](const Value& i) {
    at(routine, area + i).store(routine.constant(vector(), value));
  });
}

void AttentionTiles::put(const Pointer& to, const Value& integer) {
  to.store(cast("trunc", integer, Scalar::i32));
}

// Tasks take the tiles in turn, which evens out rows of different lengths.
void AttentionTiles::define_tiles(const std::string& name, bool of_keys,
                                  const std::function<void(const Tile&)>& work) {
  module_.define(name, {"task", "tasks"}, [&](Routine& routine, const Values& task) {
    const i64 heads = of_keys ? options_.key_heads : options_.heads / tile_heads_;
    const i64 side = is(AttentionPass::decode) ? width_ : of_keys ? block_.cols : block_.rows;
    const i64 per_block = ceil_div(side, width_);
    const Value maximum = routine.scalar(of_keys ? A::kKeys : A::kQueries) * tile_heads_;
    const Value per_head = (maximum + (side - 1)) / side * per_block;
    const Value all = routine.scalar(A::kSequences) * heads * per_head;
    routine.loop_in_turns(task, all, [&](const Value& index) {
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

void AttentionTiles::for_each_lane(
    const Tile& tile, const std::function<void(const Value&, const Value&, const Value&)>& visit) {
  tile.routine.loop(0, width_, 1, [&](const Value& lane) {
    const Value source = min(lane, tile.live - 1);
    visit(lane, head(tile, source), token(tile, source));
  });
}

void AttentionTiles::for_each_run(const Tile& tile, bool of_keys, const Value& head,
                                  const Value& block, const Sequence::Visit& visit) {
  Routine& routine = tile.routine;
  const Sequence& sequence = tile.sequence;
  const auto own = [&](const Value& index) { return of_keys ? index : sequence.position(index); };
  const auto met = [&](const Value& index) { return of_keys ? sequence.position(index) : index; };
  for_each_lane(tile, [&](const Value& lane, const Value& own_head, const Value& token) {
    put(integers(routine, tile_positions_) + lane, own(token));
    if (!options_.mod.empty())
      (integers(routine, lane_heads_) + lane).store(mod_variable(routine, own_head));
  });
  const Value low = own(token(tile, 0));
  const Value high = own(token(tile, tile.live - 1));
  const i64 step = is(AttentionPass::decode)
                       ? std::gcd(std::gcd(block_.cols, options_.page_size), kLongestRun)
                       : kLongestRun;
  sequence.for_each_run(of_keys, head, block, step,
                        [&](const Value& first, const Value& count, const Value& is_partial) {
                          const Value begin = met(first);
                          const Value last = begin + count - 1;
                          routine.when(of_keys ? sequence.shows(begin, last, low, high)
                                               : sequence.shows(low, high, begin, last),
                                       [&] {
                                         routine.loop(0, count, 1, [&](const Value& i) {
                                           put(integers(routine, run_positions_) + i, begin + i);
                                         });
                                         visit(first, count, is_partial);
                                       });
                        });
}

Value AttentionTiles::token(const Tile& tile, const Value& lane) const {
  return (tile.first + lane) / tile_heads_;
}

Value AttentionTiles::head(const Tile& tile, const Value& lane) const {
  return tile.first_head + (tile.first + lane) % tile_heads_;
}

Pointer AttentionTiles::row(const Tile& tile, A::Buffer tensor, const Value& head,
                            const Value& token) const {
  return tile.sequence.row(tensor, elements_.stored(), head, token);
}

void AttentionTiles::load_tile(const Tile& tile, A::Buffer tensor, i64 to, const Value& factor) {
  Routine& routine = tile.routine;
  for_each_lane(tile, [&](const Value& lane, const Value& head, const Value& token) {
    elements_.widen(row(tile, tensor, head, token), at(routine, row_), size_like(tensor));
    routine.loop(0, size_like(tensor), 1, [&](const Value& i) {
      at(routine, to + i * width_ + lane).store(at(routine, row_ + i).load(0) * factor);
    });
  });
}

void AttentionTiles::load_run(const Tile& tile, A::Buffer tensor, i64 to, const Value& head,
                              const Value& first, const Value& count) {
  const Pointer start = row(tile, tensor, head, first);
  const Value stride = tile.routine.scalar(A::stride_slot(tensor, A::kToken));
  tile.routine.loop(0, count, 1, [&](const Value& i) {
    elements_.widen(start + i * stride, at(tile.routine, to + i * pitch_), size_like(tensor));
  });
}

void AttentionTiles::store_tile(const Tile& tile, A::Buffer tensor, i64 from,
                                const std::function<Value(const Value& lane)>& factor_of) {
  Routine& routine = tile.routine;
  routine.loop(0, tile.rows, 1, [&](const Value& lane) {
    const Value factor = factor_of(lane);
    routine.loop(0, size_like(tensor), 1, [&](const Value& i) {
      const Value sum = at(routine, from + i * width_ + lane).load(0) * factor;
      at(routine, row_ + i).store(select(less(lane, tile.live), sum, 0));
    });
    const Pointer to = row(tile, tensor, head(tile, lane), token(tile, lane));
    routine.loop_by_vectors(size_like(tensor), lanes_, [&](const Value& i, int lanes) {
      elements_.store(to + i, at(routine, row_ + i).load(lanes));
    });
  });
}

Value AttentionTiles::sees(const Tile& tile, bool of_keys, const Value& lane,
                           const Value& i) const {
  const Value own = (integers(tile.routine, tile_positions_) + lane).load(lanes_);
  const Value met = (integers(tile.routine, run_positions_) + i).broadcast(lanes_);
  return of_keys ? tile.sequence.shows(met, met, own, own)
                 : tile.sequence.shows(own, own, met, met);
}

Value AttentionTiles::takes_part(Routine& routine, const Value& lane) const {
  if (!is(AttentionPass::decode)) return 1;
  return equal((integers(routine, lags_) + lane).load(lanes_), 0);
}

void AttentionTiles::modify(const Tile& tile, const std::optional<Value>& run_head,
                            const Value& count, const Value& is_partial) {
  Routine& routine = tile.routine;
  const Mod& mod = operation_.mod();
  // Replaces each vector of scores by change(writer, scores, offset).
  const auto change_each = [&](const auto& change) {
    const Value sequence = mod_variable(routine, tile.sequence.index());
    const Value shift = mod_variable(routine, tile.sequence.position(0));
    routine.loop(0, width_, lanes_, [&](const Value& lane) {
      const Value own = (integers(routine, tile_positions_) + lane).load(lanes_);
      const Value heads =
          run_head ? mod_variable(routine, *run_head)
                   : (integers(routine, lane_heads_) + lane).load(tile_heads_ > 1 ? lanes_ : 1);
      routine.loop(0, count, 1, [&](const Value& i) {
        const Value met = (integers(routine, run_positions_) + i).load(1);
        const Value& position = run_head ? met : own;
        const Value row = position - repeat(shift, 1, position.lanes());
        const Value offset = i * width_ + lane;
        const Pointer place = at(routine, scores_ + offset);
        const Value scores = place.load(lanes_);
        ModWriter writer(routine, operation_, architecture_,
                         {sequence, heads, position, run_head ? own : met, row, scores});
        place.store(change(writer, scores, offset));
      });
    });
  };
  if (mod.score()) {
    change_each([&](ModWriter& writer, const Value& /*scores*/, const Value& offset) {
      if (mod.slope() && is(AttentionPass::backward))
        at(routine, factors_ + offset).store(writer.result(*mod.slope(), lanes_));
      const Value scores = writer.result(*mod.score(), lanes_);
      return select(less(scores, Mod::kLowestScore), -HUGE_VAL, scores);
    });
  }
  if (!mod.mask()) return;
  routine.when(is_partial, [&] {
    change_each([&](ModWriter& writer, const Value& scores, const Value& /*offset*/) {
      return select(writer.result(*mod.mask(), lanes_), scores, -HUGE_VAL);
    });
  });
}

// A tile of registers at a time: acc[row][lane] = the sum over i of run(row, i) * tile[i][lane].
// Rows past the last, up to a multiple of 8, are computed from whatever is there, and never used.
void AttentionTiles::multiply(
    Routine& routine, const Values& areas, const Value& rows, const Value& terms, i64 row_step,
    i64 term_step, const std::function<Value(const Pointer&, const Value&, const Value&)>& result) {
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

std::string AttentionTiles::product(std::string_view name, A::Buffer like) const {
  return fmt::format("{}{}", name, size_like(like) == size_like(A::kK) ? "" : "_values");
}

void AttentionTiles::define_products() {
  const std::vector<std::string> parameters{"to", "run", "tile", "count"};
  for (const A::Buffer like : {A::kK, A::kV}) {
    if (like == A::kV && options_.value_size == 0) break;
    module_.define(product("score", like), parameters, [&](Routine& routine, const Values& given) {
      multiply(routine, given, given[3], size_like(like), pitch_, 1,
               [](const Pointer& /*to*/, const Value& /*lane*/, const Value& sum) { return sum; });
    });
    module_.define(product("accumulate", like), parameters,
                   [&](Routine& routine, const Values& given) {
                     multiply(routine, given, size_like(like), given[3], 1, pitch_,
                              [&](const Pointer& to, const Value& lane, const Value& sum) {
                                if (is(AttentionPass::backward)) return to.load(lanes_) + sum;
                                return multiply_add(to.load(lanes_),
                                                    at(routine, decay_ + lane).load(lanes_), sum);
                              });
                   });
  }
}

// Zero if all of the run's elements are finite, and else NaN.
Value AttentionTiles::zero_if_finite(Routine& routine, i64 run, i64 size,
                                     const Value& count) const {
  const Value zero = routine.constant(vector(), 0);
  const Value acc = routine.loop(0, count, 1, {zero}, [&](const Value& i, Values all) {
    const Pointer start = at(routine, run + i * pitch_);
    const i64 whole = size / lanes_ * lanes_;
    Value own = routine.loop(0, whole, lanes_, {zero}, [&](const Value& j, Values so_far) {
      return Values{multiply_add((start + j).load(lanes_), zero, so_far[0])};
    })[0];
    if (whole < size)
      own = multiply_add((start + whole).load_masked(static_cast<int>(size - whole), lanes_), zero,
                         own);
    return Values{all[0] + own};
  })[0];
  at(routine, row_).store(sum_segments({acc}, lanes_).front());
  return at(routine, row_).load(0);
}

// Whether some lane may not see some row of the run.
Value AttentionTiles::may_hide(const Tile& tile, bool of_keys, const Value& count) const {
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

// A weight of zero does not hide what is not finite, so such elements go to the lanes that see them
// one by one, and are zeros in the product.
void AttentionTiles::accumulate(const Tile& tile, bool of_keys, A::Buffer like, i64 acc, i64 run,
                                i64 weights, const Value& count) {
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
    unless_zero(zero_if_finite(routine, run, size_like(like), count), [&] {
      routine.loop(0, count, 1, [&](const Value& i) {
        routine.loop(0, size_like(like), 1, [&](const Value& column) { set_aside(i, column); });
      });
    });
  });
  routine.call(product("accumulate", like), {acc, run, weights, count});
}

}  // namespace maskforge::cpu
