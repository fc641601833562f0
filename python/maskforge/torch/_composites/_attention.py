"""`nn.MultiheadAttention` with a layer for each projection."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._errors import InputError
from ._base import Composite, Source

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise InputError(f"a mask is {mask.dtype}, but must be boolean or floating-point")
    return mask.to(dtype)


class MultiheadAttention(Composite, nn.MultiheadAttention):
    """Its `in_proj_weight` has become `q_proj`, `k_proj` and `v_proj`. The biases stay."""

    @classmethod
    def sources_of(cls, module: Any) -> dict[str, Source]:
        if module._qkv_same_embed_dim:
            return {name: Source("in_proj_weight", i) for i, name in enumerate(_PROJECTIONS)}
        return {name: Source(f"{name}_weight") for name in _PROJECTIONS}

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise InputError("is_causal is a hint about attn_mask, which is missing")
        is_batched = query.dim() == 3
        q, k, v = (self._project(i, each) for i, each in enumerate((query, key, value)))
        if is_causal and key_padding_mask is None and not need_weights:
            mask = None
        else:
            mask, is_causal = self._mask(attn_mask, key_padding_mask, q, k), False
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if mask is not None and mask.shape[-1] != k.shape[1]:
            mask = functional.pad(mask, (0, k.shape[1] - mask.shape[-1]))
        q, k, v = (each.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for each in (q, k, v))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q / math.sqrt(self.head_dim)) @ k.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        tokens = heads.transpose(1, 2).flatten(2)
        if not is_batched:
            return self.out_proj(tokens[0]), None if weights is None else weights[0]
        return self.out_proj(tokens if self.batch_first else tokens.transpose(0, 1)), weights

    def _project(self, number: int, x: Tensor) -> Tensor:
        """[batch, tokens, features]."""
        y: Tensor = getattr(self, _PROJECTIONS[number])(x)
        if self.in_proj_bias is not None:
            y = y + self.in_proj_bias.chunk(3)[number].to(y.dtype)
        return y[None] if y.dim() == 2 else y if self.batch_first else y.transpose(0, 1)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            x = torch.cat([x, bias.to(x.dtype).expand(len(x), -1, -1)], 1)
        return functional.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(
        self, mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
    ) -> Tensor | None:
        """What is added to the scores [batch, heads, queries, keys]."""
        batch, sides = len(q), (q.shape[1], k.shape[1])
        if mask is not None:
            if mask.shape not in (sides, (batch * self.num_heads, *sides)):
                raise InputError(f"attn_mask is {tuple(mask.shape)}, but each head has {sides}")
            mask = _additive(mask, q.dtype)
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, -1))
        if padding is None:
            return mask
        if padding.shape not in ((batch, sides[1]), sides[1:]):
            raise InputError(
                f"key_padding_mask is {tuple(padding.shape)}, and not {(batch, sides[1])}"
            )
        padding = _additive(padding, q.dtype).reshape(batch, 1, 1, sides[1])
        return padding if mask is None else mask + padding
