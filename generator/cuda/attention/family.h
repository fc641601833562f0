// What the GPU families of attention share.
#pragma once

#include "generator/cuda/attention/schedule.h"
#include "generator/cuda/attention/side.h"
#include "generator/search_space.h"

namespace maskforge {

// Whether they take its type and its head sizes.
bool runs_on_tensor_cores(const Attention& operation, const Target& target);
// Null unless the problem is such attention.
const Attention* attention_of(const Problem& problem, const Target& target);

// For each kernels::Role, the tensors that a kernel addresses itself, in the order of their slots.
using RoleTensors = std::vector<std::vector<Attention::Buffer>>;

// The members of a kernels::Tensor; and one of those for each tensor, in the order of their slots.
void add_strides(KernelBuilder& kernel, int first_slot);
void add_tensors(KernelBuilder& kernel, const std::vector<Attention::Buffer>& tensors);

// The config, and kernels::AttentionOperands.
void start_attention(KernelBuilder& kernel, const Attention& operation,
                     const kernels::AttentionConfig& c, const RoleTensors& tensors);

// For kernels::load_rows(). The kernel keeps within the tokens, and the sequences or pages, by
// itself.
TensorMapArgument rows_map(Attention::Buffer tensor, int head_size, int heads, int rows);

// Of attention_join, with a CTA for each of those rows.
KernelBuilder::Geometry join_geometry(const kernels::AttentionConfig& c, const Target& target,
                                      const std::array<Quantity, 3>& rows);

// A family of the forward and the backward pass. The backward pass is two kernels, of which the
// second has its knobs after "key_".
class TiledAttentionFamily : public Family {
 public:
  Candidates candidates(const Problem& problem, const Target& target) const final;
  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding binding) const final;

 protected:
  // What a kernel's time follows from.
  struct Pace {
    int occupancy = 0;      // CTAs that fit an SM; with none, the config cannot run
    double flop = 0;        // of an SM in a clock, between a job's ends
    double job_clocks = 0;  // that those ends add
  };

 private:
  // The knobs tile, step and stages, and perhaps persistent, sliced and own_in_registers.
  virtual void vary(SearchSpace& space) const = 0;
  virtual Pace pace(const kernels::AttentionConfig& c, const Target& target) const = 0;
  virtual RoleTensors tensors(const kernels::AttentionConfig& c) const = 0;
  // Writes what comes after the lists. The geometry needs no grid.
  virtual KernelBuilder::Geometry end(KernelBuilder& kernel,
                                      const kernels::AttentionConfig& c) const = 0;

  kernels::AttentionConfig kernel_config(const AttentionSide& side, const Config& config) const;
  static Candidate estimated(const Config& config, const Attention& operation, const Pace& pace,
                             const JobSchedule& schedule, const Target& target);
  // With `ring`, the configs of the keys' kernel that make dQ too.
  Candidates offer(const AttentionSide& side, i64 batch, const Target& target,
                   bool ring = false) const;
};

}  // namespace maskforge
