#include "problem/ops/attention.h"

#include "base/dtype.h"
#include "problem/ops/causal_window.h"

namespace maskforge {
namespace {

constexpr i64 kMaxLiveBlocks = i64{1} << 26;
constexpr i64 kMaxGpuHeadSize = 256;

void check_range(std::string_view what, i64 value, i64 min, i64 max) {
  if (value < min || value > max)
    refuse("attention takes {} from {} to {}, not {}", what, min, max, value);
}

void check_options(AttentionPass pass, const AttentionParameters& options) {
  name_of(pass);  // refuses a number that is no pass
  check_fields(options);
  if (options.heads == 0 || options.head_size == 0)
    refuse("attention needs a number of heads, and a head size");
  if (options.key_heads == 0 || options.heads % options.key_heads != 0)
    refuse("{} key heads do not divide {} heads", options.key_heads, options.heads);
  if (options.sinks > 0 && options.window == 0) refuse("sinks apply only with a window");
  if (options.full_lists && options.source != MaskSource::device)
    refuse("full lists apply only where the masks are lists on the device");
  if (pass != AttentionPass::decode) {
    if (options.queries != 0 || options.page_size != 0)
      refuse("a number of queries and a page size apply only to decoding");
    return;
  }
  if (options.queries == 0) refuse("decoding needs a number of queries");
  check_range("a page size", options.page_size, Attention::kGranule, kMaxDimension);
  if (options.page_size % Attention::kGranule != 0)
    refuse("the page size is {}; use a multiple of {}", options.page_size, Attention::kGranule);
  if (options.starts) refuse("starts do not apply to decoding");
  if (options.align_first)
    refuse("in decoding the queries are the last tokens, so align_first does not apply");
}

void check_masks(const std::vector<Mask>& masks, const AttentionParameters& options) {
  const i64 count = std::ssize(masks);
  if (count != 1 && count != options.key_heads && count != options.heads) {
    refuse("got {} masks; pass one, one for each of {} key heads, or one for each of {} heads",
           count, options.key_heads, options.heads);
  }
  const Shape shape = masks.front().shape();
  const Shape block = masks.front().block();
  if (block.rows % Attention::kGranule != 0 || block.cols % Attention::kGranule != 0) {
    refuse("attention needs blocks whose sides are multiples of {}, not {}", Attention::kGranule,
           to_string(block));
  }
  const Shape grid = masks.front().grid();
  if (options.source == MaskSource::live && grid.rows * grid.cols > kMaxLiveBlocks / count) {
    refuse(
        "live masks take room for all blocks, and {} grids of {} have more than {}; use larger "
        "blocks, or block lists on the device",
        count, to_string(grid), kMaxLiveBlocks);
  }
  i64 blocks = 0;
  for (const Mask& mask : masks) blocks += mask.blocks();
  check_range("a number of stored blocks, over all masks,", blocks, 0, kMaxBlocks);
  for (const Mask& mask : masks) {
    if (mask.shape() == shape && mask.block() == block) continue;
    refuse("the heads' masks must be alike, but one is {} in blocks of {} and another {} in {}",
           to_string(shape), to_string(block), to_string(mask.shape()), to_string(mask.block()));
  }
}

// Of one sequence at the masks' full length.
Shape full_lengths(const Attention& operation) {
  const Shape shape = operation.mask_of(0).shape();
  const bool decodes = operation.pass() == AttentionPass::decode;
  return {decodes ? operation.options().queries : shape.rows, shape.cols};
}

// Calls visit(queries, block column) for the stored blocks that masking does not wholly hide.
template <class Visit>
void for_each_shown(const Attention& operation, const Mask& mask, const Visit& visit) {
  const Shape lengths = full_lengths(operation);
  const CausalWindow window(operation.options(), lengths);
  const bool decodes = operation.pass() == AttentionPass::decode;
  const i64 step = decodes ? 1 : mask.block().rows;
  for (i64 i = 0; i * step < lengths.rows; ++i) {
    const Range queries = block_range(i, step, lengths.rows);
    const i64 row = decodes ? decoding_row(mask, window.position(i)) / mask.block().rows : i;
    for (const i64 col : mask.columns(row)) {
      if (window.shows_any(queries, block_range(col, mask.block().cols, lengths.cols)))
        visit(queries, col);
    }
  }
}

i64 keys_in(const Mask& mask, i64 block_col) {
  const Range keys = block_range(block_col, mask.block().cols, mask.shape().cols);
  return keys.end - keys.begin;
}

}  // namespace

Attention::Attention(AttentionPass pass, std::vector<Mask> masks,
                     const AttentionParameters& options)
    : pass_(pass), masks_(std::move(masks)), options_(options), mod_(options.mod) {
  options_.mod = mod_.text();
  if (options.value_size == options.head_size) options_.value_size = 0;
  check_options(pass, options);
  check_masks(masks_, options);
  for (const Mod::Operand& tensor : mod_.tensors()) {
    if (tensor.is_used() && tensor.stored == Mod::Stored::f64 && options.dtype != DType::f64)
      refuse("the mod reads a tensor of f64, but computes in f32; convert the tensor");
  }
}

bool Attention::has_gpu_sizes() const {
  const auto fits = [](i64 size) { return size % kGranule == 0 && size <= kMaxGpuHeadSize; };
  return fits(row_size(kK)) && fits(row_size(kV));
}

void Attention::check_target(const Target& target) const {
  if (target.is_cpu()) return;
  if (!target.has(Feature::mma))
    refuse("attention on a GPU needs sm_80 or later, not {}; the CPU can run it", target.arch);
  if (size_of(options_.dtype) != 2)
    refuse("attention on a GPU takes f16 or bf16, not {}", name_of(options_.dtype));
  if (!has_gpu_sizes()) {
    refuse("attention on a GPU takes head sizes in multiples of {} up to {}, not {} with {} for V",
           kGranule, kMaxGpuHeadSize, row_size(kK), row_size(kV));
  }
}

double Attention::flop(i64 batch) const {
  i64 scores = 0;
  for (const Mask& mask : masks_) {
    for_each_shown(*this, mask, [&](Range queries, i64 col) {
      scores += (queries.end - queries.begin) * keys_in(mask, col);
    });
  }
  const i64 terms = pass_ == AttentionPass::backward ? 3 * row_size(kK) + 2 * row_size(kV)
                                                     : row_size(kK) + row_size(kV);
  return 2.0 * static_cast<double>(scores) * heads_per_mask() * static_cast<double>(terms * batch);
}

double Attention::bytes(i64 batch) const {
  const i64 groups = std::min<i64>(std::ssize(masks_), options_.key_heads);
  const i64 masks_per_group = std::ssize(masks_) / groups;
  i64 keys = 0;  // that some query reads, over all key heads
  for (i64 group = 0; group < groups; ++group) {
    std::vector<bool> is_read(masks_.front().grid().cols);
    for (const Mask& mask : std::span(masks_).subspan(group * masks_per_group, masks_per_group)) {
      for_each_shown(*this, mask, [&](Range /*queries*/, i64 col) {
        if (!is_read[col]) keys += keys_in(mask, col) * (options_.key_heads / groups);
        is_read[col] = true;
      });
    }
  }
  const Shape lengths = full_lengths(*this);
  i64 rows = lengths.rows * options_.heads + keys;  // of either size
  if (pass_ == AttentionPass::backward)
    rows += lengths.rows * options_.heads + lengths.cols * options_.key_heads;
  return static_cast<double>(rows * (row_size(kK) + row_size(kV))) * size_of(options_.dtype) *
         static_cast<double>(batch);
}

std::shared_ptr<const Attention> attention_operation(AttentionPass pass, std::vector<Mask> masks,
                                                     AttentionParameters options) {
  if (pass == AttentionPass::decode) {
    options.align_first = options.starts = false;
  } else {
    options.queries = options.page_size = 0;
    options.chained = false;
    options.align_first &= options.causal || options.window > 0 || !Mod(options.mod).text().empty();
  }
  return std::make_shared<const Attention>(pass, std::move(masks), options);
}

}  // namespace maskforge
