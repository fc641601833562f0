#include "maskforge/linear.h"
#include "problem/mask/mask_ops.h"
#include "problem/ops/parts.h"
#include "problem/weights/quantized.h"
#include "runtime/layers/internal.h"
#include "runtime/layers/linear_call.h"

namespace maskforge {
namespace {

i64 packed_bytes(const Linear& operation, Layout layout) {
  const LinearParameters& options = operation.options();
  if (options.quantization != Quantization::none)
    return quantized_layout(operation).bytes(scale_bytes(options));
  return stored_values(operation.stored(layout).mask) * size_of(options.dtype);
}

std::string format_of(const Linear& operation, const Device& device) {
  const LinearParameters& options = operation.options();
  std::string format = "mask";
  for (const Mask& part : operation.masks()) format += " " + part.hash();
  format += fmt::format(" in {} on {} as", name_of(options.dtype), device.spec());
  if (options.quantization != Quantization::none) format += " " + name_of(options.quantization);
  if (options.group > 0) format += fmt::format(" in groups of {}", options.group);
  return options.zero_points ? format + " with zero points" : format;
}

void check_fp8(const Target& target) {
  if (target.has(Feature::fp8)) return;
  refuse("FP8 needs a GPU of sm_89 or later, but this one is {}; use int8 or int4 weights",
         target.arch);
}

// A part's values in host memory. The device must be idle.
class Downloaded {
 public:
  Downloaded(const Device& device, const Mask& mask, const Values& values)
      : host{values.data, values.dtype, is_dense("pack", mask, values.shape)} {
    name_of(values.dtype);  // refuses a number that is no type
    const i64 count = host.dense ? mask.shape().rows * mask.shape().cols : stored_values(mask);
    if (count > 0 && values.data == nullptr) refuse("pack: the values are null");
    if (count == 0 || device.place_of(values.data) == Device::Place::host) return;
    copy_.resize(count * size_of(values.dtype));
    device.copy(copy_.data(), values.data, std::ssize(copy_));
    host.data = copy_.data();
  }

  HostValues host;

 private:
  Bytes copy_;
};

}  // namespace

struct LinearLayer::State {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<const Linear> operation;
  KernelSet kernels;
  std::vector<KernelInfo> infos;
  std::map<Layout, i64> offsets;    // of each layout within the packed weights
  std::vector<i64> kernel_offsets;  // the same for each kernel
  i64 weights_bytes = 0;
  i64 workspace_bytes = 0;  // at any batch, without what grows with it
  std::string format;       // layers with equal formats can use each other's weights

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

  State(std::shared_ptr<Engine> owner, std::shared_ptr<const Linear> linear,
        const LinearOptions& options)
      : engine(std::move(owner)),
        operation(std::move(linear)),
        format(format_of(*operation, engine->device())) {
    if (options.quantization == Quantization::fp8) check_fp8(engine->device().target());
    KernelSet chosen = engine->request(
        {operation, options.batches, {options.compact, options.layouts}, options.name});
    for (const Kernel& kernel : chosen) offsets[kernel.layout()] = 0;
    for (auto& [layout, offset] : offsets) {
      offset = weights_bytes;
      weights_bytes +=
          round_up(std::max<i64>(packed_bytes(*operation, layout), 1), kMemoryAlignment);
      format += " " + name_of(layout);
    }
    adopt(std::move(chosen));
  }

  // Any stream may still be writing the values, or using the memory.
  void start_packing(void* memory, std::size_t parts) const {
    constexpr i64 kWidestVector = 64;
    const i64 alignment = engine->device().target().is_cpu() ? kWidestVector : kMemoryAlignment;
    OperandChecks("pack", engine->device()).pointer("the memory", memory, alignment);
    if (parts != operation->masks().size())
      refuse("pack: a gated layer takes the values of G and of U, and any other one matrix");
    engine->device().synchronize();
  }

  Weights store(void* memory, const std::function<Bytes(Layout)>& packed) const {
    const ForkGuard guard;
    for (const auto& [layout, offset] : offsets) {
      const Bytes bytes = packed(layout);
      engine->device().copy(static_cast<char*>(memory) + offset, bytes.data(), std::ssize(bytes));
    }
    return Internal::weights(Memory(Memory(), memory), format);
  }

  template <class... Given>
  Weights pack_anew(const LinearLayer& layer, const Given&... values) const {
    Memory memory = engine->device().allocate(weights_bytes);
    layer.pack(values..., memory.get());
    return Internal::weights(std::move(memory), format);
  }
};

LinearLayer Internal::linear_layer(std::shared_ptr<Engine> engine, const Mask& mask,
                                   const LinearOptions& options) {
  auto operation = std::make_shared<Linear>(mask, parameters_of(options));
  return LinearLayer(
      std::make_shared<LinearLayer::State>(std::move(engine), std::move(operation), options));
}

LinearLayer Internal::gated_layer(std::shared_ptr<Engine> engine, const Mask& gate, const Mask& up,
                                  const LinearOptions& options) {
  LinearParameters parameters = parameters_of(options);
  parameters.gated = true;
  auto operation = std::make_shared<Linear>(std::vector{gate, up}, parameters, false);
  return LinearLayer(
      std::make_shared<LinearLayer::State>(std::move(engine), std::move(operation), options));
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

std::size_t LinearLayer::workspace_bytes(std::optional<i64> batch) const {
  return workspace_up_to(state_->kernels, batch);
}

Workspace LinearLayer::make_workspace(std::optional<i64> batch) const {
  return Internal::workspace(state_->engine->device(), workspace_up_to(state_->kernels, batch));
}

Weights LinearLayer::pack(const Values& values) const { return state_->pack_anew(*this, values); }

Weights LinearLayer::pack(const QuantizedValues& values) const {
  return state_->pack_anew(*this, values);
}

Weights LinearLayer::pack(const Values& gate, const Values& up) const {
  return state_->pack_anew(*this, gate, up);
}

Weights LinearLayer::pack(const Values& values, void* memory) const {
  state_->start_packing(memory, 1);
  const Linear& operation = *state_->operation;
  const LinearParameters& options = operation.options();
  const Downloaded own(state_->engine->device(), mask(), values);
  if (options.quantization != Quantization::none) {
    return pack(quantize(mask(), {own.host.data, values.dtype, values.shape},
                         {.dtype = options.dtype,
                          .quantization = options.quantization,
                          .group = options.group,
                          .zero_points = options.zero_points}),
                memory);
  }
  return state_->store(memory, [&](Layout layout) {
    return pack_values(mask(), own.host, operation.stored(layout), options.dtype);
  });
}

Weights LinearLayer::pack(const QuantizedValues& values, void* memory) const {
  state_->start_packing(memory, 1);
  return state_->store(memory, [&](Layout) { return pack_quantized(*state_->operation, values); });
}

Weights LinearLayer::pack(const Values& gate, const Values& up, void* memory) const {
  state_->start_packing(memory, 2);
  const std::vector<Mask> parts = state_->operation->masks();
  const Downloaded own_gate(state_->engine->device(), parts[0], gate);
  const Downloaded own_up(state_->engine->device(), parts[1], up);
  return state_->store(memory, [&](Layout layout) {
    return pack_parts(parts, std::array{own_gate.host, own_up.host}, layout,
                      state_->operation->options().dtype);
  });
}

void LinearLayer::run(const LinearOperands& operands, const Workspace& workspace,
                      Stream stream) const {
  const OperandChecks check("run", state_->engine->device());
  const std::string& format = Internal::format(operands.weights);
  if (format != state_->format) {
    refuse("run: the weights hold {}, but the layer needs {}; pack them with this layer",
           format.empty() ? "nothing" : format, state_->format);
  }
  Call call = linear_call(*state_->operation, operands, check);
  const Kernel& kernel = kernel_for(state_->kernels, operands.batch);
  call.workspace =
      check.workspace(workspace, std::max(state_->workspace_bytes, kernel.workspace_bytes(call)));
  if (operands.batch == 0) return;

  call.buffers[Linear::kW] = static_cast<const char*>(operands.weights.data()) +
                             state_->kernel_offsets[&kernel - state_->kernels.data()];
  call.chained = operands.chained;
  kernel.launch(call, stream);
}

}  // namespace maskforge
