#include "generator/cuda/attention/side.h"

#include <numeric>

#include "problem/mask/transposed.h"

namespace maskforge {
namespace {

using kernels::AttentionConfig;
using kernels::kStripRows;

// The blocks that any of the tile's strips stores. `strips` is all zeros, before and after.
void add_joined_list(const Mask& mask, i64 first_token, int tile, std::vector<u32>& strips,
                     std::vector<u32>& words) {
  const auto first = std::ssize(words);
  for (int strip = 0; strip < tile / kStripRows; ++strip) {
    // A strip past the end follows the last one, so that it hides nothing.
    const i64 token = std::min(first_token + i64{strip} * kStripRows, mask.shape().rows - 1);
    for (const i32 block : mask.columns(token / mask.block().rows)) {
      if (strips[block] == 0) words.push_back(block);
      strips[block] |= 1U << strip;
    }
  }
  std::sort(words.begin() + first, words.end());
  const u32 all = (1U << tile / kStripRows) - 1;
  for (u32& word : std::span(words).subspan(first))
    word |= (all ^ std::exchange(strips[word], 0)) << kernels::kHiddenShift;
}

}  // namespace

AttentionSide::AttentionSide(const Attention& operation, kernels::Role role)
    : operation_(operation),
      role_(role),
      masks_(operation.masks()),
      mask_parts_(operation.mod(), role, operation.pass() == AttentionPass::decode) {
  if (role != kernels::Role::key_gradient) return;
  for (Mask& mask : masks_) mask = transposed(mask).mask;
}

bool AttentionSide::takes_tile(int tile) const {
  return operation_.options().source != MaskSource::device ||
         masks_.front().block().rows % tile == 0;
}

AttentionConfig AttentionSide::config(int tile, int step) const {
  const AttentionParameters& options = operation_.options();
  const Mask& mask = masks_.front();
  const Mod& mod = operation_.mod();
  const auto narrow = [](i64 count) { return static_cast<int>(std::min<i64>(count, 1 << 30)); };
  return {.element = options.dtype,
          .role = role_,
          .head_size = options.head_size,
          .value_size = options.value_size,
          .heads = options.heads,
          .key_heads = options.key_heads,
          .heads_per_mask = operation_.heads_per_mask(),
          .causal = options.causal,
          .window = narrow(options.window),
          .sinks = narrow(options.sinks),
          .align_first = options.align_first,
          .lists_in_call = options.source == MaskSource::device,
          .own_tokens = narrow(mask.shape().rows),
          .list_span = mask.block().rows % tile == 0 ? narrow(mask.block().rows) : tile,
          .streamed_block = narrow(mask.block().cols),
          .streamed_blocks = narrow(mask.grid().cols),
          .tile = tile,
          .chunk = std::gcd(step, narrow(mask.block().cols)),
          .step = step,
          .stages = 2,
          .starts = options.starts,
          .mods_score = mod.score().has_value(),
          .mods_slope = mod.slope().has_value(),
          .mods_mask = mod.mask().has_value(),
          .mask_terms = static_cast<int>(mask_parts_.terms.size()),
          .mask_in_bits = mask_parts_.is_in_bits,
          .mods_sink = mod.sink() && role_ == kernels::Role::output,
          .full_lists = options.full_lists};
}

AttentionSide::Lists AttentionSide::lists(const AttentionConfig& c) const {
  Lists made;
  std::vector<u32> strips(c.streamed_blocks);
  for (const Mask& mask : masks_) {
    for (i64 row = 0; row < c.lists(); ++row) {
      if (c.list_span == mask.block().rows) {
        made.words.insert(made.words.end(), mask.columns(row).begin(), mask.columns(row).end());
      } else {
        add_joined_list(mask, row * c.tile, c.tile, strips, made.words);
      }
      if (made.words.size() >= 1U << 31) refuse("the masks store too many blocks in all");
      made.starts.push_back(made.words.size());
    }
  }
  return made;
}

std::vector<i64> AttentionSide::job_tokens(const AttentionConfig& c, const Lists& lists) const {
  const Shape shape = operation_.mask_of(0).shape();
  const kernels::Masking masking =
      c.masking(static_cast<int>(shape.rows), static_cast<int>(shape.cols));
  std::vector<i64> of_masks(masks_.size() * c.tiles());
  for (i64 i = 0; i < std::ssize(of_masks); ++i) {
    const auto own = static_cast<int>(i % c.tiles() * c.tile);
    const i64 row = i / c.tiles() * c.lists() + own / c.list_span;
    for (u32 at = lists.starts[row]; at < lists.starts[row + 1]; ++at) {
      const auto start =
          static_cast<int>(lists.words[at] & ~kernels::kHiddenBits) * c.streamed_block;
      if (masking.any(own, own + c.tile - 1, start, start + c.streamed_block - 1))
        of_masks[i] += c.streamed_block;
    }
  }
  std::vector<i64> tokens(i64{c.own_heads()} * c.tiles());
  for (i64 head = 0; head < c.heads; ++head) {
    const i64 own_head = c.owns_keys() ? head / c.group() : head;
    for (i64 tile = 0; tile < c.tiles(); ++tile)
      tokens[own_head * c.tiles() + tile] += of_masks[head / c.heads_per_mask * c.tiles() + tile];
  }
  return tokens;
}

void AttentionSide::add_lists(KernelBuilder& kernel, const AttentionConfig& c, Lists lists,
                              bool with_words) const {
  if (c.lists_in_call) {
    const Attention::Lists first = Attention::lists(c.owns_keys(), false);
    kernel.input("bounds", first.bounds);
    kernel.input("indices", first.indices);
    kernel.scalar("list_sequences", Attention::kListSequences);
    kernel.scalar("capacity", first.capacity);
    if (!c.full_lists) return;
    const Attention::Lists full = Attention::lists(c.owns_keys(), true);
    kernel.input("full_bounds", full.bounds);
    kernel.input("full_indices", full.indices);
    kernel.scalar("full_capacity", full.capacity);
  } else {
    const i64 capacity = operation_.is_live() ? std::ssize(masks_) * c.lists() * c.streamed_blocks
                                              : std::ssize(lists.words);
    kernel.table("starts", std::move(lists.starts));
    if (with_words) kernel.table("words", padded(std::move(lists.words), capacity));
  }
}

}  // namespace maskforge
