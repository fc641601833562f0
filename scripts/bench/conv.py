"""The suite `conv`: 3x3 convolutions of ResNet-50 and of a U-Net, against cuDNN's dense ones."""

import ctypes
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from contest import checked_replay, run_cases, sets_for
from floor import floor_us
from ours import Maskforge, check
from problem import rested_us
from report import CaseResult
from suites import Case, Pattern

TAPS = 3  # along each side
# The images, their channels and their side.
SHAPES = {
    "res2": (64, 64, 56),
    "res3": (64, 128, 28),
    "res4": (64, 256, 14),
    "res5": (64, 512, 7),
    "unet": (4, 640, 64),
}

_TEXT, _POINTER, _NUMBER = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64


def cases() -> list[Case]:
    return [
        Case(f"{name}/b{block}/d{density}", batch, block, Pattern(width, TAPS**2 * width, density))
        for name, (batch, width, _) in SHAPES.items()
        for block in (64, 32)
        for density in (0.25, 0.5)
    ]


def _shape(case: Case) -> tuple[int, int, int]:
    return SHAPES[case.id.split("/")[0]]


@dataclasses.dataclass
class _Layer:
    """A tuned layer of the C++ API, with a copy of the weights for each buffer set."""

    ours: Maskforge
    case: Case
    values: Tensor
    sets: int

    def __post_init__(self) -> None:
        bridge, case, family = self.ours.bridge, self.case, _TEXT()
        bridge.bridge_open_conv.restype = bridge.bridge_run_conv.restype = _TEXT
        self.handle, values = _POINTER(), self.values.cpu()
        error = bridge.bridge_open_conv(
            *(bytes(self.ours.database), bytes(self.ours.grid_file(case))),
            *map(_NUMBER, (case.block, TAPS, case.batch, _shape(case)[2])),
            *(_POINTER(values.data_ptr()), _NUMBER(self.sets)),
            *(ctypes.byref(self.handle), ctypes.byref(family)),
        )
        check(error)
        weakref.finalize(self, bridge.bridge_close_conv, self.handle)
        self.family = (family.value or b"").decode()

    def run(self, i: int, x: Tensor, y: Tensor) -> Tensor:
        pointers = x.data_ptr(), y.data_ptr(), torch.cuda.current_stream().cuda_stream
        check(self.ours.bridge.bridge_run_conv(self.handle, _NUMBER(i), *map(_POINTER, pointers)))
        return y


def _measure(ours: Maskforge, case: Case) -> CaseResult:
    (batch, channels, side), block = _shape(case), case.block
    grid = torch.tensor(np.load(ours.grid_file(case)).astype(bool), device="cuda")
    values = torch.randn(int(grid.sum()), block, block, device="cuda").bfloat16()
    tiles = values.new_zeros(*grid.shape, block, block)
    tiles[grid] = values
    # Both are channels last in memory.
    weight = tiles.transpose(1, 2).reshape(channels, TAPS, TAPS, channels).permute(0, 3, 1, 2)
    images = torch.randn(batch, side, side, channels, device="cuda").bfloat16().permute(0, 3, 1, 2)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        expected = torch.conv2d(images.double(), weight.double(), padding=TAPS // 2)

    moved_bytes = 2 * (values.numel() + 2 * images.numel())
    sets = sets_for(moved_bytes)
    x, weights = ([each.clone() for _ in range(sets)] for each in (images, weight))
    y = [torch.full_like(images, torch.nan) for _ in range(sets)]
    layer = _Layer(ours, case, values, sets)
    us = rested_us(checked_replay(lambda i: layer.run(i, x[i], y[i]), sets, expected))

    def dense(i: int) -> Tensor:
        return torch.conv2d(x[i], weights[i], padding=TAPS // 2)

    # Without a limit, PyTorch times all of cuDNN's engines.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, benchmark_limit=0):
        cudnn = rested_us(checked_replay(dense, sets, expected))
    return {
        "id": case.id,
        "us": us,
        "family": layer.family,
        "peers": {"cudnn": cudnn},
        "floor_us": floor_us(moved_bytes, 2 * batch * side**2 * values.numel()),
    }


def run(ours: Maskforge, chosen: Sequence[Case]) -> Iterator[Any]:
    def entry(case: Case) -> dict[str, Any]:
        sizes = {"kernel": TAPS, "padding": TAPS // 2, "image": _shape(case)[2]}
        window = {f"{key}_{axis}": x for key, x in sizes.items() for axis in ("height", "width")}
        return ours.layer_entry(case) | {"op": "conv", **window}

    return run_cases(ours, [*map(entry, chosen)], chosen, _measure)
