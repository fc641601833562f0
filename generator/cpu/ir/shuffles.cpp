#include "generator/cpu/ir/shuffles.h"

#include <algorithm>

namespace maskforge::cpu {
namespace {

// Shuffles are cheapest inside the parts of a register.
constexpr int kPartBytes = 16;

// In lanes.
int part_of(const Value& vector) {
  return std::min(vector.lanes(), kPartBytes / size_of(vector.type().scalar));
}

// In each part, the first or the second halves of a and b, interleaved.
Value zip(const Value& a, const Value& b, int half) {
  const int part = part_of(a);
  return shuffle(a, b, a.lanes(), [&](int lane) {
    return lane % 2 * a.lanes() + lane / part * part + (half * part + lane % part) / 2;
  });
}

// The even or the odd runs of `run` lanes, of a and then of b.
Value unzip(const Value& a, const Value& b, int run, int odd) {
  return shuffle(a, b, a.lanes(),
                 [&](int lane) { return (lane / run * 2 + odd) * run + lane % run; });
}

// Transposes each square of one part's size by itself.
Values transpose_parts(Values rows) {
  const int part = part_of(rows.front());
  for (int done = 1; done < part; done *= 2) {
    const Values before = rows;
    for (int row = 0; row < std::ssize(rows); ++row) {
      const int from = row / part * part + row % part / 2;
      rows[row] = zip(before[from], before[from + part / 2], row % 2);
    }
  }
  return rows;
}

// `lanes` elements: a part from each of the rows that are a part's length apart.
Value load_parts(std::span<const Pointer> rows, int col, int part, int lanes) {
  if (lanes == part) return (rows.front() + col).load(part);
  const Value low = load_parts(rows, col, part, lanes / 2);
  const Value high = load_parts(rows.subspan(lanes / 2), col, part, lanes / 2);
  return shuffle(low, high, lanes, [](int lane) { return lane; });
}

}  // namespace

Values load_transposed(std::span<const Pointer> rows) {
  const auto size = static_cast<int>(rows.size());
  const int part = kPartBytes / size_of(rows.front().element);
  Values loaded;
  for (int i = 0; i < size; ++i) {
    loaded.push_back(load_parts(rows.subspan(i % part), i / part * part, part, size));
  }
  return transpose_parts(std::move(loaded));
}

Values transpose(Values rows) {
  const int size = rows.front().lanes();
  const int part = part_of(rows.front());
  rows = transpose_parts(std::move(rows));
  const int parts = size / part;
  for (int done = 1; done < parts; done *= 2) {
    const Values before = rows;
    for (int row = 0; row < size; ++row) {
      const int from = row / part % (parts / 2) * 2 * part + row % part;
      rows[row] = unzip(before[from], before[from + part], part, row / (size / 2));
    }
  }
  return rows;
}

Values interleave(Values vectors) {
  const auto count = static_cast<int>(vectors.size());
  const int lanes = vectors.front().lanes();
  if (count == lanes) return transpose(std::move(vectors));
  for (int done = 1; done < count; done *= 2) {
    const Values before = vectors;
    for (int i = 0; i < count; ++i) {
      vectors[i] = shuffle(before[i / 2], before[(i + count) / 2], lanes,
                           [&](int lane) { return lane % 2 * lanes + (i % 2 * lanes + lane) / 2; });
    }
  }
  return vectors;
}

// Each round halves the vectors, by adding lanes that are twice as far apart as before. One last
// shuffle puts the sums in order. Adding neighbours would give x86's slow horizontal additions, so
// the first round interleaves instead where it can.
Values sum_segments(Values vectors, int segment) {
  const int lanes = vectors.front().lanes();
  const int part = part_of(vectors.front());
  std::vector<int> owners(lanes);  // the segment that each lane of the first vector belongs to
  for (int lane = 0; lane < lanes; ++lane) owners[lane] = lane / segment;
  for (int added = 1; added < segment; added *= 2) {
    const auto source = [&](int lane, int odd) {
      if (added > 1) return ((lane & added) != 0 ? lanes : 0) + (lane ^ odd * added);
      const int start = lane / part * part;
      if (segment >= part) return lane % 2 * lanes + start + (odd * part + lane % part) / 2;
      const int pick = lane % part * 2 + odd;
      return pick / part * lanes + start + pick % part;
    };
    Values halved;
    for (std::size_t i = 0; i < vectors.size(); i += 2) {
      const auto half = [&](int odd) {
        return shuffle(vectors[i], vectors[std::min(i + 1, vectors.size() - 1)], lanes,
                       [&](int lane) { return source(lane, odd); });
      };
      const Value even = half(0);
      halved.push_back(even + half(1));
    }
    vectors = std::move(halved);
    const std::vector<int> before = owners;
    for (int lane = 0; lane < lanes; ++lane) {
      const int from = source(lane, 0);
      owners[lane] = before[from % lanes] + from / lanes * (lanes / segment * added);
    }
  }
  for (Value& sums : vectors) {
    sums = shuffle(sums, sums, lanes, [&](int lane) {
      return static_cast<int>(std::ranges::find(owners, lane) - owners.begin());
    });
  }
  return vectors;
}

}  // namespace maskforge::cpu
