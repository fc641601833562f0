// The linear operation's operands, for kernels that address global memory themselves.
#pragma once

#include "templates/common/epilogue.cuh"
#include "templates/common/experts.cuh"
#include "templates/common/window.cuh"
#include "templates/linear/fused/rotation.cuh"
#include "templates/linear/fused/statistics.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

// Strides count elements. The residual may be y itself.
struct LinearOperands {
  const void* x;
  i64 x_stride;
  const void* w;
  const void* bias;  // `rows` values for each part of W
  const void* residual;
  i64 residual_stride;
  void* y;
  i64 y_stride;
  i64 batch;
  i64 rows;  // of W: the outputs of one token
  i64 cols;  // of W: the inputs of one token
  const u32* row_order;
  const void* ends;
  const void* x_scales;
  i64 x_scales_stride;
  i64 scales_offset;  // in bytes from `w`, and so are the next two
  i64 zero_points_offset;
  i64 moderate_offset;
  Images images;
  RopeOperands rope;
  DeferredOperands deferred;
  NextNormOperands next_norm;
};

template <Epilogue Parts>
INLINE TokenScale load_scale(const LinearOperands& operands, i64 token) {
  return operands.deferred.load<Parts.norm>(token, operands.batch);
}

template <class T>
INLINE const T* weights_at(const LinearOperands& operands, i64 offset) {
  return reinterpret_cast<const T*>(static_cast<const u8*>(operands.w) + offset);
}

// Tiles of tokens run along the grid's y, and go on along z where y would pass its limit.
INLINE i64 token_tile() { return i64{blockIdx.z} * gridDim.y + blockIdx.y; }

struct TokenTile {
  i64 token;  // the first, which may lie past the batch
  u32 expert;
};

// Writes the rows of Y after the last run, `Size` outputs at a time. The CTAs take them in turn,
// and in each, `threads` threads call this.
template <Element E, int Size, int Experts>
INLINE void fill_last_rows(const LinearOperands& operands, const ExpertRuns<Experts>& runs,
                           u32 thread, u32 threads) {
  const u32 first = runs.end();
  if (first == operands.batch) return;
  Vector<Stored<E>, Size> values;
  UNROLL
  for (Stored<E>& value : values.at) value = Number<E>::narrow(runs.empty_sum());
  const i64 ctas = i64{gridDim.x} * gridDim.y * gridDim.z;
#pragma unroll 1
  for (i64 token = first + token_tile() * gridDim.x + blockIdx.x; token < operands.batch;
       token += ctas) {
    Stored<E>* const y = static_cast<Stored<E>*>(operands.y) + token * operands.y_stride;
#pragma unroll 1
    for (u32 row = thread * Size; row < operands.rows; row += threads * Size)
      *reinterpret_cast<Vector<Stored<E>, Size>*>(y + row) = values;
  }
  __syncwarp();
}

// The bias of an expert's first side. That of the second follows it.
template <Element E, Epilogue Parts>
INLINE const Stored<E>* bias_of(const LinearOperands& operands, u32 expert) {
  return static_cast<const Stored<E>*>(operands.bias) + expert * Parts.sides() * operands.rows;
}

// All threads call this. With experts, it writes the rows after the last run, cuts the batch off
// where the tile ends, and moves the bias on to the tile's expert. `C` is a LinearConfig with
// threads().
template <auto C, int Tokens, int YVector>
INLINE TokenTile find_tokens(LinearOperands& operands) {
  if constexpr (C.experts == 0) {
    return {token_tile() * Tokens, 0};
  } else {
    wait_for_previous_kernel();
    const ExpertRuns<C.experts> runs(operands.ends, operands.batch);
    const ExpertTokens tile = runs.template tile<Tokens>(static_cast<u32>(token_tile()));
    fill_last_rows<C.element, YVector>(operands, runs, threadIdx.x, C.threads());
    operands.batch = tile.end;
    if constexpr (C.epilogue.bias)
      operands.bias = bias_of<C.element, C.epilogue>(operands, tile.expert);
    return {tile.first, tile.expert};
  }
}

template <Epilogue Parts>
INLINE i64 output_of(const LinearOperands& operands, i64 row) {
  if constexpr (Parts.order_rows == 0) {
    return row;
  } else {
    const u32 own = static_cast<u32>(row);
    return __ldg(operands.row_order + own / Parts.order_rows) * Parts.order_rows +
           own % Parts.order_rows;
  }
}

// `Size` neighbouring outputs of every `step`-th token from some token on, which must all lie
// within Y.
template <Element E, Epilogue Parts, int Size>
class OutputColumn {
 public:
  using Values = Vector<Stored<E>, Size>;

  INLINE OutputColumn(const LinearOperands& operands, i64 token, i64 row, u32 step = 0)
      : y_(static_cast<Stored<E>*>(operands.y) + token * operands.y_stride + row),
        residual_(static_cast<const Stored<E>*>(operands.residual) +
                  token * operands.residual_stride + row),
        y_step_(step * operands.y_stride),
        residual_step_(step * operands.residual_stride) {
    UNROLL
    for (int line = 0; line < Parts.bias_lines(); ++line)
      bias_[line] = load_vector<E, Size>(operands.bias, line * operands.rows + row);
  }

  // Each call of these two takes the next token.
  INLINE Values next_residual() {
    if constexpr (!Parts.residual) return {};
    const Values values = load_vector<E, Size>(residual_, 0);
    residual_ += residual_step_;
    return values;
  }

  // accumulator(side, i) is that of the i-th output.
  template <class Getter>
  INLINE auto store_next(const TokenScale& scale, Getter accumulator, const Values& residual) {
    Vector<Accumulator<E>, Size> finished;
    UNROLL
    for (int i = 0; i < Size; ++i) {
      finished.at[i] = visit_output<E, Parts>(
          scale, [&](int side) { return accumulator(side, i); },
          [&](int line) { return bias_[line].at[i]; }, residual.at[i]);
    }
    store_rounded<E, Size>(y_, finished.at);
    y_ += y_step_;
    return finished;
  }

 private:
  Stored<E>* y_;
  const Stored<E>* residual_;
  const i64 y_step_;
  const i64 residual_step_;
  Values bias_[const_max(1, Parts.bias_lines())] = {};
};

// Finishes and stores `Size` neighbouring outputs of one token, unless they lie outside Y.
template <Element E, Epilogue Parts, int Size, class Getter>
INLINE void store_outputs(const LinearOperands& operands, i64 token, i64 row, Getter accumulator) {
  if (token >= operands.batch || row >= operands.rows) return;
  OutputColumn<E, Parts, Size> column(operands, token, output_of<Parts>(operands, row));
  column.store_next(load_scale<Parts>(operands, token), accumulator, column.next_residual());
}

}  // namespace kernels
