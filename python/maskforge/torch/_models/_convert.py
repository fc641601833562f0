"""Swapping a model's dense layers for block-sparse ones, and back."""

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from ..._mask import Mask
from .._layer import BlockSparseLinear, distinct_layers
from .._operands import DTYPES
from .._saved import is_conv1d
from .._tracking._optimizers import note_replaced

# These read their layers' weights as matrices on a fast path, unless the attribute is false.
_FAST_PATHS = (
    (nn.TransformerEncoderLayer, "activation_relu_or_gelu"),
    (nn.TransformerEncoder, "use_nested_tensor"),
)


@dataclasses.dataclass(eq=False)
class Tie:
    """The dense layers that share one weight, under all their names."""

    modules: dict[str, Any]
    obstacle: str | None = None

    @property
    def first(self) -> Any:
        return next(iter(self.modules.values()))

    @property
    def matrix(self) -> Tensor:
        weight: Tensor = self.first.weight.detach()
        return weight.T if is_conv1d(type(self.first)) else weight

    def convert(self, model: nn.Module, mask: Mask) -> None:
        shared = BlockSparseLinear.from_dense(self.matrix, mask)
        shared.weight.requires_grad_(self.first.weight.requires_grad)
        shared._sparsity.name = next(iter(self.modules))
        made: dict[nn.Module, BlockSparseLinear] = {}
        for name, module in self.modules.items():
            if module not in made:
                layer = BlockSparseLinear(mask, False, device="meta") if made else shared
                layer.weight, layer.bias = shared.weight, module.bias
                layer._dense_class = type(module)
                layer._sparsity = shared._sparsity
                layer._attach()
                made[module] = layer.train(module.training)
            _replace(model, name, made[module])
        shared._sparsity.copies.join((shared._sparsity.name.removeprefix("module."), mask.shape))
        shared._sparsity.copies.watch()
        note_replaced(self.first.weight, shared._sparsity.name, shared)


def _replace(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, module)


def _has_hooks(module: Any) -> bool:
    own = (hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))
    weights = (module.weight._backward_hooks, module.weight._post_accumulate_grad_hooks)
    return any(own) or any(weights) or "forward" in vars(module)


def _role(model: nn.Module, name: str) -> str | None:
    """Of a layer that is small, and on which the model depends too much to prune it."""
    if re.search(r"(^|[._])lora([._]|$)", name, re.IGNORECASE):
        return "part of a LoRA adapter"
    path, _, own = name.rpartition(".")
    parent = model.get_submodule(path)
    if (
        re.search(r"(^|[._])router([._]|$)", name)
        or re.search(r"(Router|TopK\w*Gat(e|ing)|Mo[Ee]Gate)$", type(parent).__name__)
        or (own in ("gate", "gating") and any("expert" in each for each in parent._modules))
    ):
        return "a router of experts"
    return None


def check_not_wrapped(model: nn.Module) -> None:
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InputError(
            "DistributedDataParallel would keep the old weights; swap layers before wrapping"
        )


def _obstacle(module: Any) -> str | None:
    if type(module) is not nn.Linear and not is_conv1d(type(module)):
        return f"it is a {type(module).__name__}, whose weight may be used in other ways"
    if not isinstance(module.weight, nn.Parameter):
        return "its weight is computed; after torch.nn.utils.prune, call prune.remove"
    if _has_hooks(module):
        return "it has hooks, which would be lost"
    if module._buffers or module._modules or module._parameters.keys() - {"weight", "bias"}:
        return "it has more than a weight and a bias, which would be lost"
    if type(module.weight) is not nn.Parameter or module.weight.dtype not in DTYPES:
        return "its weight is no plain floating-point tensor"
    return "its weight is empty" if module.weight.numel() == 0 else None


def _all_ties(model: nn.Module) -> list[Tie]:
    if isinstance(model, nn.Linear):
        raise InputError("a layer cannot be swapped for itself; see BlockSparseLinear.from_dense")
    owners = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    ties: dict[int, Tie] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or is_conv1d(type(module)):
            obstacle = _obstacle(module)
            key = id(module if obstacle else module.weight)
            ties.setdefault(key, Tie({}, obstacle)).modules[name] = module
    for key, tie in ties.items():
        own = [f"{name}.weight" for name in tie.modules]
        if others := [name for name in owners[key] if name not in own]:
            tie.obstacle = f"its weight is tied to {others[0]}, which stays dense"
        elif len({type(module) for module in tie.modules.values()}) > 1:
            tie.obstacle = "its weight is tied to a layer that reads it transposed"
    return list(ties.values())


def _update_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        for kind, switch in _FAST_PATHS:
            if not isinstance(module, kind):
                continue
            own = vars(module)
            if distinct_layers(module):
                own.setdefault("_maskforge_fast_path", own[switch])
                own[switch] = False
            else:
                own[switch] = own.pop("_maskforge_fast_path", own[switch])


def _patterns(model: nn.Module, argument: str, given: str | Sequence[str]) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            deeper = any(_matches(name, [f"*.{pattern}"]) for name in names)
            hint = f"; did you mean '*.{pattern}'?" if deeper else "; see named_modules()"
            raise InputError(f"{argument} has {pattern!r}, which names no module{hint}")
    return patterns


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern also covers the modules below the one that it names."""
    return any(
        fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
    )


def find_ties(
    model: nn.Module,
    include: str | Sequence[str],
    exclude: str | Sequence[str],
    *,
    is_pruned: bool,
    is_masked: bool,
) -> list[Tie]:
    """The model's dense weights. Each that is to stay dense has an obstacle."""
    check_not_wrapped(model)
    ties = _all_ties(model)
    include, exclude = _patterns(model, "include", include), _patterns(model, "exclude", exclude)
    by_name = [pattern for pattern in include if not pattern.endswith("*")]
    for tie in ties:
        left = [n for n in tie.modules if not _matches(n, include) or _matches(n, exclude)]
        if len(left) == len(tie.modules):
            tie.obstacle = "it is excluded"
        elif left:
            tie.obstacle = f"it is tied to {left[0]}, which is excluded"
        elif not tie.obstacle and not is_masked and tie.matrix.is_meta:
            tie.obstacle = "it has no values"
        elif not tie.obstacle and is_pruned:
            for name in tie.modules:
                is_named = any(fnmatch.fnmatchcase(name, pattern) for pattern in by_name)
                if not is_named and (role := _role(model, name)):
                    tie.obstacle = f"it is {role}; name it in `include` to prune it"
    return ties


def convert(model: nn.Module, chosen: Mapping[Tie, Mask]) -> None:
    for tie, mask in chosen.items():
        tie.convert(model, mask)
        tie.modules.clear()  # frees the dense weight
    _update_fast_paths(model)


@torch.no_grad()
def densify(model: nn.Module) -> None:
    """Swaps each `BlockSparseLinear` for a dense layer of its former class, with its values."""
    if isinstance(model, BlockSparseLinear):
        raise InputError("a layer cannot be swapped for itself; see its to_dense()")
    check_not_wrapped(model)
    for name, layer in model.named_modules():
        if isinstance(layer, BlockSparseLinear):
            layer._check_whole("densify it")
            if _has_hooks(layer):
                raise InputError(f"{name} has hooks, which would be lost; remove them first")
    weights: dict[Tensor, nn.Parameter] = {}
    made: dict[nn.Module, nn.Module] = {}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(layer, BlockSparseLinear):
            continue
        if layer not in made:
            transposed = is_conv1d(layer._dense_class)
            if layer.weight not in weights:
                values = layer.to_dense().T.contiguous() if transposed else layer.to_dense()
                trained = layer.weight.requires_grad or (
                    layer.frozen and getattr(layer._sparsity.thaw, "is_trained", True)
                )
                weights[layer.weight] = nn.Parameter(values, trained)
            with torch.device("meta"):
                dense = layer._dense_class(*layer.mask.shape[:: 1 if transposed else -1])
            dense.register_parameter("weight", weights[layer.weight])
            dense.register_parameter("bias", layer.bias)
            made[layer] = dense.train(layer.training)
            note_replaced(layer.weight, name, dense)
        _replace(model, name, made[layer])
    _update_fast_paths(model)
