// The configs of a linear layer's norm and RoPE.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

constexpr int kRun = 8;  // neighbouring elements that a thread takes together

struct NormConfig {
  Element element;
  Norm kind = Norm::none;
  int length = 0;
  int team = 0;  // the threads that share a token

  constexpr int tokens() const { return team == kWarpSize ? 4 : 1; }  // of the norm kernel's CTA
  constexpr int runs() const { return (length + kRun * team - 1) / (kRun * team); }  // of a thread
  // Where the team's warps leave their parts of two sums.
  constexpr int sums_bytes() const {
    return 2 * team / kWarpSize * const_max(4, bytes_of(element));
  }
};

struct RopeConfig {
  static constexpr int kThreads = 128;

  Element element;
  int heads = 0;
  int key_heads = 0;
  int head_size = 0;
  bool qk_norm = false;

  constexpr int all_heads() const { return heads + 2 * key_heads; }
  constexpr int half() const { return head_size / 2; }
  // The lanes that share a head, each with a run of either half.
  constexpr int team() const {
    int lanes = 1;
    while (lanes * kRun < half()) lanes *= 2;
    return lanes;
  }
};

}  // namespace kernels
