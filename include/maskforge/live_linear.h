#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/layer.h"
#include "maskforge/mask.h"
#include "maskforge/types.h"

namespace maskforge {

// The three products of training, with W[N, K] block-sparse.
enum class Pass {
  forward,          // Y[batch, N] = X[batch, K] W^T + bias
  input_gradient,   // dX[batch, K] = dY[batch, N] W
  weight_gradient,  // dW = dY^T X, in the stored blocks only
};

// What is not described here is as in LinearOptions.
struct LiveLinearOptions {
  DType dtype = DType::bf16;
  std::vector<std::int64_t> batches = {};
  bool bias = false;
  // The blocks that the values have room for, and so the most that a later mask may store. By
  // default, those of the first mask.
  std::optional<std::int64_t> capacity = {};
  std::vector<Pass> passes = {Pass::forward, Pass::input_gradient, Pass::weight_gradient};
  bool f32_gradient = false;  // with a 16-bit type: dW is f32
  int sm_limit = 0;
  int threads = 0;
  bool tf32 = false;
  std::string name = {};
  Objective objective = Objective::time;
};

// Operands are as in LinearOperands. `values` and `dw` are {capacity, block rows, block columns},
// aligned to 16 bytes: a slot for each block. Unless set_mask() names other slots, the stored
// blocks come first, in BSR order. The spare slots of `values` are never read. What lies past a
// ragged edge in a stored block must be finite.
struct ForwardOperands {
  const void* x = nullptr;
  const void* values = nullptr;
  const void* bias = nullptr;
  void* y = nullptr;
  std::int64_t batch = -1;  // must be given
  std::optional<std::int64_t> x_stride = {};
  std::optional<std::int64_t> y_stride = {};
};

struct InputGradientOperands {
  const void* dy = nullptr;
  const void* values = nullptr;
  void* dx = nullptr;
  std::int64_t batch = -1;  // must be given
  std::optional<std::int64_t> dy_stride = {};
  std::optional<std::int64_t> dx_stride = {};
};

// The gradient of spare slots, and past a ragged edge, is zero.
struct WeightGradientOperands {
  const void* x = nullptr;
  const void* dy = nullptr;
  void* dw = nullptr;
  std::int64_t batch = -1;  // must be given
  std::optional<std::int64_t> x_stride = {};
  std::optional<std::int64_t> dy_stride = {};
  bool accumulate = false;  // add to dw, in f32 or wider, and round once
};

// A linear layer for training: it reads the caller's BSR values in place, and its mask can change.
// Launches are like LinearLayer::run. A graph that captured them is valid as long as the layer
// lives, and follows its mask.
class MASKFORGE_API LiveLinear {
 public:
  LiveLinear(LiveLinear&&) noexcept;
  LiveLinear& operator=(LiveLinear&&) noexcept;
  ~LiveLinear();

  const Mask& mask() const;
  std::int64_t capacity() const;
  std::vector<KernelInfo> kernels(Pass pass) const;  // none, unless it was requested

  // As LinearLayer::refresh. From then on, each of the two layers has its own mask.
  [[nodiscard]] LiveLinear refresh() const;

  // Takes a mask of the same shape and block. It plans, and neither compiles nor tunes. It waits
  // for the device's work, and no other thread may use the layer meanwhile. The blocks take the
  // first slots, and moving their values there is left to the caller.
  void set_mask(const Mask& mask);
  // The same, with the mask's i-th block in BSR order in slots[i], so that a block which stays need
  // not move. The slots are distinct, and less than the capacity.
  void set_mask(const Mask& mask, std::span<const std::int32_t> slots);

  // Enough for any pass, under any mask.
  Workspace make_workspace() const;
  std::size_t workspace_bytes() const;
  std::size_t workspace_bytes(Pass pass) const;

  void forward(const ForwardOperands& operands, const Workspace& workspace = {},
               Stream stream = nullptr) const;
  void input_gradient(const InputGradientOperands& operands, const Workspace& workspace = {},
                      Stream stream = nullptr) const;
  void weight_gradient(const WeightGradientOperands& operands, const Workspace& workspace = {},
                       Stream stream = nullptr) const;

 private:
  friend class Library;
  friend struct Internal;
  explicit LiveLinear(LayerCore core);
  std::unique_ptr<LayerCore> core_;
};

}  // namespace maskforge
