"""The cases of each suite. All are bf16."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

BLOCKS = (8, 16, 32, 64, 128)
DENSITIES = (0.5, 0.25, 0.1)


@dataclass(frozen=True)
class Uniform:
    """A square mask for `maskforge mask make uniform`."""

    size: int
    density: float


@dataclass(frozen=True)
class Case:
    id: str
    batch: int
    block: int
    mask: Uniform | Path  # a file has one entry for each block


def _sweep(prefix: str, batch: int, size: int) -> Iterator[Case]:
    for block, density in product(BLOCKS, DENSITIES):
        yield Case(f"{prefix}b{block}/d{density}", batch, block, Uniform(size, density))


def _bert() -> list[Case]:
    folder = Path(os.environ.get("MASKFORGE_TEST_DATA", "")) / "txt" / "bert_block32"
    files = sorted(folder.glob("*.txt"))
    if not files:
        raise SystemExit("the bert suite needs $MASKFORGE_TEST_DATA/txt/bert_block32/*.txt")
    return [Case(f"m{m}/{file.stem}", m, 32, file) for m, file in product((4096, 128), files)]


SUITES: dict[str, Callable[[], list[Case]]] = {
    "prefill": lambda: list(_sweep("", 4096, 4096)),
    "midsize": lambda: list(_sweep("", 256, 4096)),
    "decode": lambda: [*_sweep("m1/", 1, 8192), *_sweep("m16/", 16, 8192)],
    "bert": _bert,
}
