#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "base/limits.h"
#include "maskforge/patterns.h"
#include "problem/mask/patterns/builder.h"

namespace maskforge::patterns {
namespace {

using Point = std::array<i64, 3>;
using Box = std::array<Range, 3>;

Point checked_sides(std::string_view what, Volume volume) {
  const Point sides{volume.frames, volume.height, volume.width};
  i64 tokens = 1;
  for (const i64 side : sides) {
    if (side < 1 || side > kMaxDimension / tokens) {
      refuse("the {} is {}x{}x{}, but must have from 1 to {} tokens", what, sides[0], sides[1],
             sides[2], kMaxDimension);
    }
    tokens *= side;
  }
  return sides;
}

i64 product(const Point& sides) { return sides[0] * sides[1] * sides[2]; }

i64 index_of(const Point& point, const Point& sides) {
  return (point[0] * sides[1] + point[1]) * sides[2] + point[2];
}

template <class Visit>
void for_each_point(const Box& box, Visit visit) {
  for (i64 frame = box[0].begin; frame < box[0].end; ++frame) {
    for (i64 row = box[1].begin; row < box[1].end; ++row) {
      for (i64 col = box[2].begin; col < box[2].end; ++col) visit(Point{frame, row, col});
    }
  }
}

// A video's tiles, in the order of `tile_order`.
struct Tiling {
  Tiling(Volume video_sides, Volume tile_sides)
      : video(checked_sides("video", video_sides)), tile(checked_sides("tile", tile_sides)) {
    for (int axis = 0; axis < 3; ++axis) grid[axis] = ceil_div(video[axis], tile[axis]);
    for_each_point({{{0, grid[0]}, {0, grid[1]}, {0, grid[2]}}},
                   [&](const Point& place) { places.push_back(place); });
    std::ranges::stable_partition(
        places, [&](const Point& place) { return tokens_in(place) == product(tile); });
    tokens.resize(places.size());
    i64 next = 0;
    for (const Point& place : places) {
      tokens[index_of(place, grid)] = {next, next + tokens_in(place)};
      next += tokens_in(place);
    }
  }

  Box box_of(const Point& place) const {
    Box box;
    for (int axis = 0; axis < 3; ++axis) {
      const i64 begin = place[axis] * tile[axis];
      box[axis] = {begin, std::min(video[axis], begin + tile[axis])};
    }
    return box;
  }

  i64 tokens_in(const Point& place) const {
    i64 count = 1;
    for (const Range side : box_of(place)) count *= side.end - side.begin;
    return count;
  }

  Range tokens_of(const Point& place) const { return tokens[index_of(place, grid)]; }

  Point video;
  Point tile;
  Point grid{};
  std::vector<Point> places;
  std::vector<Range> tokens;  // by the place in the grid
};

// `keys_of(queries, add)` calls `add` with the ranges of the video's keys that any of these sees.
template <class Keys>
Mask from_video(Shape shape, Shape block, i64 tokens, Keys keys_of) {
  if (shape.rows != shape.cols || shape.rows < tokens) {
    refuse("the shape is {}x{}, but must be square, and hold the video's {} tokens", shape.rows,
           shape.cols, tokens);
  }
  return from_ranges(shape, block, [&](i64 block_row, std::vector<Range>& ranges) {
    const auto add = [&](Range keys) { ranges.push_back(covering(keys, block)); };
    const Range queries = rows_of(block_row, shape, block);
    if (queries.end > tokens) return add({0, shape.cols});
    keys_of(queries, add);
    add({tokens, shape.cols});
  });
}

}  // namespace

std::vector<i64> tile_order(Volume video, Volume tile) {
  const Tiling tiling(video, tile);
  std::vector<i64> order;
  order.reserve(product(tiling.video));
  for (const Point& place : tiling.places) {
    for_each_point(tiling.box_of(place),
                   [&](const Point& token) { order.push_back(index_of(token, tiling.video)); });
  }
  return order;
}

Mask sliding_tile(Shape shape, Shape block, Volume video, Volume tile, Volume window) {
  const Tiling tiling(video, tile);
  Point span = checked_sides("window", window);
  for (int axis = 0; axis < 3; ++axis) {
    if (span[axis] % tiling.tile[axis] != 0) {
      refuse("the window is {}x{}x{} tokens, but must be whole tiles of {}x{}x{}", window.frames,
             window.height, window.width, tile.frames, tile.height, tile.width);
    }
    span[axis] = std::min(span[axis] / tiling.tile[axis], tiling.grid[axis]);
  }
  return from_video(shape, block, product(tiling.video), [&](Range queries, const auto& add) {
    auto place = std::ranges::partition_point(tiling.places, [&](const Point& each) {
      return tiling.tokens_of(each).end <= queries.begin;
    });
    for (; place != tiling.places.end() && tiling.tokens_of(*place).begin < queries.end; ++place) {
      Box seen;
      for (int axis = 0; axis < 3; ++axis) {
        const i64 begin =
            std::clamp<i64>((*place)[axis] - span[axis] / 2, 0, tiling.grid[axis] - span[axis]);
        seen[axis] = {begin, begin + span[axis]};
      }
      for_each_point(seen, [&](const Point& other) { add(tiling.tokens_of(other)); });
    }
  });
}

Mask radial(Shape shape, Shape block, Volume video, i64 width) {
  const i64 tokens = product(checked_sides("video", video));
  const i64 area = video.height * video.width;
  check_count("width", width, 0, kMaxDimension);
  if (width == 0) width = area;
  return from_video(shape, block, tokens, [&](Range queries, const auto& add) {
    add({0, area});
    for (i64 frame = queries.begin / area; frame * area < queries.end; ++frame) {
      const i64 first = std::max<i64>(queries.begin - frame * area, 0);
      const i64 last = std::min(queries.end - frame * area, area) - 1;
      for (i64 other = 1; other < video.frames; ++other) {
        const i64 distance = std::abs(frame - other);
        const auto decay = static_cast<i64>(std::bit_floor(static_cast<u64>(distance)));
        if (decay > width && distance % ceil_div(decay, width) != 0) continue;
        const i64 band = distance == 0 ? area : std::max<i64>(width / decay, 1);
        add({other * area + std::max<i64>(first - band + 1, 0),
             other * area + std::min(last + band, area)});
      }
    }
  });
}

}  // namespace maskforge::patterns
