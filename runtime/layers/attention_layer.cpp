#include <bit>
#include <cmath>

#include "maskforge/attention.h"
#include "problem/ops/attention_request.h"
#include "runtime/layers/attention_operands.h"
#include "runtime/layers/layer_core.h"

namespace maskforge {
namespace {

using A = Attention;

void add_mod(Call& call, const Mod& mod, const AttentionOperands& operands) {
  const std::span words = std::span(call.scalars).subspan(A::kModWords);
  for (std::size_t i = 0; i < mod.tensors().size(); ++i) {
    const Mod::Operand& tensor = mod.tensors()[i];
    if (!tensor.is_used()) continue;
    if (i >= operands.mod_tensors.size()) refuse("the mod needs t{}, but mod_tensors lacks it", i);
    call.buffers[A::kModTensors + i] = operands.mod_tensors[i].data;
    for (int j = 0; j < tensor.rank; ++j) {
      words[tensor.word + 2 * j] = operands.mod_tensors[i].sizes.at(j);
      words[tensor.word + 2 * j + 1] = operands.mod_tensors[i].strides.at(j);
    }
  }
  for (std::size_t i = 0; i < mod.numbers().size(); ++i) {
    const Mod::Operand& number = mod.numbers()[i];
    if (!number.is_used()) continue;
    if (i >= operands.mod_numbers.size()) refuse("the mod needs n{}, but mod_numbers lacks it", i);
    const double value = operands.mod_numbers[i];
    const bool is_real = number.stored == Mod::Stored::f32;
    if (!is_real && (value != std::trunc(value) || std::abs(value) > 0x1p53))
      refuse("the mod's n{} is {}, but must be a whole number up to 2^53", i, value);
    words[number.word] = is_real ? std::bit_cast<i64>(value) : static_cast<i64>(value);
  }
}

Call call_of(const AttentionOperands& operands, const LayerCore& core, LayerPass pass) {
  Call call = batch_call(operands.batch);
  const Mod& mod = static_cast<const Attention&>(core.operation(pass)).mod();
  if (!mod.text().empty()) add_mod(call, mod, operands);
  call.buffers[A::kFullCounts] = operands.full_lists.counts;
  call.buffers[A::kFullIndices] = operands.full_lists.indices;
  call.scalars[A::kFullListPitch] = operands.full_lists.pitch;
  add_tensor(call, A::kQ, operands.q);
  add_tensor(call, A::kK, operands.k);
  add_tensor(call, A::kV, operands.v);
  add_tensor(call, A::kO, operands.o);
  call.buffers[A::kLse] = operands.lse;
  call.buffers[A::kCounts] = operands.lists.counts;
  call.buffers[A::kIndices] = operands.lists.indices;
  call.scalars[A::kListPitch] = operands.lists.pitch;
  call.scalars[A::kListSequences] = operands.lists.per_sequence ? 1 : 0;
  add_scale(call, operands.scale);
  call.chained = operands.chained;
  return call;
}

}  // namespace

AttentionLayer Library::attention(const std::vector<Mask>& masks,
                                  const AttentionOptions& options) const {
  LayerSpec spec = attention_spec(LayerKind::attention, options);
  spec.linear.live = options.source == MaskSource::live;
  spec.device_masks = options.source == MaskSource::device;
  return AttentionLayer({engine_, std::move(spec), masks});
}

AttentionLayer::AttentionLayer(LayerCore core)
    : core_(std::make_unique<LayerCore>(std::move(core))) {}
AttentionLayer::AttentionLayer(AttentionLayer&&) noexcept = default;
AttentionLayer& AttentionLayer::operator=(AttentionLayer&&) noexcept = default;
AttentionLayer::~AttentionLayer() = default;

const std::vector<Mask>& AttentionLayer::masks() const { return core_->masks(); }
AttentionLayer AttentionLayer::refresh() const { return AttentionLayer(core_->refreshed()); }
void AttentionLayer::set_masks(const std::vector<Mask>& masks) { core_->set_masks(masks); }

std::vector<KernelInfo> AttentionLayer::kernels(AttentionPass pass) const {
  return core_->kernels(pass_as<LayerPass>(pass));
}

std::size_t AttentionLayer::workspace_bytes(AttentionPass pass, const AttentionBatch& batch) const {
  return core_->workspace_bytes(pass_as<LayerPass>(pass), batch_call(batch));
}

Workspace AttentionLayer::make_workspace(const AttentionBatch& batch) const {
  const i64 queries =
      std::min<i64>(batch.queries, std::max(core_->spec().options<AttentionRequest>().queries, 1));
  const AttentionBatch decoding{batch.sequences, queries, batch.keys};
  i64 bytes = 0;
  for (const LayerPass pass : core_->spec().passes) {
    const Call call = batch_call(pass == LayerPass::decode ? decoding : batch);
    bytes = std::max(bytes, core_->workspace_bytes(pass, call));
  }
  return core_->make_workspace(bytes);
}

void AttentionLayer::forward(const AttentionOperands& operands, const Workspace& workspace,
                             Stream stream) const {
  core_->launch(LayerPass::forward, call_of(operands, *core_, LayerPass::forward), workspace,
                stream);
}

void AttentionLayer::backward(const AttentionOperands& operands,
                              const AttentionGradients& gradients, const Workspace& workspace,
                              Stream stream) const {
  Call call = call_of(operands, *core_, LayerPass::backward);
  add_tensor(call, A::kDo, gradients.d_o);
  add_tensor(call, A::kDq, gradients.dq);
  add_tensor(call, A::kDk, gradients.dk);
  add_tensor(call, A::kDv, gradients.dv);
  call.buffers[A::kDlse] = gradients.d_lse;
  call.buffers[A::kDsinks] = gradients.d_sinks;
  call.buffers[A::kTransposedStarts] = gradients.transposed_lists.starts;
  call.buffers[A::kTransposedIndices] = gradients.transposed_lists.indices;
  call.scalars[A::kTransposedEntries] = gradients.transposed_lists.entries;
  call.buffers[A::kTransposedFullStarts] = gradients.transposed_full_lists.starts;
  call.buffers[A::kTransposedFullIndices] = gradients.transposed_full_lists.indices;
  call.scalars[A::kTransposedFullEntries] = gradients.transposed_full_lists.entries;
  core_->launch(LayerPass::backward, call, workspace, stream);
}

void AttentionLayer::decode(const AttentionOperands& operands, const PageTable& table,
                            const Workspace& workspace, Stream stream) const {
  Call call = call_of(operands, *core_, LayerPass::decode);
  call.buffers[A::kPageTable] = table.entries;
  call.scalars[A::kPageTablePitch] = table.pitch;
  call.scalars[A::kPages] = table.pages;
  core_->launch(LayerPass::decode, call, workspace, stream);
}

}  // namespace maskforge
