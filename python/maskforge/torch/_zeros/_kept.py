"""A layer that keeps its zeros stores no pattern: they are those of the weight that it computes
with. So they cannot go stale, and a sharded layer finds them in its gathered weight.

A block of nothing but zeros is new, and trains whole.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._selector._triton import triton_module
from .._tracking._averages import weight_of
from .._tracking._graphs import beside_capture, captures


def keeps_zeros(holder: Any, weight: Tensor) -> bool:
    """Of a `Sparsity` or `Groups`. If that is still open, the values decide it."""
    if holder.keeps_zeros is None:
        # During a capture, a computed weight has no values yet.
        values = weight if (own := weight_of(holder)) is None else own
        holder.keeps_zeros = beside_capture(lambda: holder.is_pruned_within(values.detach()))
    keeps: bool = holder.keeps_zeros
    if captures:
        holder.guard_graph("zeros", lambda own: own.keeps_zeros in (keeps, None))
    return keeps


class KeepsZeros:
    """A layer's attribute: whether the zeros within its blocks get no gradient."""

    def __get__(self, layer: Any, kind: Any = None) -> Any:
        return self if layer is None else keeps_zeros(layer._holder(), layer.weight)

    def __set__(self, layer: Any, keeps: bool) -> None:
        layer._holder().keeps_zeros = bool(keeps)
        layer._holder().renew_token()


def note_loaded(holder: Any) -> None:
    """The layer has the values of a checkpoint, which may have zeros to keep."""
    if holder.keeps_zeros is not False:
        return
    holder.keeps_zeros = None
    # The next backward pass of a layer in training may be captured, and then cannot look.
    trains = any(key[0] == "weight_gradient" for key in holder._kernels)
    if trains and (weight := weight_of(holder)) is not None and keeps_zeros(holder, weight):
        holder.renew_token()


def kept_zeros(holder: Any, weight: Tensor) -> Tensor | None:
    """True at each value that nothing may update."""
    return _pruned(weight) if keeps_zeros(holder, weight) else None


def with_zeros_fixed(weight: Tensor, zeros: Tensor | None) -> Tensor:
    """The same values, of which those zeros get no gradient."""
    return weight if zeros is None else weight.masked_fill(zeros, 0)


def clear(holder: Any, dw: Tensor, weight: Tensor) -> Tensor:
    """Takes the kept zeros' gradient out of a contiguous dW of the weight's type, in place."""
    if not keeps_zeros(holder, weight) or not dw.numel():
        return dw
    weight = weight.detach()
    if dw.is_cpu:
        return _clear_on_host(dw, weight)
    kernel = triton_module("._zeros._kernel")
    if kernel is None or math.prod(weight.shape[1:]) > kernel.MOST_VALUES:
        return dw.masked_fill_(_pruned(weight), 0)
    kernel.clear(dw, weight.contiguous())
    return dw


def _pruned(weight: Tensor) -> Tensor:
    is_zero = weight == 0
    return is_zero & ~is_zero.flatten(1).all(1)[:, None, None]


def _clear_on_host(dw: Tensor, weight: Tensor) -> Tensor:
    """Operations on booleans are slow there. Nearly every block shows a value in its first row."""
    suspects = (~weight[:, 0].any(1)).nonzero()[:, 0]
    new = suspects[~weight[suspects].flatten(1).any(1)]
    whole = dw[new]
    torch.ops.aten.hardshrink_backward(dw, weight, 0, grad_input=dw)
    return dw.index_copy_(0, new, whole)
