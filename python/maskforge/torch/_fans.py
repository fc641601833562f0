"""The fan-in and fan-out of block values, which `nn.init` would take for a convolution's."""

import functools
from typing import Any

from torch import Tensor, nn

from ._tracking._module import modules_with


@functools.cache
def watch_initializers() -> None:
    """Kaiming's and Xavier's initialisers all ask one function, and offer no other way in."""
    dense = nn.init._calculate_fan_in_and_fan_out

    @functools.wraps(dense)
    def fans(tensor: Tensor) -> Any:
        if tensor.dim() == 3 and type(tensor) in (Tensor, nn.Parameter):
            for module in modules_with(tensor):
                return module._fans()
        return dense(tensor)

    nn.init._calculate_fan_in_and_fan_out = fans
