// All that a request for a layer can say, and the operations that it stands for.
#pragma once

#include <any>
#include <set>
#include <typeindex>

#include "problem/ops/linear.h"
#include "problem/ops/request.h"

namespace maskforge {

// A count of 0, like an empty list, leaves the choice to the request's default.
struct LayerSpec {
  std::optional<DType> dtype;
  std::vector<i64> batches;
  std::string name;
  std::optional<i64> capacity;  // of a live linear layer

  LayerKind op = LayerKind::linear;
  std::set<LayerPass> passes;
  bool compact = false;
  int layouts = 1;
  bool align_last = false;
  bool device_masks = false;
  LinearParameters linear = {};  // other operations take `live` and the resources from here too
  std::map<std::type_index, std::any> others = {};

  // The options of another operation, by their type.
  template <class Options>
  Options& options() {
    return std::any_cast<Options&>(others.try_emplace(typeid(Options), Options()).first->second);
  }
  template <class Options>
  const Options& options() const {
    static const Options kDefaults;
    const auto found = others.find(typeid(Options));
    return found == others.end() ? kDefaults : std::any_cast<const Options&>(found->second);
  }

  template <class Visit>
  static void fields(Visit field) {
    constexpr unsigned kAttention = kinds(LayerKind::attention);
    field(MASKFORGE_FIELD(op), {kAllKinds, "The operation: "});
    field(MASKFORGE_FIELD(passes), {kAllKinds, "Of "});
    field(MASKFORGE_FIELD(compact), {kPackedKinds, "Never hold the weights as a dense matrix"});
    field(MASKFORGE_FIELD(layouts),
          {kPackedKinds, "How many packed copies a layer may hold: 1 or 2", 1, 2});
    field(MASKFORGE_FIELD(align_last),
          {kAttention | kinds(LayerKind::token_attention, LayerKind::selection),
           "Attention: the last query is at the last key, not the first at the first"});
    field(MASKFORGE_FIELD(device_masks),
          {kAttention, "Attention: each call brings its own block lists"});
  }

  // The masks of one product, or of one expert.
  int parts() const { return op == LayerKind::gated || linear.gated ? 2 : 1; }
  bool attends() const {
    return op == LayerKind::attention || op == LayerKind::token_attention ||
           op == LayerKind::selection;
  }
  // Whether it is one matrix, which is live for training.
  bool may_be_live() const { return op == LayerKind::linear || op == LayerKind::conv; }
  // Whether its kernels read weights that were packed for them.
  bool packs_weights() const {
    return op == LayerKind::gated || (may_be_live() && !linear.live) ||
           (op == LayerKind::experts && linear.quantization != Quantization::none);
  }
  bool masks_change() const { return linear.live || device_masks; }
  LinearParameters linear_parameters() const;
  // Those asked for, or the default ones, each of which is one operation.
  std::vector<LayerPass> distinct_passes() const;

  // What the layer computes in a pass. `slots` are those of a live linear layer's blocks.
  OperationPointer operation(LayerPass pass, std::vector<Mask> masks,
                             std::optional<std::span<const i32>> slots = {}) const;
  // What a request for it looks up: masks that will not last give way to typical ones.
  OperationPointer operation_to_tune(LayerPass pass, std::vector<Mask> masks) const;
  std::vector<OperationPointer> operations(const std::vector<Mask>& masks) const;
};

}  // namespace maskforge
