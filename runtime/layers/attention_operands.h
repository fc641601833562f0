// The public structs that attention and its selection take, as parts of a request or a call.
#pragma once

#include <algorithm>
#include <bit>

#include "maskforge/attention.h"
#include "problem/ops/attention_request.h"
#include "runtime/layers/layer_core.h"

namespace maskforge {

template <class Options>
LayerSpec attention_spec(LayerKind op, const Options& options) {
  if (options.heads < 1 || options.key_heads.value_or(1) < 1)
    refuse("attention needs a number of heads, and of key heads, from 1");
  LayerSpec spec = spec_of(op, options);
  auto& own = spec.options<AttentionRequest>();
  copy_fields<AttentionParameters>(options, own);
  if (!spec.passes.contains(LayerPass::decode)) own.queries = own.page_size = 0;
  return spec;
}

template <class Pointer>
void add_tensor(Call& call, int buffer, int first_stride, const AttentionTensor<Pointer>& tensor) {
  const auto [sequence, head, token] =
      tensor.strides.value_or(AttentionStrides{kUnset, kUnset, kUnset});
  call.buffers.at(buffer) = tensor.data;
  std::ranges::copy(std::array{sequence, head, token}, &call.scalars.at(first_stride));
}

template <class Pointer>
void add_tensor(Call& call, Attention::Buffer buffer, const AttentionTensor<Pointer>& tensor) {
  add_tensor(call, buffer, Attention::stride_slot(buffer, Attention::kSequence), tensor);
}

inline void add_scale(Call& call, std::optional<double> scale) {
  call.scalars[Attention::kScale] = scale ? std::bit_cast<i64>(*scale) : kUnset;
}

inline Call batch_call(const AttentionBatch& batch) {
  using A = Attention;
  Call call;
  call.buffers[A::kQueryLengths] = batch.query_lengths;
  call.buffers[A::kKeyLengths] = batch.key_lengths;
  call.buffers[A::kQueryStarts] = batch.query_starts;
  call.buffers[A::kKeyStarts] = batch.key_starts;
  call.scalars[A::kSequences] = batch.sequences;
  call.scalars[A::kQueries] = batch.queries;
  call.scalars[A::kKeys] = batch.keys;
  call.scalars[A::kPacked] = batch.packed ? 1 : 0;
  call.scalars[A::kQueryTokens] = batch.query_tokens;
  call.scalars[A::kKeyTokens] = batch.key_tokens;
  return call;
}

}  // namespace maskforge
