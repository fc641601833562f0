"""The kernels of training, whose tables follow the mask."""

from typing import Any

import torch

from ... import _settings
from ..._layers import Layer
from ..._mask import Mask
from .._operands import PRODUCT_OPERANDS, operands_for, request_for
from .._tracking._slots import Slots


class LivePass(Layer):
    """One product of training. It knows the slots that its tables name."""

    def __init__(
        self, slots: Slots, product: str, device: torch.device, dtype: torch.dtype, **more: Any
    ) -> None:
        more |= {"product": product, "live": True, "capacity": slots.capacity}
        request = request_for([slots.mask], device, dtype, **more)
        super().__init__(request, operands_for(request, PRODUCT_OPERANDS[product]))
        self._slots = slots if slots.is_bsr else None
        self._first_blocks = slots.mask.blocks
        self.follow(slots)

    def suits(self, mask: Mask) -> bool:
        """A dense fallback gains nothing from an emptier mask, so it gives way if a miss may."""
        return (
            4 * mask.blocks >= 3 * self._first_blocks
            or _settings.current.on_miss != "heuristic"
            or all(kernel.family != "unpacked" for kernel in self.kernels)
        )

    def follow(self, slots: Slots) -> None:
        if slots is not self._slots:
            self._slots = None
            self.set_masks([slots.mask], slots.of_blocks)
            self._slots = slots
