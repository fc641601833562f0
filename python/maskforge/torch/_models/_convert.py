"""Swapping a model's dense layers for block-sparse ones, and back."""

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _native
from ..._errors import InputError
from ..._mask import Mask, Sides
from .. import _blocks
from .._layer import BlockSparseLinear, distinct_layers
from .._operands import DTYPES
from .._saved import is_conv1d
from .._tracking._optimizers import note_replaced
from ._ranking import Scope, check_scope, check_share, strongest

_DEFAULT_BLOCK = 32

# These read their layers' weights as matrices on a fast path, unless the attribute is false.
_FAST_PATHS = (
    (nn.TransformerEncoderLayer, "activation_relu_or_gelu"),
    (nn.TransformerEncoder, "use_nested_tensor"),
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What `sparsify` did, by the layers' names. It prints as a table."""

    converted: dict[str, Mask]
    skipped: dict[str, str]  # with the reason

    def __str__(self) -> str:
        width = max(map(len, [*self.converted, *self.skipped]), default=0)
        lines = [
            f"{name:<{width}}  {mask.shape[0]}x{mask.shape[1]} in blocks of "
            f"{mask.block[0]}x{mask.block[1]}, {mask.density:.1%} stored"
            for name, mask in self.converted.items()
        ]
        lines += [f"{name:<{width}}  skipped: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([*lines, f"{len(self.converted)} converted, {len(self.skipped)} skipped"])


@dataclasses.dataclass(eq=False)
class _Tie:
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


def _find_ties(model: nn.Module) -> list[_Tie]:
    if isinstance(model, nn.Linear):
        raise InputError("a layer cannot be swapped for itself; see BlockSparseLinear.from_dense")
    owners = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    ties: dict[int, _Tie] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or is_conv1d(type(module)):
            obstacle = _obstacle(module)
            key = id(module if obstacle else module.weight)
            ties.setdefault(key, _Tie({}, obstacle)).modules[name] = module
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


def _masks_by_magnitude(
    ties: list[_Tie], block: tuple[int, int], density: float, scope: Scope
) -> dict[_Tie, Mask]:
    for tie in ties:
        if any(side < least for side, least in zip(tie.matrix.shape, block, strict=True)):
            tie.obstacle = "it is narrower than a block"
    ties = [tie for tie in ties if not tie.obstacle]
    scores = [_blocks.grid_norms(tie.matrix, block) for tie in ties]
    kept = strongest(scores, [len(own) for own in scores], density, scope)
    return {
        tie: Mask._of_places((tie.matrix.shape[0], tie.matrix.shape[1]), block, places)
        for tie, places in zip(ties, kept, strict=True)
    }


def _masks_from_zeros(
    ties: list[_Tie], block: Sides | None, max_density: float
) -> dict[_Tie, Mask]:
    masks = {}
    for tie in ties:
        share = _blocks.count_non_zero(tie.matrix) / tie.matrix.numel()
        if share == 0:
            tie.obstacle = "it has no value but zero"
            continue
        if share > max_density:
            tie.obstacle = f"it is dense: {share:.1%} of its values are not zero"
            continue
        if block is None:
            mask = Mask(tie.matrix)
        else:
            grid = _blocks.non_zero_grid(tie.matrix, _native.pair("block", block))
            mask = Mask.from_grid(grid, block, tie.matrix.shape)
        if mask.density > max_density:
            tie.obstacle = f"it is dense: {mask.density:.1%} of its blocks are stored"
        else:
            masks[tie] = mask
    return masks


def _masks_as_given(ties: list[_Tie], masks: Mapping[str, Mask]) -> dict[_Tie, Mask]:
    by_name = {name: tie for tie in ties for name in tie.modules}
    chosen: dict[_Tie, Mask] = {}
    for name, mask in masks.items():
        tie = by_name.get(name)
        if tie is None or tie.obstacle:
            reason = tie.obstacle if tie else "the model has no such dense layer"
            raise InputError(f"cannot convert {name!r}: {reason}")
        if not isinstance(mask, Mask) or tie.matrix.shape != mask.shape:
            raise InputError(f"{name!r} is {tuple(tie.matrix.shape)}, but got {mask!r:.80}")
        if chosen.setdefault(tie, mask) != mask:
            raise InputError(f"{name!r} is tied to a layer with another mask")
    for tie in ties:
        if tie not in chosen:
            tie.obstacle = tie.obstacle or "it was given no mask"
    return chosen


def sparsify(
    model: nn.Module,
    block: Sides | None = None,
    density: float | None = None,
    *,
    scope: Scope = "layer",
    masks: Mapping[str, Mask] | None = None,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    max_density: float = 0.9,
) -> Report:
    """Swaps the model's `nn.Linear` and Hugging Face `Conv1D` layers for `BlockSparseLinear`.

    Tied layers stay tied. One that is tied to something else, such as an embedding, stays dense.
    So do routers and LoRA adapters, unless `include` or `masks` names them. Make the optimiser
    afterwards.

    Args:
        block: By default 32 with `density`, and otherwise detected for each layer.
        density: Keeps this share of the blocks, those of the largest norm. Without it, the blocks
            that are all zeros are dropped, so the model computes what it did.
        scope: Whether `density` holds for each layer, or for all together.
        masks: In place of `block` and `density`: the mask of each layer to convert, by its name.
        include, exclude: Shell patterns for the names of layers, or of modules that hold them.
        max_density: Without `density`, layers with more of their blocks stored stay dense.
    """
    check_scope(scope)
    check_share("max_density", max_density)
    check_not_wrapped(model)
    ties = _find_ties(model)
    include, exclude = _patterns(model, "include", include), _patterns(model, "exclude", exclude)
    by_name = [pattern for pattern in include if not pattern.endswith("*")]
    for tie in ties:
        left = [n for n in tie.modules if not _matches(n, include) or _matches(n, exclude)]
        if len(left) == len(tie.modules):
            tie.obstacle = "it is excluded"
        elif left:
            tie.obstacle = f"it is tied to {left[0]}, which is excluded"
        elif not tie.obstacle and masks is None and tie.matrix.is_meta:
            tie.obstacle = "it has no values"
        elif not tie.obstacle and density is not None:
            for name in tie.modules:
                is_named = any(fnmatch.fnmatchcase(name, pattern) for pattern in by_name)
                if not is_named and (role := _role(model, name)):
                    tie.obstacle = f"it is {role}; name it in `include` to prune it"
    open_ties = [tie for tie in ties if not tie.obstacle]
    if masks is not None:
        if block is not None or density is not None:
            raise InputError("give either masks, or block and density")
        chosen = _masks_as_given(ties, masks)
    elif density is not None:
        check_share("the density", density)
        sides = _native.pair("block", _DEFAULT_BLOCK if block is None else block)
        chosen = _masks_by_magnitude(open_ties, sides, density, scope)
    else:
        chosen = _masks_from_zeros(open_ties, block, max_density)

    report = Report(
        {name: mask for tie, mask in chosen.items() for name in tie.modules},
        {name: tie.obstacle for tie in ties if tie.obstacle for name in tie.modules},
    )
    for tie, mask in chosen.items():
        tie.convert(model, mask)
        tie.modules.clear()  # frees the dense weight
    _update_fast_paths(model)
    return report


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
