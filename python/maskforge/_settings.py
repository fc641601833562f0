"""The settings of a process, and its library for each device."""

import ctypes
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

from . import _native
from ._errors import InputError
from ._install import use_cuda_wheels


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    database: str = ""
    read_only_databases: tuple[str, ...] = ()
    on_miss: str = "heuristic"
    batches: tuple[int, ...] = ()
    threads: int = 0
    sm_limit: int = 0
    tf32: bool = False
    objective: str = "time"

    def layer_settings(self, device: str, dtype: str) -> dict[str, Any]:
        """Those that concern the layer, since each is part of a winner's key."""
        common = {"batches": self.batches, "objective": self.objective}
        if device == "cpu":
            return {**common, "threads": self.threads}
        tf32 = self.tf32 and dtype == "f32"
        return {**common, "sm_limit": self.sm_limit, "tf32": tf32}


current = Settings()
# By the device, and the settings that a library is made with.
_libraries: dict[tuple[Any, ...], ctypes.c_void_p] = {}


def checked_batches(batches: Sequence[int]) -> tuple[int, ...]:
    return tuple(_native.integer("a batch", batch, 1, 2**20) for batch in batches)


def _absolute(path: _native.Path) -> str:
    encoded = _native.path_bytes(path)
    return os.path.abspath(os.fsdecode(encoded)) if encoded else ""


def configure(
    *,
    database: _native.Path | None = None,
    read_only_databases: Sequence[_native.Path] | None = None,
    on_miss: Literal["heuristic", "tune", "fail"] | None = None,
    batches: Sequence[int] | None = None,
    threads: int | None = None,
    sm_limit: int | None = None,
    tf32: bool | None = None,
    objective: Literal["time", "energy"] | None = None,
) -> None:
    """Changes the settings that are given, for the kernels that are requested from now on.

    Args:
        database: Where winners are kept. "" is $MASKFORGE_DB, else a file in the XDG cache folder.
        read_only_databases: Searched after it, in order.
        on_miss: What a layer without a winner does: compile the best guess, tune now, or raise
            MissError.
        batches: The tuning points. If empty: those that the database has for the layer, or else
            1, 128 and 4096.
        threads: The most threads of a product on the CPU; 0 is one for each core.
        sm_limit: The most SMs that a persistent GPU kernel holds; 0 is all.
        tf32: Lets a GPU's tensor cores round float32 operands to 11 significant bits.
        objective: What the winners have least of. Only a GPU can be tuned for energy.
    """
    global current
    changes: dict[str, Any] = {}
    if database is not None:
        changes["database"] = _absolute(database)
    if read_only_databases is not None:
        if isinstance(read_only_databases, str | os.PathLike):
            raise InputError("read_only_databases is a list of paths, and not one path")
        changes["read_only_databases"] = tuple(map(_absolute, read_only_databases))
    if on_miss is not None:
        _native.number_of("miss policy", on_miss, _native.MISS_POLICIES)
        changes["on_miss"] = on_miss
    if batches is not None:
        changes["batches"] = checked_batches(batches)
    if threads is not None:
        changes["threads"] = _native.integer("threads", threads)
    if sm_limit is not None:
        changes["sm_limit"] = _native.integer("sm_limit", sm_limit)
    if tf32 is not None:
        changes["tf32"] = bool(tf32)
    if objective is not None:
        _native.number_of("objective", objective, ("time", "energy"))
        changes["objective"] = objective
    current = dataclasses.replace(current, **changes)
    if changes.keys() & {"database", "read_only_databases", "on_miss"}:
        _libraries.clear()


def library(device: str) -> ctypes.c_void_p:
    settings = current
    key = device, settings.database, settings.read_only_databases, settings.on_miss
    if found := _libraries.get(key):
        return found
    if device != "cpu":
        use_cuda_wheels()
    others = [os.fsencode(path) for path in settings.read_only_databases]
    options = _native.LibraryOptions(
        database=os.fsencode(settings.database),
        read_only_databases=(ctypes.c_char_p * len(others))(*others),
        read_only_database_count=len(others),
        device=device.encode(),
        on_miss=_native.MISS_POLICIES.index(settings.on_miss),
    )
    made = _native.create("library", "library_create", ctypes.byref(options))
    return _libraries.setdefault(key, made)


def full_name(device: str) -> str:
    """Gives "cpu" or "cuda:N". The empty name stands for the first GPU, else the CPU."""
    name = _native.fill("library_get_device", ctypes.c_char_p(), library(device))
    return str(name.value.decode())
