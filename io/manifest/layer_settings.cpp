#include "io/manifest/layer_settings.h"

#include <fmt/format.h>

#include "base/limits.h"
#include "base/spellings.h"
#include "problem/ops/attention.h"
#include "problem/ops/experts.h"
#include "problem/ops/training.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

using enum LayerKind;
using Operations = std::vector<std::shared_ptr<const Operation>>;

std::vector<Setting> make_settings() {
  using S = LayerSettings;
  const std::vector all{linear, gated, experts, attention};
  const std::vector products{linear, gated, experts};
  return {
      {"op", &S::op, all, "The operation: " + all_names<LayerKind>()},
      {"passes", &S::passes, {linear, experts, attention}, "Of " + all_names<LayerPass>()},
      {"live", &S::live, {linear, attention}, "For any mask of like density, as in training"},
      {"sm_limit", &S::sm_limit, all, "The most SMs that a persistent kernel may hold", 0, 65536},
      {"threads", &S::threads, all, "The most on a CPU; by default one for each core", 0,
       kMaxThreads},
      {"activation", &S::activation, products, all_names<Activation>()},
      {"bias", &S::bias, {linear}, "Add a bias before the activation"},
      {"residual", &S::residual, {linear}, "Add a residual after the activation"},
      {"tf32", &S::tf32, products, "With f32: let tensor cores round X and W to tf32"},
      {"f32_gradient", &S::f32_gradient, {linear, experts}, "With a 16-bit type: dW is f32"},
      {"compact", &S::compact, {linear, gated}, "Never hold the weights as a dense matrix"},
      {"layouts",
       &S::layouts,
       {linear, gated},
       "How many packed copies a layer may hold: 1 or 2",
       1,
       2},
      {"quantization", &S::quantization, {linear}, "Of the weights: " + all_names<Quantization>()},
      {"group",
       &S::group,
       {linear},
       "Integer weights: the columns that share a scale; 128 by default",
       0,
       kMaxDimension},
      {"zero_points", &S::zero_points, {linear}, "Integer weights: each group has a zero point"},
      {"fp8_output", &S::fp8_output, {linear}, "FP8 weights: Y is FP8 too, with scales"},
      {"experts",
       &S::experts,
       {experts},
       "Experts: how many, if they all have the masks given",
       0,
       kMaxExperts},
      {"gated", &S::gated, {experts}, "Experts: each has two masks, G and then U"},
      {"heads",
       &S::heads,
       {attention},
       "Attention: the heads of Q; by default one for each mask",
       0,
       Attention::kMaxHeads},
      {"key_heads",
       &S::key_heads,
       {attention},
       "Attention: the heads of K and V; by default as many",
       0,
       Attention::kMaxHeads},
      {"head_size",
       &S::head_size,
       {attention},
       "Attention: 128 by default",
       0,
       Attention::kMaxHeadSize},
      {"causal", &S::causal, {attention}, "Attention: a query sees no later key"},
      {"window",
       &S::window,
       {attention},
       "Attention: a query sees only keys less than this far away",
       0,
       kMaxDimension},
      {"sinks",
       &S::sinks,
       {attention},
       "Attention: the first keys, which a window never hides",
       0,
       kMaxDimension},
      {"align_last",
       &S::align_last,
       {attention},
       "Attention: the last query is at the last key, not the first at the first"},
      {"device_masks",
       &S::device_masks,
       {attention},
       "Attention: each call brings its own block lists"},
      {"page_size",
       &S::page_size,
       {attention},
       "Decoding: the tokens in a page of keys",
       0,
       kMaxDimension},
      {"queries",
       &S::queries,
       {attention},
       "Decoding: the most of one sequence; 1 by default",
       0,
       Attention::kMaxDecodeQueries},
  };
}

Pass product_pass(LayerPass pass) { return parse_name<Pass>(name_of(pass)); }

Operations linear_operations(const LayerSettings& settings, std::vector<Mask> masks) {
  const LinearParameters parameters = settings.linear_parameters();
  if (std::ssize(masks) != settings.parts()) {
    refuse("{}, but {} {} given",
           settings.op == gated ? "a gated layer has two masks, G and then U"
                                : "a linear layer has one mask",
           masks.size(), masks.size() == 1 ? "is" : "are");
  }
  if (settings.op == gated) return {std::make_shared<Linear>(std::move(masks), parameters, false)};
  if (!settings.live) return {std::make_shared<Linear>(masks.front(), parameters)};
  const Mask typical = typical_mask(masks.front());
  Operations operations;
  for (const LayerPass pass : settings.distinct_passes())
    operations.push_back(live_operation(product_pass(pass), typical, parameters));
  return operations;
}

Operations experts_operations(const LayerSettings& settings, std::vector<Mask> masks) {
  const int parts = settings.parts();
  const i64 given = std::ssize(masks) / parts;
  if (masks.size() % parts != 0)
    refuse("gated experts have two masks each, G and then U, but {} are given", masks.size());
  if (settings.experts > 0 && given != 1 && given != settings.experts) {
    refuse("there are {} experts, but masks for {}; give those of all, or of one", settings.experts,
           given);
  }
  while (std::ssize(masks) < settings.experts * parts) masks.push_back(masks[masks.size() - parts]);
  LinearParameters parameters = settings.linear_parameters();
  parameters.experts = static_cast<int>(masks.size() / parts);
  Operations operations;
  for (const LayerPass pass : settings.distinct_passes())
    operations.push_back(experts_operation(product_pass(pass), masks, parameters));
  return operations;
}

Operations attention_operations(const LayerSettings& settings, const std::vector<Mask>& masks) {
  if (settings.live && settings.device_masks) refuse("masks are either live or on the device");
  const std::vector<LayerPass> passes = settings.distinct_passes();
  const bool decodes = passes.back() == LayerPass::decode;
  if (decodes && settings.page_size == 0) refuse("decoding needs a page size");
  if (!decodes && settings.page_size + settings.queries > 0)
    refuse("a page size and a number of queries apply only to the pass decode");
  AttentionParameters parameters{
      .dtype = settings.dtype.value(),
      .heads = settings.heads > 0 ? settings.heads : static_cast<int>(masks.size()),
      .causal = settings.causal,
      .window = settings.window,
      .sinks = settings.sinks,
      .align_first = !settings.align_last,
      .queries = std::max(settings.queries, 1),
      .page_size = settings.page_size,
      .sm_limit = settings.sm_limit,
      .threads = settings.threads};
  parameters.key_heads = settings.key_heads > 0 ? settings.key_heads : parameters.heads;
  if (settings.head_size > 0) parameters.head_size = settings.head_size;
  if (settings.live) parameters.source = MaskSource::live;
  if (settings.device_masks) parameters.source = MaskSource::device;
  Operations operations;
  for (const LayerPass pass : passes) {
    const AttentionPass own = pass == LayerPass::forward  ? AttentionPass::forward
                              : pass == LayerPass::decode ? AttentionPass::decode
                                                          : AttentionPass::backward;
    operations.push_back(attention_to_tune(own, masks, parameters));
  }
  return operations;
}

template <class Value>
constexpr Setting::Form kFormOf = std::is_same_v<Value, bool>  ? Setting::Form::toggle
                                  : std::is_same_v<Value, int> ? Setting::Form::count
                                  : std::is_enum_v<Value>      ? Setting::Form::name
                                                               : Setting::Form::names;

}  // namespace

LinearParameters LayerSettings::linear_parameters() const {
  return {.dtype = dtype.value(),
          .bias = bias,
          .activation = activation,
          .residual = residual,
          .sm_limit = sm_limit,
          .threads = threads,
          .tf32 = tf32,
          .live = live,
          .f32_gradient = f32_gradient,
          .gated = parts() == 2,
          .quantization = quantization,
          .group = is_integer(quantization) && group == 0 ? LinearOptions().group : group,
          .zero_points = zero_points,
          .fp8_output = fp8_output};
}

std::vector<LayerPass> LayerSettings::distinct_passes() const {
  using enum LayerPass;
  std::vector known{forward};
  if (op == LayerKind::attention) {
    known.insert(known.end(), {backward, decode});
  } else if (op == LayerKind::experts || live) {
    known.insert(known.end(), {input_gradient, weight_gradient});
  }
  if (passes.empty() && op == LayerKind::linear) return known;
  if (passes.empty()) return {page_size > 0 ? decode : forward};
  std::set<LayerPass> asked = passes;
  if (known.back() == weight_gradient && asked.erase(backward) > 0)
    asked.insert({input_gradient, weight_gradient});
  for (const LayerPass pass : asked) {
    if (std::ranges::count(known, pass) > 0) continue;
    const bool needs_live = op == LayerKind::linear && pass != decode;
    refuse("the operation {} has no pass {}{}", name_of(op), name_of(pass),
           needs_live ? ", unless it is live" : "");
  }
  return {asked.begin(), asked.end()};
}

Operations LayerSettings::operations(std::vector<Mask> masks) const {
  distinct_passes();  // refuses those that the operation lacks
  if (op == LayerKind::attention) return attention_operations(*this, masks);
  if (op == LayerKind::experts) return experts_operations(*this, std::move(masks));
  return linear_operations(*this, std::move(masks));
}

Setting::Form Setting::form() const {
  return std::visit([]<class Value>(Value LayerSettings::* /*field*/) { return kFormOf<Value>; },
                    member);
}

bool Setting::applies_to(LayerKind kind) const { return std::ranges::count(kinds, kind) > 0; }

bool Setting::is_set(const LayerSettings& settings) const {
  return std::visit([&](auto field) { return settings.*field != LayerSettings().*field; }, member);
}

void Setting::reset(LayerSettings& settings) const {
  std::visit([&](auto field) { settings.*field = LayerSettings().*field; }, member);
}

void Setting::set(LayerSettings& settings, i64 number) const {
  std::visit(
      [&]<class Value>(Value LayerSettings::*field) {
        if constexpr (std::is_integral_v<Value>) settings.*field = static_cast<Value>(number);
      },
      member);
}

void Setting::set(LayerSettings& settings, std::span<const std::string_view> names) const {
  reset(settings);
  for (const std::string_view name : names) {
    std::visit(
        [&]<class Value>(Value LayerSettings::*field) {
          if constexpr (kFormOf<Value> == Form::name) settings.*field = parse_spelling<Value>(name);
          if constexpr (kFormOf<Value> == Form::names)
            (settings.*field).insert(parse_spelling<LayerPass>(name));
        },
        member);
  }
}

void Setting::reject(std::string_view subject, LayerKind kind) const {
  std::vector<std::string> names;
  for (const LayerKind each : kinds) names.push_back(name_of(each));
  refuse("{} does not apply to the operation {}, but to {}", subject, name_of(kind),
         fmt::join(names, ", "));
}

std::span<const Setting> all_settings() {
  static const std::vector<Setting> kSettings = make_settings();
  return kSettings;
}

}  // namespace maskforge
