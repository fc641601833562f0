"""The patterns over video, against their definitions token by token."""

import itertools
import math

import numpy as np
import pytest

from maskforge import InputError, Mask, patterns


def mask_of(seen, text, block):
    seen = np.pad(seen, (0, text), constant_values=True)
    return Mask(seen.astype(np.float32), block).to_grid()


@pytest.mark.parametrize("seed", range(40))
def test_sliding_tile(seed):
    random = np.random.default_rng(seed)
    video, tile, span = (random.integers(1, most, 3) for most in (9, 4, 5))
    block, text = random.integers(1, 7, 2).tolist(), int(random.integers(0, 2) * 5)
    order = patterns.tile_order(video.tolist(), tile.tolist())
    assert sorted(order) == list(range(video.prod()))

    places = np.stack(np.unravel_index(order, video), 1) // tile
    is_cut = ((places + 1) * tile > video).any(1)
    keys = list(zip(is_cut, *places.T, order, strict=True))
    assert keys == sorted(keys)

    grid = -(-video // tile)
    low, high = span // 2, (span - 1) // 2
    centre = np.minimum(np.maximum(places, low), grid - 1 - high)[:, None]
    seen = (((places >= centre - low) & (places <= centre + high)) | (span >= grid)).all(2)
    shape = (len(order) + text,) * 2
    mask = patterns.sliding_tile(shape, block, *(x.tolist() for x in (video, tile, span * tile)))
    assert np.array_equal(mask.to_grid(), mask_of(seen, text, block))


@pytest.mark.parametrize("seed", range(40))
def test_radial(seed):
    random = np.random.default_rng(seed)
    frames, rows, cols, width = random.integers((1, 1, 1, 0), (20, 4, 4, 5)).tolist()
    block, text, area = random.integers(1, 4, 2).tolist(), seed % 2 * 5, rows * cols
    s, seen = width or area, np.zeros((frames, area, frames, area), bool)
    for i, k, j, m in itertools.product(*map(range, seen.shape)):
        decay = 2 ** math.floor(math.log2(max(abs(i - j), 1)))
        in_band = decay <= s and abs(k - m) + 1 <= s / decay
        on_diagonal = abs(i - j) % math.ceil(decay / s) == 0 and k == m
        seen[i, k, j, m] = in_band or on_diagonal or j in (0, i)
    mask = patterns.radial((frames * area + text,) * 2, block, (frames, rows, cols), width)
    assert np.array_equal(mask.to_grid(), mask_of(seen.reshape(frames * area, -1), text, block))


def test_refusals():
    for make, words in (
        (lambda: patterns.radial((63, 63), 4, (4, 4, 4)), "hold the video's 64 tokens"),
        (lambda: patterns.radial((64, 80), 4, (4, 4, 4)), "must be square"),
        (lambda: patterns.radial((64, 64), 4, (8, 8)), "frames, height, width"),
        (lambda: patterns.tile_order((4, 0, 4), (1, 1, 1)), "a side of the video is 0"),
        (lambda: patterns.tile_order((2**20,) * 3, (1, 1, 1)), "count of the video's tokens"),
        (lambda: patterns.sliding_tile((64, 64), 8, (4,) * 3, (2,) * 3, (3,) * 3), "whole tiles"),
    ):
        with pytest.raises(InputError, match=words):
            make()
