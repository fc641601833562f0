"""Folding a frozen batch norm into the convolution before it, and taking it out again."""

import collections
import copy
import functools
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from .. import _blocks
from .._calibration._equivalence import overwrite
from .._models._readers import CONTAINERS, is_reached
from .._models._swaps import has_hooks, replace

_NEUTRAL = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}


class FoldedNorm(nn.Identity):
    """Stands where a batch norm was, which it keeps out of the model's sight for `densify`."""

    def __init__(self, norm: nn.Module, convolution: str, had_bias: bool) -> None:
        super().__init__()
        self.former, self.convolution, self.had_bias = [norm], convolution, had_bias

    def train(self, mode: bool = True) -> "FoldedNorm":
        if mode and not self.training and _can_learn(self.former[0]):
            warnings.warn(
                "the model's batch norms are folded into its convolutions, so it trains without "
                "them; to keep them, give sparsify fold_norms=False",
                stacklevel=1,  # so that it is shown once
            )
        return super().train(mode)


def is_batch_norm(module: Any) -> bool:
    """PyTorch's, or the always frozen kind of torchvision and transformers."""
    is_known = type(module) in (nn.BatchNorm1d, nn.BatchNorm2d)
    return (is_known or type(module).__name__.endswith("FrozenBatchNorm2d")) and all(
        isinstance(getattr(module, name, None), Tensor) for name in _NEUTRAL
    )


def _can_learn(norm: nn.Module) -> bool:
    return isinstance(norm, nn.modules.batchnorm._BatchNorm)


class _CallTracer(fx.Tracer):
    proxy_buffer_attributes = True  # or `forward` could write to the real ones

    def is_leaf_module(self, *_: Any) -> bool:
        return True


def _trace(module: nn.Module, training: bool, arguments: dict[str, Any]) -> list[fx.Node]:
    """It runs on a shallow copy. What `forward` keeps there counts as used."""
    twin = copy.copy(module)
    own = vars(twin)
    own |= {key: copy.copy(x) for key, x in own.items() if type(x) in (dict, list)}
    twin.training = training
    graph = _CallTracer().trace(twin, arguments)
    graph.output([each.node for each in tree_leaves(own) if isinstance(each, fx.Proxy)])
    return [*graph.nodes]


def _traces(module: nn.Module) -> list[list[fx.Node]]:
    """Of its own `forward` in both modes, with and without its optional arguments.

    There are none if what it does depends on the data.
    """
    if "forward" in vars(module):
        return []
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        calls = [{}, defaults] if defaults else [{}]
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            return [_trace(module, mode, call) for mode in (False, True) for call in calls]
    except Exception:
        return []


def _uses(nodes: Iterable[fx.Node], name: str) -> list[fx.Node]:
    """The calls of a module, and the reads of its tensors."""
    named = (each for each in nodes if each.op in ("call_module", "get_attr"))
    return [each for each in named if f"{each.target}.".startswith(f"{name}.")]


def _only_reader(nodes: list[fx.Node], name: str) -> str | None:
    """The module that alone gets the named one's output, and gets nothing else."""
    calls = _uses(nodes, name)
    if len(calls) != 1 or calls[0].op != "call_module" or len(calls[0].users) != 1:
        return None
    (user,) = calls[0].users
    is_alone = user.op == "call_module" and _uses(nodes, str(user.target)) == [user]
    return str(user.target) if is_alone else None


def norms_after(model: nn.Module, convolutions: Iterable[str]) -> dict[str, str]:
    """By their names, the batch norms to which their own parents alone pass their outputs."""
    traces, found = functools.cache(_traces), {}
    for name in convolutions:
        path, dot, own = name.rpartition(".")
        parent = model.get_submodule(path)
        if norms := {key for key, each in parent.named_children() if is_batch_norm(each)}:
            readers = {_only_reader(nodes, own) for nodes in traces(parent)}
            if len(readers) == 1 and readers <= norms:
                found[name] = f"{path}{dot}{readers.pop()}"
    return found


def foldable(model: nn.Module, convolutions: Iterable[str]) -> dict[str, str]:
    """Those of `norms_after` that are frozen, and that no other code of the model can get at."""
    counts = collections.Counter(each for _, each in model.named_modules(remove_duplicate=False))
    traces = functools.cache(_traces)

    def is_taken_apart(*pair: str) -> bool:
        steps = pair[0].split(".")
        depth = len(steps) - 1
        while depth and isinstance(model.get_submodule(".".join(steps[:depth])), CONTAINERS):
            depth -= 1
        if depth == len(steps) - 1:
            return any(is_reached(model, each, is_traced=True, by_calls=True) for each in pair)
        # The holder of a container may walk, index or slice it.
        own = traces(model.get_submodule(".".join(steps[:depth])))
        first, second = (each.split(".", depth)[-1] for each in pair)
        used = (nodes for nodes in own if _uses(nodes, first) or _uses(nodes, second))
        return any(_only_reader(nodes, first) != second for nodes in used) or is_reached(
            model, ".".join(steps[: depth + 1]), is_traced=bool(own), by_calls=False
        )

    def may_fold(convolution: str, name: str) -> bool:
        norm = model.get_submodule(name)
        return (
            not (norm.training and _can_learn(norm))
            and not has_hooks(norm)
            and counts[norm] == counts[model.get_submodule(convolution)] == 1
            and not is_taken_apart(convolution, name)
        )

    return dict(pair for pair in norms_after(model, convolutions).items() if may_fold(*pair))


def _scale_and_shift(norm: Any, dimensions: int) -> tuple[Tensor, Tensor]:
    """From its outputs for 0 and 1, since not every kind tells its epsilon."""
    wide = copy.deepcopy(norm).to("cpu", torch.float64).eval()
    inputs = torch.arange(2, dtype=torch.float64, device="cpu")[:, None].repeat(1, len(wide.weight))
    shift, one = wide(inputs.view(*inputs.shape, *[1] * dimensions)).flatten(1)
    return one - shift, shift


def drop_norm(model: nn.Module, convolution: str, name: str) -> None:
    """Makes room for a folded norm's values: the convolution gets a bias of its own."""
    layer: Any = model.get_submodule(convolution)
    norm: Any = model.get_submodule(name)
    folded = FoldedNorm(norm, convolution.rpartition(".")[2], layer.bias is not None)
    is_trained = norm.bias.requires_grad or (folded.had_bias and layer.bias.requires_grad)
    layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_channels), is_trained)
    replace(model, name, folded.train(norm.training))


@torch.no_grad()
def fold(model: nn.Module, convolution: str, name: str) -> None:
    """Into one that has just been converted, whose values are its own and in BSR order."""
    layer: Any = model.get_submodule(convolution)
    scale, shift = _scale_and_shift(model.get_submodule(name), len(layer.kernel_size))
    if layer.bias is not None:
        shift += scale * layer.bias.to(shift)
    drop_norm(model, convolution, name)
    layer.bias.copy_(shift)
    scales = _blocks.gather(scale[:, None].expand(layer.mask.shape), layer.mask, layer.capacity)
    overwrite(layer.weight, layer.weight.to(scales) * scales)


def folded_in(model: nn.Module) -> dict[str, str]:
    """The convolutions, by the names of the norms that they have taken in."""
    return {
        name: "".join(name.rpartition(".")[:2]) + module.convolution
        for name, module in model.named_modules()
        if isinstance(module, FoldedNorm)
    }


def _make_neutral(norm: nn.Module, channels: Tensor | slice) -> None:
    for key, value in _NEUTRAL.items():
        getattr(norm, key)[channels] = value


@torch.no_grad()
def restore_norm(model: nn.Module, convolution: str, name: str) -> None:
    """Undoes `drop_norm`. The caller sees to the values."""
    layer: Any = model.get_submodule(convolution)
    folded: Any = model.get_submodule(name)
    norm = copy.deepcopy(folded.former[0])
    if norm.weight.is_meta:
        for tensor in norm.to_empty(device="cpu").state_dict().values():
            tensor.zero_()
        _make_neutral(norm, slice(None))
    if not folded.had_bias:
        layer.bias = None
    replace(model, name, norm.to(layer.weight).train(folded.training))


def _divide_out(layer: Any, norm: Any, weight: Tensor, bias: Tensor) -> Tensor:
    """Has the pair compute what the weight and bias do. True for the channels where it cannot."""
    scale, shift = _scale_and_shift(norm, weight.dim() - 2)
    layer.weight.copy_(weight / scale.view(-1, *[1] * (weight.dim() - 1)))
    if layer.bias is None:
        own = norm.bias.copy_(norm.bias.to(bias) + bias - shift)
    else:
        own = layer.bias.copy_((bias - shift) / scale)
    lost: Tensor = ~(layer.weight.isfinite().flatten(1).all(1) & own.isfinite())
    return lost


@torch.no_grad()
def unfold(model: nn.Module) -> None:
    """Puts the norms back after convolutions that are dense again, and keeps their function."""
    for name, convolution in folded_in(model).items():
        layer: Any = model.get_submodule(convolution)
        tensors = layer.weight, layer.bias
        restore_norm(model, convolution, name)
        if layer.weight.is_meta:
            continue
        if layer.bias is not None:  # which a state dict may share
            layer.bias = copy.deepcopy(layer.bias)
        norm = model.get_submodule(name)
        weight, bias = (each.to("cpu", torch.float64, copy=True) for each in tensors)
        if (lost := _divide_out(layer, norm, weight, bias)).any():  # by a scale of zero
            _make_neutral(norm, lost)
            _divide_out(layer, norm, weight, bias)
