// All that a request can say, in the words of manifests and flags, and the operations that it then
// looks up.
#pragma once

#include <set>
#include <variant>

#include "problem/ops/linear.h"

namespace maskforge {

enum class LayerKind { linear, gated, experts, attention };

template <>
struct Names<LayerKind> {
  static constexpr std::string_view kWhat = "operation";
  static constexpr std::array kNames{"linear", "gated", "experts", "attention"};
};

// Where the backward pass is two products, `backward` stands for both.
enum class LayerPass { forward, backward, input_gradient, weight_gradient, decode };

template <>
struct Names<LayerPass> {
  static constexpr std::string_view kWhat = "pass";
  static constexpr std::array kNames{"forward", "backward", "input_gradient", "weight_gradient",
                                     "decode"};
};

// A count of 0, like an empty list, leaves the choice to the request's default.
struct LayerSettings {
  LoadOptions load;
  std::optional<DType> dtype;  // by default the file's
  std::vector<i64> batches;

  // The rest are described by all_settings().
  LayerKind op = LayerKind::linear;
  std::set<LayerPass> passes;
  int sm_limit = 0;
  int threads = 0;
  bool live = false;

  Activation activation = Activation::none;
  bool bias = false;
  bool residual = false;
  bool tf32 = false;
  bool f32_gradient = false;
  bool compact = false;
  int layouts = 1;
  Quantization quantization = Quantization::none;
  int group = 0;
  bool zero_points = false;
  bool fp8_output = false;
  int experts = 0;
  bool gated = false;

  int heads = 0;
  int key_heads = 0;
  int head_size = 0;
  bool causal = false;
  int window = 0;
  int sinks = 0;
  bool align_last = false;
  bool device_masks = false;
  int queries = 0;
  int page_size = 0;

  // Those that the masks of one product, or of one expert, make.
  int parts() const { return op == LayerKind::gated || gated ? 2 : 1; }
  LinearParameters linear_parameters() const;
  // Those asked for, or the default ones, each of which is one operation.
  std::vector<LayerPass> distinct_passes() const;
  // What a request for the layer looks up in each of them.
  std::vector<std::shared_ptr<const Operation>> operations(std::vector<Mask> masks) const;
};

// One key of a manifest, which is a flag too.
struct Setting {
  template <class... Types>
  using MemberOf = std::variant<Types LayerSettings::*...>;
  enum class Form { toggle, count, name, names };

  std::string_view key;
  MemberOf<bool, int, LayerKind, Activation, Quantization, std::set<LayerPass>> member;
  std::vector<LayerKind> kinds;  // to which it applies
  std::string help;
  int least = 0;  // of a count
  int most = 0;

  Form form() const;
  bool applies_to(LayerKind kind) const;
  // Whether it differs from the default.
  bool is_set(const LayerSettings& settings) const;
  void reset(LayerSettings& settings) const;
  // For a toggle or a count, and for one name or several.
  void set(LayerSettings& settings, i64 number) const;
  void set(LayerSettings& settings, std::span<const std::string_view> names) const;

  // Refuses it for a kind to which it does not apply. `subject` names it as the user did.
  [[noreturn]] void reject(std::string_view subject, LayerKind kind) const;
};

std::span<const Setting> all_settings();

}  // namespace maskforge
