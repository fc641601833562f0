// What a simulated attention kernel reads and writes, in one sequence after another.
#pragma once

#include <cmath>
#include <numeric>

#include "simulator/kernel.h"
#include "templates/attention/attention_config.cuh"

namespace maskforge::test::attention {

using kernels::AttentionConfig, kernels::Extent, kernels::kStripRows, kernels::Role;
using Row = std::vector<double>;

inline AttentionConfig config_of(const SimulatedKernel& kernel) {
  AttentionConfig c{};
  READ_FIELDS(kernel, c.role, c.head_size, c.value_size, c.heads, c.key_heads, c.heads_per_mask,
              c.causal, c.window, c.sinks, c.align_first, c.lists_in_call, c.own_tokens,
              c.list_span, c.streamed_block, c.streamed_blocks, c.tile, c.chunk, c.step, c.splits,
              c.persistent, c.queries, c.page_size, c.first_position, c.clustered, c.starts,
              c.mods_score, c.mods_mask, c.mods_sink, c.full_lists, c.ring, c.slots);
  return c;
}

inline double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline void add(Row& acc, double factor, const Row& row) {
  for (std::size_t i = 0; i < acc.size(); ++i) acc[i] += factor * row[i];
}

// A softmax's weighted mean, and the logarithm of its weights' sum.
struct Mean {
  Row values;
  double lse = -HUGE_VAL;

  void include(double score, const Row& row) {
    if (std::isinf(score)) return;
    const double joint = std::max(lse, score) + std::log1p(std::exp(-std::abs(lse - score)));
    for (double& value : values) value *= std::exp(lse - joint);
    add(values, std::exp(score - joint), row);
    lse = joint;
  }
};

class Operands {
 public:
  explicit Operands(const SimulatedKernel& kernel) : kernel_(kernel), c_(config_of(kernel)) {}

 protected:
  // Rows are as wide as in shared memory.
  Row zeros() const { return Row(c_.width()); }
  int size_like(const std::string& name) const {
    return c_.size_of(name.ends_with('v') || name.ends_with('o') ? 1 : 0);
  }
  const Extent& own() const { return c_.owns_keys() ? keys_ : queries_; }
  const i32* integers(const std::string& name) const {
    return static_cast<i32*>(kernel_.pointer(name));
  }
  float* floats(const std::string& name) const {
    return static_cast<float*>(kernel_.pointer(name));
  }

  kernels::Lengths lengths(bool of_keys) const {
    const std::string side = of_keys ? "key" : "query";
    return {integers(side + "_lengths"),
            packed_,
            static_cast<int>(sequences_),
            static_cast<int>(kernel_.number(of_keys ? "keys" : "queries")),
            packed_ ? static_cast<int>(kernel_.number(side + "_tokens")) : 0,
            c_.starts ? integers(side + "_starts") : nullptr};
  }

  void enter(i64 sequence) {
    const kernels::Sequence own =
        c_.sequence(static_cast<int>(sequence), lengths(false), lengths(true));
    sequence_ = sequence;
    queries_ = own.queries;
    keys_ = own.keys;
    masking_ = c_.masking(queries_.length, keys_.length);
  }

  i64 index(const std::string& name, i64 slot, i64 head, i64 token) const {
    return slot * kernel_.number(name + "_sequence_stride") +
           head * kernel_.number(name + "_head_stride") +
           token * kernel_.number(name + "_token_stride");
  }

  // By the kernel's own way to that tensor: kernels::load_rows(), or its address. The tokens that
  // count are `first` and the `length` - 1 after it.
  Row read(const std::string& name, i64 slot, i64 head, i64 first, i64 length, i64 token) const {
    Row row = zeros();
    if (kernel_.has_number(name + "_token_stride")) {
      if (token >= length) return row;
      const i64 at = index(name, slot, head, first + token);
      const std::string data = name + "_data";
      for (int i = 0; i < size_like(name); ++i) row[i] = kernel_.load(data, at + i);
      return row;
    }
    const bool is_own = (name == "k" || name == "v") == c_.owns_keys();
    const std::string map =
        std::string(is_own ? "own" : "streamed") + (name == "q" || name == "k" ? "" : "_second");
    const i64 rows = is_own ? c_.tile : c_.chunk;
    expect(kernel_.box(map) == Shape{rows, 64}, "a box is half a tile or a chunk");
    const i64 start = token / rows * rows;
    const i64 present = std::min(rows, length - start);
    for (int i = 0; i < c_.width(); ++i)
      row[i] = kernel_.load(
          map, {i, rows - present + token - start, first + start + present, head, slot});
    return row;
  }

  Row read(const std::string& name, i64 head, i64 token) const {
    const Extent& extent = name == "k" || name == "v" ? keys_ : queries_;
    return read(name, packed_ ? 0 : sequence_, head, extent.first, extent.length, token);
  }

  void write(const std::string& name, const Extent& extent, i64 head, i64 token,
             const Row& row) const {
    const i64 first = index(name, packed_ ? 0 : sequence_, head,
                            extent.place(static_cast<int>(token), c_.starts));
    for (int i = 0; i < size_like(name); ++i) kernel_.store(name + "_data", first + i, row[i]);
  }

  i64 lse_index(i64 head, i64 query) const {
    if (c_.starts) query = queries_.place(static_cast<int>(query), true);
    return query + (packed_ ? head * kernel_.number("query_tokens") + queries_.first
                            : (sequence_ * c_.heads + head) * queries_.capacity);
  }

  double delta(i64 head, i64 query) const {
    return dot(read("o", head, query), read("d_o", head, query)) -
           (floats("d_lse") != nullptr ? floats("d_lse")[lse_index(head, query)] : 0);
  }

  float* workspace(i64 first, i64 count) const {
    expect(4 * (first + count) <= kernel_.workspace_bytes(), "the workspace's size");
    return floats("workspace") + first;
  }

  float* partial(i64 row, int split) const {
    const i64 terms =
        c_.role == Role::output ? 0 : c_.heads * (kernel_.number("scratch_tokens") / 2);
    return workspace(
        kernels::kCounterBytes / 4 + 4 * terms + (row * c_.splits + split) * c_.partial_floats(),
        c_.partial_floats());
  }

  void leave(i64 row, int split, const Mean& mean) const {
    std::ranges::copy(mean.values, partial(row, split));
    partial(row, split)[c_.joined_size()] = static_cast<float>(mean.lse);
  }

  Mean joined(i64 row) const {
    Mean mean{zeros()};
    for (int split = 0; split < c_.splits; ++split) {
      const float* const part = partial(row, split);
      if (c_.role == Role::output) {
        mean.include(part[c_.joined_size()], {part, part + c_.width()});
      } else {
        add(mean.values, 1, {part, part + c_.width()});
      }
    }
    return mean;
  }

  // Its lse, and two floats on, its delta. A whole chunk from there on is read.
  float* terms(i64 head, i64 query) const {
    const i64 first = packed_ ? queries_.first : sequence_ * queries_.capacity;
    const i64 pair = head * (kernel_.number("scratch_tokens") / 2) + first / 2 +
                     sequence_ * kernels::kTermSlack / 2 + query / 2;
    return workspace(kernels::kCounterBytes / 4 + 4 * pair, i64{2} * c_.chunk) + query % 2;
  }

  void finish(int output, i64 head, i64 token, Mean mean) const {
    if (queries_.length == kernels::kInvalid) mean = {Row(c_.width(), NAN), NAN};
    constexpr std::array kNames{"o", "d_q", "d_k", "d_v"};
    write(kNames.at(static_cast<int>(c_.role) + output), own(), head, token, mean.values);
    if (c_.role == Role::output && floats("lse") != nullptr)
      floats("lse")[lse_index(head, token)] = static_cast<float>(mean.lse);
  }

  const SimulatedKernel& kernel_;
  const AttentionConfig c_;
  const i64 sequences_ = kernel_.number("sequences");
  const bool packed_ = kernel_.has_number("packed") && kernel_.number("packed") != 0;
  i64 sequence_ = 0;
  Extent queries_{};
  Extent keys_{};
  kernels::Masking masking_{};
};

}  // namespace maskforge::test::attention
