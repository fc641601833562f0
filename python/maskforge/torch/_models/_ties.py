"""A model's dense weights, each with the layers that share it."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..._errors import InputError
from ..._mask import Mask
from .._composites._base import Composite
from .._composites._experts import DenseExperts, grouped_like, masks_of_stack
from .._composites._opening import Opening
from .._convolution._layer import sparse_like
from .._convolution._window import as_matrix
from .._experts import MAX_EXPERTS
from .._layer import BlockSparseLinear
from .._operands import DTYPES
from .._saved import is_conv1d
from .._tracking._module import HeldModule
from .._tracking._optimizers import note_replaced
from ._swaps import has_hooks, replace

_PLAIN_SUBCLASSES = ("transformers.models.falcon.modeling_falcon.FalconLinear",)
_OUT_PROJECTION = nn.modules.linear.NonDynamicallyQuantizableLinear


@dataclasses.dataclass(eq=False)
class Tie:
    """The dense layers that share one weight, under all their names.

    Attributes:
        opening: Of the closed module that the layers are a part of. It does not call them.
        width: Of the blocks, to which each tap of a convolution's matrix is filled up.
    """

    modules: dict[str, Any]
    obstacle: str | None = None
    opening: Opening | None = None
    width: int = 1

    @property
    def first(self) -> Any:
        return next(iter(self.modules.values()))

    @property
    def matrix(self) -> Tensor:
        """[outputs, inputs]. Experts lie one below the other."""
        if isinstance(self.first, DenseExperts):
            return self.first.to_dense().detach().flatten(0, 1)
        weight: Tensor = self.first.weight.detach()
        if is_convolution(self.first):
            return as_matrix(weight, self.width)
        return weight.T if is_conv1d(type(self.first)) else weight

    def convert(self, model: nn.Module, mask: Mask) -> None:
        first, name = self.first, next(iter(self.modules))
        if isinstance(first, DenseExperts):
            experts = grouped_like(first, masks_of_stack(mask, first.out_features), first.weight)
            experts.copy_dense(first.to_dense())
            self.swap(model, {first: experts})
            return
        convolves = is_convolution(first)
        shared = (
            sparse_like(first, mask)
            if convolves
            else BlockSparseLinear.from_dense(self.matrix, mask)
        )
        shared.weight.requires_grad_(first.weight.requires_grad)
        shared._sparsity.name = name
        made: dict[nn.Module, BlockSparseLinear] = {}
        for module in dict.fromkeys(self.modules.values()):
            layer = shared
            if made:
                layer = (
                    sparse_like(module, mask)
                    if convolves
                    else BlockSparseLinear(mask, False, device="meta")
                )
            layer.weight, layer.bias = shared.weight, module.bias
            layer._dense_class = type(module)
            layer._sparsity = shared._sparsity
            layer._attach()
            made[module] = layer
        shared._sparsity.copies.join((name.removeprefix("module."), mask.shape))
        shared._sparsity.copies.watch()
        self.swap(model, made)

    def swap(self, model: nn.Module, made: Mapping[Any, nn.Module]) -> None:
        """Puts its successor in the place of each module, and lets go of the old weight."""
        name, weight = next(iter(self.modules)), getattr(self.first, "weight", None)
        if self.opening is not None:
            self.opening.open()
            weight = self.opening.weights.pop(name.rpartition(".")[2], weight)
        for own, module in self.modules.items():
            replace(model, own, made[module].train(module.training))
        if isinstance(weight, nn.Parameter):
            note_replaced(weight, name, made[self.first])
        self.modules.clear()


def is_dense_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | DenseExperts) or is_conv1d(type(module))


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d | nn.Conv2d)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def parent_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def role_of(model: nn.Module, name: str) -> str | None:
    """Of a layer that is small, or on which the model depends too much to change it."""
    if re.search(r"(^|[._])lora([._]|$)", name, re.IGNORECASE):
        return "part of a LoRA adapter"
    if re.search(r"(^|\.)(adapters?|adapter_layer|prompt_encoder|modules_to_save)\.", name):
        return "part of an adapter"
    path, _, own = name.removesuffix(".base_layer").rpartition(".")
    parent = model.get_submodule(path)
    if (
        re.search(r"(^|[._])router([._]|$)", name)
        or re.search(r"(Router|TopK\w*Gat(e|ing)|Mo[Ee]Gate)$", type(parent).__name__)
        or (own in ("gate", "gating") and any("expert" in each for each in parent._modules))
    ):
        return "a router of experts"
    return None


def adapter_obstacle(parent: nn.Module) -> str | None:
    if "base_layer" not in parent._modules or not hasattr(parent, "adapter_layer_names"):
        return None
    is_lora = type(parent).__name__ in ("Linear", "LoraLinear") and hasattr(parent, "lora_A")
    if not is_lora or vars(parent).get("lora_variant"):
        return "its adapter is no plain LoRA, and needs a dense weight"
    return "its adapter is merged, and could not be taken out again" if parent.merged else None


def _obstacle(module: Any, parent: Any, opening: Opening | None) -> str | None:
    is_called = opening is not None or isinstance(parent, Composite)
    if not (
        type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d, DenseExperts)
        or is_conv1d(type(module))
        or f"{type(module).__module__}.{type(module).__name__}" in _PLAIN_SUBCLASSES
        or (type(module) is _OUT_PROJECTION and is_called)
    ):
        return f"it is a {type(module).__name__}, whose weight may be used in other ways"
    if is_convolution(module) and "base_layer" in parent._modules:
        return "it is a convolution with an adapter"
    if is_convolution(module) and module.groups > 1:
        return f"it is a grouped convolution: its {module.groups} groups are block-sparse already"
    if not isinstance(module.weight, nn.Parameter):
        return "its weight is computed; after torch.nn.utils.prune, call prune.remove"
    if has_hooks(module):
        return "it has hooks, which would be lost"
    if module._buffers or module._modules or module._parameters.keys() - {"weight", "bias"}:
        return "it has more than a weight and a bias, which would be lost"
    if type(module.weight) is not nn.Parameter or module.weight.dtype not in DTYPES:
        return "its weight is no plain floating-point tensor"
    if isinstance(module, DenseExperts) and module.experts > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    return "its weight is empty" if module.weight.numel() == 0 else adapter_obstacle(parent)


def _other_matrices(model: nn.Module, known: set[int], layers: set[nn.Module]) -> Iterator[Tie]:
    """So that nothing large stays dense without a word."""
    for name, module in model.named_modules():
        is_layer = (
            module in layers
            or is_dense_layer(module)
            or isinstance(module, HeldModule | nn.Embedding)
        )
        for key, weight in () if is_layer else module.named_parameters(recurse=False):
            convolves = isinstance(module, nn.modules.conv._ConvNd) and key == "weight"
            is_matrix = weight.dim() > 1 and re.search(
                r"(weight|proj|^w|^[qkvor]\d?$)(?!.*bias)", key
            )
            if id(weight) in known or not is_matrix or isinstance(module, nn.LayerNorm):
                continue
            own = name if key == "weight" and name else joined(name, key)
            role = "a convolution" if convolves else role_of(model, joined(name, key))
            reason = f"it is {role}" if role else f"{type(module).__name__} uses it in its own way"
            yield Tie({own: module}, reason)


def all_ties(model: nn.Module, convolutions: bool = False) -> list[Tie]:
    """With the obstacles that no argument can lift."""
    if isinstance(model, nn.Linear):
        raise InputError("a layer cannot be swapped for itself; see BlockSparseLinear.from_dense")
    owners = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    openings = {module: Opening.of(module) for module in model.modules()}
    ties: dict[int, Tie] = {}
    held: dict[Tie, tuple[int, list[str]]] = {}  # the parameter, and its names in the layers

    def add(name: str, module: Any, parent: nn.Module, weight: Any, key: str) -> None:
        obstacle = _obstacle(module, parent, opening := openings[parent])
        if opening is not None:
            obstacle = obstacle or adapter_obstacle(parent_of(model, name.rpartition(".")[0]))
        tie = ties.setdefault(id(module if obstacle else module.weight), Tie({}, obstacle, opening))
        tie.modules[name] = module
        if not obstacle:
            held.setdefault(tie, (id(weight), []))[1].append(key)

    for name, module in model.named_modules(remove_duplicate=False):
        if is_dense_layer(module) or (convolutions and name and is_convolution(module)):
            add(name, module, parent_of(model, name), module.weight, f"{name}.weight")
        elif opening := openings[module]:
            for own, part in opening.parts.items():
                key = joined(name, opening.sources[own].weight)
                add(joined(name, own), part, module, opening.weights[own], key)
    for tie, (weight, keys) in held.items():
        if others := [name for name in owners[weight] if name not in keys]:
            tie.obstacle = f"its weight is tied to {others[0]}, which stays dense"
        elif len({type(module) for module in tie.modules.values()}) > 1:
            tie.obstacle = "its weight is tied to a layer that reads it transposed"
        elif tie.opening and len(set(tie.modules.values())) > 1:
            tie.obstacle = f"its weight is tied to {keys[-1]}"
    known = {
        id(each) for opening in openings.values() if opening for each in opening.weights.values()
    }
    layers = {each for tie in ties.values() for each in tie.modules.values()}
    return [*ties.values(), *_other_matrices(model, known, layers)]
