"""Tells when a `mask_mod` may have come to compute something else.

It cannot branch on its arguments. So whatever it takes from Python, by whichever way, shows among
the operations of a single evaluation.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PLAIN = (int, float, str, np.generic, torch.dtype, torch.device, type(None), type(...))


@dataclasses.dataclass
class Trace:
    """Compares equal until the function does other operations, or uses other tensors."""

    steps: list[Any]
    # The tensors that it did not compute, whose ids are among the steps. Their values may change.
    inputs: list[Tensor] = dataclasses.field(compare=False)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace([], [])
        self._tensors: dict[int, tuple[int, Tensor]] = {}

    def describe(self, value: Any, is_input: bool = True) -> Any:
        if isinstance(value, Tensor):
            if is_input and id(value) not in self._tensors:
                self.trace.inputs.append(value)
                self.trace.steps.append(id(value))
            return Tensor, self._tensors.setdefault(id(value), (len(self._tensors), value))[0]
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, (list, tuple)):
            return [self.describe(each, is_input) for each in value]
        if isinstance(value, dict):
            return self.describe([*value.items()], is_input)
        if isinstance(value, slice):
            return slice, self.describe((value.start, value.stop, value.step))
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, value.tobytes()
        return object()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.trace.steps.append((func, self.describe((args, kwargs))))
        result = func(*args, **(kwargs or {}))
        self.describe(result, is_input=False)
        return result


def captured(mask_mod: Any, device: torch.device | str = "cpu") -> Trace:
    # An index without dimensions would be read back from the device.
    indices = torch.zeros(4, 1, dtype=torch.int64, device=device).unbind()
    recorder = _Recorder()
    recorder.describe(indices, is_input=False)
    try:
        with recorder:
            shown = mask_mod(*indices)
    except Exception:  # it may need vmap
        shown = object()
    recorder.trace.steps.append(recorder.describe(shown))
    return recorder.trace
