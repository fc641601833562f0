"""Looking into a model's forward pass, without leaving anything behind."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._calls import tensors_in

Forwards = Mapping[nn.Module, Callable[..., Any]]
_ADDITIONS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__}


class Stop(BaseException):
    """Ends a forward pass that has given what was wanted. No model catches it."""


@contextlib.contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    former = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in former.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def input_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """Of a linear layer, however it is passed."""
    x: Tensor = (*arguments, *keywords.values())[0]
    return x


class ResidualWatch(TorchFunctionMode):
    """Finds the tensor to which a layer's output is added, if that is its first use.

    Being a mode, it also keeps PyTorch's transformer layers off the path that bypasses their
    linear layers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._output: Tensor | None = None
        self._found: Callable[[Tensor], None] | None = None

    def follow(self, output: Tensor, found: Callable[[Tensor], None]) -> None:
        self._output, self._found = output, found

    def _is_output(self, value: Any) -> bool:
        """Dropout in evaluation mode, and a reshape, give the same memory."""
        return (
            self._output is not None
            and isinstance(value, Tensor)
            and value.layout == torch.strided
            and not value.is_nested
            and value.data_ptr() == self._output.data_ptr()
            and value.numel() == self._output.numel()
            and value.is_contiguous()
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, found = self._output, self._found
        if output is None or found is None or not any(map(self._is_output, tensors_in(args))):
            return func(*args, **kwargs or {})
        if func in _ADDITIONS and len(args) == 2 and not kwargs:
            other = args[1] if self._is_output(args[0]) else args[0]
            is_like = isinstance(other, Tensor) and args[0].shape == args[1].shape
            if is_like and not self._is_output(other):
                found(other.reshape(output.shape))
        version = output._version
        result = func(*args, **kwargs or {})
        if output._version != version or not all(map(self._is_output, tensors_in(result))):
            self._output = None
        return result
