"""What modules with fixed masks share. They refuse values that belong to another mask."""

from typing import Any

import torch
from numpy.typing import NDArray

from .._errors import InputError
from .._layers import Request
from .._mask import Mask
from ._format import FORMAT, INDEX_NAMES, Format, upgrade
from ._tracking._distributed import check_same_on_all_ranks
from ._tracking._holder import Arrays, Holder, is_truncated, read, same
from ._tracking._module import HeldModule
from ._tracking._slots import Slots, digest_of


class FixedHolder(Holder):
    """Its mask never changes.

    Attributes:
        meanings: What the buffers must hold that say what the values mean.
    """

    needs_mask = True  # beside the values in a state dict

    def __init__(self, mask: Mask, format: Format) -> None:
        super().__init__()
        self.mask, self.saved_format = mask, format
        self.meanings: dict[str, NDArray[Any]] = {
            **dict(zip(INDEX_NAMES, Slots.bsr(mask).encode(), strict=True)),
            FORMAT: format.array(),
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Its holder's buffers are None in the state, and may have had other names."""
        buffers = state["_buffers"].items()
        state["_buffers"] = {key: x for key, x in buffers if x is not None or key == "bias"}
        super().__setstate__(state)

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        holder = self._holder()
        own, upgraded = holder.buffers, upgrade(state, prefix, holder.saved_format)
        state = state | upgraded
        saved = {key: state[prefix + key] for key in own if prefix + key in state}
        for key, tensor in saved.items():
            if key == FORMAT:
                holder.saved_format.check_same_values(tensor, prefix + key)
            elif key in INDEX_NAMES and not same(read([tensor]), [holder.meanings[key]]):
                raise InputError(f"{prefix}{key}: the values were saved with another mask")
            elif tensor.shape != own[key].shape:
                raise InputError(f"{prefix}{key} is {tensor.shape}, and not {own[key].shape}")
        missing = [prefix + key for key in own if key not in saved]
        first = next(iter(saved), "weight" if f"{prefix}weight" in state else None)
        if missing and first and (saved or holder.needs_mask):
            raise InputError(f"{prefix}{first} needs {', '.join(missing)} beside it")
        if saved:
            holder.load(read([*saved.values()]))
        return upgraded | {prefix + key: own[key] for key in saved}
