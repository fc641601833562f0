#include "generator/cpu/shuffles.h"

namespace maskforge::cpu {
namespace {

// Shuffles are cheapest inside the 16-byte parts of a register. This is the lanes of one.
int part_of(const Value& vector) {
  return std::min(vector.lanes(), 16 / size_of(vector.type().scalar));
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

}  // namespace

Values transpose(Values rows) {
  const int size = rows.front().lanes();
  const int part = part_of(rows.front());
  for (int done = 1; done < part; done *= 2) {
    const Values before = rows;
    for (int row = 0; row < size; ++row) {
      const int from = row / part * part + row % part / 2;
      rows[row] = zip(before[from], before[from + part / 2], row % 2);
    }
  }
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

Values sum_segments(Values vectors, int segment) {
  // Whole parts are added first, which needs the fewest shuffles across them.
  const int part = part_of(vectors.front());
  for (; segment > 1; segment /= 2) {
    const int run = segment > part ? segment / 2 : 1;
    Values halved;
    for (std::size_t i = 0; i < vectors.size(); i += 2) {
      const Value& second = vectors[std::min(i + 1, vectors.size() - 1)];
      const Value even = unzip(vectors[i], second, run, 0);
      halved.push_back(even + unzip(vectors[i], second, run, 1));
    }
    vectors = std::move(halved);
  }
  return vectors;
}

}  // namespace maskforge::cpu
