"""Keeping masks equal on all the ranks that train one model."""

from typing import Any

import torch.distributed as dist
from torch import nn

from ._layer import BlockSparseLinear, distinct_layers


def group_of(layer: BlockSparseLinear, given: Any) -> Any:
    return layer._sparsity.group if given is None else given


def from_first_rank(value: Any, layer: BlockSparseLinear, group: Any) -> Any:
    if group is None:
        return value
    box = [value]
    source = dist.get_global_rank(group, 0)
    dist.broadcast_object_list(box, source, group, layer.weight.device)
    return box[0]


def _join(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DistributedDataParallel gives all ranks the first one's values, so they need its masks."""
    if name != "module" or child is None:
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel):
        for layer in distinct_layers(child):
            group = layer._sparsity.group = parent.process_group
            mask, capacity = from_first_rank((layer.mask, layer.capacity), layer, group)
            if (mask, capacity) != (layer.mask, layer.capacity):
                layer._adopt(mask, capacity)
                layer.set_capacity(capacity)


def watch_data_parallel() -> None:
    if dist.is_available():
        nn.modules.module.register_module_module_registration_hook(_join)
