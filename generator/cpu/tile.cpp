// The family for large batches. A task transposes a panel of tokens into scratch memory, so that
// vectors run along the tokens and any block shape fills them. It keeps the sums of one strip in
// registers and broadcasts each weight, and transposes finished groups of rows back.

#include <numeric>

#include "generator/cpu/families.h"
#include "generator/cpu/linear_parts.h"
#include "generator/cpu/shuffles.h"
#include "generator/cpu/strips.h"

namespace maskforge::cpu {
namespace {

constexpr int kMostVectors = 8;
// In the unrolled loop of the widest panel. It bounds the time of a compile.
constexpr int kMostProducts = 256;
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
    const i64 size = size_of(elements_.sum());
    const i64 group = round_up(strips_.group_rows(), lanes_);
    // Sums that several slabs add to are kept for all rows.
    const i64 kept = group + (strips_.slabs() > 1 ? problem.mask.shape().rows : 0);
    // Each vector of a panel gets a plane of its own where a piece then spans whole cache lines.
    // The spare columns keep the planes out of each other's cache sets.
    constexpr i64 kSpareCols = 20;
    const bool planar = strips_.piece() * lanes_ * size >= 128;
    column_pitch_ = planar ? lanes_ : tokens();
    vector_pitch_ = planar ? (strips_.slab_cols() + kSpareCols) * lanes_ : lanes_;
    panel_ = module_.add_scratch((strips_.slab_cols() + kSpareCols) * tokens() * size);
    sums_ = module_.add_scratch(kept * tokens() * size);
    tile_ = module_.add_scratch(group * tokens() * size);
    tile_pitch_ = group;
    if (elements_.is_short()) {
      widened_ = module_.add_scratch(config.number("rows") * strips_.slab_cols() * size);
    }
  }

  Plan plan() && {
    constexpr i64 kRowCost = 16;
    strips_.add_tables(module_, kRowCost);
    add_square_tables();
    module_.define("pack", {"token", "vectors", "slab"},
                   [&](Routine& f, const Values& given) { pack(f, given[0], given[1], given[2]); });
    for (int vectors = 1; vectors <= vectors_; ++vectors) {
      module_.define(multiply_name(vectors), {"begin", "end", "slab", "origin", "token"},
                     [&](Routine& f, const Values& given) {
                       strips_.for_strips(f, given[0], given[1], given[2], [&](const auto& strip) {
                         prefetch_outputs(f, strip, given[4], vectors);
                         multiply(f, strip, vectors, given[2], given[3]);
                       });
                     });
    }
    module_.define("unpack", {"first", "rows", "vectors"}, [&](Routine& f, const Values& given) {
      unpack(f, given[0], given[1], given[2]);
    });
    if (has_short_epilogue()) {
      module_.define("write", {"token", "tokens", "row", "rows", "first"},
                     [&](Routine& f, const Values& given) { write(f, given[4], given); });
    }
    define_finish(module_, problem_, tile_, tile_pitch_);
    return std::move(module_).finish(
        config_.number("threads"), tasks_of(config_),
        [&](Routine& f, const Values& given) { run_task(f, given[0], given[1]); });
  }

 private:
  struct Piece {
    Pointer x;
    Patch w;
    std::optional<Pointer> later_x;  // is prefetched, since no hardware foresees the next column
  };

  static std::string multiply_name(int vectors) { return fmt::format("multiply{}", vectors); }
  i64 tokens() const { return i64{vectors_} * lanes_; }

  // The batch's vectors are spread evenly over the panels. The panels, each with all of its shares
  // of rows, form one line of work, of which every task takes an equal stretch, whatever the batch.
  void run_task(Routine& f, const Value& task, const Value& tasks) const {
    const Value vectors = (f.scalar(Linear::kBatch) + (lanes_ - 1)) / lanes_;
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
          return strips_.first_strip_of_share(f, min(share, Strips::kShares));
        };
        const Value begin = strip_at(from);
        const Value end = strip_at(to);
        f.when(less(begin, end), [&] { run_panel(f, first * lanes_, width, begin, end); });
      });
    });
  }

  void run_panel(Routine& f, const Value& token, const Value& width, const Value& begin,
                 const Value& end) const {
    const Value count = min(width * lanes_, f.scalar(Linear::kBatch) - token);
    f.loop(0, strips_.slabs(), 1, [&](const Value& slab) {
      f.call("pack", {token, width, slab});
      strips_.for_groups(f, begin, end, [&](const Strips::Group& group) {
        const Value origin = strips_.slabs() > 1 ? 0 : group.row;
        for (int vectors = 1; vectors <= vectors_; ++vectors) {
          f.when(equal(width, vectors), [&] {
            f.call(multiply_name(vectors), {group.begin, group.end, slab, origin, token});
          });
        }
        f.when(equal(slab, strips_.slabs() - 1), [&] {
          f.when(
              can_write(f, count, group.rows),
              [&] {
                f.call("write", {token, count, group.row, group.rows, group.row - origin});
              },
              [&] {
                f.call("unpack", {group.row - origin, group.rows, width});
                f.call("finish", {token, count, group.row, group.rows});
              });
        });
      });
    });
  }

  // X is transposed in squares of a vector's length. These are the whole ones that any block needs.
  void add_square_tables() {
    const Mask& mask = problem_.mask;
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

  // Lanes past the batch repeat its last token, and columns past the matrix are zero.
  void pack(Routine& f, const Value& token, const Value& vectors, const Value& slab) const {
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
      for (int lane = 0; lane < lanes_; ++lane) {
        rows.push_back(x + min(token + vector * lanes_ + lane, last_token) * stride);
      }
      const Pointer plane = f.scratch(panel_, elements_.sum()) + vector * vector_pitch_;
      const auto square = [&](const Value& col, int count) {
        store_rows(load_square(rows, col, count), plane + (col - first) * column_pitch_,
                   column_pitch_);
      };
      f.loop(starts[slab], starts[slab + 1], 1,
             [&](const Value& index) { square(f.table("squares")[index] * lanes_, lanes_); });
      if (whole < cols) {
        f.when(equal(slab, whole / strips_.slab_cols()),
               [&] { square(whole, static_cast<int>(cols - whole)); });
      }
      f.loop(max(first, round_up(cols, lanes_)), end, 1, [&](const Value& col) {
        (plane + (col - first) * column_pitch_).store(f.constant({elements_.sum(), lanes_}, 0));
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

  // For each of a vector's tokens, the sums of as many rows.
  Values load_sums(Routine& f, const Value& row, const Value& token) const {
    std::vector rows{f.scratch(sums_, elements_.sum()) + (row * tokens() + token)};
    for (int i = 1; i < lanes_; ++i) rows.push_back(rows.front() + i * tokens());
    return load_transposed(rows);
  }

  void unpack(Routine& f, const Value& first, const Value& rows, const Value& vectors) const {
    f.loop(0, vectors * lanes_, lanes_, [&](const Value& token) {
      f.loop(0, rows, lanes_, [&](const Value& row) {
        store_rows(load_sums(f, first + row, token),
                   f.scratch(tile_, elements_.sum()) + (token * tile_pitch_ + row), tile_pitch_);
      });
    });
  }

  // Does both `unpack` and `finish`, for whole squares.
  void write(Routine& f, const Value& first, const Values& outputs) const {
    f.loop(0, outputs[1], lanes_, [&](const Value& token) {
      std::vector<OutputRow> y;
      for (int i = 0; i < lanes_; ++i)
        y.emplace_back(f, problem_, outputs[0] + token + i, outputs[2]);
      f.loop(0, outputs[3], lanes_, [&](const Value& row) {
        const Values sums = load_sums(f, first + row, token);
        for (int i = 0; i < lanes_; ++i) y[i].write(row, sums[i]);
      });
    });
  }

  // `write` repeats the epilogue's code for each lane, and gains little beside a long one.
  bool has_short_epilogue() const {
    const Activation activation = problem_.options().activation;
    return activation == Activation::none || activation == Activation::relu;
  }

  // Rows of Y that are whole pages apart would compete for one set of the cache.
  Value can_write(Routine& f, const Value& tokens, const Value& rows) const {
    constexpr i64 kPage = 4096;
    if (!has_short_epilogue()) return 0;
    const Value stride_bytes = f.scalar(Linear::kYStride) * problem_.element_bytes();
    return equal((tokens | rows) % lanes_, 0) & less(0, stride_bytes % kPage);
  }

  static void store_rows(const Values& square, const Pointer& to, i64 pitch) {
    i64 row = 0;
    for (const Value& vector : square) (to + row++ * pitch).store(vector);
  }

  // No instruction broadcasts a 16-bit weight as a sum, so a strip's are converted first.
  void widen_strip(Routine& f, const Strips::Strip& strip) const {
    const bool by_column = problem_.is_transposed();
    const i64 run = by_column ? strip.height : strips_.piece();
    const i64 runs = by_column ? strips_.piece() : strip.height;
    f.loop(strip.begin, strip.end, 1, [&](const Value& index) {
      strips_.prefetch(f, strip, index, prefetch_bytes());
      const Patch from = strips_.weights(f, strip, index);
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
    const Pointer first = f.scratch(widened_, elements_.sum()) +
                          (index - strip.begin) * (strip.height * strips_.piece());
    if (problem_.is_transposed()) return {first, 1, strip.height};
    return {first, strips_.piece(), 1};
  }

  i64 prefetch_bytes() const { return config_.number("prefetch_w") * kPrefetchBytes; }

  // A group's lines of Y arrive while it is computed: each strip asks for those of a few tokens.
  void prefetch_outputs(Routine& f, const Strips::Strip& strip, const Value& token,
                        int vectors) const {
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
    fetch(Linear::kY, Linear::kYStride);
    if (problem_.options().residual) fetch(Linear::kResidual, Linear::kResidualStride);
  }

  // Leaves the strip's sums in scratch memory, in which `origin` is the first row.
  void multiply(Routine& f, const Strips::Strip& strip, int vectors, const Value& slab,
                const Value& origin) const {
    const Pointer out = f.scratch(sums_, elements_.sum()) + (strip.row - origin) * tokens();
    const auto place = [&](int i) { return out + (i / vectors * tokens() + i % vectors * lanes_); };
    Values sums(strip.height * vectors, f.constant({elements_.sum(), lanes_}, 0));
    if (strips_.slabs() > 1) {
      // A loop of one turn in every slab but the first.
      sums = f.loop(0, min(slab, 1), 1, sums, [&](const Value& /*turn*/, Values earlier) {
        for (int i = 0; i < std::ssize(earlier); ++i) earlier[i] = place(i).load(lanes_);
        return earlier;
      });
    }
    if (elements_.is_short()) widen_strip(f, strip);
    const Pointer panel = f.scratch(panel_, elements_.sum());
    sums = f.loop(strip.begin, strip.end, 1, sums, [&](const Value& index, Values so_far) {
      const auto x_of = [&](const Value& at) {
        return panel + strips_.column(f, at) * column_pitch_;
      };
      Piece piece{x_of(index), elements_.is_short() ? widened(f, strip, index)
                                                    : strips_.weights(f, strip, index)};
      if (!elements_.is_short()) strips_.prefetch(f, strip, index, prefetch_bytes());
      if (config_.number("prefetch_x") != 0) {
        piece.later_x = x_of(index + ceil_div(Strips::kLookahead, strips_.piece()));
      }
      return add_piece(f, piece, vectors, std::move(so_far));
    });
    for (int i = 0; i < std::ssize(sums); ++i) place(i).store(sums[i]);
  }

  Values add_columns(const Piece& piece, const Value& first, i64 count, int vectors,
                     Values sums) const {
    const Value start = first * column_pitch_;
    const Pointer x = piece.x + start;
    const Pointer w = piece.w.first + first * piece.w.col_pitch;
    for (i64 col = 0; col < count; ++col) {
      Values inputs;
      for (int vector = 0; vector < vectors; ++vector) {
        const i64 at = col * column_pitch_ + vector * vector_pitch_;
        inputs.push_back((x + at).load(lanes_));
        const i64 in_plane = vector_pitch_ == lanes_ ? at : col * column_pitch_;
        if (piece.later_x && in_plane * size_of(x.element) % kCacheLine == 0) {
          (*piece.later_x + start + at).prefetch(1);
        }
      }
      for (i64 i = 0; i < std::ssize(sums); i += vectors) {
        const i64 at = i / vectors * piece.w.row_pitch + col * piece.w.col_pitch;
        const Value weight = (w + at).broadcast(lanes_);
        for (int vector = 0; vector < vectors; ++vector) {
          sums[i + vector] = multiply_add(inputs[vector], weight, sums[i + vector]);
        }
      }
    }
    return sums;
  }

  Values add_piece(Routine& f, const Piece& piece, int vectors, Values sums) const {
    // Only a batch of a few vectors has panels much narrower than the widest.
    const i64 unroll = std::min(config_.number("unroll"), vectors + 1 < vectors_ ? 4 : INT32_MAX);
    const i64 whole = strips_.piece() / unroll * unroll;
    sums = f.loop(0, whole, unroll, sums, [&](const Value& first, Values so_far) {
      return add_columns(piece, first, unroll, vectors, std::move(so_far));
    });
    return add_columns(piece, whole, strips_.piece() - whole, vectors, std::move(sums));
  }

  const LinearProblem& problem_;
  const Config& config_;
  const Elements elements_;
  const int lanes_;
  const int vectors_;  // of the widest panel
  const Strips strips_;
  Module module_;
  // Offsets in scratch memory.
  i64 panel_ = 0;
  i64 sums_ = 0;
  i64 tile_ = 0;
  i64 widened_ = 0;
  // In sums.
  i64 column_pitch_ = 0;
  i64 vector_pitch_ = 0;
  i64 tile_pitch_ = 0;
};

double estimate_us(const LinearProblem& problem, const Config& config) {
  const Strips strips(problem, config.number("rows"), config.number("slab"));
  const Elements elements = elements_of(problem);
  const i64 vectors = ceil_div(problem.batch, elements.lanes());
  const auto panels = static_cast<double>(ceil_div(vectors, config.number("vectors")));
  const double width = static_cast<double>(vectors) / panels;
  const auto piece = static_cast<double>(strips.piece());
  const double rows =
      static_cast<double>(problem.mask.block().rows) /
      static_cast<double>(ceil_div(problem.mask.block().rows, config.number("rows")));

  // Two multiply-adds and two loads a clock, a latency of four, and X from L2 if it fits there.
  const double x_bytes = width * elements.lanes() * size_of(elements.sum());
  const bool fits =
      x_bytes * static_cast<double>(strips.slab_cols()) <= 0.6 * problem.target.shared_bytes;
  const double load_clocks = std::max((rows + width) / 2, x_bytes / (fits ? 24 : 10));
  const double column_clocks = std::max({rows * width / 2, load_clocks, 4.2}) + 0.15 * load_clocks +
                               1.0 / config.number("unroll") + (elements.is_short() ? rows / 8 : 0);
  const double stalls = 1.06 - 0.03 * (config.number("prefetch_x") + config.number("prefetch_w"));
  const double strip_clocks = 25 + rows * width * (strips.slabs() > 1 ? 3 : 1);
  const double pack_clocks = 4 * width * static_cast<double>(strips.padded_cols());
  const double panel_clocks = strips.steps() * (piece * column_clocks + 1) * stalls +
                              static_cast<double>(strips.count() * strips.slabs()) * strip_clocks +
                              pack_clocks +
                              6 * width * static_cast<double>(problem.mask.shape().rows);
  return launch_us(config, panels * panel_clocks, tasks_of(config) > 1 ? pack_clocks : 0);
}

// 0 for a single slab, and the widths of equal slabs whose panels take a part of the L2 cache. Each
// slab has an entry for every block row, so there are not many more of those than blocks.
std::set<int> slab_widths(const LinearProblem& problem, int vectors) {
  const i64 cols = problem.mask.shape().cols;
  const i64 panel_bytes = cols * vectors * cpu_architecture(problem.target.arch).vector_bytes;
  const i64 pieces = Strips(problem, 1).pieces();
  std::set<int> widths{0};
  for (const int part : {2, 4, 32}) {
    const i64 slabs = ceil_div(panel_bytes * part, problem.target.shared_bytes);
    if (slabs > 1 && 2 * slabs * problem.mask.grid().rows <= pieces) {
      widths.insert(static_cast<int>(ceil_div(cols, slabs)));
    }
  }
  return widths;
}

class TileFamily final : public LinearFamily {
  std::string name() const override { return "tile"; }
  bool can_be_live() const override { return true; }
  bool reads_transposed() const override { return true; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    if (!suits_cpu(problem.layout)) return {};
    const Shape block = problem.mask.block();
    const int registers = cpu_architecture(problem.target.arch).vector_registers;
    const i64 vectors = ceil_div(problem.batch, elements_of(problem).lanes());
    SearchSpace space(base);
    space.vary("vectors", [&](const Config& /*so_far*/) {
      std::set<int> widths;
      for (const i64 width : {1, 2, 3, 4, 6, kMostVectors}) widths.insert(std::min(width, vectors));
      return widths;
    });
    // Besides the sums, the registers hold one column of the panel and one weight.
    space.vary("rows", [&](const Config& so_far) {
      const int most = (registers - 1) / so_far.number("vectors") - 1;
      return most > 0 ? strip_heights(block, std::min(most, 16)) : std::set<int>();
    });
    space.vary("unroll", [&](const Config& so_far) {
      const i64 piece = piece_width(block);
      const i64 most = kMostProducts / (so_far.number("rows") * so_far.number("vectors"));
      std::set<int> unrolls;
      for (const i64 limit : {i64{4}, std::min<i64>(most, 16)}) {
        unrolls.insert(static_cast<int>(piece / ceil_div(piece, limit)));
      }
      return unrolls;
    });
    space.vary("slab", [&](const Config& so_far) {
      return slab_widths(problem, so_far.number("vectors"));
    });
    space.vary("prefetch_x", {0, 1}).vary("prefetch_w", {0, 1});
    vary_threads(space, problem.options().threads, problem.target);
    std::vector<Candidate> found;
    for (const Config& config : space.configs()) {
      found.push_back({config, estimate_us(problem, config), true});
    }
    return found;
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    return TileKernel(problem, config, binding).plan();
  }
};

}  // namespace

const Family& tile_family() {
  static const TileFamily kFamily;
  return kFamily;
}

}  // namespace maskforge::cpu
