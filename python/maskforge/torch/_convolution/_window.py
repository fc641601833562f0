"""A convolution's geometry, and its weight as the matrix that a mask is of."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._errors import InputError

Size = tuple[int, int]  # height and width
Form = tuple[tuple[str, Any], ...]  # settings of a request, as part of a kernel's key


class Window(NamedTuple):
    """By the names of a manifest's settings. In one dimension, the images have one row."""

    kernel_height: int
    kernel_width: int
    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int
    channels: int

    def output(self, height: int, width: int) -> Size:
        rows, cols = (
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, stride, padding, dilation in (
                (height, *self[0:8:2]),
                (width, *self[1:8:2]),
            )
        )
        if min(height, width, rows, cols) < 1:
            raise InputError(
                f"images of {height}x{width} are too small for a kernel of {self[0]}x{self[1]} "
                f"with a padding of {self[4:6]} and a dilation of {self[6:8]}"
            )
        return rows, cols

    def form(self, image: Size = (0, 0), batches: tuple[int, ...] = ()) -> Form:
        """For kernels that are tuned for such images. All run on any."""
        own = {"op": "conv", "image_height": image[0], "image_width": image[1], "batches": batches}
        return *own.items(), *zip(self._fields, self, strict=True)


def filled_up(channels: int, width: int) -> int:
    return channels + -channels % width


def as_matrix(weight: Tensor, width: int) -> Tensor:
    """[outputs, taps x channels], with each tap's channels filled up to a multiple of `width`."""
    taps = weight.flatten(2).transpose(1, 2)
    return nn.functional.pad(taps, (0, -weight.shape[1] % width)).flatten(1)
