#include "cli/mask/mask_summary.h"

#include "base/limits.h"
#include "cli/output.h"

namespace maskforge::cli {
namespace {

Json describe(const Mask& mask) {
  i64 empty_rows = 0;
  i64 longest_row = 0;
  for (i64 row = 0; row < mask.grid().rows; ++row) {
    empty_rows += mask.columns(row).empty() ? 1 : 0;
    longest_row = std::max(longest_row, std::ssize(mask.columns(row)));
  }
  return {{"rows", mask.shape().rows},        {"cols", mask.shape().cols},
          {"block", to_json(mask.block())},   {"blocks", mask.blocks()},
          {"density", mask.density()},        {"empty_block_rows", empty_rows},
          {"longest_block_row", longest_row}, {"hash", mask.hash()}};
}

double share(i64 part, i64 whole) {
  return whole == 0 ? 1 : static_cast<double>(part) / static_cast<double>(whole);
}

// A grid says nothing of what is inside its blocks, so only their multiples are of interest.
std::vector<Shape> other_blocks(const LoadedLayer& layer) {
  const bool grid = layer.settings.load.grid;
  const Shape unit = grid ? layer.masks.front().block() : Shape{1, 1};
  std::vector<Shape> blocks;
  for (i64 factor = 1; factor <= (grid ? 8 : 128); factor *= 2) {
    if (std::max(unit.rows, unit.cols) * factor > kMaxDimension) break;
    blocks.push_back({unit.rows * factor, unit.cols * factor});
  }
  return blocks;
}

}  // namespace

void print_mask(const Mask& mask, bool json) { print_result(describe(mask), json); }

void print_mask_with_fill(const LoadedLayer& layer, bool json) {
  const Mask& mask = layer.masks.front();
  const bool grid = layer.settings.load.grid;
  const PatternView pattern = grid ? PatternView(mask) : layer.matrices.front().pattern();
  const i64 entries = grid ? stored_values(mask) : std::ssize(layer.matrices.front().columns);
  Json result = describe(mask);
  result["entries"] = entries;
  result["fill"] = share(entries, cover_of(mask, mask.block()).elements);

  Json sizes = Json::array();
  Table rows{{"block", "blocks", "density", "fill"}};
  for (const Shape block : other_blocks(layer)) {
    const Cover cover = cover_of(pattern, block);
    const Shape counts = grid_of(mask.shape(), block);
    const double density = share(cover.blocks, counts.rows * counts.cols);
    const double fill = share(entries, cover.elements);
    sizes.push_back({{"block", to_json(block)},
                     {"blocks", cover.blocks},
                     {"density", density},
                     {"fill", fill}});
    rows.push_back({to_string(block), std::to_string(cover.blocks), format_share(density),
                    format_share(fill)});
  }
  if (json) result["sizes"] = std::move(sizes);
  print_result(result, json);
  if (json) return;
  fmt::print("\n");
  print_table(rows);
}

}  // namespace maskforge::cli
