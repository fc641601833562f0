#pragma once

#include "generator/plan.h"
#include "runtime/cuda/driver.h"

namespace maskforge::cuda {

// A kernel's launch, worked out as far as it can be without the call. A model's layers take turns,
// so this is cold at every launch, and is kept flat and small.
class LoadedKernel {
 public:
  // The context must be current. `tables` are the device's copies of the plan's.
  LoadedKernel(const KernelLaunch& launch, CUmodule module, std::span<const void* const> tables);

  // Does nothing if the grid is empty.
  void launch(const Call& call, CUstream stream, bool chained) const;

  // An idle SM sets aside only the shared memory that its first CTA can use, and a kernel that is
  // chained to this one would then find no room beside it.
  void leave_room() const;

 private:
  static constexpr std::size_t kMaxArguments = 112;
  static constexpr std::size_t kMaxMaps = 8;
  static constexpr std::size_t kMaxRank = 5;

  enum class Source : std::uint8_t { constant, buffer, workspace, scalar, quantity, map };
  struct Slot {
    Source source = Source::constant;
    std::uint8_t index = 0;
  };

  struct MapRecipe {
    explicit MapRecipe(const TensorMapArgument& map);
    void encode(CUtensorMap& map, const Call& call) const;

    int buffer;
    u32 rank;
    CUtensorMapDataType type;
    CUtensorMapSwizzle swizzle;
    bool is_tail;
    Quantity offset_bytes;
    std::array<u32, kMaxRank> box{};
    std::array<Quantity, 2 * kMaxRank> extents;  // each size, and the stride to the next dimension
    std::optional<Im2col> im2col;
  };

  Slot slot_for(const Argument& argument, std::span<const void* const> tables);

  CUfunction function_ = nullptr;
  u32 threads_;
  u32 shared_bytes_;
  bool chained_;
  std::size_t count_ = 0;
  std::array<Slot, kMaxArguments> slots_;
  std::array<Quantity, 3> grid_;
  std::vector<Quantity> quantities_;
  std::vector<MapRecipe> maps_;
  std::size_t constant_count_ = 0;
  std::array<i64, kMaxArguments> constants_{};
};

}  // namespace maskforge::cuda
