"""Keeping finished work in a folder, from which an interrupted run goes on."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import _native
from ..._errors import InputError
from .._models._files import replacing
from ._calls import map_tensors, tensors_in
from ._replay import Fit
from ._survey import Usage

_MARKER = "maskforge-pruning"


def fingerprint(model: nn.Module, calls: Sequence[Any], settings: Any) -> str:
    """Of everything on which the result depends."""
    outline = map_tensors(lambda each: torch.tensor(each.shape), list(calls))
    digest = hashlib.sha256(repr((settings, outline)).encode())
    for tensor in tensors_in([[*model.parameters()], list(calls)]):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_store(folder: Path) -> bool:
    return (folder / _MARKER).is_file()


class Store:
    """Without a folder it keeps nothing. Each file is written whole or not at all."""

    def __init__(self, folder: Path | None = None, prefix: str = "") -> None:
        self._folder, self._prefix = folder, prefix

    @staticmethod
    def open(given: _native.Path, owner: str) -> "Store":
        """Makes the folder, or checks that it belongs to the run with this fingerprint."""
        folder = Path(os.fsdecode(given))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not is_store(folder):
                if any(folder.iterdir()):
                    raise InputError(f"{folder} holds other files; name a new or empty folder")
                with replacing(folder / _MARKER) as stream:
                    stream.write(owner.encode())
            elif (folder / _MARKER).read_bytes() != owner.encode():
                raise InputError(
                    f"{folder} holds a run with other weights, calls or settings; repeat that run, "
                    "or delete the folder"
                )
        except OSError as error:
            raise InputError(f"cannot keep progress in {folder}: {error.strerror}") from None
        return Store(folder)

    def part(self, name: str) -> "Store":
        return Store(self._folder, f"{self._prefix}{name}-")

    def _file(self, name: str) -> Path | None:
        return self._folder and self._folder / f"{self._prefix}{name.replace('/', '_')}.safetensors"

    def has(self, name: str) -> bool:
        return (file := self._file(name)) is not None and file.exists()

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        if file := self._file(name):
            import safetensors.torch

            with replacing(file) as stream:
                own = {key: each.cpu().contiguous() for key, each in tensors.items()}
                stream.write(safetensors.torch.save(own))

    def load(self, name: str) -> dict[str, Tensor] | None:
        if (file := self._file(name)) is None or not file.exists():
            return None
        import safetensors.torch

        try:
            return safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise InputError(f"{file} is damaged ({error}); delete {self._folder}") from None

    def save_fit(self, usage: Usage, fit: Fit) -> None:
        self.save(usage.name, {key: own for key, own in vars(fit).items() if own is not None})

    def load_fit(self, usage: Usage) -> Fit | None:
        if (saved := self.load(usage.name)) is None:
            return None
        bias = saved["bias"].to(usage.tie.matrix.device) if "bias" in saved else None
        return Fit(saved["weight"], bias, saved["grid"])
