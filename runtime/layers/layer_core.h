// The layer of any operation: its passes, kernels, workspace, refresh and changes of mask. The
// public classes and the C API are fronts to it.
#pragma once

#include "problem/ops/layer_spec.h"
#include "runtime/layers/live_kernels.h"
#include "runtime/layers/packed_weights.h"

namespace maskforge {

class LayerCore {
 public:
  LayerCore(std::shared_ptr<Engine> engine, LayerSpec spec, std::vector<Mask> masks);

  const LayerSpec& spec() const { return spec_; }
  const std::vector<Mask>& masks() const { return masks_; }
  bool has(LayerPass pass) const { return passes_.contains(pass); }
  const Operation& operation(LayerPass pass) const { return *state(pass).operation; }
  const std::vector<KernelInfo>& kernels(LayerPass pass) const;  // none, unless it has the pass
  const WeightPacker& packer() const;

  LayerCore refreshed() const;
  void set_masks(std::vector<Mask> masks, std::optional<std::span<const i32>> slots = {});

  // Enough for a call of these sizes, or of smaller ones.
  i64 workspace_bytes(LayerPass pass, const Call& call) const;
  // For any pass, up to the batch, or else up to the largest tuning point.
  i64 workspace_bytes(std::optional<i64> batch = {}) const;
  Workspace make_workspace(i64 bytes) const;

  // The call is the caller's, unchecked, and is completed in place. `weights` are those of a layer
  // that packs them.
  void launch(LayerPass pass, Call& call, const Workspace& workspace, Stream stream,
              const Weights* weights = nullptr) const;
  void launch(LayerPass pass, Call&& call, const Workspace& workspace, Stream stream) const {
    launch(pass, call, workspace, stream);
  }

 private:
  struct PassState {
    std::shared_ptr<const Operation> operation;
    std::vector<Choice> choices;  // only a live pass keeps their programs, to load them again
    std::optional<LiveKernels> live;
    KernelSet kernels;
    std::vector<KernelInfo> infos;
    // What a linear layer asks of every launch, so that too small a workspace shows at any batch.
    i64 min_workspace = 0;
  };

  const PassState& state(LayerPass pass) const;
  // The operation whose winners the pass runs.
  OperationPointer tuned_as(LayerPass pass) const;
  // Makes the kernels of its choices, which were looked up as `tuned`.
  void load(PassState& state, const std::shared_ptr<const Operation>& tuned);

  std::shared_ptr<Engine> engine_;
  LayerSpec spec_;
  std::vector<Mask> masks_;
  std::map<LayerPass, PassState> passes_;
  std::set<Layout> layouts_;
  std::optional<WeightPacker> packer_;
};

// What the public options of any layer say.
template <class Options>
LayerSpec spec_of(LayerKind op, const Options& options) {
  LayerSpec spec{
      .dtype = options.dtype, .batches = options.batches, .name = options.name, .op = op};
  copy_fields<LayerSpec>(options, spec);
  copy_fields<LinearParameters>(options, spec.linear);
  if constexpr (requires { options.passes; }) {
    if (options.passes.empty()) refuse("a layer needs at least one pass");
    for (const auto pass : options.passes) spec.passes.insert(pass_as<LayerPass>(pass));
  }
  return spec;
}

}  // namespace maskforge
