// The options of the linear operation, in parts that know nothing of each other.
#pragma once

#include "base/limits.h"
#include "maskforge/mask.h"
#include "problem/ops/field_table.h"
#include "problem/target.h"

namespace maskforge {

constexpr int kMaxExperts = 1024;
// A GPU holds such a row in registers.
constexpr int kMaxNormLength = 16384;
constexpr int kMaxRopeHeadSize = 512;

constexpr unsigned kLinearKind = kinds(LayerKind::linear);
constexpr unsigned kExpertsKind = kinds(LayerKind::experts);
constexpr unsigned kConvKind = kinds(LayerKind::conv);
constexpr unsigned kPackedKinds = kinds(LayerKind::linear, LayerKind::gated);
constexpr unsigned kProductKinds = kPackedKinds | kExpertsKind | kConvKind;

struct Arithmetic {
  DType dtype = DType::bf16;
  bool tf32 = false;

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(dtype), {.always = true});
    field(MASKFORGE_FIELD(tf32),
          {kProductKinds, "With f32: let tensor cores round X and W to tf32"});
  }
};

// The prologue, unless `norm_after` moves it behind the epilogue. A deferred norm begins in the
// epilogue of the layer before, as its `next_norm`, and ends in this one's.
struct Normalization {
  Norm norm = Norm::none;
  bool norm_after = false;
  bool norm_deferred = false;
  Norm next_norm = Norm::none;

  bool takes_norm() const { return norm != Norm::none && !norm_deferred; }  // all of it
  bool norms_x() const { return takes_norm() && !norm_after; }
  Norm deferred_norm() const { return norm_deferred ? norm : Norm::none; }

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(norm), {kPackedKinds, "Of X, before the product: "});
    field(MASKFORGE_FIELD(norm_after), {kPackedKinds, "The norm is of Y, after the residual"});
    field(MASKFORGE_FIELD(norm_deferred),
          {kPackedKinds, "The layer before began the norm, as its next norm"});
    field(MASKFORGE_FIELD(next_norm), {kPackedKinds, "Begin the next layer's norm of Y: "});
  }
};

struct Epilogue {
  bool bias = false;
  Activation activation = Activation::none;
  bool residual = false;
  bool f32_gradient = false;
  bool fp8_output = false;

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(bias), {kProductKinds, "Add a bias before the activation"});
    field(MASKFORGE_FIELD(activation), {kProductKinds});
    field(MASKFORGE_FIELD(residual),
          {kPackedKinds | kConvKind, "Add a residual after the activation"});
    field(MASKFORGE_FIELD(fp8_output), {kLinearKind, "FP8 weights: Y is FP8 too, with scales"});
    field(MASKFORGE_FIELD(f32_gradient),
          {kLinearKind | kExpertsKind | kConvKind, "With a 16-bit type: dW is f32"});
  }
};

// Y is Q, K and V side by side. The first two are rotated, and the last two go to a cache.
struct Rope {
  int rope_heads = 0;
  int rope_key_heads = 0;
  bool qk_norm = false;

  bool rotates() const { return rope_heads > 0; }
  int all_heads() const { return rope_heads + 2 * rope_key_heads; }

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(rope_heads),
          {kLinearKind, "Y is Q, K and V, with RoPE: the heads of Q", 0, kMaxDimension});
    field(MASKFORGE_FIELD(rope_key_heads),
          {kLinearKind, "RoPE: the heads of K, and of V", 0, kMaxDimension});
    field(MASKFORGE_FIELD(qk_norm),
          {kLinearKind, "RoPE: first an RMSNorm of each head of Q and K"});
  }
};

struct WeightFormat {
  bool live = false;
  Quantization quantization = Quantization::none;
  int group = 0;  // of integer weights: the columns that share a scale
  bool zero_points = false;
  bool keep_layout = false;

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(live), {kLinearKind | kConvKind | kinds(LayerKind::attention),
                                  "For any mask of like density, as in training"});
    field(MASKFORGE_FIELD(keep_layout),
          {kPackedKinds, "Read BSR values as they are, so that they need no packed copy"});
    constexpr unsigned kQuantized = kPackedKinds | kExpertsKind;
    field(MASKFORGE_FIELD(quantization), {kQuantized, "Of the weights: "});
    field(MASKFORGE_FIELD(group),
          {kQuantized, "Integer weights: the columns that share a scale; 128 by default", 0,
           kMaxDimension});
    field(MASKFORGE_FIELD(zero_points),
          {kQuantized, "Integer weights: each group has a zero point"});
  }
};

// What the caller promises of the zeros within the stored blocks. Packing checks it.
struct ZeroPattern {
  bool two_of_four = false;
  int nonzero_percent = 0;

  bool promises_zeros() const { return two_of_four || nonzero_percent > 0; }

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(two_of_four),
          {kPackedKinds, "2:4: of each four neighbours in a row, at most two are not zero"});
    field(MASKFORGE_FIELD(nonzero_percent),
          {kPackedKinds, "At most this share of the stored blocks' values is not zero", 0, 100});
  }
};

struct Grouping {
  bool gated = false;
  int experts = 0;

  int parts() const { return std::max(experts, 1) * (gated ? 2 : 1); }

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(experts),
          {kExpertsKind, "Experts: how many, if they all have the masks given", 0, kMaxExperts});
    field(MASKFORGE_FIELD(gated), {kExpertsKind, "Experts: each has two masks, G and then U"});
  }
};

// The tokens are the output pixels of images; see convolution.h.
struct Convolution {
  int kernel_height = 1;
  int kernel_width = 0;
  int stride_height = 1;
  int stride_width = 1;
  int padding_height = 0;
  int padding_width = 0;
  int dilation_height = 1;
  int dilation_width = 1;
  int channels = 0;
  int image_height = 0;
  int image_width = 0;

  bool convolves() const { return kernel_width > 0; }

  template <class Visit>
  static void fields(Visit field) {
    const auto from = [](i64 min, std::string_view help) {
      return FieldInfo{kConvKind, help, min, kMaxDimension};
    };
    field(MASKFORGE_FIELD(kernel_height), from(1, "Convolution: rows of taps; 1 by default"));
    field(MASKFORGE_FIELD(kernel_width), from(0, "Convolution: taps in a row"));
    field(MASKFORGE_FIELD(stride_height), from(1, "Convolution: rows between windows"));
    field(MASKFORGE_FIELD(stride_width), from(1, "Convolution: columns between windows"));
    field(MASKFORGE_FIELD(padding_height), from(0, "Convolution: zeros above and below"));
    field(MASKFORGE_FIELD(padding_width), from(0, "Convolution: zeros on the left and right"));
    field(MASKFORGE_FIELD(dilation_height), from(1, "Convolution: rows between taps"));
    field(MASKFORGE_FIELD(dilation_width), from(1, "Convolution: columns between taps"));
    field(MASKFORGE_FIELD(channels), from(0, "Convolution: of X, unless they fill whole blocks"));
    field(MASKFORGE_FIELD(image_height), from(0, "Convolution: of the inputs to tune for"));
    field(MASKFORGE_FIELD(image_width), from(0, "Convolution: of the inputs to tune for"));
  }
};

struct Resources {
  int sm_limit = 0;
  int threads = 0;
  bool chained = false;
  Objective objective = Objective::time;

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(chained), {kPackedKinds | kConvKind | kinds(LayerKind::attention),
                                     "Launches will be chained, so tune them that way"});
    field(MASKFORGE_FIELD(sm_limit), {kAllKinds, "The most SMs that a persistent kernel may hold"});
    field(MASKFORGE_FIELD(threads),
          {kAllKinds, "The most on a CPU; by default one for each core", 0, kMaxThreads});
    field(MASKFORGE_FIELD(objective), {kAllKinds, "What winners have least of: "});
  }
};

struct LinearParameters : FieldParts<Arithmetic, Normalization, Epilogue, Rope, WeightFormat,
                                     ZeroPattern, Grouping, Convolution, Resources> {
  using FieldParts::FieldParts;

  // Of a value for each output. A deferred LayerNorm has a second for each part.
  int bias_lines() const { return parts() * (deferred_norm() == Norm::layer ? 2 : 1); }

  // Refuses what no kernel could do for the mask.
  void check(const Mask& mask) const;
};

}  // namespace maskforge
