#include "problem/weights/quantized.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "problem/mask/mask_ops.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

void pack_fp8(const Mask& mask, const QuantizedValues& values, bool dense, std::uint8_t* codes,
              std::uint8_t* scales) {
  const Shape block = mask.block();
  for (i64 row = 0; row < mask.shape().rows; ++row) {
    visit_runs(mask, dense, row, [&](i64 index, i64 col, i64 width, i64 first) {
      std::copy_n(&values.codes[first], width,
                  codes + (index * block.rows + row % block.rows) * block.cols);
      store_element(DType::f32, scales, index,
                    values.scales[fp8_scale_index(mask, dense, index, row, col)]);
    });
  }
}

class IntegerPacker {
 public:
  IntegerPacker(const Linear& operation, const QuantizedValues& values, bool dense, Bytes& packed)
      : mask_(operation.mask()),
        stored_(operation.stored(Layout::bsr).mask),
        options_(operation.options()),
        layout_(quantized_layout(operation)),
        values_(values),
        dense_(dense),
        packed_(packed),
        part_rows_(operation.shape().rows),
        line_(stored_.grid().cols * stored_.block().cols) {
    for (i64 col = 0; col < 8; ++col) order_[layout_.code_index(0, 0, col)] = col;
  }

  // Any row of the stored blocks, even one past a ragged edge.
  void pack_row(i64 row) {
    const Shape block = stored_.block();
    const i64 source = source_of(row);
    const auto each = [&](i64 step, auto visit) {
      i64 index = stored_.row_start()[row / block.rows];
      for (const i64 block_col : stored_.columns(row / block.rows)) {
        for (i64 col = 0; col < block.cols; col += step)
          visit(index, col, block_col * block.cols + col);
        ++index;
      }
    };
    each(layout_.group(), [&](i64 index, i64 inner, i64 col) {
      start_group(layout_.scale_index(index, row % block.rows, inner), source, col);
    });
    if (source < mask_.shape().rows) {
      visit_runs(mask_, dense_, source, [&](i64 /*index*/, i64 col, i64 width, i64 first) {
        std::copy_n(&values_.codes[first], width, &line_[col]);
      });
    }
    each(8, [&](i64 index, i64 inner, i64 col) {
      store_chunk(layout_.code_index(index, row % block.rows, inner), &line_[col]);
    });
  }

 private:
  // The mask's row, or one past its last. Each part is filled up to whole blocks in both.
  i64 source_of(i64 row) const {
    const i64 stored_rows = round_up(part_rows_, stored_.block().rows);
    if (row % stored_rows >= part_rows_) return mask_.shape().rows;
    return row / stored_rows * round_up(part_rows_, mask_.block().rows) + row % stored_rows;
  }

  // Stores a group's scale and zero point, and fills its part of the line with zeros.
  void start_group(i64 at, i64 row, i64 col) {
    const auto [rows, cols] = mask_.shape();
    const bool inside = row < rows && col < cols;
    const i64 from = row * ceil_div(cols, options_.group) + col / options_.group;
    const auto zero = static_cast<std::uint8_t>(inside && !values_.zero_points.empty()
                                                    ? values_.zero_points[from]
                                                    : code_count(options_.quantization) / 2);
    store_element(options_.dtype, &packed_[layout_.scales_offset()], at,
                  inside ? values_.scales[from] : 0);
    if (options_.zero_points)
      packed_[layout_.zero_points_offset(scale_bytes(options_)) + at] = zero;
    std::fill_n(&line_[col], layout_.group(), zero);
  }

  void store_chunk(i64 at, const std::uint8_t* codes) {
    if (options_.quantization == Quantization::int8) {
      std::copy_n(codes, 8, &packed_[at]);
      return;
    }
    for (i64 i = 0; i < 8; i += 2)
      packed_[(at + i) / 2] = codes[order_[i]] | codes[order_[i + 1]] << 4;
  }

  const Mask& mask_;
  const Mask& stored_;
  const LinearParameters& options_;
  QuantizedLayout layout_;
  const QuantizedValues& values_;
  bool dense_;
  Bytes& packed_;
  i64 part_rows_;
  Bytes line_;                  // the codes of one row of W
  std::array<i64, 8> order_{};  // a chunk's columns
};

}  // namespace

LinearParameters parameters_of(const LinearOptions& options) {
  LinearParameters parameters;
  copy_fields<LinearParameters>(options, parameters);
  if (!is_integer(options.quantization)) parameters.group = 0;
  return parameters;
}

QuantizedLayout quantized_layout(const Linear& operation) {
  const LinearParameters& options = operation.options();
  return {operation.stored(Layout::bsr).mask, options.quantization, options.group,
          options.zero_points};
}

bool is_dense(std::string_view verb, const Mask& mask, const std::vector<i64>& shape) {
  const std::vector<i64> dense{mask.shape().rows, mask.shape().cols};
  const std::vector<i64> blocks{mask.blocks(), mask.block().rows, mask.block().cols};
  if (shape == dense || shape == blocks) return shape == dense;
  if (shape == std::vector{dense[1], dense[0]}) {
    refuse(
        "{}: the values are {}x{}, but the mask is {}; weights are outputs x inputs, so "
        "transpose the values, or load the mask with transpose (--transpose)",
        verb, dense[1], dense[0], to_string(mask.shape()));
  }
  refuse("{}: the values have the shape [{}]; pass the dense matrix [{}] or the blocks [{}]", verb,
         fmt::join(shape, ", "), fmt::join(dense, ", "), fmt::join(blocks, ", "));
}

bool check_quantized(std::string_view verb, const Mask& mask, const QuantizedValues& values,
                     DType dtype) {
  const Quantization kind = values.quantization;
  if (kind == Quantization::none) refuse("{}: the values name no quantization", verb);
  const bool integer = is_integer(kind);
  LinearParameters{Arithmetic{.dtype = dtype},
                   WeightFormat{.quantization = kind,
                                .group = integer ? values.group : 0,
                                .zero_points = !values.zero_points.empty()}}
      .check(mask);
  const bool dense = is_dense(verb, mask, values.shape);
  const auto [rows, cols] = mask.shape();
  const auto expect = [&](const char* what, std::size_t given, Shape wanted) {
    if (static_cast<i64>(given) == wanted.rows * wanted.cols) return;
    refuse("{}: got {} {}, but the mask needs {}", verb, given, what, to_string(wanted));
  };
  expect("codes", values.codes.size(),
         dense ? mask.shape() : Shape{mask.blocks(), mask.block().rows * mask.block().cols});
  const Shape groups = integer ? Shape{rows, ceil_div(cols, values.group)}
                       : dense ? mask.grid()
                               : Shape{mask.blocks(), 1};
  expect("scales", values.scales.size(), groups);
  if (!values.zero_points.empty()) expect("zero points", values.zero_points.size(), groups);
  for (const Bytes* const codes : {&values.codes, &values.zero_points}) {
    int largest = 0;
    for (const std::uint8_t code : *codes) largest = std::max<int>(largest, code);
    if (largest < code_count(kind)) continue;
    refuse("{}: int4 codes and zero points are from 0 to 15, one in a byte, but one is {}", verb,
           largest);
  }
  for (const float scale : values.scales) {
    if (!std::isfinite(rounded_to(integer ? dtype : DType::f32, scale)))
      refuse("{}: the scale {} is not finite in {}", verb, scale, name_of(dtype));
  }
  return dense;
}

Bytes pack_quantized(const Linear& operation, const QuantizedValues& values) {
  const LinearParameters& options = operation.options();
  const Mask& mask = operation.mask();
  const bool integer = is_integer(options.quantization);
  if (values.quantization != options.quantization) {
    refuse("pack: the values' quantization is {}, but the layer's is {}",
           name_of(values.quantization), name_of(options.quantization));
  }
  if (integer && values.group != options.group)
    refuse("pack: the values' group is {}, but the layer's is {}", values.group, options.group);
  if (integer && !values.zero_points.empty() && !options.zero_points)
    refuse("pack: got zero points, but the layer was requested without; set zero_points = true");
  const bool dense = check_quantized("pack", mask, values, options.dtype);
  const QuantizedLayout layout = quantized_layout(operation);
  Bytes packed(layout.bytes(scale_bytes(options)));
  if (!integer) {
    pack_fp8(mask, values, dense, packed.data(), packed.data() + layout.scales_offset());
    return packed;
  }
  const Mask& stored = operation.stored(Layout::bsr).mask;
  share_out(stored.grid().rows * stored.block().rows, stored_values(stored),
            [&](i64 begin, i64 end) {
              IntegerPacker packer(operation, values, dense, packed);
              for (i64 row = begin; row < end; ++row) packer.pack_row(row);
            });
  if (layout.tells_if_moderate()) {
    packed[layout.moderate_offset(scale_bytes(options))] =
        std::ranges::all_of(values.scales, QuantizedLayout::is_moderate) ? 1 : 0;
  }
  return packed;
}

}  // namespace maskforge
