#include "problem/ops/linear.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "base/hash.h"
#include "problem/mask/mask_ops.h"
#include "problem/mask/transposed.h"
#include "problem/ops/experts.h"
#include "problem/ops/parts.h"
#include "problem/reference/convolution_reference.h"
#include "problem/reference/linear_reference.h"
#include "problem/target.h"
#include "problem/weights/fine.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

// W's BSR values as a live operation's caller holds them. Spare slots hold NaN.
Bytes values_in_place(const Linear& operation, const Bytes& values) {
  const auto [rows, cols] = operation.mask().block();
  const i64 size = size_of(operation.options().dtype);
  const i64 bytes = rows * cols * size;
  Bytes placed(operation.in_place().capacity * bytes, 0xff);
  const std::uint8_t* from = values.data();
  for (const i64 slot : operation.slots()) {
    std::uint8_t* const to = &placed[slot * bytes];
    if (operation.in_place().transposed) {
      for (i64 i = 0; i < rows * cols; ++i)
        std::copy_n(from + i * size, size, to + (i % cols * rows + i / cols) * size);
    } else {
      std::copy_n(from, bytes, to);
    }
    from += bytes;
  }
  return placed;
}

// Calls `visit` with each part that has tokens in the test case, and with their number.
template <class Visit>
void visit_used_parts(std::span<const Mask> parts, int experts, i64 batch, Visit visit) {
  const std::vector<Range> runs =
      experts > 0 ? runs_of(test_ends(experts, batch), batch) : std::vector<Range>{{0, batch}};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Range run = runs[i * runs.size() / parts.size()];
    if (run.end > run.begin || experts == 0) visit(parts[i], run.end - run.begin);
  }
}

// How many of so many stored values may be other than zero.
i64 promised_values(i64 values, const ZeroPattern& promise) {
  const int percent = promise.nonzero_percent > 0 ? promise.nonzero_percent : 100;
  return values * std::min(percent, promise.two_of_four ? 50 : 100) / 100;
}

}  // namespace

Linear::Linear(const Mask& mask, const LinearParameters& options)
    : Linear(std::vector{mask}, options, false) {}

Linear::Linear(const Mask& mask, const LinearParameters& options, const Slots& slots,
               bool transposed)
    : given_{mask},
      mask_(mask),
      shape_(mask.shape()),
      options_(options),
      in_place_{slots.capacity(), transposed},
      slots_(slots.taken().begin(), slots.taken().end()) {
  check_parts(given_, options);
  window_ = window_of(options, mask, transposed);
  if (!transposed) return;
  const Transposed own = window_ ? transposed_taps(options, mask) : maskforge::transposed(mask);
  mask_ = own.mask;
  shape_ = mask_.shape();
  std::ranges::transform(own.block_index, slots_.begin(),
                         [&](i32 block) { return slots.taken()[block]; });
}

Linear::Linear(std::vector<Mask> parts, const LinearParameters& options, bool transposed)
    : given_(std::move(parts)), mask_(checked_stack(given_, options)), options_(options) {
  shape_ = given_.front().shape();
  window_ = window_of(options, mask_, false);
  in_place_ = {mask_.blocks(), transposed};
  if (options.live) {
    slots_.resize(mask_.blocks());
    std::iota(slots_.begin(), slots_.end(), 0);
  }
  if (!transposed) return;
  check_has_gradients(options);
  std::vector<Mask> transposes;
  for (const Mask& part : given_) {
    const Transposed own = maskforge::transposed(part);
    const auto before = static_cast<i32>(slots_.size());
    for (const i32 block : own.block_index) slots_.push_back(before + block);
    transposes.push_back(own.mask);
  }
  mask_ = stacked(transposes);
  shape_ = transposes.front().shape();
}

std::string Linear::name() const {
  if (window_) return std::string(in_place_.transposed ? kTransposedConvName : kConvName);
  return std::string(in_place_.transposed ? kTransposedName : kName);
}

std::vector<Layout> Linear::layouts() const {
  if (reads_in_place() || window_ || options_.quantization != Quantization::none)
    return {Layout::bsr};
  if (options_.keep_layout) {
    // One block that needs no padding is the dense layout too.
    const bool is_whole =
        mask_.blocks() == 1 && stored(Layout::dense).mask.block() == mask_.block();
    return is_whole && !options_.gated ? std::vector{Layout::bsr, Layout::dense}
                                       : std::vector{Layout::bsr};
  }
  const std::scoped_lock lock(mutex_);
  if (!layouts_.empty()) return layouts_;
  layouts_ = useful_layouts(mask_, options_.dtype, options_.tf32);
  if (const std::optional<Layout> fine = fine_layout(*this))
    layouts_.insert(layouts_.begin() + 1, *fine);
  if (options_.gated) {
    std::erase(layouts_, Layout::grouped8);
    std::erase(layouts_, Layout::grouped16);
  }
  return layouts_;
}

bool Linear::is_dense(Layout layout) const {
  if (layout == Layout::bsr || is_fine(layout)) return false;
  if (layout == Layout::dense) return true;
  return is_nearly_dense(mask_, stored_values(stored(layout).mask));
}

// The packed test weights of a layer that is like this one, but has only three blocks.
std::string Linear::weight_format(Layout layout) const {
  constexpr i64 kMaxSide = 64;
  const Shape block{std::min(mask_.block().rows, kMaxSide), std::min(mask_.block().cols, kMaxSide)};
  const Mask mask({2 * block.rows, 2 * block.cols}, block, {0, 1, 3}, {1, 0, 1});
  LinearParameters options = options_;
  static_cast<Rope&>(options) = {};  // whose heads would not fit
  static_cast<Convolution&>(options) = {};
  options.experts = std::min(options.experts, 2);
  options.two_of_four |= layout == Layout::two_of_four;
  const Linear sample(std::vector(options.parts(), mask), options, false);
  return hash_bytes(sample.test_case(1).weights(layout).pattern);
}

const StoredMask& Linear::stored(Layout layout) const {
  const std::scoped_lock lock(mutex_);
  if (stored_.contains(layout)) return stored_.at(layout);
  const bool in_chunks = !is_integer(options_.quantization) ||
                         (mask_.block().rows % 8 == 0 && mask_.block().cols % 8 == 0);
  const Layout blocks = in_chunks ? layout : Layout::bsr8;
  if (options_.parts() > 1 && blocks != Layout::bsr) {
    std::vector<Mask> parts;
    for (const Mask& part : given_) parts.push_back(stored_mask(part, blocks).mask);
    return stored_.emplace(layout, StoredMask{stacked(parts)}).first->second;
  }
  return stored_.emplace(layout, stored_mask(mask_, blocks)).first->second;
}

// The bytes of quantized weights already count what fills their blocks up.
i64 Linear::extra_bytes(Layout layout) const {
  if (reads_in_place() || options_.quantization != Quantization::none) return 0;
  const i64 size = size_of(options_.dtype);
  const i64 own =
      is_fine(layout) ? fine_bytes(*this, layout) : stored_values(stored(layout).mask) * size;
  return own - promised_values(stored_values(mask_), options_) * size;
}

void Linear::check_target(const Target& target) const {
  if (options_.quantization != Quantization::fp8 || target.has(Feature::fp8)) return;
  refuse("FP8 needs a GPU of sm_89 or later, but this one is {}; use int8 or int4 weights",
         target.arch);
}

TestCase Linear::test_case(i64 batch) const {
  if (options_.experts > 0)
    return experts_test_case(*this, batch, test_ends(options_.experts, batch));
  TestCase test = window_ ? convolution_test_case(*this, batch) : linear_test_case(*this, batch);
  if (options_.live) {
    test.weights = [values = values_in_place(*this, test.weights(Layout::bsr).pattern)](Layout) {
      return TestInput{kW, values, std::ssize(values)};
    };
  }
  return test;
}

double Linear::flop(i64 batch) const {
  double products = 0;
  visit_used_parts(given_, options_.experts, tokens(batch), [&](const Mask& part, i64 own) {
    products += static_cast<double>(own) *
                static_cast<double>(promised_values(stored_values(part), options_));
  });
  // Only one in so many taps meets a pixel of an upsampled source.
  if (window_) products /= 1.0 * window_->y.upsampling * window_->x.upsampling;
  return 2 * products;
}

double Linear::bytes(i64 batch) const {
  const i64 size = size_of(options_.dtype);
  i64 weights = 0;
  visit_used_parts(given_, options_.experts, batch,
                   [&](const Mask& part, i64) { weights += stored_values(part) * size; });
  if (options_.quantization != Quantization::none) {
    const double used = 1.0 * weights / std::max<i64>(1, stored_values(mask_) * size);
    weights = std::llround(used * quantized_layout(*this).bytes(scale_bytes(options_)));
  } else {
    weights = promised_values(weights / size, options_) * size;
  }
  const auto row_bytes = [&](i64 length, bool fp8) {
    return fp8 ? length + 4 * ceil_div(length, kFp8Group) : length * size;
  };
  const i64 x = row_bytes(std::min(x_cols(), used_extent(mask_).cols),
                          options_.quantization == Quantization::fp8);
  const int matrices = 1 + (options_.residual ? 1 : 0) + (options_.next_norm == Norm::none ? 0 : 1);
  const i64 y = row_bytes(shape_.rows, options_.fp8_output) * matrices;
  const i64 x_rows = window_ ? window_->tuned(batch).source_pixels() : batch;
  return static_cast<double>(weights) + static_cast<double>(x_rows) * static_cast<double>(x) +
         static_cast<double>(tokens(batch)) * static_cast<double>(y);
}

}  // namespace maskforge
