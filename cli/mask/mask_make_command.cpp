#include <bit>
#include <cmath>
#include <map>

#include "base/limits.h"
#include "cli/flags.h"
#include "cli/mask/mask_summary.h"
#include "io/matrix_file.h"
#include "maskforge/patterns.h"

namespace maskforge {
namespace {

enum class Pattern {
  uniform,
  equal_rows,
  banded,
  block_diagonal,
  barabasi_albert,
  watts_strogatz,
  butterfly,
  causal,
  sliding_window,
  strided,
  longformer,
  bigbird,
};

}  // namespace

template <>
struct Names<Pattern> {
  static constexpr std::string_view kWhat = "pattern";
  static constexpr std::array kNames{"uniform",        "equal-rows",      "banded",
                                     "block-diagonal", "barabasi-albert", "watts-strogatz",
                                     "butterfly",      "causal",          "sliding-window",
                                     "strided",        "longformer",      "bigbird"};
};

namespace cli {
namespace {

struct MakeFlags {
  std::string pattern;
  std::string shape;
  std::string block;
  Text seed;
  std::map<std::string, Text> parameters;  // by flag; each applies to some patterns only
  std::string output;
  bool grid = false;
  bool json = false;
};

// Hands out the flags that a pattern asks for, so that any other can be refused.
class Parameters {
 public:
  explicit Parameters(const MakeFlags& flags) : pattern_(flags.pattern), left_(flags.parameters) {}

  bool has(const std::string& flag) const { return left_.at(flag).has_value(); }

  i64 integer(const std::string& flag, i64 fallback) {
    return has(flag) ? parse_integer(flag, take(flag), 0, kMaxDimension) : fallback;
  }
  double share(const std::string& flag, double fallback) {
    return has(flag) ? parse_real(flag, take(flag), 0, 1) : fallback;
  }
  double density() { return share("--density", 0.25); }

  // Makes the mask whose size `flag` gives; without it, the one nearest to the density, which must
  // grow with the size.
  Mask sized(const std::string& flag, i64 min, i64 max, const std::function<Mask(i64)>& make) {
    if (has(flag)) {
      if (has("--density")) refuse("give either {} or --density", flag);
      return make(integer(flag, 0));
    }
    const double wanted = density();
    // Doubling first keeps every trial near the result's size.
    i64 low = min;
    i64 high = min;
    for (; high < max && make(high).density() < wanted; high = std::min(max, 2 * high + 1))
      low = high;
    while (high - low > 1) {
      const i64 middle = (low + high) / 2;
      (make(middle).density() < wanted ? low : high) = middle;
    }
    const Mask below = make(low);
    const Mask above = make(high);
    return wanted - below.density() < above.density() - wanted ? below : above;
  }

  void check_all_taken() const {
    for (const auto& [flag, value] : left_) {
      if (value) refuse("{} does not apply to the pattern {}", flag, pattern_);
    }
  }

 private:
  std::string take(const std::string& flag) { return *std::exchange(left_.at(flag), std::nullopt); }

  std::string pattern_;
  std::map<std::string, Text> left_;
};

Mask generate(Pattern pattern, Shape shape, Shape block, u64 seed, Parameters& given) {
  using namespace patterns;
  const Shape grid = grid_of(shape, block);
  const i64 nodes = std::min(grid.rows, grid.cols);
  switch (pattern) {
    case Pattern::uniform:
      return uniform(shape, block, given.density(), seed);
    case Pattern::equal_rows:
      return equal_rows(shape, block, given.density(), seed);
    case Pattern::banded:
      return given.sized("--width", 0, shape.cols,
                         [&](i64 width) { return banded(shape, block, width); });
    case Pattern::block_diagonal: {
      if (given.has("--groups") && given.has("--density"))
        refuse("give either --groups or --density");
      const i64 groups = std::llround(std::min(1 / given.density(), static_cast<double>(nodes)));
      return block_diagonal(shape, block, given.integer("--groups", groups));
    }
    case Pattern::barabasi_albert:
      return given.sized("--links", 0, nodes - 1,
                         [&](i64 links) { return barabasi_albert(shape, block, links, seed); });
    case Pattern::watts_strogatz: {
      const double rewire = given.share("--rewire", 0.1);
      return given.sized("--links", 0, (nodes - 1) / 2, [&](i64 links) {
        return watts_strogatz(shape, block, links, rewire, seed);
      });
    }
    case Pattern::butterfly:
      return given.sized("--levels", 0,
                         static_cast<i64>(std::bit_width(static_cast<u64>(nodes - 1))),
                         [&](i64 levels) { return butterfly(shape, block, levels); });
    case Pattern::causal:
      return causal(shape, block);
    case Pattern::sliding_window: {
      const i64 sinks = given.integer("--sinks", 0);
      return given.sized("--window", 1, shape.cols,
                         [&](i64 window) { return sliding_window(shape, block, window, sinks); });
    }
    case Pattern::strided:
      return strided(shape, block, given.integer("--stride", std::llround(std::sqrt(shape.cols))));
    case Pattern::longformer:
    case Pattern::bigbird: {
      const bool random = pattern == Pattern::bigbird;
      const i64 globals = given.integer("--globals", random ? block.cols : 1);
      const i64 extra = random ? given.integer("--random", 3) : 0;
      return given.sized("--window", 1, 2 * shape.cols, [&](i64 window) {
        return bigbird(shape, block, window, globals, extra, seed);
      });
    }
  }
  fail("the pattern {} has no generator", name_of(pattern));
}

void make(const MakeFlags& flags) {
  std::string name = flags.pattern;
  std::ranges::replace(name, '_', '-');
  const auto pattern = parse_name<Pattern>(name);
  const Shape shape = parse_shape("--shape", flags.shape);
  const Shape block = parse_shape("--block", flags.block);
  const i64 seed =
      parse_integer("--seed", flags.seed.value_or("0"), 0, std::numeric_limits<i64>::max());
  check_matrix_output(flags.output, flags.grid ? grid_of(shape, block) : shape);
  Parameters given(flags);
  const Mask mask = generate(pattern, shape, block, seed, given);
  given.check_all_taken();
  write_mask(flags.output, mask, flags.grid);
  print_mask(mask, flags.json);
}

}  // namespace

void add_mask_make_command(const Command& group) {
  const Command command = group.command("make", "Generate a mask");
  auto& flags = command.on_run<MakeFlags>(make);
  command.required("pattern", "NAME", flags.pattern, all_names<Pattern>());
  command.required("--shape", "NxK", flags.shape,
                   "Outputs x inputs, or queries x keys, in elements");
  command.required("--block", "R[xC]", flags.block, "The block's shape");
  command.option("--seed", "S", flags.seed, "0 by default");
  const auto parameter = [&](const char* flag, const char* type, const char* help) {
    command.option(flag, type, flags.parameters[flag], help);
  };
  parameter("--density", "D",
            "The share of blocks to store, as nearly as the pattern allows; 0.25 by default");
  parameter("--width", "N", "banded: columns on either side of the diagonal");
  parameter("--groups", "N", "block-diagonal: the number of groups");
  parameter("--links", "N", "barabasi-albert, watts-strogatz: the edges that each node adds");
  parameter("--rewire", "P", "watts-strogatz: the probability that an edge moves; 0.1 by default");
  parameter("--levels", "N", "butterfly: the number of strides");
  parameter("--window", "N", "sliding-window, longformer, bigbird: tokens in the window");
  parameter("--sinks", "N", "sliding-window: first tokens that stay visible; 0 by default");
  parameter("--stride", "N", "strided: the square root of the keys by default");
  parameter("--globals", "N", "longformer, bigbird: global tokens; by default 1, and one block");
  parameter("--random", "N", "bigbird: random blocks in each block row; 3 by default");
  add_matrix_output_flag(command, flags.output);
  command.flag("--to-grid", flags.grid, "Write one entry for each block");
  add_json_flag(command, flags.json);
}

}  // namespace cli
}  // namespace maskforge
