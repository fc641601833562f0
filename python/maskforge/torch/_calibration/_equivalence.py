"""Checking that a change of the dense model's weights keeps its function."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ._architectures import Axis
from ._calls import agrees, prediction_of, run, token_rows


def sound_axes(
    model: nn.Module,
    call: Any,
    axes: Sequence[Axis],
    changed: Callable[[list[Axis]], AbstractContextManager[None]],
) -> list[Axis]:
    """Those of the kinds under whose change the model gives the outputs that it gave."""
    if not axes:
        return []

    def outputs() -> Tensor:
        return token_rows(prediction_of(run(model, call)), call)

    def holds(own: list[Axis]) -> bool:
        with changed(own):
            return agrees(outputs(), wanted, dtype)

    wanted, like = outputs(), axes[0].members[0].tensor
    is_cast = torch.is_autocast_enabled(like.device.type)
    dtype = torch.get_autocast_dtype(like.device.type) if is_cast else like.dtype
    if holds(list(axes)):
        return list(axes)
    sound: list[Axis] = []
    for kind in dict.fromkeys(axis.kind for axis in axes):
        if holds(more := [*sound, *(axis for axis in axes if axis.kind == kind)]):
            sound = more
    return sound


def overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)
    torch.clear_autocast_cache()
