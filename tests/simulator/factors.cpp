#include "simulator/factors.h"

#include <cmath>

#include "problem/weights/quantized.h"

namespace maskforge::test {

Factors::Factors(const SimulatedKernel& kernel)
    : kernel_(kernel),
      window_(kernel, "window"),
      w_(static_cast<const std::uint8_t*>(kernel.pointer("w"))),
      block_{kernel.field("block_rows"), kernel.field("block_cols")},
      has_slots_(kernel.flag("has_slots")),
      transposed_(kernel.flag("w_transposed")),
      kind_(kernel.field<Quantization>("format.kind")),
      strip_rows_(kernel.field("format.strip_rows")),
      group_(kernel.field("format.group")) {
  if (kind_ == Quantization::none) return;
  scales_ = w_ + kernel.number("scales_offset");
  if (kernel.flag("format.zero_points")) zero_points_ = w_ + kernel.number("zero_points_offset");
}

void Factors::add_run(i64 col, i64 block, i64 row, i64 inner, i64 length, Terms& terms) const {
  if (has_slots_) block = kernel_.table("slots").at(block);
  length = std::min(length, kernel_.number("cols") - col);
  for (i64 k = 0; k < length; ++k) terms.emplace_back(col + k, weight(block, row, inner + k));
}

double Factors::dot(i64 token, const Terms& terms) const {
  const auto* const x = static_cast<const std::uint8_t*>(kernel_.pointer("x"));
  const i64 first = token * kernel_.number("x_stride");
  double sum = 0;
  if (window_.exists()) {
    for (const auto& [col, w] : terms) sum += w * window_.gather(token, col);
    return sum;
  }
  if (kind_ != Quantization::fp8) {
    for (const auto& [col, w] : terms) sum += w * load_element(kernel_.dtype(), x, first + col);
    return sum;
  }
  const auto* const scales = static_cast<const float*>(kernel_.pointer("x_scales")) + token;
  const i64 stride = kernel_.number("x_scales_stride");
  for (const auto& [col, w] : terms)
    sum += w * from_e4m3(x[first + col]) * scales[col / Linear::kFp8Group * stride];
  return sum;
}

double Factors::weight(i64 block, i64 row, i64 col) const {
  if (is_integer(kind_)) return dequantized(block, row, col);
  const i64 index = transposed_ ? (block * block_.cols + col) * block_.rows + row
                                : (block * block_.rows + row) * block_.cols + col;
  return kind_ == Quantization::fp8
             ? from_e4m3(w_[index]) * load_element(DType::f32, scales_, block)
             : load_element(kernel_.dtype(), w_, index);
}

// As kernels::CodeLayout finds it.
double Factors::dequantized(i64 block, i64 row, i64 col) const {
  const auto index = [&](i64 run_cols) {
    const i64 runs = block_.cols / run_cols;
    return (block * block_.rows + row / strip_rows_ * strip_rows_) * runs +
           col / run_cols * strip_rows_ + row % 8 * (strip_rows_ / 8) + row % strip_rows_ / 8;
  };
  const i64 nibble = col % 2 * 4 + col % 8 / 2;
  const int code = kind_ == Quantization::int8
                       ? w_[8 * index(8) + col % 8]
                       : w_[4 * index(8) + nibble / 2] >> nibble % 2 * 4 & 15;
  const int zero = zero_points_ != nullptr ? zero_points_[index(group_)] : code_count(kind_) / 2;
  return rounded_to(kernel_.dtype(),
                    (code - zero) * load_element(kernel_.dtype(), scales_, index(group_)));
}

void interpret_fp8_output(const SimulatedKernel& kernel) {
  constexpr i64 kGroup = Linear::kFp8Group;
  const i64 rows = kernel.number("rows");
  const i64 groups =
      std::min(ceil_div(rows, kGroup), kernel.grid(0) * kernel.launch().threads / 32);
  const i64 tokens = std::min(kernel.number("batch"), kernel.grid(1) * kernel.grid(2));
  auto* const y = static_cast<std::uint8_t*>(kernel.pointer("y"));
  for (i64 i = 0; i < tokens * groups; ++i) {
    const i64 token = i / groups;
    const Range own{i % groups * kGroup, std::min(rows, (i % groups + 1) * kGroup)};
    const auto output = [&](i64 row) { return kernel.load("outputs", token * rows + row); };
    double largest = 0;
    for (i64 row = own.begin; row < own.end; ++row)
      largest = std::max(largest, std::abs(output(row)));
    const double scale = largest == 0 ? 1 : largest / kLargestE4m3;
    for (i64 row = own.begin; row < own.end; ++row)
      y[token * kernel.number("y_stride") + row] = to_e4m3(output(row) / scale);
    store_element(DType::f32, kernel.pointer("y_scales"),
                  i % groups * kernel.number("y_scales_stride") + token, scale);
  }
}

}  // namespace maskforge::test
