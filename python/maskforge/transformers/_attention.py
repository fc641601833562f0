"""`attn_implementation="maskforge"`. docs/model-attention.md is the manual."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from .._errors import InputError
from .._mask import Mask
from ..torch import BlockSelector, attention
from ..torch._selector._select import check_block
from ._cached import Pattern, can_decode, continue_pattern, decode
from ._layout import Layout, Spans, make_layout, refusal

Choice = Mask | Sequence[Mask] | BlockSelector | None

_NAME = "maskforge"
_CHOICE = "_maskforge_attention"
_CROSS = re.compile(r"cross|encoder_attn|EncDec", re.IGNORECASE)
# What models pass to an attention function that would change its result.
_REFUSED = {
    "dropout": "attention dropout (call eval(), or set it to 0 in the config)",
    "sinks": "sinks for each query",
    "position_bias": "a position_bias",
    "head_mask": "a head_mask",
    "indices": "the indices of a model's own sparse attention",
    "block_indices": "the block_indices of a model's own sparse attention",
    "cu_seq_lens_q": "packed sequences (cu_seq_lens_q)",
    "output_attentions": "output_attentions",
}


def set_attention(model: nn.Module, choice: Choice | Mapping[int, Choice]) -> None:
    """Has a model's self-attention run on maskforge, with a pattern or a selector.

    Args:
        model: One of transformers, or a part of one, such as its language model.
        choice: A square Mask for the longest sequence; one for each head or key head; a
            BlockSelector; or None for all blocks. Or a dict of these by the number of the layer,
            in which a missing layer has all blocks.
    """
    layers = [
        module
        for name, module in model.named_modules()
        if _calls_interface(module) and not _CROSS.search(f"{name} {type(module).__name__}")
    ]
    owner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if owner is None or not layers:
        raise InputError(
            f"a {type(model).__name__} holds no model whose attention goes through the "
            "AttentionInterface of transformers"
        )
    choices = choice if isinstance(choice, Mapping) else dict.fromkeys(range(len(layers)), choice)
    if unknown := [each for each in choices if each not in range(len(layers))]:
        raise InputError(f"the model has the layers 0 to {len(layers) - 1}, and no {unknown[0]!r}")
    prepared = {id(each): _prepared(each) for each in choices.values()}
    owner.set_attn_implementation(_NAME)
    if owner.config._attn_implementation != _NAME:
        raise InputError(f'load a {type(owner).__name__} with attn_implementation="{_NAME}" first')
    for number, layer in enumerate(layers):
        vars(layer)[_CHOICE] = prepared.get(id(choices.get(number)))


def _calls_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _prepared(choice: Any) -> Pattern | BlockSelector | None:
    if choice is None or isinstance(choice, BlockSelector):
        return choice
    masks = choice if isinstance(choice, (list, tuple)) else [choice]
    if not masks or not all(isinstance(each, Mask) for each in masks):
        raise InputError(
            f"a layer takes a Mask, a list of them, a BlockSelector or None, and not {choice!r:.80}"
        )
    if any(
        (each.shape, each.block) != ((masks[0].shape[0],) * 2, masks[0].block) for each in masks
    ):
        raise InputError("a layer's masks must be square, with one shape and block")
    check_block(masks[0].block)
    return Pattern(masks)


def _layout_of(module: nn.Module, q: Tensor, k: Tensor, mask: Any, options: Any) -> Layout:
    """Without a mask, it is what the SDPA of transformers computes."""
    sizes = q.shape[0], q.shape[2], k.shape[2]
    if isinstance(mask, Layout):
        if mask.refused:
            raise InputError(mask.refused)
        if mask.shape[2:] != sizes[1:]:
            raise refusal(f"{sizes[1:]} queries and keys under a mask for {mask.shape[2:]}")
        return mask
    if mask is not None:
        raise refusal("a custom attention_mask, but for a 4-D one on layers with all blocks")
    if (options.get("sliding_window") or sizes[2]) < sizes[2]:
        raise refusal("a sliding_window that comes without its mask")
    if (causal := options.get("is_causal")) is None:
        causal = getattr(module, "is_causal", True)
    if causal and sizes[1] == 1:
        return make_layout(*sizes, q_offset=sizes[2] - 1, device=q.device)
    return Layout(*sizes, bool(causal), None)


def _is_token_mask(mask: Any, k: Tensor) -> bool:
    return (
        isinstance(mask, Tensor)
        and (mask.dtype is torch.bool or mask.is_floating_point())
        and mask.shape[3:] == (k.shape[2],)
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, choice: Any, scale: Any, mods: dict[str, Any]
) -> Any:
    call: dict[str, Any] = {"is_causal": layout.causal, "window": layout.window, "scale": scale}
    pattern = choice if isinstance(choice, Pattern) else None
    if pattern is not None:
        if not torch.compiler.is_compiling() and layout.longest > pattern.length:
            raise InputError(
                f"a sequence has {layout.longest} tokens, but the layer's mask is for "
                f"{pattern.length}; give set_attention a longer one"
            )
        pattern.lists(q.device)  # before a compiled step needs them
    masks = pattern and pattern.masks
    if layout.causal and not layout.has_past:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    elif _selects(q, choice):  # a density is no share of a static cache's unused part
        k, v = k[:, :, : layout.end], v[:, :, : layout.end]
    unpadded = {}
    if layout.spans is not None:
        spans = Spans(*(each.to(q.device) for each in layout.spans))
        call |= {"key_starts": spans.key_starts, "key_lengths": spans.key_lengths}
        if _needs_positions(layout, choice):
            call |= {"query_starts": spans.query_starts, "query_lengths": spans.query_lengths}
        unpadded = {"query_lengths": spans.query_tokens, "key_lengths": spans.key_tokens}
        if layout.has_past:
            call["align"] = "last"
            if can_decode(q, k, v, layout, pattern) and not _selects(q, choice):
                return decode(q, k, v, layout, spans, masks, scale=scale, **mods)
            if pattern is not None:
                return continue_pattern(q, k, v, layout, spans, pattern, **call, **mods)
    blocks = choice(q, k, **call | unpadded) if _selects(q, choice) else masks
    return attention(q, k, v, blocks, enable_gqa=True, **call, **mods)


def _needs_positions(layout: Layout, choice: Any) -> bool:
    """Otherwise this may be cross-attention, where the padding is that of the keys alone."""
    return layout.causal or layout.window is not None or choice is not None


def _selects(q: Tensor, choice: Any) -> bool:
    """For a few queries, pooling the keys would cost about as much as attending to all."""
    return isinstance(choice, BlockSelector) and q.shape[2] >= choice.sides[0]


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order.to(x.device)[:, None, :, None], 2)


def maskforge_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, what in _REFUSED.items():
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise refusal(what)
    choice = getattr(module, _CHOICE, None)
    mods: dict[str, Any] = {"softcap": options.get("softcap"), "sink_logits": options.get("s_aux")}
    if choice is None and _is_token_mask(attention_mask, key):
        output = attention(
            query, key, value, attention_mask, scale=scaling, enable_gqa=True, **mods
        )
        return output.transpose(1, 2).contiguous(), None
    layout = _layout_of(module, query, key, attention_mask, options)
    if not layout.causal and query.shape[2] != key.shape[2] and choice is not None:
        raise refusal("a pattern or a selector for queries that have no place among the keys")
    query_order = None
    if layout.orders is not None:
        key, value = (_in_order(each, layout.orders[1]) for each in (key, value))
        if _needs_positions(layout, choice):
            query = _in_order(query, query_order := layout.orders[0])
    output = _attend(query, key, value, layout, choice, scaling, mods)
    if query_order is not None:
        output = _in_order(output, query_order.argsort(1))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, maskforge_attention)
AttentionMaskInterface.register(_NAME, make_layout)
