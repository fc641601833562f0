// What every kernel's config is made of. Files named *config.cuh are plain C++: the generator
// includes them too, so that host and device agree on sizes and table formats by construction.
#pragma once

#include "maskforge/enums.h"

namespace kernels {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using Element = maskforge::DType;
using maskforge::Activation;
using maskforge::DType;
using maskforge::Norm;
using maskforge::Quantization;

struct Epilogue {
  bool bias = false;
  Activation activation = Activation::none;
  bool residual = false;
  int order_rows = 0;      // if not 0, runs of so many rows of W go where a table says
  bool gated = false;      // the activation of a first accumulator multiplies a second
  Norm norm = Norm::none;  // a deferred one of X

  constexpr int sides() const { return gated ? 2 : 1; }
  // Each has a value for every output: the sides' biases, and then for a LayerNorm, their sums.
  constexpr int bias_lines() const {
    return !bias ? 0 : norm == Norm::layer ? 2 * sides() : sides();
  }
};

// How W is stored; see problem/weights/quantized_layout.h.
struct WeightFormat {
  Quantization kind = Quantization::none;
  int strip_rows = 0;
  int group = 0;
  bool zero_points = false;

  constexpr bool is_integer() const {
    return kind == Quantization::int8 || kind == Quantization::int4;
  }
  constexpr int code_bits() const { return kind == Quantization::int4 ? 4 : 8; }
};

// See problem/ops/convolution.h.
struct WindowAxis {
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int padding = 0;
  int upsampling = 1;
};

struct ConvWindow {
  WindowAxis y;
  WindowAxis x;
  int channels = 0;
  int pitch = 0;

  constexpr bool exists() const { return channels > 0; }
};

constexpr int kRun = 8;  // neighbouring elements that a thread takes together

constexpr int kStatisticsGroup = 16;  // values of a row that a deferred norm sums in advance
constexpr int statistics_lines(Norm kind) { return kind == Norm::layer ? 2 : 1; }

struct RopeConfig {
  int heads = 0;
  int key_heads = 0;
  int head_size = 0;
  bool qk_norm = false;

  constexpr bool exists() const { return heads > 0; }
  constexpr int all_heads() const { return heads + 2 * key_heads; }
  constexpr int half() const { return head_size / 2; }
  // The lanes that share a head, each with a run of either half.
  constexpr int team() const {
    int lanes = 1;
    while (lanes * kRun < half()) lanes *= 2;
    return lanes;
  }
};

// What the config of every linear kernel starts with.
struct LinearConfig {
  Element element;
  Epilogue epilogue;
  int block_rows;
  int block_cols;
  int experts;
  WeightFormat format;
  bool has_slots;     // a table says where the values hold each block
  bool w_transposed;  // the values hold W^T
  ConvWindow window = {};
  RopeConfig rope = {};          // that the kernel itself applies
  Norm next_norm = Norm::none;   // for which the kernel itself leaves the statistics
  bool sums_statistics = false;  // those of X; else a kernel ahead leaves each token's scale
};

constexpr int kFp8Group = 128;  // values of a row of X or Y that share a scale

constexpr int kWarpSize = 32;
constexpr int kMaxCluster = 8;
constexpr int kHopperSharedBytes = 227 * 1024;  // that a CTA may have

// In a CTA of several consumer warpgroups and one of helpers, the helpers hand the registers that
// they do not need to the consumers.
constexpr int kHelperRegisters = 40;
constexpr int consumer_registers(int warpgroups) {
  return warpgroups <= 2 ? 232 : warpgroups == 3 ? 152 : 104;
}

// Where an SM holds two such consumers, in one CTA or in two.
constexpr int registers_of_two(int warpgroups) {
  return warpgroups == 2 ? consumer_registers(2) : 256 - kHelperRegisters;
}

constexpr int kCounterBytes = 256;  // that the job counters take of the workspace

constexpr int const_min(int a, int b) { return a < b ? a : b; }
constexpr int const_max(int a, int b) { return a > b ? a : b; }

constexpr int bytes_of(Element element) {
  return element == Element::f64 ? 8 : element == Element::f32 ? 4 : 2;
}

// A tile of W, and how the values hold it. TMA brings it in boxes of up to 128 bytes a row.
struct TileShape {
  int rows;
  int cols;
  bool transposed;
  int value_bytes = 2;

  constexpr int value_rows() const { return transposed ? cols : rows; }
  constexpr int value_cols() const { return transposed ? rows : cols; }
  constexpr int box_cols() const { return const_min(value_cols(), 128 / value_bytes); }
};

}  // namespace kernels
