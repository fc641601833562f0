"""Tensors that FSDP2 has sharded among ranks. Each function also takes a plain tensor."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """All ranks must call it."""
    result: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return result


def local(tensor: Any) -> Tensor:
    result: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return result


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """Of a tensor that each rank has whole. The ranks do not talk."""
    if not is_sharded(like):
        return tensor
    mesh = like.device_mesh
    copies = type(like.data).from_local(tensor.to(mesh.device_type), mesh, run_check=False)
    shards: Tensor = copies.redistribute(mesh, like.placements)
    return shards


def group_of(tensor: Any) -> Any:
    """The ranks that hold a shard or a replica of a sharded tensor."""
    mesh = tensor.device_mesh
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()
