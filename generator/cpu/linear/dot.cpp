// The family for a batch of one or a few tokens, whose time is that of reading the weights. Vectors
// run along the weights as they lie in memory, several rows to a vector where blocks are narrow,
// and the lanes of each row are added up once, at the end of its strip.

#include <bit>
#include <cmath>

#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/linear/linear_parts.h"
#include "generator/cpu/linear/quantized.h"
#include "generator/cpu/linear/strips.h"

namespace maskforge::cpu {
namespace {

constexpr i64 kLargestBatch = 16;
constexpr i64 kPrefetchBytes = 1024;
// Of a subblock's row that are unrolled. It bounds the time of a compile.
constexpr i64 kMaxChunks = 4;
constexpr i64 kMaxProducts = 128;
constexpr int kMaxAccumulators = 32;

// How a strip's subblock lies in vectors. In transposed values, they run down its columns.
struct Lanes {
  Lanes(const LinearProblem& problem, int height) {
    const int maximum = elements_of(problem).lanes();
    const i64 subblock = subblock_width(problem);
    const u64 run = problem.is_transposed() ? 1 : subblock;
    segment = static_cast<int>(std::min<u64>(maximum, std::bit_ceil(run)));
    count = std::min(maximum, segment * static_cast<int>(std::bit_ceil(static_cast<u32>(height))));
    rows = count / segment;
    vectors = static_cast<int>(ceil_div(height, rows));
    chunks = ceil_div(subblock, segment);
  }

  int segment;  // lanes for each row
  int count;    // lanes in a vector
  int rows;     // in a vector
  int vectors;  // for the strip's rows
  i64 chunks;   // vectors along a row
};

class DotKernel {
 public:
  DotKernel(const LinearProblem& problem, const Config& config, Binding binding)
      : problem_(problem),
        config_(config),
        elements_(elements_of(problem)),
        tokens_(config.number("tokens")),
        strips_(problem, config.number("rows")),
        module_(config, binding),
        stages_x_(elements_.is_short() || problem.is_fp8() ||
                  strips_.padded_cols() != problem.mask.shape().cols),
        // A strip stores whole vectors, which may reach past its rows.
        tile_pitch_(problem.sides() *
                    (round_up(strips_.group_rows(), elements_.lanes()) + elements_.lanes())),
        tile_(add_accumulators(strips_.margin() + tokens_ * tile_pitch_) +
              strips_.margin() * size_of(elements_.accumulator())),
        staged_(add_accumulators(stages_x_ ? tokens_ * strips_.slab_cols() : 0)),
        spill_(add_accumulators(kMaxAccumulators * elements_.lanes())),
        dequantized_(
            add_accumulators(problem.is_quantized() ? strips_.height() * strips_.subblock() : 0)) {}

  Plan plan() && {
    constexpr i64 kRowCost = 32;
    strips_.add_tables(module_, kRowCost);
    define_for_runs(module_, experts(), "multiply", {"begin", "end", "token", "origin"},
                    [&](Routine& f, const Values& given) {
                      std::vector<Pointer> x;
                      for (int i = 0; i < tokens_; ++i) {
                        x.push_back(stages_x_ ? staged(f, i) : row_of_x(f, given[2] + i));
                      }
                      strips_.for_strips(
                          f, given[4], given[0], given[1], 0,
                          [&](const auto& strip) { multiply(f, strip, x, given[3]); });
                    });
    return finish_kernel(std::move(module_), problem_, tile_, tile_pitch_,
                         [&](auto&... given) { run_task(given...); });
  }

 private:
  int experts() const { return problem_.options().experts; }
  i64 add_accumulators(i64 count) {
    return module_.add_scratch(count * size_of(elements_.accumulator()));
  }

  // A token past the batch repeats its last one.
  Pointer row_of_x(Routine& f, const Value& token) const {
    return f.buffer(Linear::kX, elements_.stored()) +
           min(token, f.scalar(Linear::kBatch) - 1) * f.scalar(Linear::kXStride);
  }

  Pointer staged(Routine& f, const Value& index) const {
    return f.scratch(staged_, elements_.accumulator()) + index * strips_.slab_cols();
  }

  void run_task(Routine& f, const Run& run, const Value& task, const Value& tasks) const {
    const Value begin = strips_.start_of_share(f, run.expert, task * Strips::kShares / tasks);
    const Value end = strips_.start_of_share(f, run.expert, (task + 1) * Strips::kShares / tasks);
    const Value last = run.end(f);
    f.when(less(begin, end), [&] {
      f.loop(run.begin, last, tokens_, [&](const Value& token) {
        if (stages_x_) stage(f, token);
        strips_.for_groups(f, begin, end, [&](const Strips::Group& group) {
          run.call(f, "multiply", {group.begin, group.end, token, group.row});
          run.call(f, "finish", {token, min(last - token, tokens_), group.row, group.rows});
        });
      });
    });
  }

  // Copies the tokens in the accumulators' type, with zeros under a ragged last block.
  void stage(Routine& f, const Value& token) const {
    const i64 cols = problem_.mask.shape().cols;
    f.loop(0, tokens_, 1, [&](const Value& index) {
      const Pointer to = staged(f, index);
      if (problem_.is_fp8()) {
        const Value own = min(token + index, f.scalar(Linear::kBatch) - 1);
        f.loop_by_vectors(cols, elements_.lanes(), [&](const Value& col, int lanes) {
          (to + col).store(load_fp8_inputs(f, problem_, own, col, lanes, lanes));
        });
      } else {
        elements_.widen(row_of_x(f, token + index), to, cols);
      }
      f.loop(cols, strips_.padded_cols(), 1,
             [&](const Value& col) { (to + col).store(f.constant({elements_.accumulator()}, 0)); });
    });
  }

  // One token's inputs stay in registers while a subblock's rows pass in the order of memory.
  i64 chunks_at_once(const Lanes& lanes) const {
    return tokens_ == 1 ? std::min(lanes.chunks, kMaxChunks) : 1;
  }

  // The first accumulators of a strip that is too high for the registers are kept in memory. That
  // costs less than leaving the order in which the weights lie.
  int spilled(const Lanes& lanes) const {
    const int registers = cpu_architecture(problem_.target.arch).vector_registers;
    const int others = static_cast<int>(chunks_at_once(lanes)) + (elements_.is_short() ? 2 : 1);
    return std::max(0, lanes.vectors + others - registers);
  }

  Pointer spill(Routine& f, int sum) const {
    return f.scratch(spill_, elements_.accumulator()) + sum * elements_.lanes();
  }

  Patch weights(Routine& f, const Strips::Strip& strip, const Value& index) const {
    if (!problem_.is_quantized()) return strips_.weights(f, strip.part, index);
    const Pointer to = f.scratch(dequantized_, elements_.accumulator());
    dequantize_subblock(f, problem_, strips_, strip, index, to);
    return {to, strips_.subblock(), 1};
  }

  // Leaves the strip's accumulators in the tile, in which `origin` is the first row. Consecutive
  // subblocks go to `unroll` separate sets of accumulators, which hides the latency of an addition.
  void multiply(Routine& f, const Strips::Strip& strip, std::span<const Pointer> x,
                const Value& origin) const {
    const Lanes lanes(problem_, strip.height);
    const int unroll = config_.number("unroll");
    const int set = tokens_ * lanes.vectors - spilled(lanes);
    const auto add = [&](const Value& index, std::span<Value> acc) {
      Subblock subblock{strip.height, weights(f, strip, index)};
      if (const i64 ahead = config_.number("prefetch_w") * kPrefetchBytes; ahead > 0) {
        subblock.later_w = strips_.later_weights(f, strip, index, ahead).first;
      }
      const Value column = strips_.column(f, index);
      for (const Pointer& row : x) subblock.x.push_back(row + column);
      std::ranges::move(add_subblock(f, subblock, {acc.begin(), acc.end()}), acc.begin());
    };

    const Value zero = f.constant({elements_.accumulator(), lanes.count}, 0);
    for (int i = 0; i < spilled(lanes); ++i) spill(f, i).store(zero);
    const Value rest = strip.end - (strip.end - strip.begin) % unroll;
    Values acc(unroll * set, zero);
    acc = f.loop(strip.begin, rest, unroll, acc, [&](const Value& index, Values so_far) {
      for (int i = 0; i < unroll; ++i) add(index + i, std::span(so_far).subspan(i * set, set));
      return so_far;
    });
    for (int i = set; i < unroll * set; ++i) acc[i % set] = acc[i % set] + acc[i];
    acc.erase(acc.begin() + set, acc.end());
    if (unroll > 1) {
      acc = f.loop(rest, strip.end, 1, acc, [&](const Value& index, Values so_far) {
        add(index, so_far);
        return so_far;
      });
    }
    for (int i = 0; i < spilled(lanes); ++i) {
      acc.insert(acc.begin() + i, spill(f, i).load(lanes.count));
    }
    store_rows(std::move(acc), lanes,
               f.scratch(tile_, elements_.accumulator()) +
                   (strip.row - origin + strip.half * (tile_pitch_ / 2)));
  }

  struct Subblock {
    int height;
    Patch w;
    std::optional<Pointer> later_w = {};  // is prefetched, a line for each line that is read
    std::vector<Pointer> x = {};          // for each token
  };

  Values add_subblock(Routine& f, const Subblock& subblock, Values acc) const {
    const Lanes lanes(problem_, subblock.height);
    const i64 step = chunks_at_once(lanes) * lanes.segment;
    const i64 looped = lanes.chunks > kMaxChunks ? strips_.subblock() / step * step : 0;
    acc = f.loop(0, looped, step, acc, [&](const Value& col, Values so_far) {
      return add_columns(f, subblock, col, step, std::move(so_far));
    });
    for (i64 col = looped; col < strips_.subblock(); col += step) {
      acc = add_columns(f, subblock, col, std::min(step, strips_.subblock() - col), std::move(acc));
    }
    return acc;
  }

  Values add_columns(Routine& f, const Subblock& subblock, const Value& first, i64 count,
                     Values acc) const {
    const Lanes lanes(problem_, subblock.height);
    const auto cols_at = [&](i64 col) {
      return static_cast<int>(std::min<i64>(lanes.segment, count - col));
    };
    const auto load_input = [&](int token, i64 col) {
      const Pointer from = subblock.x[token] + first + col;
      const int run = cols_at(col);
      if (lanes.rows > 1 && run == lanes.segment) return from.broadcast(lanes.count, run);
      const Value row = load_first(from, run, lanes.count, cpu_architecture(problem_.target.arch));
      return lanes.rows == 1 ? row : repeat(row, run, lanes.count);
    };
    const Value start = first * subblock.w.col_pitch;
    std::set<i64> fetched_lines;
    const auto load_weights = [&](int vector, i64 col) {
      const int row = vector * lanes.rows;
      const i64 at = row * subblock.w.row_pitch + col * subblock.w.col_pitch;
      const i64 offset = (start.literal().value_or(0) + at) * problem_.element_bytes();
      if (subblock.later_w && fetched_lines.insert(offset / kCacheLine).second) {
        (*subblock.later_w + start + at).prefetch(1);
      }
      return elements_.load(subblock.w.first + start + at,
                            cols_at(col) * std::min(lanes.rows, subblock.height - row),
                            lanes.count);
    };
    // Each is loaded when it is first needed. The loops run so that the fewer of them stay live.
    std::map<std::pair<int, i64>, Value> inputs;
    std::map<std::pair<int, i64>, Value> weights;
    const auto once = [](auto& loaded, const auto& load, int index, i64 col) {
      if (!loaded.contains({index, col})) loaded.insert({{index, col}, load(index, col)});
      return loaded.at({index, col});
    };
    const bool by_token = tokens_ > lanes.vectors;
    for (int i = 0; i < tokens_ * lanes.vectors; ++i) {
      const int token = by_token ? i / lanes.vectors : i % tokens_;
      const int vector = by_token ? i % lanes.vectors : i / tokens_;
      const int place = token * lanes.vectors + vector - spilled(lanes);
      Value sum = place < 0 ? spill(f, vector).load(lanes.count) : acc[place];
      for (i64 col = 0; col < count; col += lanes.segment) {
        const Value input = once(inputs, load_input, token, col);
        sum = multiply_add(once(weights, load_weights, vector, col), input, sum);
      }
      if (place < 0) {
        spill(f, vector).store(sum);
      } else {
        acc[place] = sum;
      }
    }
    return acc;
  }

  void store_rows(Values acc, const Lanes& lanes, const Pointer& to) const {
    const auto subblock = static_cast<int>(strips_.subblock());
    if (subblock < lanes.segment && lanes.rows > 1) {
      for (Value& packed : acc) {
        packed = shuffle(packed, 0, lanes.count, [&](int lane) {
          const int col = lane % lanes.segment;
          return col < subblock ? lane / lanes.segment * subblock + col : lanes.count;
        });
      }
    }
    // Tokens with too few rows to fill a vector of totals share one.
    const int sharing = lanes.segment % lanes.vectors == 0 ? lanes.segment / lanes.vectors : 1;
    for (int token = 0; token < tokens_; token += sharing) {
      const int count = std::min(sharing, tokens_ - token);
      const auto first = acc.begin() + token * lanes.vectors;
      int row = 0;
      for (const Value& totals :
           sum_segments({first, first + count * lanes.vectors}, lanes.segment)) {
        const int width = lanes.count / sharing;
        for (int i = 0; i < count; ++i) {
          (to + ((token + i) * tile_pitch_ + row)).store(slice(totals, i * width, width));
        }
        row += lanes.count;
      }
    }
  }

  const LinearProblem& problem_;
  const Config& config_;
  const Elements elements_;
  const int tokens_;
  const Strips strips_;
  Module module_;
  const bool stages_x_;
  const i64 tile_pitch_;
  // Offsets in scratch memory.
  const i64 tile_;
  const i64 staged_;
  const i64 spill_;
  const i64 dequantized_;
};

double estimate_us(const LinearProblem& problem, const Config& config) {
  const Strips strips(problem, config.number("rows"));
  const Lanes lanes(problem, config.number("rows"));
  const double tokens = config.number("tokens");
  const double unroll = config.number("unroll");
  const auto chunks = static_cast<double>(lanes.chunks);
  const double loads = lanes.vectors * (elements_of(problem).is_short() ? 2 : 1) + tokens;
  const double step_clocks =
      std::max({chunks * lanes.vectors * tokens / 2, chunks * loads / 2 + 1, 4 * chunks / unroll});
  const double strip_clocks = (unroll > 1 ? 35 : 20) + lanes.vectors * tokens * (2 + unroll / 2);
  const double bytes = strips.values() * problem.element_bytes();
  const bool cached = bytes < 0.7 * problem.target.shared_bytes * config.number("threads");
  const double read_clocks = bytes / (cached ? 32 : config.number("prefetch_w") > 0 ? 20 : 17);
  const double unpack_clocks = problem.is_quantized() ? strips.values() / 2 : 0;
  const double work_clocks = unpack_clocks + strips.steps() * step_clocks +
                             static_cast<double>(strips.count()) * strip_clocks;
  const double passes = std::ceil(static_cast<double>(problem.run_tokens()) / tokens);
  return launch_us(config, passes * std::hypot(read_clocks, work_clocks) * strips.crowding(), 0);
}

class DotFamily final : public CpuLinearFamily {
  std::string name() const override { return "dot"; }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    if (!suits_cpu(problem.layout) || problem.window() || problem.run_tokens() > kLargestBatch)
      return;
    const Shape block = problem.mask.block();
    const int registers = cpu_architecture(problem.target.arch).vector_registers;
    const int rows_in_vector = Lanes(problem, 16).rows;
    std::set<int> heights;
    for (const int vectors : {2, 4, 8, 12, 16, kMaxAccumulators})
      heights.merge(strip_heights(block, std::min(64, vectors * rows_in_vector)));
    space.vary("rows", heights);
    space.vary("tokens", {1, 2, 4, 6});
    if (problem.is_quantized()) {
      space.vary("unroll", {1}).vary("prefetch_w", {0});
    } else {
      space.vary("unroll", {1, 2, 4}).vary("prefetch_w", {0, 1, 2, 4});
    }
    vary_threads(space, problem.options().threads, problem.target);
    for (const Config& config : space.configs()) {
      const Lanes lanes(problem, config.number("rows"));
      const int tokens = config.number("tokens");
      const int count = lanes.vectors * tokens * config.number("unroll");
      const bool fits = count + std::min(tokens, lanes.vectors) + 1 < registers;
      if (tokens <= problem.run_tokens() && (fits || count == lanes.vectors) &&
          count * std::min(lanes.chunks, kMaxChunks) <= kMaxProducts) {
        found.push_back({config, estimate_us(problem, config), true});
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    return DotKernel(problem, config, binding).plan();
  }
};

}  // namespace

const Family& dot_family() { return instance_of<DotFamily>(); }

}  // namespace maskforge::cpu
