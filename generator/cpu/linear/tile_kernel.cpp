#include "generator/cpu/linear/tile_kernel.h"

#include <numeric>

#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/linear/linear_parts.h"
#include "generator/cpu/linear/quantized.h"
#include "generator/cpu/linear/window.h"

namespace maskforge::cpu {
namespace {

constexpr i64 kPrefetchBytes = 1024;

class TileKernel {
 public:
  TileKernel(const LinearProblem& problem, const Config& config, Binding binding)
      : problem_(problem),
        config_(config),
        elements_(elements_of(problem)),
        lanes_(elements_.lanes()),
        vectors_(config.number("vectors")),
        strips_(problem, config.number("rows"), config.number("slab")),
        module_(config, binding) {
    const i64 size = size_of(elements_.accumulator());
    const i64 group = round_up(strips_.group_rows(), lanes_);
    // Accumulators that several slabs add to are kept for all rows.
    kept_ = group + (strips_.slabs() > 1 ? problem.operation.shape().rows : 0);
    const i64 margin = strips_.margin() * tokens() * size;
    // Each vector of a panel gets a plane of its own where a subblock then spans whole cache lines.
    // The spare columns keep the planes out of each other's cache sets.
    constexpr i64 kSpareCols = 20;
    const bool planar = strips_.subblock() * lanes_ * size >= 128;
    column_pitch_ = planar ? lanes_ : tokens();
    vector_pitch_ = planar ? (strips_.slab_cols() + kSpareCols) * lanes_ : lanes_;
    panel_ = module_.add_scratch((strips_.slab_cols() + kSpareCols) * tokens() * size);
    acc_ = module_.add_scratch(margin + problem.sides() * kept_ * tokens() * size) + margin;
    tile_pitch_ = problem.sides() * group;
    tile_ = module_.add_scratch(tile_pitch_ * tokens() * size);
    if (widens()) {
      widened_ = module_.add_scratch(config.number("rows") * strips_.slab_cols() * size);
    }
    if (problem.window()) window_.emplace(*problem.window(), elements_, module_);
  }

  Plan plan() && {
    constexpr i64 kRowCost = 16;
    strips_.add_tables(module_, kRowCost);
    add_square_tables();
    module_.define("pack", {"token", "vectors", "slab"},
                   [&](Routine& f, const Values& given) { pack(f, given[0], given[1], given[2]); });
    for (int vectors = 1; vectors <= vectors_; ++vectors) {
      define_for_runs(
          module_, experts(), multiply_name(vectors), {"begin", "end", "slab", "origin", "token"},
          [&](Routine& f, const Values& given) {
            strips_.for_strips(f, given[5], given[0], given[1], given[2], [&](const auto& strip) {
              prefetch_outputs(f, strip, given[4], vectors);
              multiply(f, strip, vectors, given[2], given[3]);
            });
          });
    }
    module_.define("unpack", {"first", "rows", "vectors"}, [&](Routine& f, const Values& given) {
      unpack(f, given[0], given[1], given[2]);
    });
    if (can_write_directly(problem_)) {
      define_for_runs(module_, experts(), "write", {"token", "tokens", "row", "rows", "first"},
                      [&](Routine& f, const Values& given) { write(f, given[4], given); });
    }
    return finish_kernel(std::move(module_), problem_, tile_, tile_pitch_,
                         [&](auto&... given) { run_task(given...); });
  }

 private:
  struct Subblock {
    Pointer x;
    Patch w;
    std::optional<Pointer> later_x;  // is prefetched, since no hardware foresees the next column
  };

  static std::string multiply_name(int vectors) { return fmt::format("multiply{}", vectors); }
  i64 tokens() const { return i64{vectors_} * lanes_; }
  int experts() const { return problem_.options().experts; }
  bool widens() const { return elements_.is_short() || problem_.is_quantized(); }

  // The run's vectors are spread evenly over the panels. The panels, each with all of its shares
  // of rows, form one line of work, of which every task takes an equal stretch, whatever the batch.
  void run_task(Routine& f, const Run& run, const Value& task, const Value& tasks) const {
    const Value vectors = (run.end(f) - run.begin + (lanes_ - 1)) / lanes_;
    const Value panels = (vectors + (vectors_ - 1)) / vectors_;
    const Value from = vectors * Strips::kShares * task / tasks;
    const Value to = vectors * Strips::kShares * (task + 1) / tasks;
    const auto panel_at = [&](const Value& place) {
      return ((place / Strips::kShares + 1) * panels - 1) / vectors;
    };
    f.when(less(from, to), [&] {
      f.loop(panel_at(from), panel_at(to - 1) + 1, 1, [&](const Value& panel) {
        const Value first = panel * vectors / panels;
        const Value width = (panel + 1) * vectors / panels - first;
        const auto strip_at = [&](const Value& place) {
          const Value share = max(place - first * Strips::kShares, 0) / width;
          return strips_.start_of_share(f, run.expert, min(share, Strips::kShares));
        };
        const Value begin = strip_at(from);
        const Value end = strip_at(to);
        f.when(less(begin, end),
               [&] { run_panel(f, run, run.begin + first * lanes_, width, begin, end); });
      });
    });
  }

  void run_panel(Routine& f, const Run& run, const Value& token, const Value& width,
                 const Value& begin, const Value& end) const {
    const Value count = min(width * lanes_, run.end(f) - token);
    f.loop(0, strips_.slabs(), 1, [&](const Value& slab) {
      f.call("pack", {token, width, slab});
      strips_.for_groups(f, begin, end, [&](const Strips::Group& group) {
        const Value origin = strips_.slabs() > 1 ? 0 : group.row;
        for (int vectors = 1; vectors <= vectors_; ++vectors) {
          f.when(equal(width, vectors), [&] {
            run.call(f, multiply_name(vectors), {group.begin, group.end, slab, origin, token});
          });
        }
        f.when(equal(slab, strips_.slabs() - 1), [&] {
          f.when(
              can_write(f, count, group.rows),
              [&] {
                run.call(f, "write", {token, count, group.row, group.rows, group.row - origin});
              },
              [&] {
                f.call("unpack", {group.row - origin, group.rows, width});
                run.call(f, "finish", {token, count, group.row, group.rows});
              });
        });
      });
    });
  }

  // X is transposed in squares of a vector's length. These are the whole ones that any block needs.
  void add_square_tables() {
    const Mask& mask = problem_.mask;
    if (window_) {
      for (i64 col = 0; col < strips_.padded_cols(); col += strips_.slab_cols())
        window_->add_group(mask, mask.columns(), {col, col + strips_.slab_cols()});
      return window_->add_tables(module_);
    }
    std::vector<u32> squares;
    std::vector<u32> starts;  // of each slab
    for (const i64 square : used_squares(mask, mask.columns(), lanes_)) {
      if (square == mask.shape().cols / lanes_) break;
      starts.resize(square * lanes_ / strips_.slab_cols() + 1, static_cast<u32>(squares.size()));
      squares.push_back(static_cast<u32>(square));
    }
    starts.resize(strips_.slabs() + 1, static_cast<u32>(squares.size()));
    module_.add_table("squares", squares, mask.shape().cols / lanes_);
    module_.add_table("square_starts", starts, UINT32_MAX);
  }

  void pack_windows(Routine& f, const Value& token, const Value& vectors, const Value& slab) const {
    const Value first = strips_.slabs() > 1 ? slab * strips_.slab_cols() : 0;
    const Value last_token = f.scalar(Linear::kBatch) - 1;
    f.loop(0, vectors, 1, [&](const Value& vector) {
      Values own;
      for (int lane = 0; lane < lanes_; ++lane)
        own.push_back(min(token + vector * lanes_ + lane, last_token));
      const Pointer plane = f.scratch(panel_, elements_.accumulator()) + vector * vector_pitch_;
      window_.value().for_each(f, slab, own,
                               [&](const Value& col, const std::vector<Pointer>& rows, int count) {
                                 store_rows(load_square(rows, 0, count),
                                            plane + (col - first) * column_pitch_, column_pitch_);
                               });
    });
  }

  // Lanes past the batch repeat its last token, and columns past the matrix are zero.
  void pack(Routine& f, const Value& token, const Value& vectors, const Value& slab) const {
    if (window_) return pack_windows(f, token, vectors, slab);
    const i64 cols = problem_.mask.shape().cols;
    const i64 whole = cols / lanes_ * lanes_;
    const Value first = strips_.slabs() > 1 ? slab * strips_.slab_cols() : 0;
    const Value end = min(first + strips_.slab_cols(), strips_.padded_cols());
    const Pointer x = f.buffer(Linear::kX, elements_.stored());
    const Value stride = f.scalar(Linear::kXStride);
    const Pointer starts = f.table("square_starts");
    const Value last_token = f.scalar(Linear::kBatch) - 1;
    f.loop(0, vectors, 1, [&](const Value& vector) {
      std::vector<Pointer> rows;
      Values own;
      for (int lane = 0; lane < lanes_; ++lane) {
        own.push_back(min(token + vector * lanes_ + lane, last_token));
        rows.push_back(x + own.back() * stride);
      }
      const Pointer plane = f.scratch(panel_, elements_.accumulator()) + vector * vector_pitch_;
      const auto square = [&](const Value& col, int count) {
        store_rows(
            problem_.is_fp8() ? load_fp8_square(f, own, col, count) : load_square(rows, col, count),
            plane + (col - first) * column_pitch_, column_pitch_);
      };
      f.loop(starts[slab], starts[slab + 1], 1,
             [&](const Value& index) { square(f.table("squares")[index] * lanes_, lanes_); });
      if (whole < cols) {
        f.when(equal(slab, whole / strips_.slab_cols()),
               [&] { square(whole, static_cast<int>(cols - whole)); });
      }
      f.loop(max(first, round_up(cols, lanes_)), end, 1, [&](const Value& col) {
        (plane + (col - first) * column_pitch_)
            .store(f.constant({elements_.accumulator(), lanes_}, 0));
      });
    });
  }

  // Its columns, of which the first `count` are there.
  Values load_square(std::vector<Pointer> rows, const Value& col, int count) const {
    for (Pointer& row : rows) row = row + col;
    if (count == lanes_ && !elements_.is_short()) return load_transposed(rows);
    Values loaded;
    for (const Pointer& row : rows) loaded.push_back(elements_.load(row, count, lanes_));
    return transpose(std::move(loaded));
  }

  Values load_fp8_square(Routine& f, Values rows, const Value& col, int count) const {
    for (Value& row : rows) row = load_fp8_inputs(f, problem_, row, col, count, lanes_);
    return transpose(std::move(rows));
  }

  // For each of a vector's tokens, the accumulators of as many rows.
  Values load_accumulators(Routine& f, const Value& row, const Value& token) const {
    std::vector rows{f.scratch(acc_, elements_.accumulator()) + (row * tokens() + token)};
    for (int i = 1; i < lanes_; ++i) rows.push_back(rows.front() + i * tokens());
    return load_transposed(rows);
  }

  void unpack(Routine& f, const Value& first, const Value& rows, const Value& vectors) const {
    f.loop(0, vectors * lanes_, lanes_, [&](const Value& token) {
      f.loop(0, rows, lanes_, [&](const Value& row) {
        for (i64 half = 0; half < problem_.sides(); ++half) {
          store_rows(load_accumulators(f, first + row + half * kept_, token),
                     f.scratch(tile_, elements_.accumulator()) +
                         (token * tile_pitch_ + row + half * tile_pitch_ / 2),
                     tile_pitch_);
        }
      });
    });
  }

  // Does both `unpack` and `finish`, for whole squares.
  void write(Routine& f, const Value& first, const Values& outputs) const {
    f.loop(0, outputs[1], lanes_, [&](const Value& token) {
      std::vector<OutputRow> y;
      for (int i = 0; i < lanes_; ++i)
        y.emplace_back(f, problem_, outputs[5], outputs[0] + token + i, outputs[2]);
      f.loop(0, outputs[3], lanes_, [&](const Value& row) {
        const Values acc = load_accumulators(f, first + row, token);
        for (int i = 0; i < lanes_; ++i)
          y[i].store(row, y[i].finished(row, [&](int /*side*/) { return acc[i]; }));
      });
    });
  }

  Value can_write(Routine& f, const Value& tokens, const Value& rows) const {
    if (!can_write_directly(problem_)) return 0;
    Value whole_squares = equal((tokens | rows) % lanes_, 0);
    if (config_.number("direct") != 0) return whole_squares;
    const Value stride_bytes = f.scalar(Linear::kYStride) * problem_.element_bytes();
    return whole_squares & less(0, stride_bytes % kPage);
  }

  static void store_rows(const Values& square, const Pointer& to, i64 pitch) {
    i64 row = 0;
    for (const Value& vector : square) (to + row++ * pitch).store(vector);
  }

  // No instruction broadcasts a 16-bit or quantized weight as an f32, so a strip's are converted
  // first.
  void widen_strip(Routine& f, const Strips::Strip& strip) const {
    const bool by_column = problem_.is_transposed();
    const i64 run = by_column ? strip.height : strips_.subblock();
    const i64 runs = by_column ? strips_.subblock() : strip.height;
    f.loop(strip.begin, strip.end, 1, [&](const Value& index) {
      if (problem_.is_quantized())
        return dequantize_subblock(f, problem_, strips_, strip, index,
                                   widened(f, strip, index).first);
      strips_.prefetch(f, strip, index, prefetch_bytes());
      const Patch from = strips_.weights(f, strip.part, index);
      const i64 pitch = by_column ? from.col_pitch : from.row_pitch;
      const Pointer to = widened(f, strip, index).first;
      if (run == pitch) return elements_.widen(from.first, to, runs * run);
      const i64 unroll = by_column ? std::gcd(runs, 4) : 1;
      f.loop(0, runs, unroll, [&](const Value& first) {
        const Pointer source = from.first + first * pitch;
        const Pointer target = to + first * run;
        for (i64 i = 0; i < unroll; ++i) elements_.widen(source + i * pitch, target + i * run, run);
      });
    });
  }

  Patch widened(Routine& f, const Strips::Strip& strip, const Value& index) const {
    const Pointer first = f.scratch(widened_, elements_.accumulator()) +
                          (index - strip.begin) * (strip.height * strips_.subblock());
    if (problem_.is_transposed()) return {first, 1, strip.height};
    return {first, strips_.subblock(), 1};
  }

  i64 prefetch_bytes() const { return config_.number("prefetch_w") * kPrefetchBytes; }

  // A group's lines of Y arrive while it is computed: each strip asks for those of a few tokens.
  void prefetch_outputs(Routine& f, const Strips::Strip& strip, const Value& token,
                        int vectors) const {
    if (config_.number("prefetch_y") == 0) return;
    const i64 count = i64{vectors} * lanes_;
    const i64 line = kCacheLine / size_of(elements_.stored());
    const auto fetch = [&](int buffer, int stride_slot) {
      const Value stride = f.scalar(stride_slot);
      const Pointer first = f.buffer(buffer, elements_.stored()) +
                            ((token + strip.row % line * count / line) * stride + strip.row);
      for (i64 i = 0; i < std::min(count, ceil_div(strip.height * count, line)); ++i) {
        (first + i * stride).prefetch(1);
      }
    };
    if (!problem_.options().fp8_output) fetch(Linear::kY, Linear::kYStride);
    if (problem_.options().residual) fetch(Linear::kResidual, Linear::kResidualStride);
  }

  // Leaves the strip's accumulators in scratch memory, in which `origin` is the first row.
  void multiply(Routine& f, const Strips::Strip& strip, int vectors, const Value& slab,
                const Value& origin) const {
    const Pointer out = f.scratch(acc_, elements_.accumulator()) +
                        (strip.row - origin + strip.half * kept_) * tokens();
    const auto place = [&](int i) { return out + (i / vectors * tokens() + i % vectors * lanes_); };
    Values acc(strip.height * vectors, f.constant({elements_.accumulator(), lanes_}, 0));
    if (strips_.slabs() > 1) {
      // A loop of one iteration in every slab but the first.
      acc = f.loop(0, min(slab, 1), 1, acc, [&](const Value& /*iteration*/, Values earlier) {
        for (int i = 0; i < std::ssize(earlier); ++i) earlier[i] = place(i).load(lanes_);
        return earlier;
      });
    }
    if (widens()) widen_strip(f, strip);
    const Pointer panel = f.scratch(panel_, elements_.accumulator());
    acc = f.loop(strip.begin, strip.end, 1, acc, [&](const Value& index, Values so_far) {
      const auto x_of = [&](const Value& at) {
        return panel + strips_.column(f, at) * column_pitch_;
      };
      Subblock subblock{
          x_of(index), widens() ? widened(f, strip, index) : strips_.weights(f, strip.part, index)};
      if (!widens()) strips_.prefetch(f, strip, index, prefetch_bytes());
      if (config_.number("prefetch_x") != 0) {
        subblock.later_x = x_of(index + ceil_div(Strips::kLookahead, strips_.subblock()));
      }
      return add_subblock(f, subblock, vectors, std::move(so_far));
    });
    for (int i = 0; i < std::ssize(acc); ++i) place(i).store(acc[i]);
  }

  Values add_columns(const Subblock& subblock, const Value& first, i64 count, int vectors,
                     Values acc) const {
    const Value start = first * column_pitch_;
    const Pointer x = subblock.x + start;
    const Pointer w = subblock.w.first + first * subblock.w.col_pitch;
    for (i64 col = 0; col < count; ++col) {
      Values inputs;
      for (int vector = 0; vector < vectors; ++vector) {
        const i64 at = col * column_pitch_ + vector * vector_pitch_;
        inputs.push_back((x + at).load_in_order(lanes_));
        const i64 in_plane = vector_pitch_ == lanes_ ? at : col * column_pitch_;
        if (subblock.later_x && in_plane * size_of(x.element) % kCacheLine == 0) {
          (*subblock.later_x + start + at).prefetch(1);
        }
      }
      for (i64 i = 0; i < std::ssize(acc); i += vectors) {
        const i64 at = i / vectors * subblock.w.row_pitch + col * subblock.w.col_pitch;
        const Value weight = (w + at).broadcast(lanes_);
        for (int vector = 0; vector < vectors; ++vector) {
          acc[i + vector] = multiply_add(inputs[vector], weight, acc[i + vector]);
        }
      }
    }
    return acc;
  }

  Values add_subblock(Routine& f, Subblock subblock, int vectors, Values acc) const {
    // Only a batch of a few vectors has panels much narrower than the widest.
    const i64 unroll = std::min(config_.number("unroll"), vectors + 1 < vectors_ ? 4 : INT32_MAX);
    const i64 whole = strips_.subblock() / unroll * unroll;
    if (whole > unroll) subblock.w.first = subblock.w.first.opaque();
    acc = f.loop(0, whole, unroll, acc, [&](const Value& first, Values so_far) {
      return add_columns(subblock, first, unroll, vectors, std::move(so_far));
    });
    return add_columns(subblock, whole, strips_.subblock() - whole, vectors, std::move(acc));
  }

  const LinearProblem& problem_;
  const Config& config_;
  const Elements elements_;
  const int lanes_;
  const int vectors_;  // of the widest panel
  const Strips strips_;
  Module module_;
  std::optional<WindowSquares> window_;
  // Offsets in scratch memory.
  i64 panel_ = 0;
  i64 acc_ = 0;
  i64 tile_ = 0;
  i64 widened_ = 0;
  // In accumulators.
  i64 column_pitch_ = 0;
  i64 vector_pitch_ = 0;
  i64 tile_pitch_ = 0;
  i64 kept_ = 0;  // rows of accumulators, for each half
};

}  // namespace

// It repeats the epilogue's code for each lane, and gains little beside a long one.
bool can_write_directly(const LinearProblem& problem) {
  const LinearParameters& options = problem.options();
  return (options.activation == Activation::none || options.activation == Activation::relu) &&
         !options.gated && !options.fp8_output && !options.norm_deferred;
}

Plan tile_plan(const LinearProblem& problem, const Config& config, Binding binding) {
  return TileKernel(problem, config, binding).plan();
}

}  // namespace maskforge::cpu
