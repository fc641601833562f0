// The family for a batch of one or a few tokens, whose time is that of reading the weights. Vectors
// run along the weights as they lie in memory, several rows to a vector where blocks are narrow,
// and the lanes of each row are added up once, at the end of its strip.

#include <bit>
#include <cmath>

#include "generator/cpu/families.h"
#include "generator/cpu/linear_parts.h"
#include "generator/cpu/shuffles.h"
#include "generator/cpu/strips.h"

namespace maskforge::cpu {
namespace {

constexpr i64 kLargestBatch = 16;
constexpr i64 kPrefetchBytes = 1024;
// Of a piece's row that are unrolled. It bounds the time of a compile.
constexpr i64 kMostChunks = 4;
constexpr i64 kMostProducts = 128;

// How a strip's piece lies in vectors.
struct Lanes {
  Lanes(i64 piece, int height, int most)
      : segment(static_cast<int>(std::min<u64>(most, std::bit_ceil(static_cast<u64>(piece))))),
        count(std::min(most, segment * static_cast<int>(std::bit_ceil(static_cast<u32>(height))))),
        rows(count / segment),
        vectors(static_cast<int>(ceil_div(height, rows))),
        chunks(ceil_div(piece, segment)) {}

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
        strips_(problem.mask, config.number("rows")),
        module_(config, binding),
        stages_x_(elements_.is_short() || strips_.padded_cols() != problem.mask.shape().cols),
        // A strip stores whole vectors, which may reach past its rows.
        tile_pitch_(round_up(strips_.group_rows(), elements_.lanes()) + elements_.lanes()),
        tile_(module_.add_scratch(tokens_ * tile_pitch_ * size_of(elements_.sum()))),
        staged_(module_.add_scratch(
            stages_x_ ? tokens_ * strips_.slab_cols() * size_of(elements_.sum()) : 0)) {}

  Plan plan() && {
    constexpr i64 kRowCost = 32;
    strips_.add_tables(module_, kRowCost);
    module_.define(
        "multiply", {"begin", "end", "token", "origin"}, [&](Routine& f, const Values& given) {
          std::vector<Pointer> x;
          for (int i = 0; i < tokens_; ++i) {
            x.push_back(stages_x_ ? staged(f, i) : row_of_x(f, given[2] + i));
          }
          strips_.for_strips(f, given[0], given[1], 0,
                             [&](const auto& strip) { multiply(f, strip, x, given[3]); });
        });
    define_finish(module_, problem_, tile_, tile_pitch_);
    return std::move(module_).finish(
        config_.number("threads"), tasks_of(config_),
        [&](Routine& f, const Values& given) { run_task(f, given[0], given[1]); });
  }

 private:
  // A token past the batch repeats its last one.
  Pointer row_of_x(Routine& f, const Value& token) const {
    return f.buffer(Linear::kX, elements_.stored()) +
           min(token, f.scalar(Linear::kBatch) - 1) * f.scalar(Linear::kXStride);
  }

  Pointer staged(Routine& f, const Value& index) const {
    return f.scratch(staged_, elements_.sum()) + index * strips_.slab_cols();
  }

  void run_task(Routine& f, const Value& task, const Value& tasks) const {
    const Value begin = strips_.first_strip_of_share(f, task * Strips::kShares / tasks);
    const Value end = strips_.first_strip_of_share(f, (task + 1) * Strips::kShares / tasks);
    const Value batch = f.scalar(Linear::kBatch);
    f.when(less(begin, end), [&] {
      f.loop(0, batch, tokens_, [&](const Value& token) {
        if (stages_x_) stage(f, token);
        strips_.for_groups(f, begin, end, [&](const Strips::Group& group) {
          f.call("multiply", {group.begin, group.end, token, group.row});
          f.call("finish", {token, min(batch - token, tokens_), group.row, group.rows});
        });
      });
    });
  }

  // Copies the tokens as sums, with zeros under a ragged last block.
  void stage(Routine& f, const Value& token) const {
    const i64 cols = problem_.mask.shape().cols;
    f.loop(0, tokens_, 1, [&](const Value& index) {
      const Pointer to = staged(f, index);
      elements_.widen(row_of_x(f, token + index), to, cols);
      f.loop(cols, strips_.padded_cols(), 1,
             [&](const Value& col) { (to + col).store(f.constant({elements_.sum()}, 0)); });
    });
  }

  // Leaves the strip's sums in the tile, in which `origin` is the first row. Consecutive pieces go
  // to `unroll` separate sets of sums, which hides the latency of an addition.
  void multiply(Routine& f, const Strips::Strip& strip, std::span<const Pointer> x,
                const Value& origin) const {
    const Lanes lanes(strips_.piece(), strip.height, elements_.lanes());
    const Pointer values = f.buffer(Linear::kW, elements_.stored());
    const int unroll = config_.number("unroll");
    const int set = tokens_ * lanes.vectors;
    const auto add = [&](const Value& index, std::span<Value> sums) {
      strips_.prefetch(values, strip, index, config_.number("prefetch_w") * kPrefetchBytes);
      const Value column = strips_.column(f, index);
      std::vector<Pointer> inputs;
      for (const Pointer& row : x) inputs.push_back(row + column);
      add_piece(f, strips_.weights(values, strip, index), inputs, strip.height, sums);
    };

    const Value rest = strip.end - (strip.end - strip.begin) % unroll;
    Values sums(unroll * set, f.constant({elements_.sum(), lanes.count}, 0));
    sums = f.loop(strip.begin, rest, unroll, sums, [&](const Value& index, Values so_far) {
      for (int i = 0; i < unroll; ++i) add(index + i, std::span(so_far).subspan(i * set, set));
      return so_far;
    });
    for (int i = set; i < unroll * set; ++i) sums[i % set] = sums[i % set] + sums[i];
    sums.erase(sums.begin() + set, sums.end());
    if (unroll > 1) {
      sums = f.loop(rest, strip.end, 1, sums, [&](const Value& index, Values so_far) {
        add(index, so_far);
        return so_far;
      });
    }
    for (int token = 0; token < tokens_; ++token) {
      const auto first = sums.begin() + token * lanes.vectors;
      store_rows({first, first + lanes.vectors}, lanes,
                 f.scratch(tile_, elements_.sum()) + (strip.row - origin + token * tile_pitch_));
    }
  }

  void add_piece(Routine& f, const Pointer& w, std::span<const Pointer> x, int height,
                 std::span<Value> sums) const {
    const Lanes lanes(strips_.piece(), height, elements_.lanes());
    const i64 pitch = problem_.mask.block().cols;
    const auto add_chunk = [&](const Value& col, int cols, Values so_far) {
      Values inputs;
      for (const Pointer& row : x) {
        const Value run = (row + col).load(cols);
        inputs.push_back(lanes.rows == 1 ? resize(run, lanes.count)
                                         : shuffle(run, run, lanes.count,
                                                   [&](int lane) { return lane % cols; }));
      }
      const Pointer first = w + col;
      for (int vector = 0; vector < lanes.vectors; ++vector) {
        const int row = vector * lanes.rows;
        const Value weights = elements_.load(
            first + row * pitch, cols * std::min(lanes.rows, height - row), lanes.count);
        for (int token = 0; token < tokens_; ++token) {
          Value& sum = so_far[token * lanes.vectors + vector];
          sum = multiply_add(weights, inputs[token], sum);
        }
      }
      return so_far;
    };
    Values current(sums.begin(), sums.end());
    const i64 looped = lanes.chunks > kMostChunks ? strips_.piece() / lanes.segment : 0;
    current = f.loop(0, looped * lanes.segment, lanes.segment, current,
                     [&](const Value& col, Values so_far) {
                       return add_chunk(col, lanes.segment, std::move(so_far));
                     });
    for (i64 col = looped * lanes.segment; col < strips_.piece(); col += lanes.segment) {
      const auto cols = static_cast<int>(std::min<i64>(lanes.segment, strips_.piece() - col));
      current = add_chunk(col, cols, std::move(current));
    }
    std::ranges::move(current, sums.begin());
  }

  void store_rows(Values sums, const Lanes& lanes, const Pointer& to) const {
    const auto piece = static_cast<int>(strips_.piece());
    if (lanes.rows > 1 && piece != lanes.segment) {
      for (Value& packed : sums) {
        packed = shuffle(packed, 0, lanes.count, [&](int lane) {
          const int col = lane % lanes.segment;
          return col < piece ? lane / lanes.segment * piece + col : lanes.count;
        });
      }
    }
    int row = 0;
    for (const Value& totals : sum_segments(std::move(sums), lanes.segment)) {
      (to + row++ * lanes.count).store(totals);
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
};

Lanes lanes_of(const LinearProblem& problem, const Config& config) {
  return {piece_width(problem.mask.block()), config.number("rows"), elements_of(problem).lanes()};
}

double estimate_us(const LinearProblem& problem, const Config& config) {
  const Strips strips(problem.mask, config.number("rows"));
  const Lanes lanes = lanes_of(problem, config);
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
  const double work_clocks =
      strips.steps() * step_clocks + static_cast<double>(strips.count()) * strip_clocks;
  const double passes = std::ceil(static_cast<double>(problem.batch) / tokens);
  return launch_us(config, passes * std::hypot(read_clocks, work_clocks), 0);
}

class DotFamily final : public LinearFamily {
  std::string name() const override { return "dot"; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    if (!suits_cpu(problem.layout) || problem.batch > kLargestBatch) return {};
    const Shape block = problem.mask.block();
    const int registers = cpu_architecture(problem.target.arch).vector_registers;
    const int rows_in_vector = Lanes(piece_width(block), 16, elements_of(problem).lanes()).rows;
    SearchSpace space(base);
    space.vary("rows", [&](const Config& /*so_far*/) {
      std::set<int> heights;
      for (const int vectors : {2, 4, 8, 12, 16}) {
        heights.merge(strip_heights(block, std::min(64, vectors * rows_in_vector)));
      }
      return heights;
    });
    space.vary("tokens", {1, 2, 4}).vary("unroll", {1, 2, 4}).vary("prefetch_w", {0, 1, 2, 4});
    vary_threads(space, problem);
    std::vector<Candidate> found;
    for (const Config& config : space.configs()) {
      const Lanes lanes = lanes_of(problem, config);
      const int tokens = config.number("tokens");
      const int sums = lanes.vectors * tokens * config.number("unroll");
      // For one token a few spilled sums may cost less than a second pass over the blocks.
      const bool fits = sums + tokens < registers || (sums == lanes.vectors && sums <= registers);
      if (tokens <= problem.batch && fits &&
          sums * std::min(lanes.chunks, kMostChunks) <= kMostProducts) {
        found.push_back({config, estimate_us(problem, config), true});
      }
    }
    return found;
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    return DotKernel(problem, config, binding).plan();
  }
};

}  // namespace

const Family& dot_family() {
  static const DotFamily kFamily;
  return kFamily;
}

}  // namespace maskforge::cpu
