// Which tokens a simulated attention kernel pairs, and what its mod makes of their scores.
#pragma once

#include <bit>

#include "problem/reference/mod_evaluator.h"
#include "simulator/attention/operands.h"

namespace maskforge::test::attention {

// The kernel's mod, with its operands.
class KernelMod {
 public:
  KernelMod(const SimulatedKernel& kernel, const AttentionConfig& c) {
    if (!c.mods_score && !c.mods_mask && !c.mods_sink) return;
    mod_ = Mod(std::string(kernel.table("mod").begin(), kernel.table("mod").end()));
    for (int i = 0; i < Mod::kMaxTensors; ++i) {
      if (mod_.tensors()[i].is_used())
        tensors_[i] = kernel.pointer(fmt::format("mod_tensors_{}", i));
    }
    for (int i = 0; i < mod_.words(); ++i)
      words_[i] = kernel.number(fmt::format("mod_words_{}", i));
    evaluate_.emplace(mod_, kernel.dtype(), tensors_, words_);
  }

  ModEvaluator::Result operator()(const ModEvaluator::Place& place, double score) const {
    return evaluate_ ? (*evaluate_)(place, score)
                     : ModEvaluator::Result{score, 1, true, -HUGE_VAL, 0};
  }

 private:
  Mod mod_;
  std::array<const void*, Mod::kMaxTensors> tensors_{};
  std::array<i64, Mod::kMaxWords> words_{};
  mutable std::optional<ModEvaluator> evaluate_;
};

class Walk : public Operands {
 public:
  using Operands::Operands;

 protected:
  // Of a list's chunks.
  struct Share {
    int offset = 0;
    int stride = 1;
  };

  std::span<const u32> list(i64 head, i64 own_token, bool is_full) const {
    const i64 row = head / c_.heads_per_mask * c_.lists() + own_token / c_.list_span;
    if (!c_.lists_in_call) {
      const std::vector<u32>& starts = kernel_.table("starts");
      expect(starts.at(row + 1) <= kernel_.table("words").size(), "a list lies in its table");
      return std::span(kernel_.table("words")).subspan(starts[row], starts[row + 1] - starts[row]);
    }
    const i64 at = row + (kernel_.number("list_sequences") > 1 ? sequence_ : 0) * c_.heads /
                             c_.heads_per_mask * c_.lists();
    const std::string kind = is_full ? "full_" : "";
    const i64 capacity = kernel_.number(kind + "capacity");
    const auto bound = [&](i64 i) {
      return std::clamp<i64>(integers(kind + "bounds")[i], 0, capacity);
    };
    const auto* all = static_cast<u32*>(kernel_.pointer(kind + "indices"));
    if (c_.owns_keys()) return {all + bound(at), all + std::max(bound(at), bound(at + 1))};
    return {all + at * capacity, all + at * capacity + bound(at)};
  }

  // As kernels::Walk and kernels::Sight decide it, for one of the own tokens `first` to `last`.
  std::vector<int> seen(std::span<const u32> words, i64 first, i64 last, i64 token,
                        Share share) const {
    const int per_block = c_.streamed_block / c_.chunk;
    const auto sees = [&](auto test, i64 own, i64 own_end, int from, int count) {
      return (masking_.*test)(static_cast<int>(own), static_cast<int>(own_end), from,
                              from + count - 1);
    };
    std::vector<int> found;
    for (i64 at = share.offset; at < std::ssize(words) * per_block && token < own().length;
         at += share.stride) {
      const u32 word = words[at / per_block];
      const u32 block = c_.lists_in_call ? word : word & ~kernels::kHiddenBits;
      const auto start = static_cast<int>(
          std::min<i64>(block, c_.streamed_blocks) * c_.streamed_block + at % per_block * c_.chunk);
      if (((word - block) >> (kernels::kHiddenShift + (token - first) / kStripRows) & 1) != 0 ||
          !sees(&kernels::Masking::any, first, last, start, c_.chunk)) {
        continue;
      }
      const bool whole = sees(&kernels::Masking::all, first, last, start, c_.chunk);
      for (int other = start; other < start + c_.chunk; ++other) {
        if (whole || sees(&kernels::Masking::any, token, token, other, 1)) found.push_back(other);
      }
    }
    return found;
  }

  struct Pair {
    int token;  // the streamed one
    bool is_partial;
  };

  // In all kinds of list. Those of a job that is split rotate, from `list_number` on.
  std::vector<Pair> pairs(i64 head, i64 list_token, i64 first, i64 last, i64 token, Share share,
                          int list_number) const {
    std::vector<Pair> found;
    for (int kind = 0; kind < c_.list_kinds(); ++kind) {
      const int turn = c_.decodes() ? 0 : list_number * c_.list_kinds() + kind;
      for (const int other : seen(list(head, list_token, kind != 0), first, last, token,
                                  {(share.offset + turn) % share.stride, share.stride})) {
        found.push_back({other, kind == 0});
      }
    }
    return found;
  }

  ModEvaluator::Result modified(i64 head, i64 query, i64 key, double product,
                                bool is_partial) const {
    auto result = mod_({sequence_, head, query + masking_.shift, key, query}, scale_ * product);
    if (is_partial && !result.is_shown) result.score = -HUGE_VAL;
    return result;
  }

  Mean before_keys(i64 head, i64 query, Share share) const {
    const bool has_sink = c_.mods_sink && share.offset == 0 && query < queries_.length;
    return {zeros(), has_sink ? mod_({sequence_, head}, 0).sink : -HUGE_VAL};
  }

  const KernelMod mod_{kernel_, c_};
  const double scale_ = std::bit_cast<double>(kernel_.number("scale_bits"));
};

// attention_join, after attention_decode.
void join_decoded(const SimulatedKernel& kernel);

}  // namespace maskforge::test::attention
