// Runs the kernels of a selection over their grids. They hand each other what the real ones do, at
// the same places of the workspace.

#include <bit>
#include <cmath>
#include <numeric>

#include "problem/ops/causal_window.h"
#include "simulator/kernel.h"
#include "templates/selection/selection_config.cuh"

namespace maskforge::test {
namespace {

class Interpreter {
 public:
  explicit Interpreter(const SimulatedKernel& kernel) : kernel_(kernel) {
    READ_FIELDS(kernel, c_.heads, c_.key_heads, c_.head_size, c_.block_rows, c_.block_cols,
                c_.causal, c_.window, c_.align_first);
  }

  void means() const {
    const i64 query_jobs = number("sequences") * c_.heads * rows_;
    const i64 key_jobs = number("sequences") * c_.key_heads * cols_;
    for (i64 job = 0; job < std::min(warps(), query_jobs + key_jobs); ++job) {
      const bool of_keys = job >= query_jobs;
      pool(of_keys, of_keys ? job - query_jobs : job);
    }
  }

  void scores() const {
    const i64 rows = c_.group() * rows_;
    const i64 across = ceil_div(cols_, kernels::kScoreTile);
    const i64 down = ceil_div(rows, kernels::kScoreTile);
    for (i64 cta = 0; cta < kernel_.grid(0); ++cta) {
      const i64 head = cta / across / down;
      const Range own = block_range(cta / across % down, kernels::kScoreTile, rows);
      const Range theirs = block_range(cta % across, kernels::kScoreTile, cols_);
      for (i64 row = head * rows + own.begin; row < head * rows + own.end; ++row) {
        const float* const query = mean(false, row);
        for (i64 col = theirs.begin; col < theirs.end; ++col) {
          scores_of(row)[col] =
              std::inner_product(query, query + c_.head_size, mean(true, head * cols_ + col), 0.0F);
        }
      }
    }
  }

  void choice() const {
    const i64 rows = number("list_rows");
    const i64 pitch = number("list_pitch");
    for (i64 job = 0; job < std::min(warps(), number("sequences") * c_.heads * rows); ++job) {
      std::vector<i32> kept = choose(job / rows, job % rows);
      expect(std::ssize(kept) <= pitch, "a list fits its pitch");
      integers("counts")[job] = static_cast<i32>(kept.size());
      kept.resize(pitch, -1);
      std::ranges::copy(kept, integers("indices") + job * pitch);
    }
  }

 private:
  i64 number(const std::string& name) const { return kernel_.number(name); }
  int narrow(const std::string& name) const { return static_cast<int>(number(name)); }
  i32* integers(const std::string& name) const { return static_cast<i32*>(kernel_.pointer(name)); }
  i64 warps() const { return kernel_.grid(0) * kernels::kSelectionWarps; }

  float* workspace(i64 start, i64 row, i64 pitch) const {
    expect(start + 4 * (row + 1) * pitch <= kernel_.workspace_bytes(), "the workspace's size");
    return static_cast<float*>(kernel_.pointer("workspace")) + start / 4 + row * pitch;
  }
  float* mean(bool of_keys, i64 row) const {
    return workspace(of_keys ? number("key_means_at") : 0, row, c_.head_size);
  }
  float* scores_of(i64 row) const {
    return workspace(number("scores_at"), row, number("score_pitch"));
  }

  kernels::Span span(i64 sequence, bool of_keys) const {
    const std::string side = of_keys ? "key" : "query";
    return {integers(side + "_starts"), integers(side + "_lengths"), static_cast<int>(sequence),
            narrow(of_keys ? "keys" : "queries")};
  }

  void pool(bool of_keys, i64 job) const {
    const std::string name = of_keys ? "k_" : "q_";
    const i64 heads = of_keys ? c_.key_heads : c_.heads;
    const i64 blocks = of_keys ? cols_ : rows_;
    const i64 side = of_keys ? c_.block_cols : c_.block_rows;
    const i64 sequence = job / heads / blocks;
    const i64 block = job / heads % blocks;
    const auto [start, length] = span(sequence, of_keys);
    const i64 count = std::min(length - block * side, side);
    float* const to = mean(of_keys, (sequence * heads + job % heads) * blocks + block);
    std::fill_n(to, c_.head_size, 0);
    for (i64 token = 0; token < count; ++token) {
      const i64 row = sequence * number(name + "sequence_stride") +
                      job % heads * number(name + "head_stride") +
                      (start + block * side + token) * number(name + "token_stride");
      const std::string data = name + "data";
      for (int i = 0; i < c_.head_size; ++i)
        to[i] += static_cast<float>(kernel_.load(data, row + i) / static_cast<double>(count));
    }
  }

  std::vector<i32> choose(i64 head, i64 row) const {
    const kernels::RowColumns columns =
        c_.columns(row, span(head / c_.heads, false).length, span(head / c_.heads, true).length,
                   {narrow("local"), narrow("first"), narrow("text_start")});
    std::vector<i32> order(columns.end - columns.begin);
    std::iota(order.begin(), order.end(), columns.begin);
    const auto weight = [&](i32 col) {
      return std::exp(std::bit_cast<double>(number("scale_bits")) *
                      scores_of(head * rows_ + row)[col]);
    };
    std::ranges::stable_sort(order, std::greater(),
                             [&](i32 col) { return std::pair(columns.forces(col), weight(col)); });
    double needed = 0;
    for (const i32 col : order) needed += weight(col) * std::bit_cast<double>(number("share_bits"));
    std::vector<i32> kept;
    for (const i32 col : order) {
      const bool suffices =
          std::ssize(kept) >= number("count") || (number("share_bits") != 0 && needed <= 0);
      if (suffices && !columns.forces(col)) break;
      kept.push_back(col);
      needed -= weight(col);
    }
    std::ranges::sort(kept);
    return kept;
  }

  const SimulatedKernel& kernel_;
  kernels::SelectionConfig c_{};
  i64 rows_ = number("query_blocks");
  i64 cols_ = number("key_blocks");
};

}  // namespace

void interpret_block_means(const SimulatedKernel& kernel) { Interpreter(kernel).means(); }
void interpret_block_scores(const SimulatedKernel& kernel) { Interpreter(kernel).scores(); }
void interpret_block_choice(const SimulatedKernel& kernel) { Interpreter(kernel).choice(); }

}  // namespace maskforge::test
