#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/live_linear.h"

namespace maskforge {

// What is not described here is as in LiveLinearOptions.
struct ExpertsOptions {
  DType dtype = DType::bf16;
  std::vector<std::int64_t> batches = {};  // rows of all experts together
  bool gated = false;                      // each expert is a gated layer
  Activation activation = Activation::none;
  std::vector<Pass> passes = {Pass::forward};  // gradients need no gate and no activation
  bool f32_gradient = false;
  int sm_limit = 0;
  int threads = 0;
  bool tf32 = false;
  std::string name = {};
  bool bias = false;
  Objective objective = Objective::time;
};

// Up to 1024 linear layers of one shape, each of which takes its own run of a batch's rows.
//
// Operands are a live layer's. `values` and `dw` hold each mask's BSR values in turn, and `bias`
// the N values of each mask. `ends` is in the device's memory, and has the row at which each
// expert's run ends; it starts where the one before ended. Rows after the last run are zero. An
// expert without rows has its values left unread, and its gradient is zero. If an end is negative,
// less than the one before or more than the batch, all of the pass's output is NaN.
//
// Launches are like LinearLayer::run: a captured graph follows what `ends` holds when it is
// replayed. The object is immutable and cheap to copy.
class MASKFORGE_API Experts {
 public:
  const std::vector<Mask>& masks() const;
  std::vector<KernelInfo> kernels(Pass pass) const;  // none, unless it was requested

  [[nodiscard]] Experts refresh() const;  // as LinearLayer::refresh

  // Enough for any pass, at batches up to the given one, or else the largest tuning point.
  Workspace make_workspace(std::optional<std::int64_t> batch = {}) const;
  std::size_t workspace_bytes(std::optional<std::int64_t> batch = {}) const;

  void forward(const ForwardOperands& operands, const std::int32_t* ends,
               const Workspace& workspace = {}, Stream stream = nullptr) const;
  void input_gradient(const InputGradientOperands& operands, const std::int32_t* ends,
                      const Workspace& workspace = {}, Stream stream = nullptr) const;
  void weight_gradient(const WeightGradientOperands& operands, const std::int32_t* ends,
                       const Workspace& workspace = {}, Stream stream = nullptr) const;

 private:
  friend class Library;
  friend struct Internal;
  explicit Experts(LayerCore core);
  std::shared_ptr<const LayerCore> core_;
};

}  // namespace maskforge
