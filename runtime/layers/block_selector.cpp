#include "maskforge/patterns.h"
#include "maskforge/selection.h"
#include "problem/ops/selection/selection.h"
#include "runtime/layers/attention_operands.h"

namespace maskforge {

BlockSelector Library::block_selector(const SelectionOptions& options) const {
  return BlockSelector({engine_,
                        attention_spec(LayerKind::selection, options),
                        {patterns::uniform(options.shape, options.block, 0)}});
}

BlockSelector::BlockSelector(LayerCore core)
    : core_(std::make_unique<LayerCore>(std::move(core))) {}
BlockSelector::BlockSelector(BlockSelector&&) noexcept = default;
BlockSelector& BlockSelector::operator=(BlockSelector&&) noexcept = default;
BlockSelector::~BlockSelector() = default;

BlockSelector BlockSelector::refresh() const { return BlockSelector(core_->refreshed()); }

std::vector<KernelInfo> BlockSelector::kernels() const {
  return core_->kernels(LayerPass::forward);
}

std::int64_t BlockSelector::pitch(const SelectionRule& rule) const {
  const auto& operation = dynamic_cast<const Selection&>(core_->operation(LayerPass::forward));
  Call call;
  Selection::put_rule(call, rule);
  return operation.pitch(call, operation.mask().shape().cols);
}

std::size_t BlockSelector::workspace_bytes(const AttentionBatch& batch) const {
  return core_->workspace_bytes(LayerPass::forward, batch_call(batch));
}

Workspace BlockSelector::make_workspace(const AttentionBatch& batch) const {
  return core_->make_workspace(static_cast<i64>(workspace_bytes(batch)));
}

BlockLists BlockSelector::select(const SelectionOperands& operands, const Workspace& workspace,
                                 Stream stream) const {
  using A = Attention;
  Call call = batch_call(operands.batch);
  add_tensor(call, A::kQ, operands.q);
  add_tensor(call, A::kK, operands.k);
  Selection::put_rule(call, operands.rule);
  add_scale(call, operands.scale);
  call.buffers[A::kCounts] = operands.counts;
  call.buffers[A::kIndices] = operands.indices;
  call.scalars[A::kListPitch] = operands.pitch;
  core_->launch(LayerPass::forward, call, workspace, stream);
  return {operands.counts, operands.indices, operands.pitch, true};
}

}  // namespace maskforge
