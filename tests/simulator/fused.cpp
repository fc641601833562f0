// Runs the gemv kernel's table, and the norm and RoPE that it or other kernels do.

#include "simulator/fused.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "templates/linear/gemv_config.cuh"

namespace maskforge::test {
namespace {

using Row = std::vector<double>;

Row load_row(const SimulatedKernel& kernel, const std::string& name, i64 first, i64 length) {
  Row row(length);
  for (i64 i = 0; i < length; ++i) row[i] = kernel.load(name, first + i);
  return row;
}

void store_row(const SimulatedKernel& kernel, const std::string& name, i64 first, const Row& row) {
  for (i64 i = 0; i < std::ssize(row); ++i) kernel.store(name, first + i, row[i]);
}

void normalize(Row& row, bool centres, const Row& weight, i64 epsilon_bits) {
  const auto length = static_cast<double>(row.size());
  const double mean = centres ? std::reduce(row.begin(), row.end()) / length : 0;
  for (double& value : row) value -= mean;
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  for (std::size_t i = 0; i < row.size(); ++i)
    row[i] *= weight[i] / std::sqrt(squares / length + std::bit_cast<double>(epsilon_bits));
}

// `prefix` leads to the fields of the NormConfig.
void run_norm(const SimulatedKernel& kernel, const std::string& prefix, i64 token) {
  const i64 length = kernel.field(prefix + "length");
  const bool centres = kernel.field<Norm>(prefix + "kind") == Norm::layer;
  Row row = load_row(kernel, "from", token * kernel.number("from_stride"), length);
  normalize(row, centres, load_row(kernel, "weight", 0, length), kernel.number("epsilon_bits"));
  for (i64 i = 0; centres && i < length; ++i) row[i] += kernel.load("shift", i);
  store_row(kernel, "to", token * kernel.number("to_stride"), row);
}

void run_rope(const SimulatedKernel& kernel, i64 token) {
  const i64 heads = kernel.field("rope.heads") + 2 * kernel.field("rope.key_heads");
  for (i64 head = 0; head < heads; ++head) rotate_stored_head(kernel, token, head);
}

i64 tokens_reached(const SimulatedKernel& kernel, i64 of_cta) {
  return std::min(kernel.number("batch"), kernel.grid(1) * kernel.grid(2) * of_cta);
}

class GemvCta {
 public:
  GemvCta(const SimulatedKernel& kernel, i64 cta)
      : kernel_(kernel), first_(cta * kernel.number("pitch")) {
    READ_FIELDS(kernel, c_.element, c_.block_cols, c_.tile_rows, c_.tile_cols, c_.cols, c_.tokens,
                c_.warps, c_.stages, c_.norm.team, c_.rope.heads, c_.rope.head_size,
                c_.epilogue.gated);
    c_.norm.element = c_.element;
  }

  void run(i64 token) const {
    const std::map<int, Row> partials = multiply(token);
    for (int unit = 0; unit < entry<kernels::GemvRun>(0).strips; unit += c_.sides()) {
      const auto strip = [&](int side) {
        return entry<kernels::GemvStrip>(c_.warps + unit + side);
      };
      const auto sum = [&](int side, int row) {
        expect(strip(side).slots <= c_.warps, "a strip has a partial sum for each warp at most");
        double total = 0;
        for (int i = 0; i < strip(side).slots; ++i) total += partials.at(strip(side).slot + i)[row];
        return total;
      };
      const i64 output = strip(0).first_output;
      expect(c_.rope.heads == 0 || strip(1).first_output == output + c_.rope.half(),
             "a head's halves are paired");
      for (int row = 0; row < c_.tile_rows; ++row) {
        kernel_.store_output(0, token, output + row, {sum(0, row), sum(c_.sides() - 1, row)});
        if (c_.rope.heads > 0)
          kernel_.store_output(0, token, strip(1).first_output + row, {sum(1, row), 0});
      }
    }
  }

 private:
  template <class Entry>
  Entry entry(i64 index) const {
    expect(index < kernel_.number("pitch"), "a CTA reads only its own entries");
    const std::vector<u32>& words = kernel_.table("entries");
    return std::bit_cast<Entry>(
        std::array{words.at(2 * (first_ + index)), words.at(2 * (first_ + index) + 1)});
  }

  // By their slots.
  std::map<int, Row> multiply(i64 token) const {
    Row x = load_row(kernel_, "x", token * kernel_.number("x_stride"), c_.cols);
    x.resize(c_.padded_cols());
    std::map<int, Row> partials;
    for (int warp = 0; warp < c_.warps; ++warp) {
      const auto run = entry<kernels::GemvRun>(warp);
      int slot = run.slot;
      Row acc(c_.tile_rows);
      for (int i = 0; i < run.tiles; ++i) {
        const auto tile = entry<kernels::GemvTile>(run.first + i);
        for (int at = 0; at < c_.tile_rows * c_.tile_cols; ++at) {
          const int col = at % c_.tile_cols;
          acc[at / c_.tile_cols] +=
              x.at(tile.col() + col) *
              kernel_.load("tiles", tile.row + at / c_.tile_cols, tile.col() % c_.block_cols + col);
        }
        if (!tile.is_last()) continue;
        expect(partials.emplace(slot++, std::exchange(acc, Row(c_.tile_rows))).second,
               "one writer of each slot");
        expect(c_.entries_offset() + kernel_.number("pitch") * kernels::kGemvEntryBytes +
                       i64{slot} * c_.partial_floats() * 4 <=
                   kernel_.launch().shared_bytes,
               "the slots fit");
      }
    }
    return partials;
  }

  const SimulatedKernel& kernel_;
  i64 first_;
  kernels::GemvConfig c_{};
};

}  // namespace

void rotate_head(const SimulatedKernel& kernel, i64 token, i64 head, Row& row) {
  const i64 heads = kernel.field("rope.heads");
  const i64 key_heads = kernel.field("rope.key_heads");
  const i64 size = kernel.field("rope.head_size");
  expect(std::ssize(row) == size, "a rotation has a whole head");
  const bool is_value = head >= heads + key_heads;
  if (!is_value && kernel.flag("rope.qk_norm")) {
    normalize(row, false,
              load_row(kernel, head < heads ? "rope_q_weight" : "rope_k_weight", 0, size),
              kernel.number("rope_epsilon_bits"));
  }
  const Row cos = load_row(kernel, "rope_cos", token * kernel.number("rope_stride"), size);
  const Row sin = load_row(kernel, "rope_sin", token * kernel.number("rope_stride"), size);
  for (i64 low = 0, high = size / 2; !is_value && high < size; ++low, ++high) {
    std::tie(row[low], row[high]) = std::pair{row[low] * cos[low] - row[high] * sin[low],
                                              row[high] * cos[high] + row[low] * sin[high]};
  }
  const i64 slots = kernel.number("rope_cache_slots");
  const i64 slot = slots > 0 ? static_cast<const i32*>(kernel.pointer("rope_slots"))[token] : -1;
  if (slot >= slots && !is_value) std::ranges::fill(row, std::nan(""));
  if (head < heads || slot < 0 || slot >= slots) return;
  store_row(kernel, is_value ? "rope_value_cache" : "rope_key_cache",
            (slot * key_heads + (head - heads) % key_heads) * size, row);
}

void rotate_stored_head(const SimulatedKernel& kernel, i64 token, i64 head) {
  const i64 size = kernel.field("rope.head_size");
  const i64 first = token * kernel.number("y_stride") + head * size;
  Row row = load_row(kernel, "y", first, size);
  rotate_head(kernel, token, head, row);
  store_row(kernel, "y", first, row);
}

void interpret_norm(const SimulatedKernel& kernel) {
  for (i64 token = 0;
       token < tokens_reached(kernel, kernel.launch().threads / kernel.field("team")); ++token)
    run_norm(kernel, "", token);
}

void interpret_norm_scales(const SimulatedKernel& kernel) {
  const i64 shifts = round_up(kernel.number("batch"), 4);
  expect(kernel.workspace_bytes() >= 8 * shifts, "room for the scales");
  auto* const scales = static_cast<float*>(kernel.pointer("deferred_scales"));
  for (i64 token = 0; token < tokens_reached(kernel, kernel.launch().threads / kernels::kWarpSize);
       ++token) {
    const auto [factor, shift] = kernel.sum_statistics(token);
    scales[token] = static_cast<float>(factor);
    scales[shifts + token] = static_cast<float>(shift);
  }
}

void interpret_next_norm(const SimulatedKernel& kernel) {
  const i64 rows = std::min(kernel.number("next_norm_length"),
                            kernel.grid(0) * kernel.launch().threads * kernels::kRun);
  for (i64 token = 0; token < tokens_reached(kernel, 1); ++token) {
    for (i64 row = 0; row < rows; ++row)
      kernel.leave_for_next_norm(token, row,
                                 kernel.load("y", token * kernel.number("y_stride") + row));
  }
}

void interpret_rope(const SimulatedKernel& kernel) {
  kernels::LinearConfig c{};
  READ_FIELDS(kernel, c.rope.heads, c.rope.key_heads, c.rope.head_size);
  expect(c.rope.team() <= kernels::kWarpSize &&
             kernel.grid(0) * kernel.launch().threads >= i64{c.rope.all_heads()} * c.rope.team(),
         "a team within a warp for each head");
  for (i64 token = 0; token < tokens_reached(kernel, 1); ++token) run_rope(kernel, token);
}

void interpret_gemv(const SimulatedKernel& kernel) {
  expect(kernel.box("tiles") == Shape{kernel.field("tile_rows"), kernel.field("tile_cols")},
         "a box is a tile");
  for (i64 token = 0; token < tokens_reached(kernel, kernel.field("tokens")); ++token) {
    if (kernel.field<Norm>("norm.kind") != Norm::none) run_norm(kernel, "norm.", token);
    for (i64 cta = 0; cta < kernel.grid(0); ++cta) GemvCta(kernel, cta).run(token);
    if (kernel.field("rope.heads") > 0) run_rope(kernel, token);
  }
}

}  // namespace maskforge::test
