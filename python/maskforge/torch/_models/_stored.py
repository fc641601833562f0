"""Reading the tensors of a safetensors file, of its shards, or of a model's folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import _native, _settings
from ..._errors import InputError

DATABASE = "maskforge.db"  # beside a model's tensors
_MOST_MAPPED = 2**26  # bytes that were read through one mapping, and so count as memory in use


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is no JSON object: {error}") from None


def folder_of(path: _native.Path) -> Path:
    return Path(path) if Path(path).is_dir() else Path(path).parent


def files_of(path: _native.Path) -> list[Path]:
    file = Path(path)
    if file.is_dir():
        for pattern in ("model.safetensors", "*.safetensors.index.json", "*.safetensors"):
            if len(found := sorted(file.glob(pattern))) == 1:
                return files_of(found[0])
        raise InputError(f"{path} has {len(found)} safetensors files; name one, or their index")
    if file.suffix != ".json":
        return [file]
    shards = _json(file).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{path} is no index of shards: it has no weight_map")
    return [file.parent / name for name in sorted(set(shards.values()))]


def quantization_config_of(path: _native.Path) -> dict[str, Any]:
    file = folder_of(path) / "config.json"
    return (_json(file).get("quantization_config") if file.is_file() else None) or {}


def use_database(file: Path) -> None:
    if not file.is_file():
        raise InputError(f"there is no {file}; make it with `maskforge tune FOLDER --db {file}`")
    known = _settings.current.read_only_databases
    if str(file.absolute()) not in known:
        _settings.configure(read_only_databases=[*known, file])


class StoredTensors:
    """The tensors of some files.

    Attributes:
        mapped: All of them by name, as views of the files that take no memory until they are read.
    """

    def __init__(self, files: Sequence[_native.Path]) -> None:
        import safetensors

        self._open: Any = safetensors.safe_open
        self.mapped: dict[str, Tensor] = {}
        self._places: dict[int, tuple[_native.Path, str]] = {}
        self._reading: tuple[_native.Path, Any] | None = None
        self._bytes_read = 0
        for file in files:
            with self._open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it is no dict)
                    if name in self.mapped:
                        raise InputError(f"{name} is in two shards, of which one is {file}")
                    self.mapped[name] = tensor = tensors.get_tensor(name)
                    self._places[id(tensor)] = file, name

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """In memory of its own. One of `mapped` is read without staying in memory twice."""
        if (place := self._places.get(id(tensor))) is None:
            return tensor.to(dtype, copy=True)
        (file, name), step = place, _MOST_MAPPED // tensor.itemsize
        made = torch.empty_like(tensor, dtype=dtype)
        for number, part in enumerate(made.view(-1).split(step)):
            if not self._reading or self._reading[0] != file or self._bytes_read >= _MOST_MAPPED:
                self._reading, self._bytes_read = (file, self._open(file, "pt")), 0
            part.copy_(self._reading[1].get_tensor(name).view(-1)[number * step :][:step])
            self._bytes_read += len(part) * tensor.itemsize
        return made
