"""What modules with fixed masks share. They refuse values that belong to another mask."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import InputError
from .._layers import Request
from .._mask import Mask
from ._tracking._distributed import check_same_on_all_ranks
from ._tracking._holder import Arrays, HeldModule, Holder, is_truncated, read, same
from ._tracking._slots import digest_of

# The tensors that say what a module's values mean, and so must be its own.
_MEANINGS = {
    **dict.fromkeys(("mask_shape", "mask_row_start", "mask_columns"), "mask"),
    "format": "quantization, group or choice of zero points",
}


def mask_of(arrays: Arrays) -> Mask:
    shape, row_start, columns = arrays[:3]
    return Mask.from_indices(shape[:2].tolist(), shape[2:].tolist(), row_start, columns)


class FixedHolder(Holder):
    """Its mask never changes.

    Attributes:
        meanings: What the buffers that `_MEANINGS` names must hold.
    """

    needs_mask = True  # beside the values in a state dict

    def __init__(self, mask: Mask) -> None:
        super().__init__()
        self.mask = mask
        self.meanings: dict[str, NDArray[Any]] = {
            "mask_shape": np.array([*mask.shape, *mask.block], np.int64),
            "mask_row_start": mask.row_start,
            "mask_columns": mask.columns,
        }
        self._digest: int | None = None

    def digest(self) -> int:
        self._digest = self._digest or digest_of(*self.arrays().values())
        return self._digest

    def check_meanings(self, arrays: Arrays) -> None:
        """A copy may be an average, whose update rounds its integers."""
        own = [*self.meanings.values()]
        if not same(arrays, own) and not (self.is_copy and is_truncated(arrays, own)):
            raise InputError(
                "the layer's buffers were overwritten with another mask or format, which it cannot "
                "take; make it with those of the values, or load values that are its own"
            )


class FixedMaskModule(HeldModule):
    """It holds one mask for life, or one for each of its matrices."""

    def _products(self, dtype: torch.dtype, freeze: bool) -> list[tuple[Any, ...]]:
        """The keys of its holder's kernels. With `freeze`, only those of inference."""
        raise NotImplementedError

    def _requests(self, dtype: torch.dtype, freeze: bool, **more: Any) -> list[Request]:
        return [self._holder().request(*key, **more) for key in self._products(dtype, freeze)]

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        for key in self._products(dtype, freeze):
            self._holder().kernel(*key)

    def _take_from_first_rank(self, group: Any) -> None:
        check_same_on_all_ranks(self._holder().digest(), self._home().device, group)

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        holder = self._holder()
        own = holder.buffers
        saved = {key: state[prefix + key] for key in own if prefix + key in state}
        for key, tensor in saved.items():
            if key in _MEANINGS and not same(read([tensor]), [holder.meanings[key]]):
                raise InputError(
                    f"{prefix}{key}: the values were saved with another {_MEANINGS[key]}"
                )
            if tensor.shape != own[key].shape:
                raise InputError(f"{prefix}{key} is {tensor.shape}, and not {own[key].shape}")
        missing = [prefix + key for key in own if key not in saved]
        first = next(iter(saved), "weight" if f"{prefix}weight" in state else None)
        if missing and first and (saved or holder.needs_mask):
            raise InputError(f"{prefix}{first} needs {', '.join(missing)} beside it")
        if saved:
            holder.load(read([*saved.values()]))
        return {prefix + key: own[key] for key in saved}
