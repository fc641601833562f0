#include "problem/reference/convolution_reference.h"

#include <cmath>

#include "base/dtype.h"
#include "problem/mask/mask_ops.h"
#include "problem/reference/linear_reference.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

// For each tap, which of the distinct pixels it reads, or kZero.
using Pixels = std::vector<std::uint8_t>;
constexpr std::uint8_t kZero = kDistinctTokens;

std::optional<i64> position(const WindowAxis& axis, i64 token, i64 tap, i64 length) {
  const i64 fine = token * axis.stride + tap * axis.dilation - axis.padding;
  if (fine < 0 || fine % axis.upsampling != 0 || fine / axis.upsampling >= length) return {};
  return fine / axis.upsampling;
}

void find_pixels(const ConvWindow& window, const Images& images, i64 token, Pixels& pixels) {
  const auto [height, width] = images.tokens;
  pixels.assign(window.taps(), kZero);
  for (i64 down = 0; down < window.y.taps; ++down) {
    const auto y = position(window.y, token / width % height, down, images.source.rows);
    for (i64 across = 0; y && across < window.x.taps; ++across) {
      const auto x = position(window.x, token % width, across, images.source.cols);
      if (!x) continue;
      const i64 line = token / width / height * images.source.rows + *y;
      pixels[down * window.x.taps + across] = (line * images.source.cols + *x) % kDistinctTokens;
    }
  }
}

// Channel by channel.
std::vector<double> distinct_pixels(DType dtype, const Bytes& x, i64 channels) {
  std::vector<double> values(channels * kDistinctTokens);
  for (i64 i = 0; i < std::ssize(x) / size_of(dtype); ++i)
    values[i % channels * kDistinctTokens + i / channels] = load_element(dtype, x.data(), i);
  return values;
}

// One output channel's sum over one tap, for each of the distinct pixels, and for kZero.
struct TapSums {
  std::array<double, kDistinctTokens + 1> totals{};
  double magnitude = 0;
  i64 terms = 0;
};

std::vector<TapSums> sum_taps(const Linear& operation, const Bytes& values,
                              std::span<const double> x, i64 row) {
  const Mask& mask = operation.mask();
  const Shape block = mask.block();
  const ConvWindow& window = operation.window().value();
  std::vector<TapSums> taps(window.taps());
  i64 index = mask.row_start()[row / block.rows];
  for (const i64 block_col : mask.columns(row / block.rows)) {
    const i64 first = (index++ * block.rows + row % block.rows) * block.cols;
    const i64 channel = block_col * block.cols % window.pitch;
    TapSums& sums = taps[block_col * block.cols / window.pitch];
    for (i64 j = 0; j < std::min(block.cols, window.channels - channel); ++j) {
      const double w = load_element(operation.options().dtype, values.data(), first + j);
      for (i64 i = 0; i < kDistinctTokens; ++i)
        sums.totals[i] += w * x[(channel + j) * kDistinctTokens + i];
      sums.magnitude += std::abs(w);
      ++sums.terms;
    }
  }
  return taps;
}

// Tokens with equal pixels, and an equal row of the residual, have equal outputs.
struct Kinds {
  std::vector<std::pair<Pixels, i64>> distinct;
  std::vector<i32> of_tokens;  // which repeat
};

Kinds kinds_of_tokens(const ConvWindow& window, Images images, i64 residual_period) {
  images.count = std::min(images.count, kDistinctTokens);
  Kinds kinds;
  std::map<std::pair<Pixels, i64>, i32> known;
  std::pair<Pixels, i64> own;
  for (i64 token = 0; token < images.token_pixels(); ++token) {
    find_pixels(window, images, token, own.first);
    own.second = token % residual_period;
    const auto [place, is_new] = known.try_emplace(own, static_cast<i32>(known.size()));
    if (is_new) kinds.distinct.push_back(own);
    kinds.of_tokens.push_back(place->second);
  }
  return kinds;
}

}  // namespace

TestCase convolution_test_case(const Linear& operation, i64 batch) {
  const LinearParameters& options = operation.options();
  const ConvWindow& window = operation.window().value();
  const Images images = window.tuned(batch);
  const Mask& mask = operation.mask();
  const i64 rows = mask.shape().rows;
  const i64 channels = window.channels;
  const DType dtype = options.dtype;
  const i64 tokens = images.token_pixels();
  Random random(1);
  Bytes values = random_elements(dtype, stored_values(mask), weight_scale(mask), random);
  const Bytes x = random_elements(
      dtype, std::min(images.source_pixels(), kDistinctTokens) * channels, 1, random);
  const Bytes bias = random_elements(dtype, rows, options.bias ? 1 : 0, random);
  const i64 period = options.residual ? std::clamp<i64>(tokens, 1, kDistinctTokens) : 1;
  const Bytes residual = random_elements(dtype, period * rows, options.residual ? 1 : 0, random);

  const std::vector<double> pixels = distinct_pixels(dtype, x, channels);
  Kinds kinds = kinds_of_tokens(window, images, period);
  const std::vector<double> blank(kinds.distinct.size() * rows);
  TestOutput y{Linear::kY, dtype, blank, blank, tokens * rows};
  share_out(rows, stored_values(mask) * kDistinctTokens / 4, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const std::vector<TapSums> taps = sum_taps(operation, values, pixels, row);
      i64 at = row;
      for (const auto& [under, residual_row] : kinds.distinct) {
        Sum sum{.bias = load_element(dtype, bias.data(), row)};
        for (std::size_t tap = 0; tap < taps.size(); ++tap) {
          sum.total += taps[tap].totals.at(under[tap]);
          sum.magnitude += under[tap] == kZero ? 0 : taps[tap].magnitude;
          sum.terms += taps[tap].terms;
        }
        const Bounded output = output_of(
            options, {sum, sum}, load_element(dtype, residual.data(), residual_row * rows + row));
        y.expected[at] = output.value;
        y.tolerance[at] = output.tolerance;
        at += rows;
      }
    }
  });
  y.rows = {rows, rows, std::move(kinds.of_tokens)};

  TestCase test{.call = {.scalars = {tokens, channels, rows, rows}}};
  window.set_scalars(images, test.call);
  test.inputs.push_back({Linear::kX, x, images.source_pixels() * channels * size_of(dtype)});
  if (options.bias) test.inputs.push_back({Linear::kBias, bias, std::ssize(bias)});
  if (options.residual && tokens > 0)
    test.inputs.push_back({Linear::kResidual, residual, y.bytes()});
  test.outputs.push_back(std::move(y));
  test.weights = [values = std::move(values)](Layout) {
    return TestInput{Linear::kW, values, std::ssize(values)};
  };
  return test;
}

std::vector<double> pixels_by_gradient(const ConvWindow& window, const Images& images, DType dtype,
                                       const Bytes& x) {
  // How often each tap meets each of the distinct pixels with each of the distinct gradients.
  std::vector<std::array<double, kDistinctTokens + 1>> counts(window.taps() * kDistinctGradients);
  Pixels under;
  for (i64 token = 0; token < images.token_pixels(); ++token) {
    find_pixels(window, images, token, under);
    for (i64 tap = 0; tap < window.taps(); ++tap)
      ++counts[tap * kDistinctGradients + token % kDistinctGradients].at(under[tap]);
  }
  const std::vector<double> pixels = distinct_pixels(dtype, x, window.channels);
  std::vector<double> sums(window.taps() * window.pitch * kDistinctGradients);
  for (i64 i = 0; i < std::ssize(sums); ++i) {
    const i64 col = i / kDistinctGradients;
    if (col % window.pitch >= window.channels) continue;
    const auto& own = counts[col / window.pitch * kDistinctGradients + i % kDistinctGradients];
    for (i64 pixel = 0; pixel < kDistinctTokens; ++pixel)
      sums[i] += own[pixel] * pixels[col % window.pitch * kDistinctTokens + pixel];
  }
  return sums;
}

}  // namespace maskforge
