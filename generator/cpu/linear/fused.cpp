// A linear layer's norm and RoPE on the CPU. Each is a kernel of its own, whose tasks share the
// tokens. Only the end of a deferred norm is in the product's epilogue.

#include "generator/cpu/ir/math.h"
#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/linear/linear_parts.h"

namespace maskforge::cpu {
namespace {

// One token of one kernel.
class TokenWork {
 public:
  TokenWork(Routine& routine, const LinearProblem& problem, Value token)
      : f_(routine),
        problem_(problem),
        options_(problem.options()),
        elements_(elements_of(problem)),
        token_(std::move(token)) {}

  void norm() const {
    const i64 length = problem_.operation.norm_length();
    const bool after = options_.norm_after;
    const Pointer from =
        after ? row(Linear::kY, Linear::kYStride) : row(Linear::kUnnormed, Linear::kUnnormedStride);
    const Pointer to = after ? from : row(Linear::kX, Linear::kXStride);
    const bool centres = options_.norm == Norm::layer;
    const Value mean =
        centres ? sum_of(elements_, from, length, std::identity()) / static_cast<double>(length)
                : zero(1);
    const Value scale = inverse_deviation(from, length, mean);
    f_.loop_by_vectors(length, elements_.lanes(), [&](const Value& at, int lanes) {
      const auto load = [&](const Pointer& values) { return elements_.load(values + at, lanes); };
      const Value y = (load(from) - repeat(mean, 1, lanes)) * repeat(scale, 1, lanes) *
                      load(buffer(Linear::kNormWeight));
      elements_.store(to + at, centres ? y + load(buffer(Linear::kNormBias)) : y);
    });
  }

  void next_norm() const {
    const i64 length = problem_.shape().rows;
    const i64 groups = ceil_div(length, kGroup);
    const Pointer y = row(Linear::kY, Linear::kYStride);
    const Pointer weighted = buffer(Linear::kWeighted) + token_ * length;
    const Pointer to = statistics(Linear::kYStatistics, options_.next_norm, length);
    f_.loop_by_vectors(length, elements_.lanes(), [&](const Value& at, int lanes) {
      elements_.store(weighted + at, elements_.load(y + at, lanes) *
                                         elements_.load(buffer(Linear::kNextWeight) + at, lanes));
    });
    const auto leave = [&](const Value& group, i64 count) {
      Value mean = zero(1);
      if (options_.next_norm == Norm::layer) {
        const Value sum = sum_of(elements_, y + group * kGroup, count, std::identity());
        (to + group + groups).store(sum);
        mean = sum / static_cast<double>(count);
      }
      (to + group).store(squares_of(elements_, y + group * kGroup, count, mean));
    };
    f_.loop(0, length / kGroup, 1, [&](const Value& group) { leave(group, kGroup); });
    if (length % kGroup != 0) leave(groups - 1, length % kGroup);
  }

  TokenScale deferred_scale() const {
    const i64 length = problem_.shape().cols;
    const i64 groups = ceil_div(length, kGroup);
    const Elements floats(DType::f32, cpu_architecture(problem_.target.arch));
    const Pointer own = statistics(Linear::kXStatistics, options_.norm, length);
    Value squares = sum_of(floats, own, groups, std::identity());
    Value mean = zero(1);
    if (options_.norm == Norm::layer) {
      const Pointer sums = own + groups;
      mean = sum_of(floats, sums, groups, std::identity()) / static_cast<double>(length);
      // Of so many groups, each of `count` values, from one on.
      const auto between = [&](i64 first, i64 number, i64 count) {
        const auto size = static_cast<double>(count);
        return squares_of(floats, sums + first, number, mean * size) / size;
      };
      squares = squares + between(0, length / kGroup, kGroup);
      if (length % kGroup != 0) squares = squares + between(groups - 1, 1, length % kGroup);
    }
    return {inverse_root(squares, length), mean};
  }

  void rope() const {
    const i64 size = problem_.operation.head_size();
    const Pointer q = row(Linear::kY, Linear::kYStride);
    const Pointer k = q + options_.rope_heads * size;
    f_.loop(0, options_.rope_heads, 1,
            [&](const Value& head) { rotate(q + head * size, Linear::kQWeight); });
    f_.loop(0, options_.rope_key_heads, 1,
            [&](const Value& head) { rotate(k + head * size, Linear::kKWeight); });
    // The host has refused slots past the end, and a negative one reads as larger still.
    const Value slots = f_.scalar(Linear::kCacheSlots);
    f_.when(less(0, slots), [&] {
      const Value slot = f_.buffer(Linear::kSlots, Scalar::i32)[token_];
      const i64 length = options_.rope_key_heads * size;
      f_.when(less(slot, slots), [&] {
        f_.loop_by_vectors(length, elements_.lanes(), [&](const Value& at, int lanes) {
          (buffer(Linear::kKeyCache) + slot * length + at).store((k + at).load(lanes));
          (buffer(Linear::kValueCache) + slot * length + at).store((k + length + at).load(lanes));
        });
      });
    });
  }

 private:
  static constexpr i64 kGroup = Linear::kStatisticsGroup;

  Pointer buffer(int slot) const { return f_.buffer(slot, elements_.stored()); }
  Pointer row(int slot, int stride) const { return buffer(slot) + token_ * f_.scalar(stride); }
  Value zero(int lanes) const { return f_.constant({elements_.accumulator(), lanes}, 0); }

  Pointer statistics(int slot, Norm kind, i64 length) const {
    return f_.buffer(slot, Scalar::f32) + token_ * statistics_of(kind, length);
  }

  // As a vector of one lane, like the next ones.
  Value sum_of(const Elements& elements, const Pointer& from, i64 length,
               const std::function<Value(const Value&)>& term) const {
    const auto sum = [&](i64 begin, i64 end, int lanes, const Value& start) {
      return f_.loop(begin, end, lanes, {start}, [&](const Value& at, const Values& own) {
        return Values{own[0] + term(elements.load(from + at, lanes))};
      })[0];
    };
    const int lanes = elements.lanes();
    const i64 whole = length / lanes * lanes;
    const Value most = resize(sum_segments({sum(0, whole, lanes, zero(lanes))}, lanes)[0], 1);
    return sum(whole, length, 1, most);
  }

  Value squares_of(const Elements& elements, const Pointer& from, i64 length,
                   const Value& mean) const {
    return sum_of(elements, from, length, [&](const Value& x) {
      const Value centred = x - repeat(mean, 1, x.lanes());
      return centred * centred;
    });
  }

  Value inverse_deviation(const Pointer& from, i64 length, const Value& mean) const {
    return inverse_root(squares_of(elements_, from, length, mean), length);
  }

  Value inverse_root(const Value& squares, i64 length) const {
    const Value variance = squares / static_cast<double>(length);
    Value epsilon = f_.emit({Scalar::f64, 1}, {"bitcast ", f_.scalar(Linear::kEpsilon).typed_text(),
                                               " to <1 x double>"});
    if (elements_.accumulator() == Scalar::f32) epsilon = cast("fptrunc", epsilon, Scalar::f32);
    return 1.0 / square_root(variance + epsilon);
  }

  void rotate(const Pointer& head, int weight) const {
    const i64 half = problem_.operation.head_size() / 2;
    const Value scale = options_.qk_norm ? inverse_deviation(head, 2 * half, zero(1)) : zero(1);
    const Pointer cos = row(Linear::kCos, Linear::kRopeStride);
    const Pointer sin = row(Linear::kSin, Linear::kRopeStride);
    f_.loop_by_vectors(half, elements_.lanes(), [&](const Value& at, int lanes) {
      const auto load = [&](const Pointer& values, i64 side) {
        return elements_.load(values + at + side * half, lanes);
      };
      Values z;
      for (const i64 side : {0, 1}) {
        z.push_back(load(head, side));
        if (options_.qk_norm)
          z.back() = z.back() * repeat(scale, 1, lanes) * load(buffer(weight), side);
      }
      elements_.store(head + at, z[0] * load(cos, 0) - z[1] * load(sin, 0));
      elements_.store(head + at + half, z[1] * load(cos, 1) + z[0] * load(sin, 1));
    });
  }

  Routine& f_;
  const LinearProblem& problem_;
  const LinearParameters& options_;
  Elements elements_;
  Value token_;
};

// It has no tables, so all masks share its binary.
Launch companion(const Config& config, const LinearProblem& problem,
                 void (TokenWork::*work)() const) {
  Plan plan = Module(config, Binding::live).finish([&](Routine& f, const Values& task) {
    const Value batch = f.scalar(Linear::kBatch);
    const Value begin = batch * task[0] / task[1];
    f.loop(begin, batch * (task[0] + 1) / task[1], 1,
           [&](const Value& token) { (TokenWork(f, problem, token).*work)(); });
  });
  // A single token wakes no other thread.
  auto& launch = std::get<KernelLaunch>(plan.launches.front());
  launch.grid[0] = {.scalar = Linear::kBatch, .limit = tasks_of(config)};
  return std::move(launch);
}

}  // namespace

TokenScale token_scale(Routine& routine, const LinearProblem& problem, const Value& token) {
  return TokenWork(routine, problem, token).deferred_scale();
}

Plan CpuLinearFamily::with_companions(Plan product, const LinearProblem& problem) const {
  const LinearParameters& options = problem.options();
  std::vector<Launch>& launches = product.launches;
  if (options.next_norm != Norm::none)
    launches.push_back(companion(product.config, problem, &TokenWork::next_norm));
  if (options.takes_norm())
    launches.insert(options.norm_after ? launches.end() : launches.begin(),
                    companion(product.config, problem, &TokenWork::norm));
  if (options.rotates()) launches.push_back(companion(product.config, problem, &TokenWork::rope));
  return product;
}

}  // namespace maskforge::cpu
