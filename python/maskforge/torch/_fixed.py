"""What modules with fixed masks share. They refuse values that belong to another mask."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError
from .._mask import Mask
from ._models._tunable import Tunable
from ._tracking._distributed import check_same_on_all_ranks
from ._tracking._holder import Arrays, HeldModule, is_truncated, read, same

# The tensors that say what a module's values mean, and so must be its own.
_MEANINGS = {
    **dict.fromkeys(("mask_shape", "mask_row_start", "mask_columns"), "mask"),
    "format": "quantization, group or choice of zero points",
}


def mask_arrays(mask: Mask) -> dict[str, NDArray[Any]]:
    return {
        "mask_shape": np.array([*mask.shape, *mask.block], np.int64),
        "mask_row_start": mask.row_start,
        "mask_columns": mask.columns,
    }


def mask_of(arrays: Arrays) -> Mask:
    shape, row_start, columns = arrays[:3]
    return Mask.from_indices(shape[:2].tolist(), shape[2:].tolist(), row_start, columns)


def digest_of(arrays: Arrays) -> int:
    digest = hashlib.blake2b(digest_size=6)
    for array in arrays:
        digest.update(array.reshape(-1).data)
    return int.from_bytes(digest.digest(), "little")


def check_meanings(arrays: Arrays, own: Arrays, is_copy: bool) -> None:
    """A copy may be an average, whose update rounds its integers."""
    if not same(arrays, own) and not (is_copy and is_truncated(arrays, own)):
        raise InputError(
            "the layer's buffers were overwritten with another mask or format, which it cannot "
            "take; make it with those of the values, or load values that are its own"
        )


class FixedMaskModule(HeldModule, Tunable):
    """It holds one mask for life, or one for each of its matrices."""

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
