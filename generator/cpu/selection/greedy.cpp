// The CPU's family for a selection. A task takes one head of a sequence at a time, and holds the
// means of its keys. A row then takes its best remaining block until it has enough, which costs far
// less than attending to that block will.

#include <cmath>

#include "generator/cpu/attention/attention_operands.h"
#include "generator/cpu/ir/elements.h"
#include "generator/cpu/ir/math.h"
#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/threads.h"
#include "problem/ops/selection/selection.h"

namespace maskforge::cpu {
namespace {

using A = Attention;
using S = Selection;

// In place of a block's score.
constexpr double kHidden = -HUGE_VAL;
constexpr double kKept = HUGE_VAL;

class SelectionKernel {
 public:
  SelectionKernel(const Selection& operation, const Target& target, const Config& config)
      : operation_(operation),
        module_(config, Binding::live),
        elements_(operation.options().dtype, cpu_architecture(target.arch)) {}

  Plan plan() && {
    return std::move(module_).finish([&](Routine& routine, const Values& task) {
      const int heads = operation_.options().heads;
      routine.loop_in_turns(task, routine.scalar(A::kSequences) * heads, [&](const Value& number) {
        const Sequence sequence(routine, operation_.dense(), number / heads);
        const Value cols = (sequence.keys().length + (block_.cols - 1)) / block_.cols;
        const Head head{routine, sequence, number % heads, cols};
        routine.loop(0, cols, 1, [&](const Value& col) {
          pool(head, A::kK, col, at(head, key_means_) + col * pitch_);
        });
        const Value rows = routine.scalar(S::kListRows);
        routine.loop(0, rows, 1, [&](const Value& row) {
          score(head, row);
          keep_best(head);
          write_list(head, number * rows + row);
        });
      });
    });
  }

 private:
  struct Head {
    Routine& routine;
    const Sequence& sequence;
    Value number;
    Value cols;
  };

  i64 add_floats(i64 count) { return module_.add_scratch(count * size_of(real_)); }
  Pointer at(const Head& head, i64 area) const { return head.routine.scratch(area, real_); }
  Value constant(const Head& head, double value, int lanes = 0) const {
    return head.routine.constant({real_, lanes}, value);
  }
  Value real_scalar(const Head& head, int slot) const {
    const Value given = cast("bitcast", head.routine.scalar(slot), Scalar::f64);
    return real_ == Scalar::f64 ? given : cast("fptrunc", given, real_);
  }
  // Between a number and a vector that has it in every lane.
  Value converted(const Head& head, const Value& value, int lanes) const {
    at(head, spare_).store(value);
    return lanes == 0 ? at(head, spare_).load(0) : at(head, spare_).broadcast(lanes);
  }

  // Returns the block's number of tokens.
  Value pool(const Head& head, A::Buffer tensor, const Value& block, const Pointer& mean) const {
    Routine& routine = head.routine;
    const bool of_keys = tensor == A::kK;
    const i64 side = of_keys ? block_.cols : block_.rows;
    const Value length = (of_keys ? head.sequence.keys() : head.sequence.queries()).length;
    Value count = min(length - block * side, side);
    routine.loop(0, pitch_, lanes_,
                 [&](const Value& i) { (mean + i).store(constant(head, 0, lanes_)); });
    routine.loop(0, count, 1, [&](const Value& token) {
      const Pointer row =
          head.sequence.row(tensor, elements_.stored(),
                            head.number / (of_keys ? operation_.group() : 1), block * side + token);
      routine.loop_by_vectors(
          operation_.options().head_size, lanes_, [&](const Value& i, int lanes) {
            (mean + i).store((mean + i).load(lanes) + elements_.load(row + i, lanes));
          });
    });
    const Value divisor = converted(head, cast("sitofp", max(count, 1), real_), lanes_);
    routine.loop(0, pitch_, lanes_,
                 [&](const Value& i) { (mean + i).store((mean + i).load(lanes_) / divisor); });
    return count;
  }

  Value score_of(const Head& head, const Value& col) const {
    const Value sums = head.routine.loop(
        0, pitch_, lanes_, {constant(head, 0, lanes_)}, [&](const Value& i, Values so_far) {
          return Values{multiply_add((at(head, query_mean_) + i).load(lanes_),
                                     (at(head, key_means_) + col * pitch_ + i).load(lanes_),
                                     so_far[0])};
        })[0];
    const Value score =
        converted(head, sum_segments({sums}, lanes_).front(), 0) * real_scalar(head, A::kScale);
    return max(min(score, S::kLargestScore), -S::kLargestScore);
  }

  // Leaves the row's scores and weights, with the forced blocks kept. After the last column there
  // is a hidden one.
  void score(const Head& head, const Value& row) const {
    Routine& routine = head.routine;
    const Value count = pool(head, A::kQ, row, at(head, query_mean_));
    const Value first = head.sequence.position(row * block_.rows);
    const Value last = first + count - 1;
    const auto left_of = [&](const Value& col) { return col * block_.cols; };
    const auto right_of = [&](const Value& col) {
      return min(left_of(col + 1), head.sequence.keys().length) - 1;
    };
    const Pointer scores = at(head, scores_);
    const Value best = routine.loop(
        0, head.cols, 1, {constant(head, -S::kLargestScore)}, [&](const Value& col, Values top) {
          const Value shows = head.sequence.shows(first, last, left_of(col), right_of(col));
          const Value own =
              select(less(0, count), select(shows, score_of(head, col), kHidden), kHidden);
          (scores + col).store(own);
          return Values{max(own, top[0])};
        })[0];
    (scores + head.cols).store(constant(head, kHidden, lanes_));
    const Value top = converted(head, best, lanes_);
    routine.loop(0, head.cols + 1, lanes_, [&](const Value& col) {
      (at(head, weights_) + col).store(exp_of_negative((scores + col).load(lanes_) - top));
    });

    const Value local = routine.scalar(S::kLocal);
    routine.loop(0, head.cols, 1, [&](const Value& col) {
      const Value is_local = less(0, local) & less(first, left_of(col + local)) &
                             less(left_of(col - local + 1), last + 1);
      const Value has_text = less(routine.scalar(S::kTextStart), max(last, right_of(col)) + 1);
      const Value is_forced = is_local | has_text | less(col, routine.scalar(S::kFirst));
      const Value own = (scores + col).load(0);
      (scores + col).store(select(is_forced & less(kHidden, own), kKept, own));
    });
  }

  void keep_best(const Head& head) const {
    Routine& routine = head.routine;
    const Pointer scores = at(head, scores_);
    const auto weight = [&](const Value& col) { return (at(head, weights_) + col).load(0); };
    const Values start{routine.constant({}, 0), constant(head, 0), constant(head, 0)};
    // The forced blocks, their weight, and that of all.
    const Values sums = routine.loop(0, head.cols, 1, start, [&](const Value& col, Values so_far) {
      const Value is_kept = equal((scores + col).load(0), kKept);
      return Values{so_far[0] + cast("zext", is_kept, Scalar::i64),
                    so_far[1] + select(is_kept, weight(col), 0), so_far[2] + weight(col)};
    });
    const Value needed = select(equal(routine.scalar(S::kShare), 0), HUGE_VAL,
                                real_scalar(head, S::kShare) * sums[2]);
    routine.loop(sums[0], routine.scalar(S::kCount), 1, {sums[1]}, [&](const Value&, Values kept) {
      const Value end = select(less(kept[0], needed), head.cols, 0);
      const Value best = routine.loop(
          0, end, 1, {head.cols, constant(head, kHidden)}, [&](const Value& col, Values so_far) {
            const Value own = (scores + col).load(0);
            const Value wins = less(so_far[1], own) & less(own, kKept);
            return Values{select(wins, col, so_far[0]), select(wins, own, so_far[1])};
          })[0];
      (scores + best).store(constant(head, kKept));
      return Values{kept[0] + weight(best)};
    });
  }

  void write_list(const Head& head, const Value& number) const {
    Routine& routine = head.routine;
    const Value pitch = routine.scalar(A::kListPitch);
    const Pointer list = routine.buffer(A::kIndices, Scalar::i32) + number * pitch;
    const Value listed = routine.loop(
        0, head.cols, 1, {routine.constant({}, 0)}, [&](const Value& col, Values so_far) {
          const Value is_kept = equal((at(head, scores_) + col).load(0), kKept);
          routine.when(is_kept, [&] { (list + so_far[0]).store(cast("trunc", col, Scalar::i32)); });
          return Values{so_far[0] + cast("zext", is_kept, Scalar::i64)};
        })[0];
    routine.loop(listed, pitch, 1,
                 [&](const Value& i) { (list + i).store(routine.constant({Scalar::i32}, -1)); });
    (routine.buffer(A::kCounts, Scalar::i32) + number).store(cast("trunc", listed, Scalar::i32));
  }

  const Selection& operation_;
  Module module_;
  Elements elements_;
  Scalar real_ = elements_.accumulator();
  int lanes_ = elements_.lanes();
  Shape block_ = operation_.mask().block();
  i64 cols_ = operation_.mask().grid().cols;
  i64 pitch_ = round_up(operation_.options().head_size, lanes_);
  i64 spare_ = add_floats(lanes_);
  i64 query_mean_ = add_floats(pitch_);
  i64 key_means_ = add_floats(cols_ * pitch_);
  i64 scores_ = add_floats(cols_ + lanes_);
  i64 weights_ = add_floats(cols_ + lanes_);
};

class GreedyFamily final : public Family {
  std::string name() const override { return "greedy"; }

  Candidates candidates(const Problem& problem, const Target& target) const override {
    constexpr double kBytesPerClock = 4;
    const auto* const operation = dynamic_cast<const Selection*>(problem.operation.get());
    if (operation == nullptr) return {};
    SearchSpace space({.family = name()});
    vary_threads(space, operation->options().threads, target);
    const double clocks =
        operation->bytes(problem.batch) / kBytesPerClock +
        operation->flop(problem.batch) /
            Elements(operation->options().dtype, cpu_architecture(target.arch)).lanes();
    Candidates found;
    for (const Config& config : space.configs())
      found.push_back({config, launch_us(config, clocks, 0), true});
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding /*binding*/) const override {
    return SelectionKernel(dynamic_cast<const Selection&>(*problem.operation), target, config)
        .plan();
  }
};

}  // namespace

const Family& greedy_family() { return instance_of<GreedyFamily>(); }

}  // namespace maskforge::cpu
