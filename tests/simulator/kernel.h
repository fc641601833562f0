// What the interpreters see of a kernel. Its spec comes from the binary, so they run the very
// tables that were baked in.
#pragma once

#include "generator/plan.h"

namespace maskforge::test {

// One launch of a kernel: its config, and its arguments by the names that the template gives them.
class SimulatedKernel {
 public:
  SimulatedKernel(KernelSpec spec, const Plan& plan, const KernelLaunch& launch, const Call& call);

  const KernelLaunch& launch() const { return launch_; }
  i64 grid(int axis) const { return launch_.grid.at(axis).in(call_); }

  // One that the source does not set is 0.
  template <class Value = int>
  Value field(const std::string& name) const {
    const auto found = spec_.fields.find(name);
    return static_cast<Value>(found == spec_.fields.end() ? 0 : found->second);
  }
  bool flag(const std::string& name) const { return field<bool>(name); }
  // For READ_FIELDS.
  template <class... Values>
  void read_fields(std::string_view list, Values&... values) const {
    const auto next_name = [&] {
      list.remove_prefix(list.find('.') + 1);
      std::string name(list.substr(0, list.find(',')));
      list.remove_prefix(name.size());
      return name;
    };
    ((values = field<Values>(next_name())), ...);
  }

  DType dtype() const { return dtype_; }
  int sides() const { return gated_ ? 2 : 1; }
  i64 order_rows() const { return order_rows_; }

  i64 workspace_bytes() const { return workspace_bytes_; }
  bool has_number(const std::string& name) const { return spec_.constants.contains(name); }
  i64 number(const std::string& name) const { return spec_.constants.at(name); }
  const std::vector<u32>& table(const std::string& name) const { return spec_.tables.at(name); }

  void* pointer(const std::string& name) const { return pointers_.at(name); }
  // An element through a pointer argument.
  double load(const std::string& name, i64 index) const;
  void store(const std::string& name, i64 index, double value) const;

  // An element through a tensor map: outside the matrix it reads as zero and is not written.
  double load(const std::string& name, i64 row, i64 col) const;
  void store(const std::string& name, i64 row, i64 col, double value) const;
  // In any number of dimensions, the innermost first.
  double load(const std::string& name, std::initializer_list<i64> place) const;
  Shape box(const std::string& name) const;
  const TensorMapArgument& map(const std::string& name) const { return *maps_.at(name); }

  // kernels::visit_output. The functions are called only for the parts that are present.
  template <class Accumulator, class Bias, class Residual>
  double visit_output(i64 token, Accumulator accumulator, Bias bias, Residual residual) const {
    const std::array<double, 2> scale =
        norm_ == Norm::none ? std::array{1.0, 0.0} : scale_of(token);
    const auto z = [&](int side) {
      return scale[0] * accumulator(side) +
             (norm_ == Norm::layer ? scale[1] * bias(sides() + side) : 0) +
             (bias_ ? bias(side) : 0);
    };
    return activate(z(0)) * (gated_ ? z(1) : 1) + (residual_ ? residual() : 0);
  }

  // kernels::store_outputs. Only a gated layer has the second side.
  void store_output(i64 expert, i64 token, i64 row, std::array<double, 2> accumulators) const;

  // kernels::DeferredOperands::sum_up: the factor and the shift.
  std::array<double, 2> sum_statistics(i64 token) const;
  // kernels::NextNormOperands::leave, for one output of Y. The last of a group leaves the
  // statistics.
  void leave_for_next_norm(i64 token, i64 row, double y) const;

  // The tokens of each expert, or without experts, the batch.
  std::vector<Range> runs(int experts) const;
  // kernels::ExpertRuns::empty_sum
  double empty_sum(int experts) const;
  // kernels::fill_last_rows
  void fill_last_rows(int experts) const;

 private:
  double activate(double sum) const;
  std::array<double, 2> scale_of(i64 token) const;
  std::span<const i32> ends(int experts) const;
  void* element(const TensorMapArgument& map, std::initializer_list<i64> place) const;

  const KernelLaunch& launch_;
  const Call& call_;
  i64 workspace_bytes_;
  KernelSpec spec_;  // with the arguments among its constants and tables
  std::map<std::string, void*> pointers_;
  std::map<std::string, const TensorMapArgument*> maps_;
  mutable std::map<std::pair<i64, i64>, std::vector<double>> groups_;  // by token and number
  DType dtype_ = field<DType>("element");
  Activation activation_ = field<Activation>("epilogue.activation");
  Norm norm_ = field<Norm>("epilogue.norm");
  bool bias_ = flag("epilogue.bias");
  bool residual_ = flag("epilogue.residual");
  bool gated_ = flag("epilogue.gated");
  i64 order_rows_ = field("epilogue.order_rows");
};

// The reverse of MASKFORGE_FIELDS.
#define READ_FIELDS(kernel, ...) (kernel).read_fields(#__VA_ARGS__, __VA_ARGS__)

// Throws unless the tables keep a rule that the kernel relies on.
inline void expect(bool holds, const char* rule) {
  if (!holds) fail("the plan breaks a rule: {}", rule);
}

void interpret_panel(const SimulatedKernel& kernel);
void interpret_attention(const SimulatedKernel& kernel);
void interpret_attention_decode(const SimulatedKernel& kernel);
void interpret_attention_ring(const SimulatedKernel& kernel);
void interpret_attention_join(const SimulatedKernel& kernel);
void interpret_attention_sinks(const SimulatedKernel& kernel);
void interpret_block_means(const SimulatedKernel& kernel);
void interpret_block_scores(const SimulatedKernel& kernel);
void interpret_block_choice(const SimulatedKernel& kernel);
void interpret_tokens(const SimulatedKernel& kernel);
void interpret_grouped(const SimulatedKernel& kernel);
void interpret_mixed(const SimulatedKernel& kernel);
void interpret_strip(const SimulatedKernel& kernel);
void interpret_band(const SimulatedKernel& kernel);
void interpret_gather(const SimulatedKernel& kernel);
void interpret_stream(const SimulatedKernel& kernel);
void interpret_gemv(const SimulatedKernel& kernel);
void interpret_fine_mma(const SimulatedKernel& kernel);
void interpret_fine_wgmma(const SimulatedKernel& kernel);
void interpret_norm(const SimulatedKernel& kernel);
void interpret_norm_scales(const SimulatedKernel& kernel);
void interpret_next_norm(const SimulatedKernel& kernel);
void interpret_rope(const SimulatedKernel& kernel);
void interpret_mma(const SimulatedKernel& kernel);
void interpret_finish(const SimulatedKernel& kernel);
void interpret_fp8_output(const SimulatedKernel& kernel);
void interpret_sgemm(const SimulatedKernel& kernel);
void interpret_fma(const SimulatedKernel& kernel);
void interpret_outer(const SimulatedKernel& kernel);
void interpret_outer_fma(const SimulatedKernel& kernel);
void interpret_outer_sum(const SimulatedKernel& kernel);
void interpret_unpack(const SimulatedKernel& kernel);
void interpret_pack(const SimulatedKernel& kernel);

}  // namespace maskforge::test
