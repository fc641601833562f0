// Draws a call's lengths, lists, pages, layouts and values.
#include <bit>
#include <cmath>
#include <numeric>

#include "problem/mask/transposed.h"
#include "support/attention_call/random_call.h"

namespace maskforge::test::attention_call {
namespace {

void shuffle(std::span<i32> values, Random& random) {
  for (i64 i = std::ssize(values); i > 1; --i) std::swap(values[i - 1], values[random.below(i)]);
}

}  // namespace

RandomCall::RandomCall(const Device& device, const Attention& operation, Random& random)
    : device_(device),
      operation_(operation),
      options_(operation.options()),
      random_(random),
      size_(options_.head_size),
      sequences_(1 + random.below(3)),
      form_(pick(random,
                 {Form::whole, Form::padded,
                  is(AttentionPass::decode) || options_.starts ? Form::padded : Form::packed})),
      scale_(pick(random, {1.0, 5.0, 12.0}) / std::sqrt(static_cast<double>(size_))),
      bounds_(options_, scale_) {
  const Shape shape = operation.mask_of(0).shape();
  const bool backward = is(AttentionPass::backward);
  queries_ = draw_side(is(AttentionPass::decode) ? options_.queries : shape.rows, A::kQueryLengths);
  keys_ = draw_side(shape.cols, A::kKeyLengths);
  auto& scalars = call_.scalars;
  scalars[A::kSequences] = sequences_;
  scalars[A::kQueries] = queries_.most;
  scalars[A::kKeys] = keys_.most;
  scalars[A::kQueryTokens] = queries_.tokens;
  scalars[A::kKeyTokens] = keys_.tokens;
  scalars[A::kPacked] = form_ == Form::packed ? 1 : 0;
  scalars[A::kScale] = std::bit_cast<i64>(scale_);
  scalars[A::kScratchTokens] = A::scratch_tokens(queries_.tokens, sequences_);
  draw_masks();
  draw_mod();
  if (is(AttentionPass::decode)) draw_pages();
  fill(A::kQ, false);
  fill(A::kK, true);
  fill(A::kV, true);
  lay_out(A::kO, false, !backward);
  if (backward || random.below(2) == 0) lay_out_lse(A::kLse, !backward);
  if (backward) {
    fill(A::kDo, false);
    lay_out(A::kDq, false, true);
    lay_out(A::kDk, true, true);
    lay_out(A::kDv, true, true);
    if (random.below(2) == 0) lay_out_lse(A::kDlse, false);
    if (operation.mod().sink() && queries_.tokens > 0) {
      const std::vector<double> zeros(sequences_ * options_.heads);
      tensors_[A::kDsinks] = {
          lse_dtype(options_.dtype), {options_.heads, 1, 0}, zeros, zeros, true};
    }
  }
  for (i64 sequence = 0; sequence < sequences_; ++sequence) {
    if (sequence == too_long_) {
      expect_nan(sequence);
      continue;
    }
    for (i64 head = 0; head < options_.key_heads; ++head) solve(sequence, head);
    spoil_hidden_keys(sequence);
  }
}

Side RandomCall::draw_side(i64 limit, A::Buffer lengths) {
  Side side{random_.below(3) == 0 ? 1 + random_.below(limit) : limit};
  const bool varies = form_ == Form::packed || (form_ == Form::padded && random_.below(5) > 0);
  const bool is_gpu = !device_.target().is_cpu();
  const auto spare_tokens = [&] {
    return is_gpu && form_ == Form::packed ? pick(random_, {0, 0, 1, 37}) : 0;
  };
  side.starts = {spare_tokens()};
  std::vector<i32> given;
  for (i64 i = 0; i < sequences_; ++i) {
    const i64 any = 1 + random_.below(side.most);
    // Packed tensors have some rows.
    const i64 least = form_ == Form::packed && i + 1 == sequences_ ? any : 0;
    i64 length = varies ? pick(random_, {least, any, any, any, side.most, side.most}) : side.most;
    if (is_gpu && varies && too_long_ < 0 && random_.below(10) == 0) {
      too_long_ = i;
      length = side.most + pick(random_, {1, 150});
    }
    given.push_back(static_cast<i32>(length));
    side.lengths.push_back(
        static_cast<i32>(form_ == Form::packed ? length : std::min(length, side.most)));
    side.starts.push_back(form_ == Form::packed ? side.starts.back() + side.lengths.back() : 0);
  }
  if (options_.starts && random_.below(5) > 0) {
    for (i64 i = 0; i < sequences_; ++i) {
      if (!varies) side.lengths[i] = static_cast<i32>(random_.below(side.most + 1));
      const i64 spare = side.most - side.lengths[i];
      side.starts[i] = static_cast<i32>(varies ? random_.below(spare + 1) : spare);
    }
    upload(lengths == A::kKeyLengths ? A::kKeyStarts : A::kQueryStarts, bytes_of(side.starts),
           kGuard);
  }
  side.tokens =
      form_ == Form::packed ? side.starts.back() + spare_tokens() : sequences_ * side.most;
  if (varies) upload(lengths, bytes_of(form_ == Form::packed ? side.starts : given), kGuard);
  return side;
}

void RandomCall::draw_masks() {
  if (options_.source != MaskSource::device) return masks_.push_back(operation_.masks());
  masks_.resize(pick<i64>(random_, {1, sequences_}));
  for (auto& masks : masks_) masks = with_other_masks(operation_, random_)->masks();
  call_.scalars[A::kListSequences] = std::ssize(masks_);
  for (const bool of_full : {false, true}) {
    if (of_full && !options_.full_lists) break;
    draw_lists(of_full);
    if (is(AttentionPass::backward)) draw_transposed_lists(of_full);
  }
}

// The tensors are small, so that many indices lie outside them.
void RandomCall::draw_mod() {
  const std::span words = std::span(call_.scalars).subspan(A::kModWords);
  for (int i = 0; i < Mod::kMaxTensors; ++i) {
    const Mod::Operand& tensor = operation_.mod().tensors()[i];
    if (!tensor.is_used()) continue;
    i64 count = 1;
    for (int j = tensor.word; j < tensor.word + 2 * tensor.rank; j += 2) {
      words[j] = pick(random_, {1, 3, 8, 20, 20});
      words[j + 1] = count + random_.below(2);
      count = words[j] * words[j + 1];
    }
    const int size = Mod::bytes(tensor.stored);
    Bytes& bytes = mod_tensors_.emplace_back(count * size);
    for (i64 j = 0; j < count; ++j) {
      const i64 whole = random_.below(4) - 1;
      if (Mod::type_of(tensor.stored) == Mod::Type::real) {
        store_element(Mod::dtype_of(tensor.stored), bytes.data(), j, random_.symmetric());
      } else {
        std::copy_n(bytes_of(std::span(&whole, 1)).begin(), size, &bytes[j * size]);
      }
    }
    mod_pointers_[i] = bytes.data();
    upload(static_cast<A::Buffer>(A::kModTensors + i), bytes, kNan);
  }
  for (const Mod::Operand& number : operation_.mod().numbers()) {
    if (!number.is_used()) continue;
    words[number.word] = number.stored == Mod::Stored::f32
                             ? std::bit_cast<i64>(2 + random_.symmetric())
                             : 1 + random_.below(30);
  }
}

std::vector<std::vector<i32>> RandomCall::shuffled_lists(bool is_transposed, bool of_full) {
  std::vector<std::vector<i32>> lists;
  for (const auto& masks : masks_) {
    for (const Mask& given : masks) {
      const Mask mask = is_transposed ? transposed(given).mask : given;
      for (i64 i = 0; i < mask.grid().rows; ++i) {
        auto& list = lists.emplace_back(mask.columns(i).begin(), mask.columns(i).end());
        std::erase_if(list, [&](i32 other) { return is_full(i, other) != of_full; });
        shuffle(list, random_);
      }
    }
  }
  return lists;
}

void RandomCall::draw_lists(bool of_full) {
  const A::Lists slots = A::lists(false, of_full);
  std::vector<std::vector<i32>> lists = shuffled_lists(false, of_full);
  std::vector<i32> lengths(lists.size());
  std::ranges::transform(lists, lengths.begin(), std::ranges::ssize);
  const i64 pitch = std::max(1, std::ranges::max(lengths)) + random_.below(3);
  std::vector<i32> all;
  for (std::vector<i32>& list : lists) {
    list.resize(pitch, pick(random_, {0, -1, 1 << 30}));
    all.insert(all.end(), list.begin(), list.end());
  }
  call_.scalars[slots.capacity] = pitch;
  upload(slots.bounds, bytes_of(lengths), kGuard);
  upload(slots.indices, bytes_of(all), kGuard);
}

// The first start and the end may lie outside the entries, of which the last is out of range.
void RandomCall::draw_transposed_lists(bool of_full) {
  const A::Lists slots = A::lists(true, of_full);
  std::vector<i32> starts{pick(random_, {0, -5})};
  std::vector<i32> all;
  for (const std::vector<i32>& list : shuffled_lists(true, of_full)) {
    all.insert(all.end(), list.begin(), list.end());
    starts.push_back(static_cast<i32>(all.size()));
  }
  all.push_back(pick(random_, {-1, 1 << 30}));
  starts.back() += pick(random_, {0, 1 << 30});
  call_.scalars[slots.capacity] = std::ssize(all);
  upload(slots.bounds, bytes_of(starts), kGuard);
  upload(slots.indices, bytes_of(all), kGuard);
}

// Some pages are unused, and now and then a sequence lacks one.
void RandomCall::draw_pages() {
  const i64 pitch = ceil_div(keys_.most, options_.page_size) +
                    (keys_.most == operation_.mask_of(0).shape().cols ? random_.below(2) : 0);
  const auto count = static_cast<i32>(sequences_ * pitch + random_.below(3));
  pages_.resize(count);
  std::iota(pages_.begin(), pages_.end(), 0);
  shuffle(pages_, random_);
  pages_.resize(sequences_ * pitch);
  const bool has_holes = random_.below(4) == 0;
  for (i64 i = 0; i < std::ssize(pages_); ++i) {
    const bool is_used = i % pitch * options_.page_size < keys_.lengths[i / pitch];
    if (is_used ? has_holes && random_.below(4) == 0 : random_.below(2) == 0)
      pages_[i] = pick(random_, {-1, is_used ? -2 : count, is_used ? INT32_MIN : 1 << 30});
  }
  call_.scalars[A::kPages] = count;
  call_.scalars[A::kPageTablePitch] = pitch;
  upload(A::kPageTable, bytes_of(pages_), kGuard);
}

void RandomCall::lay_out(A::Buffer buffer, bool of_keys, bool is_output) {
  const bool paged = of_keys && is(AttentionPass::decode);
  const bool packed = form_ == Form::packed;
  const Side& side = of_keys ? keys_ : queries_;
  const i64 heads = of_keys ? options_.key_heads : options_.heads;
  const i64 tokens = paged ? options_.page_size : packed ? side.tokens : side.most;
  const i64 outer = paged ? call_.scalars[A::kPages] : packed ? 1 : sequences_;
  const i64 unit = device_.target().is_cpu() ? 1 : 16 / size_of(options_.dtype);
  const bool has_gaps = random_.below(3) == 0;
  const auto gap = [&] { return has_gaps ? unit * random_.below(4) : 0; };
  const bool heads_first = random_.below(2) == 0;
  const i64 inner = operation_.row_size(buffer) + gap();
  const i64 middle = inner * (heads_first ? tokens : heads) + gap();
  const i64 whole = middle * (heads_first ? heads : tokens) + gap();
  Tensor& tensor = tensors_[buffer];
  tensor = {options_.dtype,
            {packed ? 0 : whole, heads_first ? middle : inner, heads_first ? inner : middle},
            std::vector<double>(outer * whole, NAN),
            std::vector<double>(is_output ? outer * whole : 0),
            is_output};
  std::ranges::copy(tensor.strides, &call_.scalars[A::stride_slot(buffer, A::kSequence)]);
  for (i64 sequence = 0; is_output && sequence < outer; ++sequence) {
    for (i64 i = 0; i < heads * tokens; ++i)
      std::fill_n(&tensor.values[tensor.at(sequence, i / tokens, i % tokens)],
                  operation_.row_size(buffer), 0);
  }
}

void RandomCall::lay_out_lse(A::Buffer buffer, bool is_output) {
  const i64 count = options_.heads * queries_.tokens;
  const bool packed = form_ == Form::packed;
  tensors_[buffer] = {
      lse_dtype(options_.dtype),
      {packed ? 0 : options_.heads * queries_.most, packed ? queries_.tokens : queries_.most, 1},
      std::vector<double>(count, is_output ? -INFINITY : NAN),
      std::vector<double>(count),
      is_output};
}

void RandomCall::fill(A::Buffer buffer, bool of_keys) {
  lay_out(buffer, of_keys, false);
  for (i64 sequence = 0; sequence < sequences_; ++sequence) {
    for (i64 head = 0; head < (of_keys ? options_.key_heads : options_.heads); ++head) {
      for (i64 token = 0; token < (of_keys ? keys_ : queries_).lengths[sequence]; ++token) {
        const i64 start = row(buffer, sequence, head, token);
        for (i64 i = 0; start >= 0 && i < operation_.row_size(buffer); ++i)
          tensors_[buffer].round(start + i, random_.symmetric());
      }
    }
  }
}

i64 RandomCall::row(A::Buffer buffer, i64 sequence, i64 head, i64 token) const {
  const bool of_keys = buffer == A::kK || buffer == A::kV || buffer == A::kDk || buffer == A::kDv;
  const Tensor& tensor = tensors_[buffer];
  if (!of_keys || !is(AttentionPass::decode))
    return tensor.at(sequence, head, (of_keys ? keys_ : queries_).starts[sequence] + token);
  const i64 page =
      pages_[sequence * call_.scalars[A::kPageTablePitch] + token / options_.page_size];
  if (page < 0 || page >= call_.scalars[A::kPages]) return -1;
  return tensor.at(page, head, token % options_.page_size);
}

}  // namespace maskforge::test::attention_call
