"""A mixture of experts: routing, dispatch, gated experts and the weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import InputError
from .._mask import Mask
from .._multiplier import Activation
from ._experts import GroupedLinear, full_masks


class _Reorder(torch.autograd.Function):
    """Repeats each row `copies` times, and takes the rows in `order`.

    Its gradient is gathered by the inverse order, where that of indexing would add atomically.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = gradient.index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            rows = rows.unflatten(0, (rows.shape[0] // ctx.copies, ctx.copies)).sum(1)
        return rows, None, None, None


def without_nobodies(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A number that is no expert's gets no weight, and sorts after all runs."""
    experts = experts.long()
    is_nobody = (experts < 0) | (experts >= count)
    return weights.masked_fill(is_nobody, 0), experts.masked_fill(is_nobody, count)


def mix(
    input: Tensor,
    weights: Tensor,
    experts: Tensor,
    count: int,
    compute: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Sorts tokens into runs by expert, and sums each token's outputs by weight.

    `compute` takes the rows, the runs' ends, and each row's expert.
    """
    ordered, order = experts.flatten().int().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    numbers = torch.arange(count, dtype=torch.int32, device=input.device)
    ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)

    rows = _Reorder.apply(input.reshape(-1, input.shape[-1]), order, inverse, experts.shape[-1])
    outputs: Tensor = _Reorder.apply(compute(rows, ends, ordered), inverse, order, 1)
    outputs = outputs.view(*experts.shape, outputs.shape[-1])
    return (outputs * weights.to(outputs.dtype)[..., None]).sum(-2, dtype=outputs.dtype)


class MoE(nn.Module):
    """Sends each token to its `top_k` best experts, and sums their outputs by weight.

    An expert computes `(activation(x @ G.T) * (x @ U.T)) @ D.T`. No token is dropped, and nothing
    waits for the host.

    Args:
        hidden_size: Of a token, before and after.
        expert_size: The rows of G and U.
        normalize: Scales each token's chosen weights so that they sum to 1.
        bias: Gives G, U and D one each.
        gate_masks, up_masks: Both or neither: a mask (expert_size, hidden_size) for each expert.
        down_masks: A mask (hidden_size, expert_size) for each. Without masks, a matrix is dense.

    Attributes:
        router: The `nn.Linear` that gives the logits.
        gate_up, down: The experts' `GroupedLinear` layers.
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        experts: int,
        top_k: int,
        activation: Activation = "silu",
        *,
        normalize: bool = True,
        bias: bool = False,
        gate_masks: Sequence[Mask] | None = None,
        up_masks: Sequence[Mask] | None = None,
        down_masks: Sequence[Mask] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (gate_masks is None) != (up_masks is None):
            raise InputError("give both gate_masks and up_masks, or neither")
        wide = full_masks(experts, expert_size, hidden_size)
        self.top_k = _native.integer("top_k", top_k, 1, experts)
        self.normalize = normalize
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.router = nn.Linear(hidden_size, experts, bias=False, **place)
        if gate_masks is None:
            gate_masks = up_masks = wide
        if down_masks is None:
            down_masks = full_masks(experts, hidden_size, expert_size)
        self.gate_up = GroupedLinear(gate_masks, up_masks, activation, bias=bias, **place)
        self.down = GroupedLinear(down_masks, bias=bias, **place)
        for layer, *shape in (
            (self.gate_up, expert_size, hidden_size),
            (self.down, hidden_size, expert_size),
        ):
            if [layer.experts, layer.out_features, layer.in_features] != [experts, *shape]:
                raise InputError(
                    f"got masks of {layer.masks[0].shape} for {layer.experts} experts, but need "
                    f"{tuple(shape)} for {experts}"
                )

    def route(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The weights [..., top_k], in float32 or wider, and the experts that they are for."""
        logits = self.router(input)
        probabilities = logits.softmax(-1, torch.promote_types(logits.dtype, torch.float32))
        weights, experts = probabilities.topk(self.top_k)
        return (weights / weights.sum(-1, keepdim=True) if self.normalize else weights), experts

    def forward(self, input: Tensor, routing: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`routing` is like the result of `route`, with any number of experts for a token.

        A number that is no expert's, such as -1, adds nothing.
        """
        weights, experts = self.route(input) if routing is None else routing
        if weights.shape != experts.shape or experts.shape[:-1] != input.shape[:-1]:
            raise InputError(
                f"the routing has the shapes {tuple(weights.shape)} and {tuple(experts.shape)}, "
                f"but the input {tuple(input.shape)}"
            )
        if experts.is_floating_point() or experts.dtype is torch.bool:
            raise InputError(
                f"the routing is (weights, experts), but its experts are {experts.dtype}"
            )
        count = self.down.experts
        if routing is not None:
            weights, experts = without_nobodies(weights, experts, count)
        return mix(
            input,
            weights,
            experts,
            count,
            lambda x, ends, _: self.down(self.gate_up(x, ends), ends),
        )

    def refresh(self) -> None:
        """Has the experts' kernels give way to the database's latest winners."""
        self.gate_up.refresh()
        self.down.refresh()

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, normalize={self.normalize}"
