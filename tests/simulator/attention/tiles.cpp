// Runs the tables of attention's forward and backward kernels, job by job and token by token.

#include <set>

#include "simulator/attention/walk.h"

namespace maskforge::test {
namespace attention {
namespace {

class Tiles : public Walk {
 public:
  using Walk::Walk;

  void run_tiles() {
    const i64 whole = tiles() * c_.own_heads();
    const i64 parts = split_jobs() * c_.splits;
    const i64 jobs = whole + parts - split_jobs();
    const std::vector<u32>& order = kernel_.table("order");
    expect(std::set(order.begin(), order.end()).size() == order.size(), "one start of each job");
    expect(c_.persistent ||
               (kernel_.grid(0) == whole && kernel_.grid(1) == sequences_ + rows_for_parts() &&
                whole * kernel_.grid(1) >= jobs * sequences_),
           "a CTA for each job");
    if (packed_) fill_unreached();
    for (i64 n = 0; n < jobs * sequences_; ++n) {
      enter(n / jobs);
      const i64 own = n % jobs;
      const bool is_part = own < parts;
      const i64 index = is_part ? own / c_.splits : own - parts + split_jobs();
      const Share share = is_part ? Share{static_cast<int>(own % c_.splits), c_.splits} : Share{};
      const i64 job = tiles() == c_.tiles() ? order.at(index) : index;
      for_each_token(job, [&](i64 head, i64 token) {
        if (c_.role == Role::query_gradient) leave_terms(head, token);
        if (c_.role == Role::query_gradient && uses_ring()) return;
        const std::vector<Mean> outputs = run_token(head, token, share);
        for (int i = 0; i < c_.outputs(); ++i) {
          if (is_part) {
            leave(tile_row(index, i, token), share.offset, outputs[i]);
          } else {
            finish(i, head, token, outputs[i]);
          }
        }
      });
      if (!c_.owns_keys() || !uses_ring()) continue;
      expect(job / tiles() == own / tiles(), "a unit's jobs follow each other");
      if ((own + 1) % tiles() == 0) finish_unit(job / tiles());
    }
  }

  // As kernels::suits_score_ring().
  void run_ring() {
    const kernels::ScoreRingRule rule{c_};
    const kernels::ScoreRingLayout layout{c_};
    const i64 terms = c_.heads * (kernel_.number("scratch_tokens") / 2) * 16;
    workspace(0, (layout.aligned(kernels::kCounterBytes + terms) + layout.bytes()) / 4);
    bool suits = kernel_.number("queries") > 0 && kernel_.number("keys") > 0;
    i64 all_keys = 0;
    for (i64 sequence = 0; sequence < sequences_; ++sequence) {
      enter(sequence);
      suits = suits && rule.takes({0, 0, queries_, keys_});
      all_keys += std::max(0, keys_.length);
      std::vector<i64> blocks(c_.key_heads);
      for (int head = 0; head < c_.heads; ++head) blocks[head / c_.group()] += blocks_of(head);
      suits = suits && std::ranges::max(blocks) * layout.cells_of_block() <= c_.slots;
    }
    *workspace(layout.kSwitch, 1) = suits && rule.takes(sequences_, all_keys) ? 1 : 0;
  }

  void run_join() {
    if (split_jobs() == 0) return;
    expect(kernel_.grid(0) == i64{c_.outputs()} * c_.tile && kernel_.grid(1) == split_jobs(),
           "a CTA for each row that was split");
    for (i64 n = 0; n < split_jobs() * kernel_.grid(2); ++n) {
      enter(n / split_jobs());
      for_each_token(kernel_.table("order").at(n % split_jobs()), [&](i64 head, i64 token) {
        for (int i = 0; i < c_.outputs(); ++i)
          finish(i, head, token, joined(tile_row(n % split_jobs(), i, token)));
      });
    }
  }

 private:
  bool uses_ring() const {
    return c_.ring > 0 && *workspace(kernels::ScoreRingLayout::kSwitch, 1) != 0;
  }
  i64 blocks_of(i64 head) const {
    if (!c_.lists_in_call) {
      const std::vector<u32>& starts = kernel_.table("starts");
      const i64 first = head / c_.heads_per_mask * c_.lists();
      return starts.at(first + c_.lists()) - starts.at(first);
    }
    i64 blocks = 0;
    for (i64 i = 0; i < i64{c_.lists()} * c_.list_kinds(); ++i)
      blocks += std::ssize(list(head, i % c_.lists() * c_.list_span, i >= c_.lists()));
    return blocks;
  }

  // Makes dQ of what the unit's jobs of keys have stored.
  void finish_unit(i64 key_head) {
    expect(std::ssize(cells_) <= c_.slots, "a slot for each tile of dS");
    expect(kernel_.box("own_part") == Shape{c_.score_depth(), 64}, "a box is half a part");
    for (i64 head = key_head * c_.group(); head < (key_head + 1) * c_.group(); ++head) {
      for (i64 query = 0; query < queries_.capacity; ++query) {
        Row sum(c_.width(), queries_.length == kernels::kInvalid ? NAN : 0);
        for (const auto& [key, slope] : slopes_[{head, query}])
          add(sum, slope, read("k", key_head, key));
        write("d_q", queries_, head, query, sum);
      }
    }
    cells_.clear();
    slopes_.clear();
  }

  i64 tiles() const {
    return ceil_div(kernel_.number(c_.owns_keys() ? "keys" : "queries"), c_.tile);
  }
  i64 split_jobs() const {
    return c_.splits > 1 && tiles() == c_.tiles() && sequences_ <= kernel_.number("split_sequences")
               ? kernel_.number("split_jobs")
               : 0;
  }
  // Of the grid, whether or not this call splits.
  i64 rows_for_parts() const {
    if (c_.splits == 1) return 0;
    return ceil_div(
        kernel_.number("split_sequences") * kernel_.number("split_jobs") * (c_.splits - 1),
        i64{c_.tiles()} * c_.own_heads());
  }
  i64 tile_row(i64 split_job, int output, i64 token) const {
    return ((sequence_ * split_jobs() + split_job) * c_.outputs() + output) * c_.tile +
           token % c_.tile;
  }

  template <class Action>
  void for_each_token(i64 job, Action action) const {
    const i64 start = job % tiles() * c_.tile;
    for (i64 token = start; token < std::min<i64>(start + c_.tile, own().capacity); ++token)
      action(job / tiles(), token);
  }

  // As kernels::fill_unreached().
  void fill_unreached() {
    const kernels::Lengths all = lengths(c_.owns_keys());
    const auto fill = [&](int begin, int end, int length) {
      queries_ = keys_ = {0, length, 0};
      for (int token = begin; token < end; ++token) {
        for (int i = 0; i < c_.own_heads() * c_.outputs(); ++i)
          finish(i % c_.outputs(), i / c_.outputs(), token, {zeros()});
      }
    };
    fill(0, all.offset(0), 0);
    fill(all.offset(all.sequences), all.tokens, 0);
    for (int i = 0; i < all.sequences; ++i)
      fill(all.offset(i) + all.longest, all.offset(i + 1), kernels::kInvalid);
  }

  void leave_terms(i64 head, i64 query) const {
    if (query >= queries_.length) return;
    terms(head, query)[0] = floats("lse")[lse_index(head, query)];
    terms(head, query)[2] = static_cast<float>(delta(head, query));
  }

  // A gradient has only values.
  std::vector<Mean> run_token(i64 head, i64 token, Share share) {
    const i64 start = token / c_.tile * c_.tile;
    const auto seen_by = [&](i64 query_head) {
      const int list_number = c_.owns_keys() ? static_cast<int>(query_head % c_.group()) : 0;
      return pairs(query_head, start, start, start + c_.tile - 1, token, share, list_number);
    };
    if (c_.role == Role::output) {
      Mean mean = before_keys(head, token, share);
      const Row q = read("q", head, token);
      for (const auto [key, is_partial] : seen_by(head)) {
        const double product = dot(q, read("k", head / c_.group(), key));
        mean.include(modified(head, token, key, product, is_partial).score,
                     read("v", head / c_.group(), key));
      }
      return {mean};
    }
    const bool stores = uses_ring();
    Row of_scores = zeros();
    Row of_values = zeros();
    const auto add_pair = [&](i64 query_head, i64 query, i64 key, bool is_partial) {
      const Row q = read("q", query_head, query);
      const Row d_o = read("d_o", query_head, query);
      const Row k = read("k", query_head / c_.group(), key);
      const float* const term = terms(query_head, query);
      const ModEvaluator::Result own = modified(query_head, query, key, dot(q, k), is_partial);
      if (own.score == -HUGE_VAL) return;
      const double exponent = own.score - term[0];
      const double weight = std::exp(c_.mods_score ? std::min(exponent, 0.0) : exponent);
      const double slope = weight * (dot(d_o, read("v", query_head / c_.group(), key)) - term[2]);
      add(of_scores, scale_ * own.slope * slope, c_.owns_keys() ? q : k);
      add(of_values, weight, d_o);
      if (!stores) return;
      cells_.insert({query_head, query / c_.tile, key / c_.tile});
      slopes_[{query_head, query}].emplace_back(key, scale_ * own.slope * slope);
    };
    if (c_.owns_keys()) {
      for (i64 other = head * c_.group(); other < (head + 1) * c_.group(); ++other) {
        for (const Pair pair : seen_by(other)) add_pair(other, pair.token, token, pair.is_partial);
      }
    } else {
      for (const Pair pair : seen_by(head)) add_pair(head, token, pair.token, pair.is_partial);
    }
    return {{of_scores}, {of_values}};
  }

  // Of the unit under way: its tiles of dS, and each query's keys with their dS.
  std::set<std::array<i64, 3>> cells_;
  std::map<std::pair<i64, i64>, std::vector<std::pair<i64, double>>> slopes_;
};

class Sinks : public Walk {
 public:
  using Walk::Walk;

  void run() {
    for (i64 i = 0; floats("d_sinks") != nullptr && i < kernel_.grid(0) * kernel_.grid(1); ++i) {
      const i64 head = i % c_.heads;
      enter(i / c_.heads);
      double sum = queries_.length == kernels::kInvalid ? NAN : 0;
      for (i64 query = 0; query < queries_.length; ++query) {
        const double lse = floats("lse")[lse_index(head, query)];
        if (lse != -HUGE_VAL)
          sum -= std::exp(mod_({sequence_, head}, 0).sink - lse) * delta(head, query);
      }
      floats("d_sinks")[i] = static_cast<float>(sum);
    }
  }
};

}  // namespace
}  // namespace attention

void interpret_attention(const SimulatedKernel& kernel) { attention::Tiles(kernel).run_tiles(); }
void interpret_attention_sinks(const SimulatedKernel& kernel) { attention::Sinks(kernel).run(); }
void interpret_attention_ring(const SimulatedKernel& kernel) {
  attention::Tiles(kernel).run_ring();
}
void interpret_attention_join(const SimulatedKernel& kernel) {
  if (attention::config_of(kernel).decodes()) return attention::join_decoded(kernel);
  attention::Tiles(kernel).run_join();
}

}  // namespace maskforge::test
