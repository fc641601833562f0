"""A prompt without padding or a past, for which the host does little but launch."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ._parts import Parts
from ._product import Rotation
from ._step import logits_of


def prefill(model: Any, layers: Sequence[Parts], prompt: Tensor) -> tuple[Tensor, Tensor]:
    """The next token's logits, and the keys and values, laid out as `KeyValueCache.values`."""
    (sequences, tokens), first = prompt.shape, layers[0]
    x: Tensor = model.model.embed_tokens(prompt.flatten().to(first.device))
    slots = torch.arange(len(x), dtype=torch.int32, device=x.device)
    cos, sin = model.model.rotary_emb(x, (slots % tokens)[None])
    cos, sin = cos.contiguous(), sin.contiguous()
    cache = x.new_empty((len(layers), 2, sequences, tokens, first.key_heads, first.head_size))
    rows = cache.view(len(layers), 2, len(x), -1).unbind()
    keys, values = (each.unbind() for each in cache.transpose(3, 4).unbind(1))
    begun = None
    for index, (parts, following) in enumerate(zip_longest(layers, layers[1:])):
        rotation = Rotation(cos, sin, slots, rows[index])
        qkv = parts.qkv(x, rotation=rotation, chained=index > 0, deferred=begun)
        q = qkv.view(sequences, tokens, -1, parts.head_size)[:, :, : parts.heads].transpose(1, 2)
        k, v, scale = keys[index], values[index], parts.attention.scaling
        if (attended := parts.causal(q, k, v, scale)) is None:
            attended = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        if following is None:  # its other tokens' outputs have no reader
            attended, x = attended[:, -1], x[tokens - 1 :: tokens].contiguous()
        x, begun = parts.after_attention(x, attended.reshape(len(x), -1).contiguous(), following)
    return logits_of(model, x), cache
