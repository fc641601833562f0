"""The slots of a live layer, below PyTorch."""

import numpy as np
import pytest

from maskforge import InputError, _layers, patterns


def test_a_live_pass_reads_each_block_from_its_slot():
    mask = patterns.uniform((8, 8), 1, 0.25, seed=1)
    request = _layers.Request([mask], "cpu", "f32", live=True, capacity=20)
    forward = _layers.Layer(request, "batch x values y")
    slots = np.random.default_rng(0).permutation(20).astype(np.int32)[::-1][: mask.blocks]
    forward.set_masks([mask], slots)
    for wrong in (slots[1:], slots.astype(np.int64)):
        with pytest.raises(InputError, match=f"must be {mask.blocks} of int32"):
            forward.set_masks([mask], wrong)

    values = np.full(20, np.nan, np.float32)
    values[slots] = np.arange(1, mask.blocks + 1)
    x, y = np.eye(8, dtype=np.float32), np.empty((8, 8), np.float32)
    workspace = np.empty(forward.workspace_bytes + 256, np.uint8)
    room = workspace.ctypes.data + -workspace.ctypes.data % 256, forward.workspace_bytes
    forward.launch(0, *room, 8, x.ctypes.data, values.ctypes.data, y.ctypes.data)
    wanted = np.zeros((8, 8), np.float32)
    wanted[mask.to_grid()] = values[slots]
    assert np.array_equal(y.T, wanted)
