#include "generator/cpu/linear/planes_kernel.h"

#include "generator/cpu/ir/elements.h"
#include "generator/cpu/ir/shuffles.h"
#include "generator/cpu/linear/runs.h"
#include "generator/cpu/linear/strips.h"
#include "generator/cpu/linear/window.h"
#include "generator/cpu/threads.h"

namespace maskforge::cpu {
namespace {

constexpr i64 kBandRows = 64;

class PlanesKernel {
 public:
  PlanesKernel(const WeightGradient& operation, const Target& target, const Config& config)
      : operation_(operation),
        parts_(operation.masks()),
        mask_(parts_.front()),
        spares_(operation.capacity() - operation.mask().blocks()),
        config_(config),
        inputs_(operation.options().dtype, cpu_architecture(target.arch)),
        outputs_(operation.gradient_dtype(), cpu_architecture(target.arch)),
        lanes_(inputs_.lanes()),
        planes_(mask_.block(), lanes_),
        chunk_(config.number("tokens")),
        // The spare line keeps the planes out of each other's cache sets.
        pitch_(chunk_ * planes_.width + kCacheLine / size_of(inputs_.accumulator())),
        band_(ceil_div(kBandRows, mask_.block().rows)),
        module_(config, Binding::live) {
    const i64 size = size_of(inputs_.accumulator());
    const auto add_planes = [&](i64 cols) {
      return module_.add_scratch(round_up(cols, lanes_) / planes_.width * pitch_ * size);
    };
    x_ = {WeightGradient::kX, WeightGradient::kXStride, mask_.shape().cols,
          add_planes(mask_.shape().cols + (operation.window() ? lanes_ : 0))};
    if (operation.window()) window_.emplace(*operation.window(), inputs_, module_);
    dy_ = {WeightGradient::kDy, WeightGradient::kDyStride, mask_.shape().rows,
           add_planes(band_ * mask_.block().rows + lanes_)};
    // They come last, so that the source does not depend on the capacity.
    if (outputs_.is_short()) {
      const i64 maximum = std::ranges::max(parts_, {}, &Mask::blocks).blocks() + spares_;
      acc_ = module_.add_scratch(ceil_div(maximum, tasks_of(config)) * block_values() * size);
    }
  }

  Plan plan() && {
    add_tables();
    const std::vector<std::string> chunk{"token", "tokens", "begin", "end"};
    define_for_runs(module_, experts(), "pack_x", chunk, [&](Routine& f, const Values& in) {
      if (window_) return pack_windows(f, in[0], in[1], in[2]);
      pack(f, x_, in, [&](const Value& index) {
        const Value square = f.table("squares")[index];
        return std::pair{square, square};
      });
    });
    define_for_runs(module_, experts(), "pack_dy", chunk, [&](Routine& f, const Values& in) {
      pack(f, dy_, in, [&](const Value& i) { return std::pair{i, i - in[2]}; });
    });
    for (int vectors = 1; vectors <= config_.number("vectors"); ++vectors) {
      module_.define(multiply_name(vectors), {"plane", "row", "origin", "tokens", "adds", "first"},
                     [&](Routine& f, const Values& in) {
                       multiply(f, {vectors, in[0], in[1], in[2], in[3], in[4], in[5]});
                     });
    }
    return std::move(module_).finish([&](Routine& f, const Values& in) {
      // A dense expert is one block, and so one task's. The tasks therefore rotate.
      for_runs(f, operation_, [&](const Run& run) {
        const Value own = experts() > 0 ? (in[0] + run.expert) % in[1] : in[0];
        run_task(f, run, run.expert * (tasks_of(config_) + 1) + own);
      });
    });
  }

 private:
  struct Operand {
    int buffer = 0;
    int stride = 0;
    i64 cols = 0;
    i64 planes = 0;  // their offset in scratch memory
  };

  // Some planes of one block row, over one chunk.
  struct Tile {
    int vectors;
    Value plane;   // the first, counted through all stored blocks
    Value row;     // the block row's first
    Value origin;  // the row with which dY's planes begin
    Value tokens;
    Value adds;         // to the accumulators that are there, unless it is 0
    Value first_block;  // of the task
  };

  static std::string multiply_name(int vectors) { return fmt::format("multiply{}", vectors); }
  i64 block_values() const { return mask_.block().rows * mask_.block().cols; }

  int experts() const { return operation_.options().experts; }

  // Each part is dealt to all tasks. Rows count within a part, and blocks through all parts.
  void add_tables() {
    const i64 tasks = tasks_of(config_);
    const Mask& all = operation_.mask();
    std::map<std::string, std::vector<u32>> tables{{"squares", {}}};
    const auto append = [&](const char* table, i64 entry) {
      tables[table].push_back(static_cast<u32>(entry));
    };
    i64 before = 0;
    for (const Mask& part : parts_) {
      const std::span<const i64> starts = part.row_start();
      for (i64 task = 0; task <= tasks; ++task) {
        const i64 begin = part.blocks() * task / tasks;
        const i64 end = std::min(part.blocks(), part.blocks() * (task + 1) / tasks);
        append("first_blocks", before + begin);
        append("first_spares", all.blocks() + spares_ * task / tasks);
        append("first_rows", std::ranges::upper_bound(starts, begin) - starts.begin() - 1);
        append("end_rows", std::ranges::lower_bound(starts, end) - starts.begin());
        append("square_starts", std::ssize(tables["squares"]));
        const auto columns = part.columns().subspan(begin, end - begin);
        if (window_) {
          window_->add_group(part, columns, {0, part.shape().cols});
          continue;
        }
        for (const i64 square : used_squares(part, columns, lanes_)) append("squares", square);
      }
      before += part.blocks();
    }
    tables["starts"].assign(all.row_start().begin(), all.row_start().end());
    tables["columns"].assign(all.columns().begin(), all.columns().end());
    tables["columns"].resize(all.blocks() + kMaxPlanes);  // for the prefetches
    tables["slots"].assign(operation_.slots().all().begin(), operation_.slots().all().end());
    tables["slots"].resize(operation_.capacity() + kMaxPlanes);
    for (const auto& [name, entries] : tables) module_.add_table(name, entries, UINT32_MAX);
    if (window_) window_->add_tables(module_);
  }

  void run_task(Routine& f, const Run& run, const Value& task) const {
    const auto own = [&](const char* table) {
      return std::pair{f.table(table)[task], f.table(table)[task + 1]};
    };
    const std::pair blocks = own("first_blocks");
    const std::pair squares = own("square_starts");
    const Value last = run.end(f);
    const Value accumulates = f.scalar(WeightGradient::kAccumulate);
    // An empty run has one empty chunk, whose accumulators are zero.
    f.loop(run.begin, max(last, run.begin + 1), chunk_, [&](const Value& token) {
      const Value iteration = planes_.unroll * planes_.depth;
      const Value tokens = (min(last - token, chunk_) + iteration - 1) / iteration * iteration;
      const Value done = token - run.begin;
      const Value adds = outputs_.is_short() ? done : done | accumulates;
      run.call(f, "pack_x", {token, tokens, window_ ? task : squares.first, squares.second}, last);
      const Value end_row = f.table("end_rows")[task];
      f.loop(f.table("first_rows")[task], end_row, band_, [&](const Value& band) {
        run_band(f, band, min(band + band_, end_row), blocks, {run, token, tokens, adds});
      });
    });
    if (outputs_.is_short()) round_accumulators(f, blocks.first, blocks.second);
    f.when(run.invalid, [&] { fill(f, blocks, kNan); });
    f.when(equal(accumulates, 0), [&] { fill(f, own("first_spares"), 0); });
  }

  void fill(Routine& f, const std::pair<Value, Value>& blocks, const Value& literal) const {
    for_gradients(f, blocks.first, blocks.second,
                  [&](const Pointer& dw, const Value& /*index*/, int lanes) {
                    outputs_.store(dw, f.constant({outputs_.accumulator(), lanes}, literal));
                  });
  }

  struct Chunk {
    const Run& run;
    Value token, tokens, adds;
  };

  void run_band(Routine& f, const Value& begin, const Value& end,
                const std::pair<Value, Value>& blocks, const Chunk& chunk) const {
    const i64 height = mask_.block().rows;
    const int widest = config_.number("vectors");
    const Pointer starts = f.table("starts") + chunk.run.expert * mask_.grid().rows;
    f.when(less(starts[begin], starts[end]), [&] {
      const Value square = begin * height / lanes_;
      const Value end_square = (min(end * height, dy_.cols) + (lanes_ - 1)) / lanes_;
      chunk.run.call(f, "pack_dy", {chunk.token, chunk.tokens, square, end_square}, chunk.run.last);
      f.loop(begin, end, 1, [&](const Value& row) {
        const Value first = max(starts[row], blocks.first) * planes_.per_block;
        const Value last = min(starts[row + 1], blocks.second) * planes_.per_block;
        f.loop(first, last, widest, [&](const Value& plane) {
          for (int vectors = 1; vectors <= widest; ++vectors) {
            f.when(equal(min(last - plane, widest), vectors), [&] {
              f.call(multiply_name(vectors), {plane, row * height, square * lanes_, chunk.tokens,
                                              chunk.adds, blocks.first});
            });
          }
        });
      });
    });
  }

  // `given` is the chunk's first token and its tokens, and a range of indices. For each of those,
  // `locate` gives a square of the operand and its place among the planes'. Tokens past the run
  // are zero.
  void pack(Routine& f, const Operand& operand, const Values& given,
            const std::function<std::pair<Value, Value>(const Value& index)>& locate) const {
    const Value last = experts() > 0 ? given[4] : f.scalar(WeightGradient::kBatch);
    f.loop(0, given[1], lanes_, [&](const Value& offset) {
      std::vector<Pointer> rows;
      Values present;
      for (int i = 0; i < lanes_; ++i) {
        const Value token = given[0] + offset + i;
        rows.push_back(f.buffer(operand.buffer, inputs_.stored()) +
                       min(token, last - 1) * f.scalar(operand.stride));
        present.push_back(first_lanes((last - token) * lanes_, {inputs_.accumulator(), lanes_}));
      }
      const Pointer planes =
          f.scratch(operand.planes, inputs_.accumulator()) + offset * planes_.width;
      f.loop(given[2], given[3], 1, [&](const Value& index) {
        const std::pair square = locate(index);
        const Value col = square.first * lanes_;
        const Pointer to = planes + square.second * (planes_.depth * pitch_);
        const auto copy = [&](int count) { copy_square(rows, present, col, count, to); };
        const auto rest = static_cast<int>(operand.cols % lanes_);
        f.when(
            rest == 0 ? 1 : less(col, operand.cols - rest), [&] { copy(lanes_); },
            [&] { copy(rest); });
      });
    });
  }

  void pack_windows(Routine& f, const Value& first, const Value& tokens, const Value& task) const {
    const Value last = f.scalar(WeightGradient::kBatch);
    f.loop(0, tokens, lanes_, [&](const Value& offset) {
      Values own;
      Values present;
      for (int i = 0; i < lanes_; ++i) {
        const Value token = first + offset + i;
        own.push_back(min(token, last - 1));
        present.push_back(first_lanes((last - token) * lanes_, {inputs_.accumulator(), lanes_}));
      }
      const Pointer planes = f.scratch(x_.planes, inputs_.accumulator()) + offset * planes_.width;
      window_.value().for_each(
          f, task, own, [&](const Value& col, const std::vector<Pointer>& rows, int count) {
            copy_square(rows, present, 0, count, planes + col / planes_.width * pitch_);
          });
    });
  }

  // `count` columns of each row, from `col` on.
  void copy_square(std::span<const Pointer> rows, const Values& present, const Value& col,
                   int count, const Pointer& to) const {
    for (int first = 0; first < lanes_; first += planes_.depth) {
      Values loaded;
      for (int i = first; i < first + planes_.depth; ++i) {
        loaded.push_back(select(present[i], inputs_.load(rows[i] + col, count, lanes_), 0));
      }
      i64 plane = 0;
      for (const Value& vector : interleave(std::move(loaded))) {
        (to + (plane++ * pitch_ + first * planes_.width)).store(vector);
      }
    }
  }

  // The spare slots count as blocks that follow the stored ones.
  Pointer gradient(Routine& f, const Value& block) const {
    return f.buffer(WeightGradient::kDw, outputs_.stored()) +
           f.table("slots")[block] * block_values();
  }

  // Covers some blocks of dW with vectors. `index` counts their values.
  void for_gradients(
      Routine& f, const Value& begin, const Value& end,
      const std::function<void(const Pointer& dw, const Value& index, int lanes)>& body) const {
    f.loop(begin, end, 1, [&](const Value& block) {
      const Pointer dw = gradient(f, block);
      const Value first = (block - begin) * block_values();
      i64 done = 0;
      for (int lanes = lanes_; lanes > 0; lanes /= 2) {
        const i64 whole = block_values() / lanes * lanes;
        f.loop(std::exchange(done, whole), whole, lanes,
               [&](const Value& at) { body(dw + at, first + at, lanes); });
      }
    });
  }

  void round_accumulators(Routine& f, const Value& begin, const Value& end) const {
    const auto round = [&](bool adds) {
      for_gradients(f, begin, end, [&](const Pointer& dw, const Value& index, int lanes) {
        const Value acc = (f.scratch(acc_, inputs_.accumulator()) + index).load(lanes);
        outputs_.store(dw, adds ? acc + outputs_.load(dw, lanes) : acc);
      });
    };
    f.when(
        equal(f.scalar(WeightGradient::kAccumulate), 0), [&] { round(false); },
        [&] { round(true); });
  }

  // One plane of a stored block.
  struct Subblock {
    Value col;
    Pointer x;  // past a ragged edge, any other plane
    Pointer acc;
  };

  Subblock subblock_at(Routine& f, const Tile& tile, int vector) const {
    const Value block = (tile.plane + vector) / planes_.per_block;
    const Value part = (tile.plane + vector) % planes_.per_block;
    const Value plane = f.table("columns")[block] * planes_.per_block + part;
    const Pointer acc = outputs_.is_short() ? f.scratch(acc_, inputs_.accumulator()) +
                                                  (block - tile.first_block) * block_values()
                                            : gradient(f, block);
    const Value packed = is_ragged() ? min(plane, (x_.cols - 1) / planes_.width) : plane;
    return {plane * planes_.width, f.scratch(x_.planes, inputs_.accumulator()) + packed * pitch_,
            acc + part * planes_.width};
  }

  bool is_ragged() const {
    return x_.cols % mask_.block().cols != 0 || dy_.cols % mask_.block().rows != 0;
  }

  // The planes stay in the first cache while the block's strips pass them.
  void multiply(Routine& f, const Tile& tile) const {
    std::vector<Subblock> subblocks;
    std::vector<Pointer> later;  // the next tile's planes, of which each strip prefetches a part
    for (int vector = 0; vector < tile.vectors; ++vector) {
      subblocks.push_back(subblock_at(f, tile, vector));
      if (config_.number("prefetch_x") != 0) {
        later.push_back(subblock_at(f, tile, tile.vectors + vector).x);
      }
    }
    const int height = config_.number("rows");
    const i64 rows = mask_.block().rows;
    const auto strip = [&](const Value& first, int count) {
      for (const Subblock& subblock : subblocks) {
        const Pointer acc = subblock.acc + first * mask_.block().cols;
        const i64 step = ceil_div(kCacheLine / size_of(acc.element), mask_.block().cols);
        for (i64 row = 0; row < count; row += step) (acc + row * mask_.block().cols).prefetch(1);
      }
      const Values acc = sum_products(f, tile, subblocks, later, first, count);
      f.when(
          equal(tile.adds, 0), [&] { store(tile, subblocks, first, acc, false); },
          [&] { store(tile, subblocks, first, acc, true); });
    };
    f.loop(0, rows - rows % height, height, [&](const Value& first) { strip(first, height); });
    if (rows % height != 0) strip(rows - rows % height, static_cast<int>(rows % height));
  }

  // For each subblock, the accumulators of `height` rows from the block's row `first`.
  Values sum_products(Routine& f, const Tile& tile, std::span<const Subblock> subblocks,
                      std::span<const Pointer> later, const Value& first, int height) const {
    std::vector<Pointer> dy;
    for (int i = 0; i < height; ++i) {
      const Value in_matrix = tile.row + first + i;
      const Value row = (is_ragged() ? min(in_matrix, dy_.cols - 1) : in_matrix) - tile.origin;
      dy.push_back(f.scratch(dy_.planes, inputs_.accumulator()) +
                   (row / planes_.width * pitch_ + row % planes_.width * planes_.depth));
    }
    const i64 iteration = i64{planes_.unroll} * lanes_;
    const i64 strips = ceil_div(mask_.block().rows, config_.number("rows"));
    const Value length = tile.tokens * planes_.width;
    // The last of the carried values is how far the prefetches have come.
    Values carried(subblocks.size() * height, f.constant({inputs_.accumulator(), lanes_}, 0));
    carried.push_back(first / config_.number("rows") * length / strips);
    carried = f.loop(0, length, iteration, carried, [&](const Value& start, Values acc) {
      for (const Pointer& plane : later) (plane + acc.back()).prefetch(ceil_div(iteration, strips));
      acc.back() = acc.back() + ceil_div(iteration, strips);
      for (i64 step = 0; step < iteration; step += lanes_) {
        Values x;
        for (const Subblock& subblock : subblocks)
          x.push_back((subblock.x + start + step).load_in_order(lanes_));
        for (int row = 0; row < height; ++row) {
          const Value factor = (dy[row] + start + step).broadcast(lanes_, planes_.depth);
          for (int i = 0; i < std::ssize(x); ++i) {
            acc[i * height + row] = multiply_add(x[i], factor, acc[i * height + row]);
          }
        }
      }
      return acc;
    });
    carried.pop_back();
    return carried;
  }

  void store(const Tile& tile, std::span<const Subblock> subblocks, const Value& first,
             const Values& acc, bool adds) const {
    const auto height = static_cast<int>(acc.size() / subblocks.size());
    // Rows that follow each other in memory are written at once.
    const int together = planes_.per_block == 1 && !is_ragged() ? planes_.depth : 1;
    auto own = acc.begin();
    for (const Subblock& subblock : subblocks) {
      const Values totals = sum_segments({own, own + height}, planes_.depth);
      own += height;
      for (int row = 0; row < height; row += together) {
        Value total = slice(totals[row / planes_.depth], row % planes_.depth * planes_.width,
                            std::min(together, height - row) * planes_.width);
        if (is_ragged()) {
          const Value cols =
              select(less(tile.row + first + row, dy_.cols), x_.cols - subblock.col, 0);
          total = select(first_lanes(cols, total.type()), total, 0);
        }
        const Pointer to = subblock.acc + (first + row) * mask_.block().cols;
        to.store(adds ? total + to.load(total.lanes()) : total);
      }
    }
  }

  const WeightGradient& operation_;
  const std::vector<Mask> parts_;
  const Mask& mask_;  // for the shape and the block of a part
  const i64 spares_;  // blocks
  const Config& config_;
  const Elements inputs_;
  const Elements outputs_;
  const int lanes_;
  const Planes planes_;
  const i64 chunk_;  // tokens
  const i64 pitch_;  // of the planes, in accumulators
  const i64 band_;   // block rows
  Module module_;
  std::optional<WindowSquares> window_;
  Operand x_;
  Operand dy_;
  i64 acc_ = 0;  // in scratch memory, for a gradient that is narrower than they are
};

}  // namespace

Plan planes_plan(const WeightGradient& operation, const Target& target, const Config& config) {
  return PlanesKernel(operation, target, config).plan();
}

}  // namespace maskforge::cpu
