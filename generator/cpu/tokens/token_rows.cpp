// The family for attention with blocks for each token. A task takes one token of a key head at a
// time. It widens each step of keys once for all heads of the group, and has a key in each lane of
// a vector of scores. For dK and dV it takes a step of keys, and searches all lists for its block.

#include <cmath>
#include <limits>
#include <numeric>

#include "generator/cpu/attention/attention_operands.h"
#include "generator/cpu/ir/elements.h"
#include "generator/cpu/ir/math.h"
#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/threads.h"
#include "problem/ops/tokens/token_attention.h"

namespace maskforge::cpu {
namespace {

using A = Attention;
using T = TokenAttention;

// Every lane gets the result.
Value across_lanes(Value vector, Value (*join)(const Value&, const Value&)) {
  for (int bit = 1; bit < vector.lanes(); bit *= 2)
    vector = join(vector, shuffle(vector, vector, vector.lanes(), [&](int i) { return i ^ bit; }));
  return vector;
}

Value sum_of_lanes(const Value& vector) {
  return across_lanes(vector, [](const Value& a, const Value& b) { return a + b; });
}

class TokenKernel {
 public:
  TokenKernel(const TokenAttention& operation, const Target& target, const Config& config)
      : operation_(operation),
        options_(operation.options()),
        module_(config, Binding::live),
        elements_(options_.dtype, cpu_architecture(target.arch)),
        step_(config.number("step")) {}

  Plan plan() && {
    const bool is_backward = operation_.pass() == AttentionPass::backward;
    define_items("queries", A::kQueries, 1,
                 [&](const Item& item) { is_backward ? query_gradient(item) : attend(item); });
    if (is_backward)
      define_items("keys", A::kKeys, step_, [&](const Item& item) { key_gradients(item); });
    return std::move(module_).finish([&](Routine& routine, const Values& task) {
      if (is_backward) routine.call("keys", task);
      routine.call("queries", task);
    });
  }

 private:
  // A query, or a step of keys.
  struct Item {
    Routine& routine;
    const Sequence& sequence;
    Value key_head;
    Value token;
  };

  // Rows of accumulators in the scratch memory, with zeros up to whole vectors.
  struct Area {
    i64 offset;
    i64 size;
    i64 pitch;
  };

  Area area(i64 rows, i64 size) {
    const i64 pitch = round_up(size, lanes_);
    return {module_.add_scratch(rows * pitch * size_of(elements_.accumulator())), size, pitch};
  }
  Area area_like(i64 rows, A::Buffer tensor) {
    return area(rows, operation_.dense().row_size(tensor));
  }
  Pointer at(const Item& item, const Area& area, const Value& row) const {
    return item.routine.scratch(area.offset, elements_.accumulator()) + row * area.pitch;
  }
  Type vector() const { return {elements_.accumulator(), lanes_}; }
  Value all(const Item& item, double value) const { return item.routine.constant(vector(), value); }
  Value head(const Item& item, const Value& member) const {
    return item.key_head * group_ + member;
  }
  Pointer statistic(const Item& item, A::Buffer buffer, const Value& member,
                    const Value& token) const {
    return item.sequence.statistic(buffer, elements_.accumulator(), head(item, member), token);
  }

  // In each lane.
  Value scale(const Item& item) const {
    const Pointer place = at(item, factors_, 0);
    const Value given = cast("bitcast", item.routine.scalar(A::kScale), Scalar::f64);
    place.store(elements_.accumulator() == Scalar::f64 ? given
                                                       : cast("fptrunc", given, Scalar::f32));
    return place.broadcast(lanes_);
  }

  // The tasks take the items in turn, since causal masking makes the later ones longer.
  void define_items(const std::string& name, A::Scalar tokens, i64 each,
                    const std::function<void(const Item&)>& work) {
    module_.define(name, {"task", "tasks"}, [&](Routine& routine, const Values& task) {
      const Value per_head = (routine.scalar(tokens) + (each - 1)) / each;
      const Value items = routine.scalar(A::kSequences) * options_.key_heads * per_head;
      routine.loop_in_turns(task, items, [&](const Value& number) {
        const Sequence sequence(routine, operation_.dense(),
                                number / per_head / options_.key_heads);
        const Item item{routine, sequence, number / per_head % options_.key_heads,
                        number % per_head * each};
        const Side& side = tokens == A::kKeys ? sequence.keys() : sequence.queries();
        routine.when(less(item.token, side.extent), [&] { work(item); });
      });
    });
  }

  // The query sees no key from this one on.
  Value reach(const Item& item, const Value& token) const {
    const Value& keys = item.sequence.keys().length;
    return select(less(token, item.sequence.queries().length),
                  options_.causal ? min(item.sequence.position(token) + 1, keys) : keys, 0);
  }

  Pointer list_of(const Item& item, const Value& token) const {
    const auto times = [&](A::Dimension dimension, const Value& index) {
      return index * item.routine.scalar(T::kListStrides + static_cast<int>(dimension));
    };
    return item.routine.buffer(T::kLists, Scalar::i32) +
           (times(A::kSequence, item.sequence.index()) + times(A::kHead, item.key_head) +
            times(A::kToken, item.sequence.queries().start + token));
  }

  // Among the first `count` entries.
  static Value occurrences(Routine& routine, const Pointer& list, const Value& count,
                           const Value& block) {
    return routine.loop(0, count, 1, {routine.constant({}, 0)}, [&](const Value& i, Values found) {
      return Values{found[0] + cast("zext", equal(list[i], block), Scalar::i64)};
    })[0];
  }

  void clear(const Item& item, const Area& area, const Value& first, const Value& end) const {
    item.routine.loop(first * area.pitch, end * area.pitch, lanes_,
                      [&](const Value& i) { (at(item, area, 0) + i).store(all(item, 0)); });
  }

  void load_row(const Item& item, const Area& to, const Value& row, A::Buffer tensor,
                const Value& head, const Value& token) const {
    const Pointer place = at(item, to, row);
    if (to.pitch > to.size) (place + (to.pitch - lanes_)).store(all(item, 0));
    elements_.widen(item.sequence.row(tensor, elements_.stored(), head, token), place, to.size);
  }

  void store_row(const Item& item, A::Buffer tensor, const Value& head, const Value& token,
                 const Area& from, const Value& row, const Value& factor) const {
    const Pointer to = item.sequence.row(tensor, elements_.stored(), head, token);
    item.routine.loop_by_vectors(from.size, lanes_, [&](const Value& i, int lanes) {
      elements_.store(to + i, (at(item, from, row) + i).load(lanes) * resize(factor, lanes));
    });
  }

  void load_step(const Item& item, const Value& first, const Value& count) const {
    item.routine.loop(0, count, 1, [&](const Value& i) {
      load_row(item, keys_, i, A::kK, item.key_head, first + i);
      load_row(item, values_, i, A::kV, item.key_head, first + i);
    });
    clear(item, keys_, count, step_);
    clear(item, values_, count, step_);
  }

  // Loads each step of keys that the item's query sees, and calls use(their number).
  void for_each_step(const Item& item, const std::function<void(const Value&)>& use) const {
    Routine& routine = item.routine;
    const Value end = reach(item, item.token);
    const Pointer list = list_of(item, item.token);
    routine.loop(0, select(less(0, end), routine.constant({}, options_.list_length), 0), 1,
                 [&](const Value& i) {
                   const Value block = list[i];  // unsigned, so a negative one is out of reach
                   const Value first = block * operation_.block();
                   const Value last = select(equal(occurrences(routine, list, i, block), 0),
                                             min(first + operation_.block(), end), 0);
                   routine.loop(first, last, step_, [&](const Value& start) {
                     routine.when(has_page(item, start), [&] {
                       const Value count = min(last - start, step_);
                       load_step(item, start, count);
                       use(count);
                     });
                   });
                 });
  }

  Value has_page(const Item& item, const Value& key) const {
    if (options_.page_size == 0) return 1;
    const Pointer pages = item.routine.buffer(A::kPageTable, Scalar::i32) +
                          item.sequence.index() * item.routine.scalar(A::kPageTablePitch);
    return less(-1, (pages + key / options_.page_size).load(0));
  }

  // Of one row with a vector's worth of others, from `first` on.
  Value products(const Item& item, const Pointer& row, const Area& others,
                 const Value& first) const {
    const Pointer start = at(item, others, first);
    const Values sums = item.routine.loop(
        0, others.pitch, lanes_, Values(lanes_, all(item, 0)), [&](const Value& col, Values acc) {
          const Value own = (row + col).load(lanes_);
          for (int i = 0; i < lanes_; ++i)
            acc[i] = multiply_add(own, (start + col + i * others.pitch).load(lanes_), acc[i]);
          return acc;
        });
    return sum_segments(sums, lanes_).front();
  }

  // to = to * decay + the sum of `count` rows, each times its own of the factors.
  void add_rows(const Item& item, const Pointer& to, const Value& decay, const Pointer& factors,
                const Area& rows, const Value& count) const {
    constexpr i64 kVectors = 8;
    for (i64 col = 0; col < rows.pitch; col += kVectors * lanes_) {
      const Values zeros(std::min(kVectors, (rows.pitch - col) / lanes_), all(item, 0));
      const Values sums = item.routine.loop(0, count, 1, zeros, [&](const Value& row, Values acc) {
        const Value factor = (factors + row).broadcast(lanes_);
        const Pointer from = at(item, rows, row) + col;
        for (i64 i = 0; i < std::ssize(acc); ++i)
          acc[i] = multiply_add(factor, (from + i * lanes_).load(lanes_), acc[i]);
        return acc;
      });
      for (i64 i = 0; i < std::ssize(sums); ++i) {
        const Pointer place = to + (col + i * lanes_);
        place.store(multiply_add(place.load(lanes_), decay, sums[i]));
      }
    }
  }

  void attend_to_step(const Item& item, const Value& member, const Value& count) const {
    Routine& routine = item.routine;
    const Pointer weights = at(item, factors_, 1);
    const Value before = at(item, tops_, member).load(lanes_);
    const Value tops = routine.loop(0, count, lanes_, {before}, [&](const Value& key, Values top) {
      const Value scores =
          select(first_lanes(count - key, vector()),
                 products(item, at(item, queries_, member), keys_, key) * scale(item), -HUGE_VAL);
      (weights + key).store(scores);
      return Values{max(scores, top[0])};
    })[0];
    const Value top = across_lanes(tops, max);
    const Value decay = exp_of_negative(before - top);
    const Pointer totals = at(item, totals_, member);
    at(item, tops_, member).store(top);
    totals.store(totals.load(lanes_) * decay);
    routine.loop(0, count, lanes_, [&](const Value& key) {
      const Value own = exp_of_negative((weights + key).load(lanes_) - top);
      (weights + key).store(own);
      totals.store(totals.load(lanes_) + own);
    });
    add_rows(item, at(item, outputs_, member), decay, weights, values_, count);
  }

  void attend(const Item& item) const {
    Routine& routine = item.routine;
    // Finite, so that a hidden score less this is minus infinity, and no NaN.
    const double lowest = elements_.accumulator() == Scalar::f64
                              ? std::numeric_limits<double>::lowest()
                              : std::numeric_limits<float>::lowest();
    clear(item, outputs_, 0, group_);
    clear(item, totals_, 0, group_);
    routine.loop(0, group_, 1, [&](const Value& member) {
      at(item, tops_, member).store(all(item, lowest));
      load_row(item, queries_, member, A::kQ, head(item, member), item.token);
    });
    for_each_step(item, [&](const Value& count) {
      routine.loop(0, group_, 1, [&](const Value& member) { attend_to_step(item, member, count); });
    });
    routine.loop(0, group_, 1, [&](const Value& member) {
      const Value total = sum_of_lanes(at(item, totals_, member).load(lanes_));
      const Value is_empty = equal(total, 0);
      store_row(item, A::kO, head(item, member), item.token, outputs_, member,
                select(is_empty, 0, 1 / total));
      routine.when(item.sequence.has(A::kLse), [&] {
        const Value lse = at(item, tops_, member).load(lanes_) + log_of_positive(total);
        statistic(item, A::kLse, member, item.token)
            .store(resize(select(is_empty, -HUGE_VAL, lse), 1));
      });
    });
  }

  // Q and dO, with each row's log-sum-exp in `tops_`. Its delta, which is dO . O less the gradient
  // of the log-sum-exp, is in `totals_`.
  void load_group(const Item& item, const Value& token) const {
    Routine& routine = item.routine;
    routine.loop(0, group_, 1, [&](const Value& member) {
      load_row(item, queries_, member, A::kQ, head(item, member), token);
      load_row(item, gradients_, member, A::kDo, head(item, member), token);
      load_row(item, outputs_, 0, A::kO, head(item, member), token);
      const Value sums = routine.loop(
          0, outputs_.pitch, lanes_, {all(item, 0)}, [&](const Value& col, Values acc) {
            return Values{multiply_add((at(item, gradients_, member) + col).load(lanes_),
                                       (at(item, outputs_, 0) + col).load(lanes_), acc[0])};
          })[0];
      const Pointer delta = at(item, totals_, member);
      delta.store(sum_of_lanes(sums));
      routine.when(item.sequence.has(A::kDlse), [&] {
        delta.store(delta.load(lanes_) -
                    statistic(item, A::kDlse, member, token).broadcast(lanes_));
      });
      at(item, tops_, member).store(statistic(item, A::kLse, member, token).broadcast(lanes_));
    });
  }

  // Calls keep(first key, P, dS) for each vector of a row's keys. Past `count` they are anything.
  void differentiate(
      const Item& item, const Value& member, const Value& count,
      const std::function<void(const Value&, const Value&, const Value&)>& keep) const {
    item.routine.loop(0, count, lanes_, [&](const Value& key) {
      const Value scores = products(item, at(item, queries_, member), keys_, key) * scale(item);
      const Value weights = exp_of_negative(min(0, scores - at(item, tops_, member).load(lanes_)));
      const Value of_weights = products(item, at(item, gradients_, member), values_, key);
      keep(key, weights, weights * (of_weights - at(item, totals_, member).load(lanes_)));
    });
  }

  void query_gradient(const Item& item) const {
    Routine& routine = item.routine;
    const Pointer factors = at(item, factors_, 1);
    clear(item, query_sums_, 0, group_);
    load_group(item, item.token);
    for_each_step(item, [&](const Value& count) {
      routine.loop(0, group_, 1, [&](const Value& member) {
        differentiate(item, member, count,
                      [&](const Value& key, const Value&, const Value& slopes) {
                        (factors + key).store(slopes);
                      });
        add_rows(item, at(item, query_sums_, member), all(item, 1), factors, keys_, count);
      });
    });
    routine.loop(0, group_, 1, [&](const Value& member) {
      store_row(item, A::kDq, head(item, member), item.token, query_sums_, member, scale(item));
    });
  }

  // What one token adds to the sums of the step's first `count` keys.
  void add_token(const Item& item, const Value& token, const Value& count) const {
    Routine& routine = item.routine;
    load_group(item, token);
    routine.loop(0, group_, 1, [&](const Value& member) {
      differentiate(item, member, count,
                    [&](const Value& key, const Value& weights, const Value& slopes) {
                      for (int i = 0; i < lanes_; ++i) {
                        (at(item, weights_, key + i) + member).store(slice(weights, i, 1));
                        (at(item, slopes_, key + i) + member).store(slice(slopes, i, 1));
                      }
                    });
    });
    routine.loop(0, count, 1, [&](const Value& key) {
      add_rows(item, at(item, key_sums_, key), all(item, 1), at(item, slopes_, key), queries_,
               group_);
      add_rows(item, at(item, value_sums_, key), all(item, 1), at(item, weights_, key), gradients_,
               group_);
    });
  }

  void key_gradients(const Item& item) const {
    Routine& routine = item.routine;
    const Side& keys = item.sequence.keys();
    const auto in_step = [&](const Value& end) { return max(min(end - item.token, step_), 0); };
    clear(item, key_sums_, 0, step_);
    clear(item, value_sums_, 0, step_);
    load_step(item, item.token, in_step(keys.length));
    routine.loop(0, item.sequence.queries().length, 1, [&](const Value& token) {
      const Value count = in_step(reach(item, token));
      routine.when(less(0, count), [&] {
        const Value found = occurrences(routine, list_of(item, token), options_.list_length,
                                        item.token / operation_.block());
        routine.when(less(0, found), [&] { add_token(item, token, count); });
      });
    });
    routine.loop(0, in_step(keys.extent), 1, [&](const Value& key) {
      store_row(item, A::kDk, item.key_head, item.token + key, key_sums_, key, scale(item));
      store_row(item, A::kDv, item.key_head, item.token + key, value_sums_, key, all(item, 1));
    });
  }

  const TokenAttention& operation_;
  const TokenParameters& options_;
  Module module_;
  Elements elements_;
  int step_;
  int lanes_ = elements_.lanes();
  int group_ = operation_.group();
  Area factors_ = area(2, step_);  // the first row is for scale()
  Area tops_ = area(group_, lanes_);
  Area totals_ = area(group_, lanes_);
  Area queries_ = area_like(group_, A::kQ);
  Area outputs_ = area_like(group_, A::kO);
  Area keys_ = area_like(step_, A::kK);
  Area values_ = area_like(step_, A::kV);
  Area gradients_ = area_like(group_, A::kDo);
  Area query_sums_ = area_like(group_, A::kDq);
  Area key_sums_ = area_like(step_, A::kDk);
  Area value_sums_ = area_like(step_, A::kDv);
  Area weights_ = area(step_, group_);
  Area slopes_ = area(step_, group_);
};

class TokenRowsFamily final : public Family {
  std::string name() const override { return "token_rows"; }

  Candidates candidates(const Problem& problem, const Target& target) const override {
    const auto* const operation = dynamic_cast<const TokenAttention*>(problem.operation.get());
    if (operation == nullptr) return {};
    const TokenParameters& options = operation->options();
    const int common = std::gcd(operation->block(), options.page_size);
    SearchSpace space({.family = name()});
    space.vary("step", common % 32 == 0 ? std::vector{16, 32} : std::vector{16});
    vary_threads(space, options.threads, target);
    const double products = operation->flop(problem.batch) / 2 /
                            Elements(options.dtype, cpu_architecture(target.arch)).lanes();
    Candidates found;
    for (const Config& config : space.configs()) {
      const double clocks = 0.7 + 1.0 / operation->group() + 4.0 / config.number("step");
      found.push_back({config, launch_us(config, products * clocks, 0), true});
    }
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding /*binding*/) const override {
    return TokenKernel(dynamic_cast<const TokenAttention&>(*problem.operation), target, config)
        .plan();
  }
};

}  // namespace

const Family& token_rows_family() { return instance_of<TokenRowsFamily>(); }

}  // namespace maskforge::cpu
