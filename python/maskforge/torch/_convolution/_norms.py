"""Folding a frozen batch norm into the convolution before it, and taking it out again."""

import collections
import copy
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._calibration._equivalence import overwrite
from .._models._swaps import has_hooks, replace

_TENSORS = ("weight", "bias", "running_mean", "running_var")


class FoldedNorm(nn.Identity):
    """Stands where a batch norm was, which it keeps out of the model's sight for `densify`."""

    def __init__(self, norm: nn.Module, convolution: str, had_bias: bool) -> None:
        super().__init__()
        self.former, self.convolution, self.had_bias = [norm], convolution, had_bias


def is_batch_norm(module: Any) -> bool:
    """PyTorch's, or the always frozen kind of torchvision and transformers."""
    is_known = type(module) in (nn.BatchNorm1d, nn.BatchNorm2d)
    return (is_known or type(module).__name__.endswith("FrozenBatchNorm2d")) and all(
        isinstance(getattr(module, name, None), Tensor) for name in _TENSORS
    )


def is_frozen(norm: nn.Module) -> bool:
    return not (norm.training and isinstance(norm, nn.modules.batchnorm._BatchNorm))


class _CallTracer(fx.Tracer):
    def is_leaf_module(self, *_: Any) -> bool:
        return True


def _nodes_of(module: nn.Module) -> list[fx.Node]:
    """What its own `forward` does; none if that depends on the data. It runs on a shallow copy."""
    if "forward" in vars(module):
        return []
    twin = copy.copy(module)
    vars(twin).update(
        {key: copy.copy(x) for key, x in vars(twin).items() if type(x) in (dict, list)}
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [*_CallTracer().trace(twin).nodes]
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
    """The names of the batch norms that could be folded into those, by the convolutions' names."""
    counts = collections.Counter(each for _, each in model.named_modules(remove_duplicate=False))
    traces: dict[nn.Module, list[fx.Node]] = {}

    def trace(module: nn.Module) -> list[fx.Node]:
        if module not in traces:
            traces[module] = _nodes_of(module)
        return traces[module]

    found = {}
    for name in convolutions:
        path, dot, own = name.rpartition(".")
        parent = model.get_submodule(path)
        norms = {key: x for key, x in parent.named_children() if is_batch_norm(x)}
        reader = _only_reader(trace(parent), own) if norms else None
        if reader not in norms or has_hooks(norms[reader]):
            continue
        if path and isinstance(parent, nn.Sequential):  # whose holder may call its layers itself
            above, _, step = path.rpartition(".")
            nodes = trace(model.get_submodule(above))
            is_reached = _uses(nodes, f"{step}.{own}") or _uses(nodes, f"{step}.{reader}")
            if is_reached and _only_reader(nodes, f"{step}.{own}") != f"{step}.{reader}":
                continue
        if counts[norms[reader]] == counts[model.get_submodule(name)] == 1:
            found[name] = f"{path}{dot}{reader}"
    return found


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
    """Into a convolution that is still dense."""
    layer: Any = model.get_submodule(convolution)
    weight = layer.weight.detach()
    scale, shift = _scale_and_shift(model.get_submodule(name), weight.dim() - 2)
    if layer.bias is not None:
        shift += scale * layer.bias.to(shift)
    drop_norm(model, convolution, name)
    layer.bias.copy_(shift)
    scaled = weight.to(scale) * scale.view(-1, *[1] * (weight.dim() - 1))
    overwrite(weight, scaled.to(weight))


@torch.no_grad()
def unfold(model: nn.Module) -> None:
    """Puts the norms back, as ones that only add the bias which the convolution did not have."""
    for name, folded in [*model.named_modules()]:
        if not isinstance(folded, FoldedNorm):
            continue
        layer = getattr(model.get_submodule(name.rpartition(".")[0]), folded.convolution)
        norm: Any = folded.former[0].to_empty(device=layer.weight.device).to(layer.weight.dtype)
        for key, tensor in norm.state_dict().items():
            tensor.fill_(key in ("weight", "running_var"))
        if not layer.weight.is_meta:
            norm.weight.copy_(1 / _scale_and_shift(norm, len(layer.kernel_size))[0])
        if not folded.had_bias:
            norm.bias.copy_(layer.bias)
            layer.bias = None
        replace(model, name, norm.train(folded.training))
