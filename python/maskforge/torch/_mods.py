"""Joins all that changes a call's scores or hides single keys into one mod, with its operands."""

import functools
import re
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import InputError
from ._mod_tracer import TracedMod, traced
from ._operands import _describe, refuse_tangents

MAX_TENSORS = 8
SINK = "sink=result;"  # it ends a mod whose last tensor has the sinks' logits
_MAX_WORDS = 24
_TYPES = {
    torch.bool: "bool", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16",
    torch.int32: "i32", torch.int64: "i64", torch.float16: "f16", torch.bfloat16: "bf16",
    torch.float32: "f32", torch.float64: "f64",
}  # fmt: skip


def of_function(function: Any, kind: str) -> TracedMod:
    return function if isinstance(function, TracedMod) else traced(function, kind)


def of_softcap(cap: float) -> TracedMod:
    if not 0 < cap < float("inf"):
        raise InputError(f"softcap is {cap}, but must be positive and finite, or None")
    return TracedMod("softcap", "result=mul({0},tanh(mul(score,{1})));", (float(cap), 1 / cap))


def of_token_mask(mask: Tensor) -> TracedMod:
    """Of (sequences, heads, queries, keys). An index past a dimension of 1 takes its element."""
    text = "result={0}(b,h,row,k);"
    if mask.shape[1] == mask.shape[2] == 1:
        text, mask = "result={0}(b,k);", mask[:, 0, 0]
    added = "result=add(score,result);" if mask.is_floating_point() else ""
    return TracedMod("attn_mask", text + added, (mask,), False)


def of_block_lengths(lengths: Any, width: int, sequences: int, keys: int) -> TracedMod:
    blocks = -(-keys // width)
    if (
        not isinstance(lengths, Tensor)
        or lengths.is_floating_point()
        or lengths.shape[:-1] not in ((), (1,), (sequences,))
        or (0, *lengths.shape)[-1] < max(blocks, 1)
    ):
        found = _describe(lengths) if isinstance(lengths, Tensor) else type(lengths).__name__
        raise InputError(
            f"block_lengths is {found}, but needs an integer for each of {blocks} blocks of keys, "
            f"perhaps in each of {sequences} sequences. For packed ones, max_length says how many"
        )
    text = f"block=floordiv(k,{width});length={{0}}(b,block);result=lt(mod(k,{width}),length);"
    return TracedMod("block_lengths", text, (lengths.reshape(-1, lengths.shape[-1]),))


def of_sinks(logits: Any, heads: int) -> TracedMod:
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.shape != (heads,):
        found = _describe(logits) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"sink_logits is {found}, but needs a real for each of {heads} heads")
    return TracedMod("sink_logits", "result={0}(h);", (logits,))


def _checked(name: str, tensor: Tensor, q: Tensor, is_sink: bool) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        refuse_tangents(tensor)
    if tensor.requires_grad and torch.is_grad_enabled() and not is_sink:
        raise InputError(
            f"{name} has a tensor {_describe(tensor)} that needs a gradient, which maskforge gives "
            "only to sink_logits; detach it"
        )
    if tensor.dtype not in _TYPES or tensor.dim() > 4:
        raise InputError(
            f"{name} has a tensor {_describe(tensor)}, but a mod reads booleans, signed integers "
            "and reals of 16 bits or more, in up to 4 dimensions"
        )
    if is_sink:
        return tensor.to(q.device)
    if tensor.device == q.device:
        return tensor.detach() if tensor.requires_grad else tensor
    if tensor.dim() == 0 and tensor.is_cpu and not torch.compiler.is_compiling():
        return tensor.item()
    return tensor.detach().to(q.device)


def joined(parts: Sequence[tuple[TracedMod, str]], q: Tensor) -> tuple[Any, ...]:
    """The text, the numbers and the tensors. Each part comes with what to do with its result.

    Numbers for which a launch has no room are compiled in.
    """
    operands = [
        [
            _checked(mod.name, x, q, use == SINK) if isinstance(x, Tensor) else x
            for x in mod.operands
        ]
        for mod, use in parts
    ]
    room = _MAX_WORDS - sum(2 * x.dim() for own in operands for x in own if isinstance(x, Tensor))
    text = ""
    numbers: list[float] = []
    tensors: list[Tensor] = []
    for (mod, use), own in zip(parts, operands, strict=True):
        names = []
        for each in own:
            if isinstance(each, Tensor):
                names.append(f"t{len(tensors)}_{_TYPES[each.dtype]}")
                tensors.append(each)
            elif isinstance(each, bool) or len(numbers) >= room or abs(each) >= 2**53:
                names.append(str(each).lower())
            else:
                # A sum with a position must not overflow.
                kind = "f32" if isinstance(each, float) else "i32" if abs(each) < 2**28 else "i64"
                names.append(f"n{len(numbers)}_{kind}")
                numbers.append(float(each))
        text += mod.text.format(*names) + use
    if len(tensors) > MAX_TENSORS:
        raise InputError(f"the mods read {len(tensors)} tensors, but may read {MAX_TENSORS}")
    return text, numbers, *tensors


@functools.lru_cache(256)
def _layout(text: str) -> tuple[str, list[bool]]:
    """The names of the runtime's operands, and which numbers are real."""
    tensors = {int(i): found for i, found in re.findall(r"\bt(\d)_\w+(?=(\([^)]*\))?)", text)}
    kinds = {int(i): kind for i, kind in re.findall(r"\bn(\d+)_(\w+)", text)}
    names = []
    for i, indices in sorted(tensors.items()):
        rank = indices.count(",") + 1 if indices else 0
        names += [f"t{i}", *(f"t{i}_{part}{j}" for part in ("size", "stride") for j in range(rank))]
    names += [f"n{i}" for i in sorted(kinds)]
    return " ".join(names), [kind == "f32" for _, kind in sorted(kinds.items())]


def operand_names(text: str) -> str:
    return _layout(text)[0]


def operand_words(text: str, numbers: Sequence[float], tensors: Sequence[Any]) -> list[int]:
    words: list[int] = []
    for each in tensors:
        if each is not None:
            words += each.data_ptr(), *each.shape, *each.stride()
    for number, is_real in zip(numbers, _layout(text)[1], strict=True):
        words.append(struct.unpack("q", struct.pack("d", number))[0] if is_real else int(number))
    return words


def sink_gradient(
    logits: Tensor, o: Tensor, lse: Tensor, d_o: Tensor, d_lse: Tensor | None
) -> Tensor:
    """A sink is a key whose value is zero."""
    delta = (d_o.to(lse.dtype) * o).sum(-1)
    delta = delta.T if o.dim() == 3 else delta
    terms = (logits.to(lse)[:, None] - lse).exp() * (-delta if d_lse is None else d_lse - delta)
    terms = terms.masked_fill(lse == -torch.inf, 0).sum(-1)
    return terms.reshape(-1, logits.shape[0]).sum(0).to(logits)
