// All that a request for a layer can say, and the operations that it stands for.
#pragma once

#include <set>

#include "problem/ops/attention_request.h"
#include "problem/ops/linear_request.h"

namespace maskforge {

// Each operation's part of a request. This is the one list of them.
template <class... Parts>
struct RequestParts : Parts... {
  template <class Visit>
  static void for_each_part(Visit visit) {
    (visit(std::type_identity<Parts>()), ...);
  }
};
using Requests = RequestParts<LinearRequest, AttentionRequest>;

// A count of 0, like an empty list, leaves the choice to the request's default.
struct LayerSpec : Requests {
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

  template <class Visit>
  static void fields(Visit field) {
    constexpr unsigned kAttention = kinds(LayerKind::attention);
    constexpr unsigned kPacked = kinds(LayerKind::linear, LayerKind::gated);
    field(MASKFORGE_FIELD(op), {kAllKinds, "The operation: "});
    field(MASKFORGE_FIELD(passes), {kAllKinds, "Of "});
    field(MASKFORGE_FIELD(compact), {kPacked, "Never hold the weights as a dense matrix"});
    field(MASKFORGE_FIELD(layouts),
          {kPacked, "How many packed copies a layer may hold: 1 or 2", 1, 2});
    field(MASKFORGE_FIELD(align_last),
          {kAttention, "Attention: the last query is at the last key, not the first at the first"});
    field(MASKFORGE_FIELD(device_masks),
          {kAttention, "Attention: each call brings its own block lists"});
  }

  // The masks of one product, or of one expert.
  int parts() const { return op == LayerKind::gated || linear.gated ? 2 : 1; }
  // Whether its kernels read weights that were packed for them.
  bool packs_weights() const {
    return op == LayerKind::gated || (op == LayerKind::linear && !linear.live);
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
