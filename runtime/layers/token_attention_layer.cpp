#include "maskforge/token_attention.h"
#include "problem/ops/attention_request.h"
#include "problem/ops/tokens/token_attention.h"
#include "runtime/layers/attention_operands.h"
#include "runtime/layers/layer_core.h"

namespace maskforge {
namespace {

using A = Attention;

Call call_of(const AttentionBatch& batch) {
  if (batch.query_starts != nullptr || batch.key_starts != nullptr)
    refuse("token attention takes no starts; pad on the right, or pack the sequences");
  return batch_call(batch);
}

Call call_of(const TokenAttentionOperands& operands) {
  Call call = call_of(operands.batch);
  add_tensor(call, A::kQ, operands.q);
  add_tensor(call, A::kK, operands.k);
  add_tensor(call, A::kV, operands.v);
  add_tensor(call, A::kO, operands.o);
  add_tensor(call, TokenAttention::kLists, TokenAttention::kListStrides, operands.lists);
  call.buffers[A::kLse] = operands.lse;
  add_scale(call, operands.scale);
  return call;
}

}  // namespace

TokenAttentionLayer Library::token_attention(const TokenAttentionOptions& options) const {
  LayerSpec spec = attention_spec(LayerKind::token_attention, options);
  copy_fields<TokenListOptions>(options, spec.options<TokenListOptions>());
  return TokenAttentionLayer(
      {engine_, std::move(spec), {token_mask(options.typical, options.block)}});
}

TokenAttentionLayer::TokenAttentionLayer(LayerCore core)
    : core_(std::make_unique<LayerCore>(std::move(core))) {}
TokenAttentionLayer::TokenAttentionLayer(TokenAttentionLayer&&) noexcept = default;
TokenAttentionLayer& TokenAttentionLayer::operator=(TokenAttentionLayer&&) noexcept = default;
TokenAttentionLayer::~TokenAttentionLayer() = default;

TokenAttentionLayer TokenAttentionLayer::refresh() const {
  return TokenAttentionLayer(core_->refreshed());
}

std::vector<KernelInfo> TokenAttentionLayer::kernels(AttentionPass pass) const {
  return core_->kernels(pass_as<LayerPass>(pass));
}

std::size_t TokenAttentionLayer::workspace_bytes(AttentionPass pass,
                                                 const AttentionBatch& batch) const {
  return core_->workspace_bytes(pass_as<LayerPass>(pass), call_of(batch));
}

Workspace TokenAttentionLayer::make_workspace(AttentionPass pass,
                                              const AttentionBatch& batch) const {
  return core_->make_workspace(static_cast<i64>(workspace_bytes(pass, batch)));
}

void TokenAttentionLayer::forward(const TokenAttentionOperands& operands,
                                  const Workspace& workspace, Stream stream) const {
  core_->launch(LayerPass::forward, call_of(operands), workspace, stream);
}

void TokenAttentionLayer::backward(const TokenAttentionOperands& operands,
                                   const AttentionGradients& gradients, const Workspace& workspace,
                                   Stream stream) const {
  Call call = call_of(operands);
  add_tensor(call, A::kDo, gradients.d_o);
  add_tensor(call, A::kDq, gradients.dq);
  add_tensor(call, A::kDk, gradients.dk);
  add_tensor(call, A::kDv, gradients.dv);
  call.buffers[A::kDlse] = gradients.d_lse;
  call.buffers[A::kDsinks] = gradients.d_sinks;
  core_->launch(LayerPass::backward, call, workspace, stream);
}

void TokenAttentionLayer::decode(const TokenAttentionOperands& operands, const PageTable& table,
                                 const Workspace& workspace, Stream stream) const {
  Call call = call_of(operands);
  call.buffers[A::kPageTable] = table.entries;
  call.scalars[A::kPageTablePitch] = table.pitch;
  call.scalars[A::kPages] = table.pages;
  core_->launch(LayerPass::decode, call, workspace, stream);
}

}  // namespace maskforge
