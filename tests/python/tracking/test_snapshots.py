"""What lets a CUDA graph skip its layers' checks sees every change. It needs no GPU."""

import copy
import gc
import weakref

import pytest
import torch

from maskforge.torch import BlockSparseLinear
from maskforge.torch._tracking._writes import Snapshot
from support import OTHER, RAGGED


def snapshot_of(layer):
    snapshot = Snapshot()
    assert layer._current().add_to(snapshot)
    snapshot.complete()
    assert snapshot.holds()
    return snapshot


def write_and_run(layer):
    layer.weight_columns.data.copy_(layer.weight_columns.clone())
    layer(torch.ones(27))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, other: layer.set_mask(OTHER),
        lambda layer, other: layer.freeze(),
        lambda layer, other: layer.double(),
        lambda layer, other: layer.weight_row_start.data.zero_(),
        lambda layer, other: write_and_run(layer),
        lambda layer, other: setattr(layer.weight_columns, "data", other.weight_columns),
        lambda layer, other: setattr(layer.weight, "data", other.weight.data),
        lambda layer, other: layer._parameters.update(weight=other.weight),
    ],
)
def test_a_change_is_seen(change):
    layer = BlockSparseLinear(RAGGED)
    other, snapshot = BlockSparseLinear(RAGGED), snapshot_of(layer)
    change(layer, other)
    assert not snapshot.holds()


def test_a_move_within_one_storage_is_seen():
    layer = BlockSparseLinear(RAGGED)
    both = torch.stack([layer.weight.detach()] * 2)
    layer.weight.data = both[0]
    snapshot = snapshot_of(layer)
    layer.weight.data = both[1]
    assert not snapshot.holds()


def test_training_is_no_change():
    layer = BlockSparseLinear(RAGGED)
    optimizer, snapshot = torch.optim.Adam(layer.parameters()), snapshot_of(layer)
    layer(torch.ones(27)).sum().backward()
    optimizer.step()
    assert snapshot.holds()


def test_it_does_not_stand_in_for_the_checks_of_an_average_that_waits():
    layer = BlockSparseLinear(RAGGED)
    average = copy.deepcopy(layer)
    layer.set_mask(OTHER)
    assert not average._current().add_to(Snapshot())


def test_it_keeps_no_dropped_layers_weight():
    layer = BlockSparseLinear(RAGGED)
    weight, snapshot = weakref.ref(layer.weight), snapshot_of(layer)
    del layer
    gc.collect()
    assert weight() is None and not snapshot.holds()
