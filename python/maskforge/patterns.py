"""Generated masks. Equal arguments give the same mask on every platform, and in C++."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._mask import Mask, Sides


def _volume(name: str, sides: Sequence[int]) -> _native.Volume:
    if not isinstance(sides, Sequence) or len(sides) != 3:
        raise InputError(f"the {name} is {sides!r}, but must be (frames, height, width)")
    whole = [_native.integer(f"a side of the {name}", side, 1) for side in sides]
    _native.integer(f"the count of the {name}'s tokens", math.prod(whole), 1, 2**26)
    return _native.Volume(*whole)


def _generate(
    name: str,
    shape: Sequence[int],
    block: Sides,
    count: int = 0,
    share: float = 0,
    seed: int = 0,
    volumes: dict[str, Sequence[int]] | None = None,
    **more: int,
) -> Mask:
    pattern = _native.Pattern(
        name=name.encode(),
        shape=_native.pair("shape", shape),
        block=_native.pair("block", block),
        count=_native.integer(f"the count of {name}", count),
        share=share,
        seed=_native.integer("the seed", seed, 0, 2**64 - 1),
        **{field: _native.integer(field, value) for field, value in more.items()},
        **{field: _volume(field, sides) for field, sides in (volumes or {}).items()},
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


# For attention: rows are queries, columns are keys, and the last query is at the last key. Sizes
# count tokens. A block is stored if any of its queries sees any of its keys.


def causal(shape: Sequence[int], block: Sides) -> Mask:
    """No key after the query."""
    return _generate("causal", shape, block)


def sliding_window(shape: Sequence[int], block: Sides, window: int, sinks: int = 0) -> Mask:
    """Causal: the last `window` keys, the query's own included, and the first `sinks`."""
    return _generate("sliding_window", shape, block, window, globals=sinks)


def strided(shape: Sequence[int], block: Sides, stride: int) -> Mask:
    """Causal: the keys up to `stride` back, and every one that is a multiple of `stride` back."""
    return _generate("strided", shape, block, stride)


def longformer(shape: Sequence[int], block: Sides, window: int, globals: int) -> Mask:
    """Half of `window` on either side. The first `globals` tokens see all, and are seen by all."""
    return _generate("longformer", shape, block, window, globals=globals)


def bigbird(
    shape: Sequence[int], block: Sides, window: int, globals: int, random_blocks: int, seed: int = 0
) -> Mask:
    """Longformer, and in each block row `random_blocks` more where there is room."""
    return _generate(
        "bigbird", shape, block, window, seed=seed, globals=globals, random_blocks=random_blocks
    )


# For attention over a video of (frames, height, width) tokens. The shape is square, and any tokens
# after the video's are text, which sees all and is seen by all.


def tile_order(video: Sequence[int], tile: Sequence[int]) -> NDArray[np.int64]:
    """`tokens[order]` are the video's, tile by tile. The tiles that an edge cuts come last."""
    volumes = ctypes.byref(_volume("video", video)), ctypes.byref(_volume("tile", tile))
    order = np.empty(math.prod(map(int, video)), np.int64)
    _native.call(
        "tile_order", *volumes, ctypes.c_void_p(order.ctypes.data), ctypes.c_int64(len(order))
    )
    return order


def sliding_tile(
    shape: Sequence[int],
    block: Sides,
    video: Sequence[int],
    tile: Sequence[int],
    window: Sequence[int],
) -> Mask:
    """For tokens in `tile_order`: a window of whole tiles, moved inwards at the video's edges."""
    volumes = {"video": video, "tile": tile, "window": window}
    return _generate("sliding_tile", shape, block, volumes=volumes)


def radial(shape: Sequence[int], block: Sides, video: Sequence[int], width: int = 0) -> Mask:
    """A token's own frame, the first, and in the others a band that halves as the distance doubles.

    In the next frame it reaches less than `width` tokens to either side; 0 stands for a frame.
    """
    return _generate("radial", shape, block, width, volumes={"video": video})
