#include <bit>
#include <cmath>
#include <map>

#include "base/limits.h"
#include "cli/mask/mask_summary.h"
#include "io/matrix_file.h"
#include "maskforge/patterns.h"

namespace maskforge::cli {
namespace {

constexpr const char* kPatterns =
    "uniform, equal-rows, banded, block-diagonal, barabasi-albert, watts-strogatz, butterfly, "
    "causal, sliding-window, strided, longformer, bigbird, sliding-tile, radial";

// The flags that apply to some patterns only: name, type and help.
constexpr const char* kParameters[][3] = {
    {"--density", "D",
     "The share of blocks to store, as nearly as the pattern allows; 0.25 by default"},
    {"--width", "N",
     "banded: columns on either side of the diagonal; radial: the band in the next frame"},
    {"--groups", "N", "block-diagonal: the number of groups"},
    {"--links", "N", "barabasi-albert, watts-strogatz: the edges that each node adds"},
    {"--rewire", "P", "watts-strogatz: the probability that an edge moves; 0.1 by default"},
    {"--levels", "N", "butterfly: the number of strides"},
    {"--window", "N",
     "sliding-window, longformer, bigbird: tokens in the window; sliding-tile: FxHxW"},
    {"--sinks", "N", "sliding-window: first tokens that stay visible; 0 by default"},
    {"--stride", "N", "strided: the square root of the keys by default"},
    {"--globals", "N", "longformer, bigbird: global tokens; by default 1, and one block"},
    {"--random", "N", "bigbird: random blocks in each block row; 3 by default"},
    {"--video", "FxHxW", "sliding-tile, radial: frames, height and width, in tokens"},
    {"--tile", "FxHxW", "sliding-tile: the tile"}};

// Hands out the flags that a pattern asks for, so that any other can be refused.
class Parameters {
 public:
  explicit Parameters(const Command& command) {
    for (const auto& [flag, type, help] : kParameters)
      left_[flag] = &command.option(flag, type, help);
  }

  bool has(const std::string& flag) const {
    return left_.contains(flag) && left_.at(flag)->has_value();
  }

  i64 integer(const std::string& flag, i64 fallback) {
    return has(flag) ? parse_integer(flag, take(flag), 0, kMaxDimension) : fallback;
  }
  double share(const std::string& flag, double fallback) {
    return has(flag) ? parse_real(flag, take(flag), 0, 1) : fallback;
  }
  double density() { return share("--density", 0.25); }

  patterns::Volume volume(const std::string& flag) {
    if (!has(flag)) refuse("this pattern needs {} FRAMESxHEIGHTxWIDTH", flag);
    const std::string& text = take(flag);
    const std::string list = replaced(replaced(text, "X", ","), "x", ",");
    const std::vector<std::string_view> sides = split_list(list);
    if (sides.size() != 3) refuse("{} takes FRAMESxHEIGHTxWIDTH, not {}", flag, excerpt(text));
    const auto side = [&](int axis) { return parse_integer(flag, sides[axis], 1, kMaxDimension); };
    return {side(0), side(1), side(2)};
  }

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

  void check_all_taken(std::string_view pattern) const {
    for (const auto& [flag, value] : left_) {
      if (*value) refuse("{} does not apply to the pattern {}", flag, pattern);
    }
  }

 private:
  const std::string& take(const std::string& flag) { return **left_.extract(flag).mapped(); }

  std::map<std::string, const Text*> left_;
};

struct MakeFlags : Command {
  const std::string& pattern = required("pattern", "NAME", kPatterns);
  const std::string& shape =
      required("--shape", "NxK", "Outputs x inputs, or queries x keys, in elements");
  const std::string& block = required("--block", "R[xC]", "The block's shape");
  const std::string& seed = option_or("--seed", "S", "0");
  Parameters parameters{*this};
  const std::string& output = matrix_output_flag(*this);
  const bool& grid = flag("--to-grid", "Write one entry for each block");
  const bool& json = json_flag();
};

Mask generate(std::string_view pattern, Shape shape, Shape block, u64 seed, Parameters& given) {
  using namespace patterns;
  const Shape grid = grid_of(shape, block);
  const i64 nodes = std::min(grid.rows, grid.cols);
  if (pattern == "uniform") return uniform(shape, block, given.density(), seed);
  if (pattern == "equal-rows") return equal_rows(shape, block, given.density(), seed);
  if (pattern == "banded") {
    return given.sized("--width", 0, shape.cols,
                       [&](i64 width) { return banded(shape, block, width); });
  }
  if (pattern == "block-diagonal") {
    if (given.has("--groups") && given.has("--density"))
      refuse("give either --groups or --density");
    const i64 groups = std::llround(std::min(1 / given.density(), static_cast<double>(nodes)));
    return block_diagonal(shape, block, given.integer("--groups", groups));
  }
  if (pattern == "barabasi-albert") {
    return given.sized("--links", 0, nodes - 1,
                       [&](i64 links) { return barabasi_albert(shape, block, links, seed); });
  }
  if (pattern == "watts-strogatz") {
    const double rewire = given.share("--rewire", 0.1);
    return given.sized("--links", 0, (nodes - 1) / 2, [&](i64 links) {
      return watts_strogatz(shape, block, links, rewire, seed);
    });
  }
  if (pattern == "butterfly") {
    return given.sized("--levels", 0, static_cast<i64>(std::bit_width(static_cast<u64>(nodes - 1))),
                       [&](i64 levels) { return butterfly(shape, block, levels); });
  }
  if (pattern == "causal") return causal(shape, block);
  if (pattern == "sliding-window") {
    const i64 sinks = given.integer("--sinks", 0);
    return given.sized("--window", 1, shape.cols,
                       [&](i64 window) { return sliding_window(shape, block, window, sinks); });
  }
  if (pattern == "strided")
    return strided(shape, block, given.integer("--stride", std::llround(std::sqrt(shape.cols))));
  if (pattern == "longformer" || pattern == "bigbird") {
    const bool random = pattern == "bigbird";
    const i64 globals = given.integer("--globals", random ? block.cols : 1);
    const i64 extra = random ? given.integer("--random", 3) : 0;
    return given.sized("--window", 1, 2 * shape.cols, [&](i64 window) {
      return bigbird(shape, block, window, globals, extra, seed);
    });
  }
  if (pattern == "sliding-tile") {
    const Volume video = given.volume("--video");
    const Volume tile = given.volume("--tile");
    return sliding_tile(shape, block, video, tile, given.volume("--window"));
  }
  if (pattern == "radial") {
    const Volume video = given.volume("--video");
    return given.sized("--width", 1, shape.cols,
                       [&](i64 width) { return radial(shape, block, video, width); });
  }
  refuse("unknown pattern {}; use one of {}", excerpt(pattern), kPatterns);
}

void make(const MakeFlags& flags) {
  const std::string pattern = replaced(flags.pattern, "_", "-");
  const Shape shape = parse_shape("--shape", flags.shape);
  const Shape block = parse_shape("--block", flags.block);
  const i64 seed = parse_integer("--seed", flags.seed, 0, std::numeric_limits<i64>::max());
  check_matrix_output(flags.output, flags.grid ? grid_of(shape, block) : shape);
  Parameters given = flags.parameters;
  const Mask mask = generate(pattern, shape, block, seed, given);
  given.check_all_taken(flags.pattern);
  write_mask(flags.output, mask, flags.grid);
  print_mask(mask, flags.json);
}

}  // namespace

void add_mask_make_command(const Command& group) { group.add("make", "Generate a mask", make); }

}  // namespace maskforge::cli
