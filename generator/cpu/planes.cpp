// The family for the gradient of the weights, a sum of outer products over the tokens. A task owns
// equally many stored blocks. For each chunk of the batch it copies X, and dY a band at a time, to
// planes of a few columns. A tile of sums takes a strip of dY's rows, and any planes of X that the
// block row needs. Where a block is narrower than a vector, the lanes hold several tokens too.

#include <cmath>
#include <numeric>

#include "generator/cpu/elements.h"
#include "generator/cpu/families.h"
#include "generator/cpu/shuffles.h"
#include "generator/cpu/strips.h"
#include "generator/cpu/threads.h"
#include "problem/weight_gradient.h"

namespace maskforge::cpu {
namespace {

constexpr int kMostVectors = 6;
constexpr i64 kBandRows = 64;

// A plane holds `width` columns of a chunk. Each of its vectors has `depth` tokens of the first
// column, then of the second, and so on.
struct Planes {
  Planes(Shape block, int lanes)
      : width(static_cast<int>(std::gcd(block.cols, lanes))),
        depth(lanes / width),
        per_block(block.cols / width),
        unroll(depth <= 2 ? 4 : 2) {}

  int width;
  int depth;
  i64 per_block;
  int unroll;  // vectors in one turn of the inner loop
};

class PlanesKernel {
 public:
  PlanesKernel(const WeightGradient& operation, const Target& target, const Config& config)
      : mask_(operation.mask()),
        capacity_(operation.capacity()),
        config_(config),
        inputs_(operation.options().dtype, cpu_architecture(target.arch)),
        outputs_(operation.gradient_dtype(), cpu_architecture(target.arch)),
        lanes_(inputs_.lanes()),
        planes_(mask_.block(), lanes_),
        chunk_(config.number("tokens")),
        // The spare line keeps the planes out of each other's cache sets.
        pitch_(chunk_ * planes_.width + kCacheLine / size_of(inputs_.sum())),
        band_(ceil_div(kBandRows, mask_.block().rows)),
        module_(config, Binding::live) {
    const i64 size = size_of(inputs_.sum());
    const auto add_planes = [&](i64 cols) {
      return module_.add_scratch(round_up(cols, lanes_) / planes_.width * pitch_ * size);
    };
    x_ = {WeightGradient::kX, WeightGradient::kXStride, mask_.shape().cols,
          add_planes(mask_.shape().cols)};
    dy_ = {WeightGradient::kDy, WeightGradient::kDyStride, mask_.shape().rows,
           add_planes(band_ * mask_.block().rows + lanes_)};
    // They come last, so that the source does not depend on the capacity.
    if (outputs_.is_short()) {
      sums_ = module_.add_scratch(ceil_div(capacity_, tasks_of(config)) * block_values() * size);
    }
  }

  Plan plan() && {
    add_tables();
    module_.define("pack_x", {"token", "tokens", "begin", "end"},
                   [&](Routine& f, const Values& in) {
                     pack(f, x_, in, [&](const Value& index) {
                       const Value square = f.table("squares")[index];
                       return std::pair{square, square};
                     });
                   });
    module_.define("pack_dy", {"token", "tokens", "begin", "end"},
                   [&](Routine& f, const Values& in) {
                     pack(f, dy_, in, [&](const Value& i) { return std::pair{i, i - in[2]}; });
                   });
    for (int vectors = 1; vectors <= config_.number("vectors"); ++vectors) {
      module_.define(multiply_name(vectors), {"plane", "row", "origin", "tokens", "adds", "first"},
                     [&](Routine& f, const Values& in) {
                       multiply(f, {vectors, in[0], in[1], in[2], in[3], in[4], in[5]});
                     });
    }
    return std::move(module_).finish(config_.number("threads"), tasks_of(config_),
                                     [&](Routine& f, const Values& in) { run_task(f, in[0]); });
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
    Value adds;         // to the sums that are there, unless it is 0
    Value first_block;  // of the task
  };

  static std::string multiply_name(int vectors) { return fmt::format("multiply{}", vectors); }
  i64 block_values() const { return mask_.block().rows * mask_.block().cols; }

  void add_tables() {
    const i64 tasks = tasks_of(config_);
    const std::span<const i64> starts = mask_.row_start();
    std::map<std::string, std::vector<u32>> tables{{"squares", {}}};
    const auto append = [&](const char* table, i64 entry) {
      tables[table].push_back(static_cast<u32>(entry));
    };
    for (i64 task = 0; task <= tasks; ++task) {
      const i64 begin = mask_.blocks() * task / tasks;
      const i64 end = std::min(mask_.blocks(), mask_.blocks() * (task + 1) / tasks);
      append("first_blocks", begin);
      append("first_spares", mask_.blocks() + (capacity_ - mask_.blocks()) * task / tasks);
      append("first_rows", std::ranges::upper_bound(starts, begin) - starts.begin() - 1);
      append("end_rows", std::ranges::lower_bound(starts, end) - starts.begin());
      append("square_starts", std::ssize(tables["squares"]));
      for (const i64 square :
           used_squares(mask_, mask_.columns().subspan(begin, end - begin), lanes_)) {
        append("squares", square);
      }
    }
    tables["starts"].assign(starts.begin(), starts.end());
    tables["columns"].assign(mask_.columns().begin(), mask_.columns().end());
    tables["columns"].resize(mask_.blocks() + kMostVectors);  // for the prefetches
    for (const auto& [name, entries] : tables) module_.add_table(name, entries, UINT32_MAX);
  }

  void run_task(Routine& f, const Value& task) const {
    const auto own = [&](const char* table) {
      return std::pair{f.table(table)[task], f.table(table)[task + 1]};
    };
    const std::pair blocks = own("first_blocks");
    const std::pair squares = own("square_starts");
    const Value batch = f.scalar(WeightGradient::kBatch);
    const Value accumulates = f.scalar(WeightGradient::kAccumulate);
    // An empty batch has one empty chunk, whose sums are zero.
    f.loop(0, max(batch, 1), chunk_, [&](const Value& token) {
      const Value turn = planes_.unroll * planes_.depth;
      const Value tokens = (min(batch - token, chunk_) + turn - 1) / turn * turn;
      const Value adds = outputs_.is_short() ? token : token | accumulates;
      f.call("pack_x", {token, tokens, squares.first, squares.second});
      const Value end_row = f.table("end_rows")[task];
      f.loop(f.table("first_rows")[task], end_row, band_, [&](const Value& band) {
        run_band(f, band, min(band + band_, end_row), blocks, {token, tokens, adds});
      });
    });
    if (outputs_.is_short()) round_sums(f, blocks.first, blocks.second);
    f.when(equal(accumulates, 0), [&] {
      const std::pair spares = own("first_spares");
      const Pointer dw = gradient(f, spares.first);
      f.loop_by_vectors((spares.second - spares.first) * block_values(), lanes_,
                        [&](const Value& at, int lanes) {
                          (dw + at).store(f.constant({outputs_.stored(), lanes}, 0));
                        });
    });
  }

  struct Chunk {
    Value token, tokens, adds;
  };

  void run_band(Routine& f, const Value& begin, const Value& end,
                const std::pair<Value, Value>& blocks, const Chunk& chunk) const {
    const i64 height = mask_.block().rows;
    const int widest = config_.number("vectors");
    const Pointer starts = f.table("starts");
    f.when(less(starts[begin], starts[end]), [&] {
      const Value square = begin * height / lanes_;
      f.call("pack_dy", {chunk.token, chunk.tokens, square,
                         (min(end * height, dy_.cols) + (lanes_ - 1)) / lanes_});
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
  // `locate` gives a square of the operand and its place among the planes'. Tokens past the batch
  // are zero.
  void pack(Routine& f, const Operand& operand, const Values& given,
            const std::function<std::pair<Value, Value>(const Value& index)>& locate) const {
    const Value batch = f.scalar(WeightGradient::kBatch);
    f.loop(0, given[1], lanes_, [&](const Value& offset) {
      std::vector<Pointer> rows;
      Values present;
      for (int i = 0; i < lanes_; ++i) {
        const Value token = given[0] + offset + i;
        rows.push_back(f.buffer(operand.buffer, inputs_.stored()) +
                       min(token, batch - 1) * f.scalar(operand.stride));
        present.push_back(first_lanes((batch - token) * lanes_, {inputs_.sum(), lanes_}));
      }
      const Pointer planes = f.scratch(operand.planes, inputs_.sum()) + offset * planes_.width;
      f.loop(given[2], given[3], 1, [&](const Value& index) {
        const std::pair square = locate(index);
        const Value col = square.first * lanes_;
        const Pointer to = planes + square.second * (planes_.depth * pitch_);
        const auto copy = [&](int count) {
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
        };
        const auto rest = static_cast<int>(operand.cols % lanes_);
        f.when(
            rest == 0 ? 1 : less(col, operand.cols - rest), [&] { copy(lanes_); },
            [&] { copy(rest); });
      });
    });
  }

  Pointer gradient(Routine& f, const Value& block) const {
    return f.buffer(WeightGradient::kDw, outputs_.stored()) + block * block_values();
  }

  void round_sums(Routine& f, const Value& begin, const Value& end) const {
    const Pointer dw = gradient(f, begin);
    const auto round = [&](bool adds) {
      f.loop_by_vectors((end - begin) * block_values(), lanes_, [&](const Value& at, int lanes) {
        const Value sums = (f.scratch(sums_, inputs_.sum()) + at).load(lanes);
        outputs_.store(dw + at, adds ? sums + outputs_.load(dw + at, lanes) : sums);
      });
    };
    f.when(
        equal(f.scalar(WeightGradient::kAccumulate), 0), [&] { round(false); },
        [&] { round(true); });
  }

  // One plane of a stored block.
  struct Piece {
    Value col;
    Pointer x;  // past a ragged edge, any other plane
    Pointer sums;
  };

  Piece piece_at(Routine& f, const Tile& tile, int vector) const {
    const Value block = (tile.plane + vector) / planes_.per_block;
    const Value part = (tile.plane + vector) % planes_.per_block;
    const Value plane = f.table("columns")[block] * planes_.per_block + part;
    const Pointer sums = outputs_.is_short() ? f.scratch(sums_, inputs_.sum()) +
                                                   (block - tile.first_block) * block_values()
                                             : gradient(f, block);
    const Value packed = is_ragged() ? min(plane, (x_.cols - 1) / planes_.width) : plane;
    return {plane * planes_.width, f.scratch(x_.planes, inputs_.sum()) + packed * pitch_,
            sums + part * planes_.width};
  }

  bool is_ragged() const {
    return x_.cols % mask_.block().cols != 0 || dy_.cols % mask_.block().rows != 0;
  }

  // The planes stay in the first cache while the block's strips pass them.
  void multiply(Routine& f, const Tile& tile) const {
    std::vector<Piece> pieces;
    std::vector<Pointer> later;  // the next tile's planes, of which each strip prefetches a part
    for (int vector = 0; vector < tile.vectors; ++vector) {
      pieces.push_back(piece_at(f, tile, vector));
      if (config_.number("prefetch_x") != 0) {
        later.push_back(piece_at(f, tile, tile.vectors + vector).x);
      }
    }
    const int height = config_.number("rows");
    const i64 rows = mask_.block().rows;
    const auto strip = [&](const Value& first, int count) {
      for (const Piece& piece : pieces) {
        const Pointer sums = piece.sums + first * mask_.block().cols;
        const i64 step = ceil_div(kCacheLine / size_of(sums.element), mask_.block().cols);
        for (i64 row = 0; row < count; row += step) (sums + row * mask_.block().cols).prefetch(1);
      }
      const Values sums = sum_products(f, tile, pieces, later, first, count);
      f.when(
          equal(tile.adds, 0), [&] { store(tile, pieces, first, sums, false); },
          [&] { store(tile, pieces, first, sums, true); });
    };
    f.loop(0, rows - rows % height, height, [&](const Value& first) { strip(first, height); });
    if (rows % height != 0) strip(rows - rows % height, static_cast<int>(rows % height));
  }

  // For each piece, the sums of `height` rows from the block's row `first`.
  Values sum_products(Routine& f, const Tile& tile, std::span<const Piece> pieces,
                      std::span<const Pointer> later, const Value& first, int height) const {
    std::vector<Pointer> dy;
    for (int i = 0; i < height; ++i) {
      const Value in_matrix = tile.row + first + i;
      const Value row = (is_ragged() ? min(in_matrix, dy_.cols - 1) : in_matrix) - tile.origin;
      dy.push_back(f.scratch(dy_.planes, inputs_.sum()) +
                   (row / planes_.width * pitch_ + row % planes_.width * planes_.depth));
    }
    const i64 turn = i64{planes_.unroll} * lanes_;
    const i64 strips = ceil_div(mask_.block().rows, config_.number("rows"));
    const Value length = tile.tokens * planes_.width;
    // The last of the carried values is how far the prefetches have come.
    Values carried(pieces.size() * height, f.constant({inputs_.sum(), lanes_}, 0));
    carried.push_back(first / config_.number("rows") * length / strips);
    carried = f.loop(0, length, turn, carried, [&](const Value& start, Values sums) {
      for (const Pointer& plane : later) (plane + sums.back()).prefetch(ceil_div(turn, strips));
      sums.back() = sums.back() + ceil_div(turn, strips);
      for (i64 step = 0; step < turn; step += lanes_) {
        Values x;
        for (const Piece& piece : pieces) x.push_back((piece.x + start + step).load(lanes_));
        for (int row = 0; row < height; ++row) {
          const Value factor = (dy[row] + start + step).broadcast(lanes_, planes_.depth);
          for (int i = 0; i < std::ssize(x); ++i) {
            sums[i * height + row] = multiply_add(x[i], factor, sums[i * height + row]);
          }
        }
      }
      return sums;
    });
    carried.pop_back();
    return carried;
  }

  void store(const Tile& tile, std::span<const Piece> pieces, const Value& first,
             const Values& sums, bool adds) const {
    const auto height = static_cast<int>(sums.size() / pieces.size());
    // Rows that follow each other in memory are written at once.
    const int together = planes_.per_block == 1 && !is_ragged() ? planes_.depth : 1;
    auto own = sums.begin();
    for (const Piece& piece : pieces) {
      const Values totals = sum_segments({own, own + height}, planes_.depth);
      own += height;
      for (int row = 0; row < height; row += together) {
        Value total = slice(totals[row / planes_.depth], row % planes_.depth * planes_.width,
                            std::min(together, height - row) * planes_.width);
        if (is_ragged()) {
          const Value cols = select(less(tile.row + first + row, dy_.cols), x_.cols - piece.col, 0);
          total = select(first_lanes(cols, total.type()), total, 0);
        }
        const Pointer to = piece.sums + (first + row) * mask_.block().cols;
        to.store(adds ? total + to.load(total.lanes()) : total);
      }
    }
  }

  const Mask& mask_;
  const i64 capacity_;
  const Config& config_;
  const Elements inputs_;
  const Elements outputs_;
  const int lanes_;
  const Planes planes_;
  const i64 chunk_;  // tokens
  const i64 pitch_;  // of the planes, in sums
  const i64 band_;   // block rows
  Module module_;
  Operand x_;
  Operand dy_;
  i64 sums_ = 0;  // in scratch memory, for a gradient that is narrower than they are
};

double estimate_us(const Mask& mask, const Elements& elements, i64 batch, const Target& target,
                   const Config& config) {
  const Planes planes(mask.block(), elements.lanes());
  const double vectors = config.number("vectors");
  const double chunk = static_cast<double>(std::min<i64>(batch, config.number("tokens")));
  const auto strips = static_cast<double>(ceil_div(mask.block().rows, config.number("rows")));
  const double rows = static_cast<double>(mask.block().rows) / strips;
  const double column_bytes = chunk * size_of(elements.sum());
  const auto cols = static_cast<double>(mask.shape().cols);

  // Two multiply-adds and two loads a clock, and a latency of four. The first strip brings X.
  const double x_bytes = vectors * elements.lanes() * size_of(elements.sum());
  const double bytes_per_clock = column_bytes * cols <= 0.6 * target.shared_bytes ? 24 : 10;
  const double load_clocks = std::max((rows + vectors) / 2, x_bytes / bytes_per_clock / strips);
  const double step_clocks =
      (std::max({rows * vectors / 2, load_clocks, 4.2}) + 0.15 * load_clocks) *
      (1.03 - 0.03 * config.number("prefetch_x"));
  const double tile_clocks =
      chunk / planes.depth * step_clocks + 30 + rows * vectors * (planes.depth > 1 ? 3 : 2);
  const double tiles = static_cast<double>(mask.blocks() * planes.per_block) / vectors +
                       static_cast<double>(mask.grid().rows) * (vectors - 1) / (3 * vectors);
  const double chunks = std::ceil(static_cast<double>(batch) / chunk);
  const double pack_clocks = 4 * static_cast<double>(batch) / elements.lanes();  // for a column
  return launch_us(
      config,
      chunks * tiles * strips * tile_clocks + pack_clocks * static_cast<double>(mask.shape().rows),
      pack_clocks * cols);
}

// Up to one that holds the batch. A longer chunk adds to the gradient less often, but its planes
// leave the caches.
std::vector<int> chunk_lengths(i64 batch, i64 token_bytes, const Target& target) {
  constexpr int kShortest = 32;
  constexpr int kLongest = 512;
  std::vector lengths{kShortest};
  while (lengths.back() < std::min<i64>(batch, kLongest) &&
         lengths.back() * token_bytes <= i64{4} * target.shared_bytes) {
    lengths.push_back(2 * lengths.back());
  }
  return lengths;
}

class PlanesFamily final : public Family {
  std::string name() const override { return "planes"; }

  std::vector<Candidate> candidates(const Problem& problem, const Target& target) const override {
    const auto* const operation = dynamic_cast<const WeightGradient*>(problem.operation.get());
    if (operation == nullptr) return {};
    const Mask& mask = operation->mask();
    const CpuArchitecture& architecture = cpu_architecture(target.arch);
    const Elements elements(operation->options().dtype, architecture);
    SearchSpace space({name(), Layout::bsr, {}});
    space.vary("vectors", {2, 3, 4, kMostVectors});
    // Each row and each plane takes a register for its address.
    space.vary("rows", [&](const Config& so_far) {
      const int most = (architecture.vector_registers - 1) / so_far.number("vectors") - 1;
      return strip_heights(mask.block(), std::min(most, 8));
    });
    space.vary("tokens", [&](const Config& /*so_far*/) {
      return chunk_lengths(problem.batch, mask.shape().cols * size_of(elements.sum()), target);
    });
    space.vary("prefetch_x", {0, 1});
    vary_threads(space, operation->options().threads, target);
    std::vector<Candidate> found;
    for (const Config& config : space.configs()) {
      found.push_back({config, estimate_us(mask, elements, problem.batch, target, config), true});
    }
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding /*binding*/) const override {
    return PlanesKernel(dynamic_cast<const WeightGradient&>(*problem.operation), target, config)
        .plan();
  }
};

}  // namespace

const Family& planes_family() {
  static const PlanesFamily kFamily;
  return kFamily;
}

}  // namespace maskforge::cpu
