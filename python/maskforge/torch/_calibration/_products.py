"""Dense float32 products through oneDNN, which on AMD's CPUs is twice as fast as PyTorch's MKL."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MIN_SIDE = 128  # below it, copying the operands costs more than is gained


def _gains(x: Tensor, weight: Tensor) -> bool:
    return (
        all(type(each) in (Tensor, torch.nn.Parameter) for each in (x, weight))
        and all(each.is_cpu and each.dtype == torch.float32 for each in (x, weight))
        and x.layout == weight.layout == torch.strided
        and not x.is_nested
        and weight.ndim == 2
        and min(x.shape[:-1].numel(), *weight.shape) >= _MIN_SIDE
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without a gradient."""
    if not _gains(x, weight):
        return x @ weight.T
    x, weight = (each.detach().contiguous().to_mkldnn() for each in (x, weight))
    return torch.nn.functional.linear(x, weight).to_dense()


class _FrozenLinear(torch.autograd.Function):
    """Only the input and the bias get gradients."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        result = product(x, weight)
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        needs_x, _, needs_bias = context.needs_input_grad
        dx = product(dy, context.weight.T) if needs_x else None
        return dx, None, dy.flatten(0, -2).sum(0) if needs_bias else None


class _FastProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        elif func is torch.addmm and not kwargs and len(args) == 3 and args[0].ndim == 1:
            x, weight, bias = args[1], args[2].T, args[0]
        else:
            return func(*args, **kwargs or {})
        if not _gains(x, weight) or (weight.requires_grad and torch.is_grad_enabled()):
            return func(*args)
        return _FrozenLinear.apply(x, weight, bias)


def fast_products(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Within it, dense layers whose weights need no gradient use `product`."""
    return _FastProducts() if device.type == "cpu" else contextlib.nullcontext()
