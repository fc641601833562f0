#include <fmt/format.h>

#include "maskforge/linear.h"
#include "problem/dtype.h"
#include "problem/mask_ops.h"
#include "runtime/internal.h"
#include "runtime/linear_call.h"

namespace maskforge {

struct LinearLayer::State {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<const Linear> operation;
  KernelSet kernels;
  std::vector<KernelInfo> infos;
  std::map<Layout, i64> offsets;    // of each layout within the packed weights
  std::vector<i64> kernel_offsets;  // the same for each kernel
  i64 weights_bytes = 0;
  i64 workspace_bytes = 0;
  std::string format;  // layers with equal formats can use each other's weights

  // `offsets` must have the layouts of them all.
  void adopt(KernelSet chosen) {
    kernels = std::move(chosen);
    infos.clear();
    kernel_offsets.clear();
    workspace_bytes = 0;
    for (const Kernel& kernel : kernels) {
      infos.push_back(kernel.info);
      kernel_offsets.push_back(offsets.at(kernel.layout()));
      workspace_bytes = std::max(workspace_bytes, kernel.workspace_bytes());
    }
  }
};

namespace {

// Returns whether the values are the dense matrix.
bool check_shape(const Mask& mask, const Values& values) {
  const std::vector<i64> dense{mask.shape().rows, mask.shape().cols};
  const std::vector<i64> blocks{mask.blocks(), mask.block().rows, mask.block().cols};
  if (values.shape == dense || values.shape == blocks) return values.shape == dense;
  if (values.shape == std::vector{dense[1], dense[0]}) {
    refuse(
        "pack: the values are {}x{}, but the mask is {}; weights are outputs x inputs, so "
        "transpose the values, or load the mask with transpose (--transpose)",
        dense[1], dense[0], to_string(mask.shape()));
  }
  refuse("pack: the values have the shape [{}]; pass the dense matrix [{}] or the blocks [{}]",
         fmt::join(values.shape, ", "), fmt::join(dense, ", "), fmt::join(blocks, ", "));
}

}  // namespace

LinearLayer Internal::linear_layer(std::shared_ptr<Engine> engine, const Mask& mask,
                                   const LinearOptions& options) {
  auto state = std::make_shared<LinearLayer::State>();
  state->operation = std::make_shared<Linear>(
      mask, LinearParameters{options.dtype, options.bias, options.activation, options.residual,
                             options.sm_limit, options.threads, options.tf32});
  KernelSet kernels = engine->request(
      {state->operation, options.batches, {options.compact, options.layouts}, options.name});
  for (const Kernel& kernel : kernels) state->offsets[kernel.layout()] = 0;
  state->format = fmt::format("mask {} in {} on {} as", mask.hash(), name_of(options.dtype),
                              engine->device().spec());
  for (auto& [layout, offset] : state->offsets) {
    const i64 bytes = stored_values(state->operation->stored(layout).mask) * size_of(options.dtype);
    offset = state->weights_bytes;
    state->weights_bytes += round_up(std::max<i64>(bytes, 1), kMemoryAlignment);
    state->format += " " + name_of(layout);
  }
  state->adopt(std::move(kernels));
  state->engine = std::move(engine);
  return LinearLayer(std::move(state));
}

LinearLayer::LinearLayer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

LinearLayer LinearLayer::refresh() const {
  auto state = std::make_shared<State>(*state_);
  std::set<Layout> layouts;
  for (const auto& [layout, offset] : state->offsets) layouts.insert(layout);
  state->adopt(state->engine->refresh(state->operation, state->kernels, layouts));
  return LinearLayer(std::move(state));
}

const Mask& LinearLayer::mask() const { return state_->operation->mask(); }
const std::vector<KernelInfo>& LinearLayer::kernels() const { return state_->infos; }
std::size_t LinearLayer::weights_bytes() const { return state_->weights_bytes; }
std::size_t LinearLayer::workspace_bytes() const { return state_->workspace_bytes; }

Workspace LinearLayer::make_workspace() const {
  return Internal::workspace(state_->engine->device(), state_->workspace_bytes);
}

Weights LinearLayer::pack(const Values& values) const {
  Memory memory = state_->engine->device().allocate(state_->weights_bytes);
  pack(values, memory.get());
  return Internal::weights(std::move(memory), state_->format);
}

Weights LinearLayer::pack(const Values& values, void* memory) const {
  const Device& device = state_->engine->device();
  OperandChecks("pack", device).pointer("the memory", memory, kMemoryAlignment);
  name_of(values.dtype);  // refuses a number that is no type
  HostValues host{values.data, values.dtype, check_shape(mask(), values)};
  const i64 count = host.dense ? mask().shape().rows * mask().shape().cols : stored_values(mask());
  if (count > 0 && values.data == nullptr) refuse("pack: the values are null");

  Bytes downloaded;
  device.synchronize();  // any stream may still be writing the values, or using the memory
  if (count > 0 && device.place_of(values.data) != Device::Place::host) {
    downloaded.resize(count * size_of(values.dtype));
    device.copy(downloaded.data(), values.data, std::ssize(downloaded));
    host.data = downloaded.data();
  }
  const Linear& operation = *state_->operation;
  for (const auto& [layout, offset] : state_->offsets) {
    const Bytes packed =
        pack_values(mask(), host, operation.stored(layout), operation.options().dtype);
    device.copy(static_cast<char*>(memory) + offset, packed.data(), std::ssize(packed));
  }
  return Internal::weights(Memory(Memory(), memory), state_->format);
}

void LinearLayer::run(const LinearOperands& operands, const Workspace& workspace,
                      Stream stream) const {
  const OperandChecks check("run", state_->engine->device());
  const std::string& format = Internal::format(operands.weights);
  if (format != state_->format) {
    refuse("run: the weights hold {}, but the layer needs {}; pack them with this layer",
           format.empty() ? "nothing" : format, state_->format);
  }
  void* const scratch = check.workspace(workspace, state_->workspace_bytes);
  Call call = linear_call(*state_->operation, operands, check);
  if (operands.batch == 0) return;

  const Kernel& kernel = kernel_for(state_->kernels, operands.batch);
  call.buffers[Linear::kW] = static_cast<const char*>(operands.weights.data()) +
                             state_->kernel_offsets[&kernel - state_->kernels.data()];
  call.workspace = scratch;
  call.chained = operands.chained;
  kernel.launch(call, stream);
}

}  // namespace maskforge
