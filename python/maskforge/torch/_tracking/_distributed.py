"""Keeping masks equal on all the ranks that train one model."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from ..._errors import InputError


def from_first_rank(value: Any, device: torch.device, group: Any) -> Any:
    if group is None:
        return value
    box = [value]
    dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group, device)
    return box[0]


def _held(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if hasattr(type(each), "_holder")}


def _extremes(digest: int, device: torch.device | str, group: Any) -> Tensor:
    """The ranks' largest digest, and their smallest one negated. It does not wait for a GPU."""
    both = torch.full((2,), digest, dtype=torch.int64, device=device)
    both[1:].neg_()
    dist.all_reduce(both, dist.ReduceOp.MAX, group)
    return both


def _check_equal(extremes: Tensor, remedy: str) -> None:
    if extremes.sum() != 0:
        raise InputError(f"the ranks have different masks, so their values cannot mix; {remedy}")


def is_same_on_all_ranks(digest: int, device: torch.device | str, group: Any) -> bool:
    return bool(_extremes(digest, device, group).sum() == 0)


def check_same_on_all_ranks(digest: int, device: torch.device | str, group: Any) -> None:
    _check_equal(_extremes(digest, device, group), "give all the same seed or checkpoint first")


def shard(module: Any, device: torch.device | str, groups: Sequence[Any]) -> None:
    """Call it when FSDP wraps the module, or its values become a DTensor."""
    holder = module._reclaim()
    if not holder.is_sharded:
        for group in groups:
            check_same_on_all_ranks(holder.digest(), device, group)
        holder.is_sharded = True
        module._moved()


class _Replicas:
    """A forward hook of DistributedDataParallel, which compares the masks in each backward pass."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = [*{each._holder(): each for each in modules}.values()]
        self._shapes = [each._home().shape for each in self._modules]
        self._agreed: int | None = None

    @_disable_dynamo
    def __call__(self, wrapper: Any, inputs: Any, output: Any) -> None:
        outputs = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if not outputs or not torch.is_grad_enabled():
            return
        for module, shape in zip(self._modules, self._shapes, strict=True):
            if module._home().requires_grad and module._home().shape != shape:
                raise InputError(
                    "a layer's capacity has changed; make DistributedDataParallel anew"
                )
        # Ranks that have run out of data take no part in a backward pass.
        if wrapper.require_backward_grad_sync and not wrapper._join_config.enable:
            compare = functools.partial(self._compare, wrapper.process_group)
            torch.autograd.graph.register_multi_grad_hook(outputs, compare, mode="any")

    def _compare(self, group: Any, gradient: Any) -> None:
        device = self._modules[0]._home().device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        digest = hash(tuple(each._current().digest() for each in self._modules)) >> 2
        extremes = _extremes(digest, device, group)
        # They can differ only if some rank's masks have changed, and that rank looks.
        if digest != self._agreed or extremes.is_cpu:
            _check_equal(extremes, "change or load them alike on all ranks, as prune does")
            self._agreed = digest


def _replicate(wrapper: Any, model: nn.Module) -> None:
    """DistributedDataParallel gives all ranks the first one's values, so they need its masks."""
    modules, group = _held(model), wrapper.process_group
    for name, module in modules.items():
        # It would write them before each forward pass, and without their values.
        prefix = f"{name}." if name else ""
        wrapper.parameters_to_ignore.update(prefix + key for key in module._holder().buffers)
    for module in {each._holder(): each for each in modules.values()}.values():
        module._reclaim().group = group
        module._take_from_first_rank(group)
    if modules:
        wrapper.register_forward_hook(_Replicas([*modules.values()]))


def _on_wrap(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel):
        _replicate(parent, child)
    elif name == "model" and hasattr(type(parent), "inject_adapter") and _held(child):
        importlib.import_module("...peft", __package__)
    elif name == "_fsdp_wrapped_module":
        for module in _held(child).values():
            shard(module, parent.compute_device, [parent.process_group])


@functools.cache
def watch_wrappers() -> None:
    if dist.is_available():
        nn.modules.module.register_module_module_registration_hook(_on_wrap)
