"""What `tune` needs of a module, and what modules with fixed masks share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._mask import Mask
from .._tuning import Job
from ._tokens import Tokened

# Takes the type and the batch of one product.
Record = Callable[[torch.dtype, int], None]
# The tensors of a state dict that say what its values mean, and so must be a module's own.
_MEANINGS = {
    **dict.fromkeys(("mask_shape", "mask_row_start", "mask_columns"), "mask"),
    "format": "quantization, group or choice of zero points",
}


class Tunable(nn.Module):
    def _stand_in(self, record: Record, *inputs: Any, **more: Any) -> Any:
        """Does what `forward` does, but without kernels."""
        raise NotImplementedError

    def _jobs(
        self, dtype: torch.dtype, batches: Sequence[int], name: str, freeze: bool
    ) -> list[Job]:
        """For the products that were recorded. With `freeze`, only those of inference."""
        raise NotImplementedError

    def _renew(self) -> None:
        """Has each kernel requested anew, so that it is the database's latest winner."""
        raise NotImplementedError

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        """Those that `_jobs` were for."""
        raise NotImplementedError


class FixedMaskModule(Tunable):
    """Its state dict names its mask, so that values for another one are refused."""

    def _owner(self) -> tuple[Tokened, torch.device]:
        """What holds its kernels, and the device that it is on."""
        raise NotImplementedError

    def _whole_mask(self) -> Mask:
        raise NotImplementedError

    def _take_token(self) -> None:
        owner, device = self._owner()
        self._token = owner.token(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._take_token()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._take_token()

    def _extra_tensors(self) -> dict[str, Tensor]:
        """For its state dict, beside parameters and buffers."""
        mask = self._whole_mask()
        return {
            "mask_shape": torch.tensor([*mask.shape, *mask.block], device="cpu"),
            "mask_row_start": torch.tensor(mask.row_start, device="cpu"),
            "mask_columns": torch.tensor(mask.columns, device="cpu"),
        }

    def _load_extra_tensors(self, tensors: dict[str, Tensor]) -> None:
        """They have the shapes of its own, and its mask."""

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in self._extra_tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own, rest = self._extra_tensors(), dict(state_dict)
        saved = {key: rest.pop(prefix + key) for key in own if prefix + key in rest}
        for key, tensor in saved.items():
            meaning = _MEANINGS.get(key)
            if meaning and not torch.equal(tensor.cpu(), own[key]):
                error_msgs.append(f"{prefix}{key}: the values were saved with another {meaning}")
                return
            if tensor.shape != own[key].shape:
                error_msgs.append(f"{prefix}{key} is {tensor.shape}, and not {own[key].shape}")
                return
        missing = [prefix + key for key in own if key not in saved]
        if missing and saved:
            error_msgs.append(f"{prefix}{next(iter(saved))} needs {', '.join(missing)} beside it")
            return
        missing_keys += missing if strict else []
        if saved:
            self._load_extra_tensors(saved)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._take_token()
