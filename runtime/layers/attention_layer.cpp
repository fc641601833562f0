#include "maskforge/attention.h"
#include "runtime/layers/attention_call.h"
#include "runtime/layers/attention_host.h"
#include "runtime/layers/internal.h"
#include "runtime/layers/live_kernels.h"

namespace maskforge {

struct AttentionLayer::State {
  struct Part {
    std::shared_ptr<const Attention> operation;
    std::optional<LiveKernels> live;
    KernelSet kernels;
  };

  std::shared_ptr<Engine> engine;
  std::vector<Mask> masks;
  std::map<AttentionPass, Part> parts;

  const Part& part(AttentionPass pass) const {
    const auto found = parts.find(pass);
    if (found == parts.end()) {
      refuse("{0}: the layer was requested without it; add AttentionPass::{0} to its passes",
             name_of(pass));
    }
    return found->second;
  }

  void launch(AttentionPass pass, const AttentionOperands& operands,
              const AttentionGradients& gradients, const PageTable& table,
              const Workspace& workspace, Stream stream) const {
    const Part& own = part(pass);
    std::optional<Call> call =
        attention_call(*own.operation, engine->device(), operands, gradients, table);
    if (!call) return;
    const Kernel& kernel = kernel_for(own.kernels, operands.batch.sequences);
    call->workspace = OperandChecks(verb_of(pass), engine->device())
                          .workspace(workspace, kernel.workspace_bytes(*call));
    if (engine->device().target().is_cpu()) {
      check_host_integers(*own.operation, *call);
      clear_spare_tokens(*own.operation, *call);
    }
    kernel.launch(*call, stream);
  }
};

AttentionLayer Library::attention(const std::vector<Mask>& masks,
                                  const AttentionOptions& options) const {
  return Internal::attention_layer(engine_, masks, options);
}

AttentionLayer Internal::attention_layer(std::shared_ptr<Engine> engine,
                                         const std::vector<Mask>& masks,
                                         const AttentionOptions& options) {
  const AttentionParameters parameters{.dtype = options.dtype,
                                       .heads = options.heads,
                                       .key_heads = options.key_heads.value_or(options.heads),
                                       .head_size = options.head_size,
                                       .causal = options.causal,
                                       .window = options.window,
                                       .sinks = options.sinks,
                                       .align_first = !options.align_last,
                                       .source = options.source,
                                       .queries = options.queries,
                                       .page_size = options.page_size,
                                       .sm_limit = options.sm_limit,
                                       .threads = options.threads};
  if (options.passes.empty()) refuse("an attention layer needs at least one pass");
  // Nothing is compiled until all of the request has been checked.
  std::map<AttentionPass, std::shared_ptr<const Attention>> tuned;
  for (const AttentionPass pass : options.passes) {
    tuned[pass] = attention_to_tune(pass, masks, parameters);
    tuned[pass]->check_target(engine->device().target());
  }
  auto state =
      std::make_unique<AttentionLayer::State>(AttentionLayer::State{std::move(engine), masks});
  for (const auto& [pass, operation] : tuned) {
    Request request{operation, options.batches, {}, options.name};
    if (request.batches.empty()) request.batches = state->engine->tuned_batches(operation);
    if (request.batches.empty()) request.batches = {1};
    AttentionLayer::State::Part& part = state->parts[pass];
    part.operation = std::make_shared<Attention>(pass, masks, operation->options());
    if (operation->is_live()) part.live.emplace(*state->engine, request, part.operation);
    part.kernels = part.live ? part.live->kernels() : state->engine->request(request);
  }
  return AttentionLayer(std::move(state));
}

AttentionLayer::AttentionLayer(std::unique_ptr<State> state) : state_(std::move(state)) {}
AttentionLayer::AttentionLayer(AttentionLayer&&) noexcept = default;
AttentionLayer& AttentionLayer::operator=(AttentionLayer&&) noexcept = default;
AttentionLayer::~AttentionLayer() = default;

const std::vector<Mask>& AttentionLayer::masks() const { return state_->masks; }

std::vector<KernelInfo> AttentionLayer::kernels(AttentionPass pass) const {
  std::vector<KernelInfo> infos;
  if (!state_->parts.contains(pass)) return infos;
  for (const Kernel& kernel : state_->part(pass).kernels) infos.push_back(kernel.info);
  return infos;
}

void AttentionLayer::set_masks(const std::vector<Mask>& masks) {
  if (!state_->parts.begin()->second.live)
    refuse("set_masks: the layer's masks cannot change; request MaskSource::live");
  const Mask& old = state_->masks.front();
  if (masks.size() != state_->masks.size() || masks.front().shape() != old.shape() ||
      masks.front().block() != old.block()) {
    refuse("set_masks: the layer takes {} masks of {} in blocks of {}", state_->masks.size(),
           to_string(old.shape()), to_string(old.block()));
  }
  std::vector<LiveKernels::Change> changes;
  for (auto& [pass, part] : state_->parts)
    changes.push_back(
        {*part.live, std::make_shared<Attention>(pass, masks, part.operation->options())});
  LiveKernels::change(state_->engine->device(), changes);
  state_->masks = masks;
}

std::size_t AttentionLayer::workspace_bytes(AttentionPass pass, const AttentionBatch& batch) const {
  const State::Part& own = state_->part(pass);
  const Call sizes = attention_sizes(*own.operation, batch);
  i64 bytes = 0;
  for (const Kernel& kernel : own.kernels) {
    bytes = std::max(bytes, kernel.workspace_bytes(sizes));
    if (batch.sequences <= kernel.info.batch) break;
  }
  return bytes;
}

Workspace AttentionLayer::make_workspace(const AttentionBatch& batch) const {
  std::size_t bytes = 0;
  for (const auto& [pass, part] : state_->parts) {
    AttentionBatch own = batch;
    if (pass == AttentionPass::decode) {
      own = {batch.sequences, std::min<i64>(batch.queries, part.operation->options().queries),
             batch.keys};
    }
    bytes = std::max(bytes, workspace_bytes(pass, own));
  }
  return Internal::workspace(state_->engine->device(), static_cast<i64>(bytes));
}

void AttentionLayer::forward(const AttentionOperands& operands, const Workspace& workspace,
                             Stream stream) const {
  state_->launch(AttentionPass::forward, operands, {}, {}, workspace, stream);
}

void AttentionLayer::backward(const AttentionOperands& operands,
                              const AttentionGradients& gradients, const Workspace& workspace,
                              Stream stream) const {
  state_->launch(AttentionPass::backward, operands, gradients, {}, workspace, stream);
}

void AttentionLayer::decode(const AttentionOperands& operands, const PageTable& table,
                            const Workspace& workspace, Stream stream) const {
  state_->launch(AttentionPass::decode, operands, {}, table, workspace, stream);
}

}  // namespace maskforge
