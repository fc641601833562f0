#include "maskforge/quantize.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "base/limits.h"
#include "problem/mask/mask_ops.h"
#include "problem/reference/reference.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

constexpr i64 kGroup = Linear::kFp8Group;

bool fits(DType dtype, double value) {
  constexpr double kFitsEveryType = 65504;
  return std::abs(value) <= kFitsEveryType || std::isfinite(rounded_to(dtype, value));
}

// Reads values from several threads, and remembers whether one was out of range.
class Reader {
 public:
  Reader(const Values& values, i64 count, DType range) : values_(values), range_(range) {
    name_of(values.dtype);  // refuses a number that is no type
    if (count > 0 && values.data == nullptr) refuse("quantize: the values are null");
  }

  double operator[](i64 index) {
    const double value = load_element(values_.dtype, values_.data, index);
    if (fits(range_, value)) return value;
    all_finite_ = false;
    return 0;
  }

  void check() const {
    if (!all_finite_) refuse("quantize: a value is not finite in {}", name_of(range_));
  }

 private:
  const Values& values_;
  DType range_;
  std::atomic<bool> all_finite_ = true;
};

float fp8_scale(double largest) {
  if (largest == 0) return 1;
  return std::max(static_cast<float>(largest / kLargestE4m3), std::numeric_limits<float>::min());
}

double rounded_up(DType dtype, double value) {
  double tried = value;
  while (rounded_to(dtype, tried) < value)
    tried += std::max(tried * unit_roundoff(dtype), underflow_error(dtype));
  return rounded_to(dtype, tried);
}

void quantize_fp8(const Mask& mask, bool dense, Reader& values, QuantizedValues& result) {
  const i64 height = mask.block().rows;
  result.scales.resize(dense ? mask.grid().rows * mask.grid().cols : mask.blocks());
  share_out(mask.grid().rows, 8 * stored_values(mask), [&](i64 begin, i64 end) {
    const auto each = [&](auto visit) {
      for (i64 row = begin * height; row < std::min(end * height, mask.shape().rows); ++row) {
        visit_runs(mask, dense, row, [&](i64 block, i64 col, i64 width, i64 first) {
          float& scale = result.scales[fp8_scale_index(mask, dense, block, row, col)];
          for (i64 at = first; at < first + width; ++at) visit(scale, at);
        });
      }
    };
    each([&](float& size, i64 at) {
      size = std::max(size, static_cast<float>(std::abs(values[at])));
    });
    const auto first_scale = [&](i64 row) {
      return dense ? row * mask.grid().cols : mask.row_start()[row];
    };
    for (i64 i = first_scale(begin); i < first_scale(end); ++i)
      result.scales[i] = fp8_scale(result.scales[i]);
    each([&](float scale, i64 at) { result.codes[at] = to_e4m3(values[at] / scale); });
  });
}

// A group's range always holds zero, so that zero is exact. The nearest code may stand for more
// than the type holds, and then gives way to the next.
void quantize_integers(const Mask& mask, bool dense, Reader& values,
                       const LinearParameters& options, QuantizedValues& result) {
  const i64 groups = ceil_div(mask.shape().cols, options.group);
  const double top = code_count(options.quantization) - 1;
  const double middle = (top + 1) / 2;
  result.scales.resize(mask.shape().rows * groups);
  if (options.zero_points) result.zero_points.resize(result.scales.size());
  share_out(mask.shape().rows, 4 * stored_values(mask), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const auto each = [&](auto visit) {
        visit_runs(mask, dense, row, [&](i64 /*block*/, i64 col, i64 width, i64 first) {
          for (i64 j = 0; j < width; ++j) visit((col + j) / options.group, first + j);
        });
      };
      std::vector<double> low(groups);
      std::vector<double> high(groups);
      std::vector<double> zeros(groups, middle);
      each([&](i64 group, i64 at) {
        const double value = values[at];
        low[group] = std::min(low[group], value);
        high[group] = std::max(high[group], value);
      });
      float* const scales = &result.scales[row * groups];
      for (i64 i = 0; i < groups; ++i) {
        const double step = options.zero_points
                                ? (high[i] - low[i]) / top
                                : std::max(high[i] / (top - middle), -low[i] / middle);
        scales[i] = static_cast<float>(step == 0 ? 1 : rounded_up(options.dtype, step));
        if (!options.zero_points) continue;
        zeros[i] = std::nearbyint(-low[i] / scales[i]);
        result.zero_points[row * groups + i] = static_cast<std::uint8_t>(zeros[i]);
      }
      each([&](i64 group, i64 at) {
        double steps = std::clamp(std::nearbyint(values[at] / scales[group]), -zeros[group],
                                  top - zeros[group]);
        if (!fits(options.dtype, steps * scales[group])) steps -= std::copysign(1.0, steps);
        result.codes[at] = static_cast<std::uint8_t>(steps + zeros[group]);
      });
    }
  });
}

const std::array<float, 256>& e4m3_values() {
  static const auto table = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < 256; ++code) values[code] = static_cast<float>(from_e4m3(code));
    return values;
  }();
  return table;
}

}  // namespace

void check_activations_shape(Shape shape) {
  if (shape.rows < 0 || shape.rows > kMaxBatch || shape.cols < 1 || shape.cols > kMaxDimension)
    refuse("activations cannot have the shape {}", to_string(shape));
}

QuantizedValues quantize(const Mask& mask, const Values& values, const LinearOptions& options) {
  const LinearParameters parameters = parameters_of(options);
  parameters.check(mask);
  if (options.quantization == Quantization::none)
    refuse("quantize: the options name no quantization; use fp8, int8 or int4");
  const bool dense = is_dense("quantize", mask, values.shape);
  const bool integer = is_integer(options.quantization);
  const i64 count = dense ? mask.shape().rows * mask.shape().cols : stored_values(mask);
  Reader reader(values, count, integer ? options.dtype : DType::f32);
  QuantizedValues result{options.quantization, parameters.group, values.shape, Bytes(count)};
  if (integer) {
    quantize_integers(mask, dense, reader, parameters, result);
  } else {
    quantize_fp8(mask, dense, reader, result);
  }
  reader.check();
  return result;
}

std::vector<float> dequantize(const Mask& mask, const QuantizedValues& values, DType dtype) {
  const bool dense = check_quantized("dequantize", mask, values, dtype);
  const i64 groups = std::ssize(values.scales) / mask.shape().rows;
  std::vector<float> weights(values.codes.size());
  const auto fp8_run = [&](i64 row, i64 block, i64 col, i64 width, i64 first) {
    const float scale = values.scales[fp8_scale_index(mask, dense, block, row, col)];
    for (i64 at = first; at < first + width; ++at)
      weights[at] = e4m3_values()[values.codes[at]] * scale;
  };
  const auto integer_run = [&](i64 row, i64 col, i64 width, i64 first) {
    for (i64 j = 0; j < width;) {
      const i64 group = (col + j) / values.group;
      const double scale = rounded_to(dtype, values.scales[row * groups + group]);
      const int zero = values.zero_points.empty() ? code_count(values.quantization) / 2
                                                  : values.zero_points[row * groups + group];
      for (const i64 end = std::min(width, (group + 1) * values.group - col); j < end; ++j) {
        weights[first + j] =
            static_cast<float>(rounded_to(dtype, (values.codes[first + j] - zero) * scale));
      }
    }
  };
  share_out(mask.shape().rows, 2 * stored_values(mask), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      visit_runs(mask, dense, row, [&](i64 block, i64 col, i64 width, i64 first) {
        if (is_integer(values.quantization)) {
          integer_run(row, col, width, first);
        } else {
          fp8_run(row, block, col, width, first);
        }
      });
    }
  });
  return weights;
}

Fp8Activations quantize_activations(const Values& values) {
  if (values.shape.size() != 2)
    refuse("quantize: activations are a matrix, but these have {} axes", values.shape.size());
  const i64 batch = values.shape[0];
  const i64 cols = values.shape[1];
  check_activations_shape({batch, cols});
  Reader reader(values, batch * cols, DType::f32);
  Fp8Activations result{
      {batch, cols}, Bytes(batch * cols), std::vector<float>(ceil_div(cols, kGroup) * batch)};
  share_out(batch, 8 * batch * cols, [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token) {
      for (i64 col = 0; col < cols; col += kGroup) {
        const i64 first = token * cols + col;
        const i64 last = first + std::min(kGroup, cols - col);
        double largest = 0;
        for (i64 at = first; at < last; ++at) largest = std::max(largest, std::abs(reader[at]));
        const float scale = result.scales[col / kGroup * batch + token] = fp8_scale(largest);
        for (i64 at = first; at < last; ++at) result.codes[at] = to_e4m3(reader[at] / scale);
      }
    }
  });
  reader.check();
  return result;
}

std::vector<float> dequantize(const Fp8Activations& activations) {
  const auto [batch, cols] = activations.shape;
  check_activations_shape(activations.shape);
  if (std::ssize(activations.codes) != batch * cols ||
      std::ssize(activations.scales) != ceil_div(cols, kGroup) * batch) {
    refuse("dequantize: {} codes and {} scales are not those of {} activations",
           activations.codes.size(), activations.scales.size(), to_string(activations.shape));
  }
  std::vector<float> values(activations.codes.size());
  for (i64 at = 0; at < batch * cols; ++at) {
    values[at] = e4m3_values()[activations.codes[at]] *
                 activations.scales[at % cols / kGroup * batch + at / cols];
  }
  return values;
}

}  // namespace maskforge
