"""The passes of attention over TokenLists, and their operations of PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import patterns
from ..._errors import Error, InputError
from ..._layers import Layer, Request
from .._attention_launch import _address, _readable, empty_lse, empty_rows, spoil_if, strided
from .._attention_mask import power_of_two
from .._attention_pass import strided_operands
from .._operands import _context, refuse_tangents, request_for
from .._ops import Gradients, _ops, define, needs_gradient
from .._tracking import _graphs
from ._forms import is_only_noted, kernel_for

_MAX_DECODE_QUERIES = 16
_TYPICAL_TOKENS = 1024, 65536  # the least and the most that kernels are chosen for
_TYPICAL_CACHE = 16384
_DECODE_BATCHES = 1, 4, 16, 64
_CHANGED = "the lists or the lengths changed between attention's forward and backward pass"

_SIZES = "sequences queries keys packed query_tokens key_tokens"
_OPERANDS = (
    f"{_SIZES} query_lengths key_lengths {strided_operands('q k v o lists')} lse scale "
    "page_table page_table_pitch pages"
)
_GRADIENTS = f"{strided_operands('d_o dq dk dv')} d_lse"


class TokenCall(NamedTuple):
    """All of a call but Q, K, V and the lists."""

    query_lengths: Tensor | None  # or offsets, if sequences are packed
    key_lengths: Tensor | None
    page_table: Tensor | None
    longest: Sequence[int]  # queries and keys of a packed sequence, or none
    causal: bool
    align_last: bool
    scale: float


_SCHEMA = (
    "Tensor lists, SymInt block, Tensor? query_lengths, Tensor? key_lengths, Tensor? page_table, "
    "SymInt[] longest, bool causal, bool align_last, float scale"
)


class _Form(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    block: int
    typical: tuple[int, int]
    batch: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    list_length: int
    causal: bool
    align_last: bool
    queries: int  # in decoding
    page_size: int

    def passes(self, trains: bool) -> list[str]:
        return ["decode"] if self.queries else ["forward", "backward"][: 1 + trains]

    def request(self, product: str, **more: Any) -> Request:
        device, dtype, block, typical, batch, *_ = self
        own: dict[str, Any] = dict(zip(self._fields[5:], self[5:], strict=True))
        own |= {"op": "token_attention", "product": product, "batches": [batch], "tf32": False}
        mask = patterns.uniform(typical, (typical[0], block), 0)
        return request_for([mask], device, dtype, **own | more)

    def names(self, product: str) -> tuple[str, str]:
        return f"{_OPERANDS} {_GRADIENTS}" if product == "backward" else _OPERANDS, _SIZES


def longest_of(q: Tensor, k: Tensor, call: TokenCall) -> Sequence[int]:
    """The queries and the keys that a sequence may have."""
    if q.dim() == 3:
        tokens = q.shape[0], k.shape[0]
        return [*map(min, tokens, call.longest or tokens)]
    if call.page_table is not None:
        return q.shape[2], call.page_table.shape[1] * k.shape[1]
    return q.shape[2], k.shape[2]


def _resolve(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, block: int, call: TokenCall, may_decode: bool
) -> tuple[_Form, tuple[int, ...]]:
    """The kernel's form, and the sizes among its operands."""
    heads, key_heads, (queries, keys) = q.shape[1], k.shape[1], longest_of(q, k, call)
    sequences, page_size, tokens = q.shape[0], 0, (0, 0)
    if packed := q.dim() == 3:
        assert call.query_lengths is not None
        sequences, tokens = call.query_lengths.shape[0] - 1, (q.shape[0], k.shape[0])
    if call.page_table is not None:
        if queries > _MAX_DECODE_QUERIES:
            raise InputError(
                f"paged_attention takes up to {_MAX_DECODE_QUERIES} queries for each sequence, not "
                f"{queries}; use attention for a prompt"
            )
        page_size, key_heads = k.shape[1:3]
    are_last = call.align_last or not call.causal
    if may_decode and not packed and queries <= _MAX_DECODE_QUERIES and are_last:
        most_queries = power_of_two(queries)
        typical = most_queries, _TYPICAL_CACHE
        batch = next((each for each in _DECODE_BATCHES if each >= sequences), _DECODE_BATCHES[-1])
    else:
        least, most = _TYPICAL_TOKENS
        rows, cols = (min(max(power_of_two(each), least), most) for each in (queries, keys))
        most_queries, typical, batch = 0, (rows, cols), 1
    form = _Form(
        q.device, q.dtype, block, typical, batch, heads, key_heads, q.shape[-1], v.shape[-1],
        lists.shape[-1], call.causal, call.align_last, most_queries, page_size,
    )  # fmt: skip
    return form, (sequences, queries, keys, packed, *tokens)


def _launch(
    kernel: Layer, sizes: tuple[int, ...], tensors: Sequence[Tensor], lse: Tensor | None,
    call: TokenCall, gradients: tuple[int, ...] = (),
) -> None:  # fmt: skip
    q, k, v, o = map(_readable, tensors[:4])
    lists = tensors[4].resolve_neg()
    lists = lists if lists.stride(-1) == 1 else lists.clone(memory_format=torch.contiguous_format)
    # A compiler may have chosen other strides for these.
    *lengths, table = (each if each is None else each.contiguous() for each in call[:3])
    paged = table is not None
    pages = (0, 0, 0) if table is None else (table.data_ptr(), table.shape[1], k.shape[0])
    workspace_bytes = kernel.workspace_for(*sizes)
    stream, workspace, _held = _context(q, workspace_bytes)
    kernel.launch(
        stream, workspace, workspace_bytes, *sizes, *map(_address, lengths),
        *strided(q), *strided(k, paged), *strided(v, paged), *strided(o), *strided(lists),
        _address(lse), call.scale, *pages, *gradients,
    )  # fmt: skip


def _forward(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, block: int, call: TokenCall, lse: Tensor | None
) -> Tensor:
    form, sizes = _resolve(q, k, v, lists, block, call, True)
    o = empty_rows(q, v.shape[-1])
    if is_only_noted(form) or sizes[0] == 0:
        if lse is not None:
            lse.fill_(0 if sizes[0] else -torch.inf)
        return o.zero_()
    kernel = kernel_for("decode" if form.queries else "forward", form)
    _launch(kernel, sizes, (q, k, v, o, lists), lse, call)
    return o


def _forward_operation(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, block: int, *call: Any
) -> tuple[Tensor, Tensor]:
    lse = empty_lse(q)
    return _forward(q, k, v, lists, block, TokenCall(*call), lse), lse


def _backward_operation(
    d_o: Tensor, d_lse: Tensor | None, o: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    lists: Tensor, block: int, *others: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    call = TokenCall(*others)
    if call.page_table is not None:
        raise Error("paged_attention has no gradients; use attention, or detach its output")
    form, sizes = _resolve(q, k, v, lists, block, call, False)
    dq, dk, dv = empty_rows(q), empty_rows(k), empty_rows(v)
    if sizes[0] == 0:
        return dq.zero_(), dk.zero_(), dv.zero_()
    d_o, d_lse = _readable(d_o), None if d_lse is None else d_lse.resolve_neg().contiguous()
    gradients = (*strided(d_o), *strided(dq), *strided(dk), *strided(dv), _address(d_lse))
    tensors = q, k, v, o, lists
    _launch(kernel_for("backward", form), sizes, tensors, lse.contiguous(), call, gradients)
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Hooks on saved tensors turn off autograd's own checks, and a checkpoint's bring back what a
    second forward pass saved. So the integers are also held here, to compare."""
    integers = inputs[3], *inputs[5:8]
    ctx.save_for_backward(*output, *inputs[:3], *integers)
    ctx.held = [
        None if each is None or _graphs.is_traced(each) else (each, each._version)
        for each in integers
    ]
    ctx.block, ctx.settings = inputs[4], inputs[8:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> Gradients:
    saved, differences = ctx.saved_tensors, []
    for held, tensor in zip(ctx.held, saved[5:], strict=True):
        if held is not None and held[0]._version != held[1]:
            raise Error(_CHANGED)
        if held is not None and held[0] is not tensor:
            differences.append((held[0] != tensor).any())
    d_o = torch.zeros_like(saved[0]) if d_o is None else d_o
    others = ctx.block, *saved[6:], *ctx.settings
    found = _ops.token_attention_backward(d_o, d_lse, *saved[:6], *others)
    if differences:
        spoil_if(torch.stack(differences), Error(_CHANGED), *found)
    return *found, None, *(None for _ in others)


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> Gradients:
    raise Error("attention has no second derivative")


define(
    f"token_attention(Tensor q, Tensor k, Tensor v, {_SCHEMA}) -> (Tensor, Tensor)",
    _forward_operation,
    lambda q, k, v, *others: (empty_rows(q, v.shape[-1]), empty_lse(q)),
    _gradients,
    _save,
)
define(
    "token_attention_backward(Tensor d_o, Tensor? d_lse, Tensor o, Tensor lse, Tensor q, Tensor k, "
    f"Tensor v, {_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward_operation,
    lambda *arguments: tuple(empty_rows(each) for each in arguments[4:7]),
    _no_second_derivative,
    lambda ctx, inputs, output: None,
)


def _savable(tensor: Tensor | None) -> Tensor | None:
    """Lists and lengths that were made under inference_mode may serve in training later."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, block: int, call: TokenCall, return_lse: bool
) -> Any:
    """The output, and the log-sum-exp if it was asked for, and perhaps if not."""
    if _graphs.is_traced(q) or any(type(each) is not Tensor for each in (k, v, lists)):
        return _ops.token_attention(q, k, v, lists, block, *call)
    refuse_tangents(q, k, v)
    if needs_gradient(q, k, v):
        integers = map(_savable, call[:3])
        return _ops.token_attention(q, k, v, _savable(lists), block, *integers, *call[3:])
    lse = empty_lse(q) if return_lse else None
    return _forward(q, k, v, lists, block, call, lse), lse
