"""Generated masks. Equal arguments give the same mask on every platform, and in C++."""

import ctypes
from collections.abc import Sequence

from . import _native
from ._mask import Mask, Sides

__all__ = [
    "banded",
    "barabasi_albert",
    "block_diagonal",
    "butterfly",
    "equal_rows",
    "uniform",
    "watts_strogatz",
]


def _generate(
    name: str, shape: Sequence[int], block: Sides, count: int = 0, share: float = 0, seed: int = 0
) -> Mask:
    pattern = _native.Pattern(
        name=name.encode(),
        shape=_native.pair("shape", shape),
        block=_native.pair("block", block),
        count=_native.integer(f"the count of {name}", count),
        share=share,
        seed=_native.integer("the seed", seed, 0, 2**64 - 1),
    )
    return Mask._create("mask_generate", ctypes.byref(pattern))


def uniform(shape: Sequence[int], block: Sides, density: float, seed: int = 0) -> Mask:
    """Stores round(density x all blocks) blocks, at random places."""
    return _generate("uniform", shape, block, share=density, seed=seed)


def equal_rows(shape: Sequence[int], block: Sides, density: float, seed: int = 0) -> Mask:
    """Each block row has round(density x block columns) blocks, at random places."""
    return _generate("equal_rows", shape, block, share=density, seed=seed)


def banded(shape: Sequence[int], block: Sides, width: int) -> Mask:
    """The blocks that come within `width` columns of the diagonal."""
    return _generate("banded", shape, block, width)


def block_diagonal(shape: Sequence[int], block: Sides, groups: int) -> Mask:
    """Rows and columns of blocks each fall into `groups` runs, and only equal runs meet."""
    return _generate("block_diagonal", shape, block, groups)


def barabasi_albert(shape: Sequence[int], block: Sides, links: int, seed: int = 0) -> Mask:
    """A graph in which each node joins `links` earlier ones, preferring those with many edges."""
    return _generate("barabasi_albert", shape, block, links, seed=seed)


def watts_strogatz(
    shape: Sequence[int], block: Sides, links: int, rewire: float, seed: int = 0
) -> Mask:
    """A ring with `links` neighbours on each side, whose edges move with probability `rewire`."""
    return _generate("watts_strogatz", shape, block, links, rewire, seed)


def butterfly(shape: Sequence[int], block: Sides, levels: int) -> Mask:
    """Joins the nodes whose numbers differ in one of their lowest `levels` bits."""
    return _generate("butterfly", shape, block, levels)
