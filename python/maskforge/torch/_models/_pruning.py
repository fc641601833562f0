"""Changing masks while a model trains."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from ... import _native
from ..._errors import Error, InputError
from ..._mask import Mask
from .. import _blocks
from .._convolution import _products
from .._convolution._window import Window
from .._layer import BlockSparseLinear, distinct_layers
from .._linear._live import LivePass
from .._linear._products import run_weight_gradient
from .._operands import gradient_dtype
from .._tracking._distributed import from_first_rank
from .._tracking._optimizers import Optimizers, check, optimizer_list
from .._tracking._slots import Slots
from ._ranking import Scope, check_scope, check_share, largest, strongest

_LAST_STEP = 2**63


def _changeable(model: nn.Module) -> list[BlockSparseLinear]:
    layers = [layer for layer in distinct_layers(model) if not layer.frozen]
    if not layers:
        raise InputError("the model has no block-sparse layer that is not frozen; call sparsify")
    for layer in layers:
        layer._check_changeable()
    return layers


def _group_of(layer: BlockSparseLinear, given: Any) -> Any:
    return layer._sparsity.group if given is None else given


def _magnitudes(layer: BlockSparseLinear) -> NDArray[np.float64]:
    """In BSR order."""
    slots = layer._slots()
    with torch.inference_mode(layer.weight.is_inference()), torch.no_grad():
        values = layer._whole_values()
        if any(
            side % block for side, block in zip(slots.mask.shape, slots.mask.block, strict=True)
        ):
            _blocks.clear_padding(values := values.clone(), slots)
        return _blocks.on_host(_blocks.norms(values))[slots.of_blocks]


def _absent_places(mask: Mask) -> NDArray[np.int64]:
    return np.flatnonzero(~mask.to_grid())


def _change(
    layer: BlockSparseLinear, places: NDArray[np.int64], optimizer: Optimizers, group: Any
) -> None:
    mask = from_first_rank(
        layer.mask._with_places(places), layer.weight.device, _group_of(layer, group)
    )
    if mask != layer.mask:
        layer.set_mask(mask, optimizer)


def prune(
    model: nn.Module,
    density: float,
    optimizer: Optimizers = None,
    *,
    scope: Scope = "layer",
    group: Any = None,
) -> None:
    """Drops the blocks of the smallest norm, gates included, down to a share of all blocks.

    Args:
        optimizer: As for `BlockSparseLinear.set_mask`.
        scope: Whether `density` holds for each layer, or for all together.
        group: The process group whose ranks all call this, and get the first one's masks. By
            default that of the DistributedDataParallel that holds the model, if one does.
    """
    check_share("the density", density)
    check_scope(scope)
    layers, optimizers = _changeable(model), optimizer_list(optimizer)
    scores = {layer: _magnitudes(layer) for layer in layers}
    keep_strongest(scores, density, optimizers, scope, group)


def keep_strongest(
    scores: Mapping[BlockSparseLinear, NDArray[np.float64]],
    density: float,
    optimizer: Optimizers,
    scope: Scope = "layer",
    group: Any = None,
) -> None:
    """Each layer's scores are in BSR order."""
    totals = [math.prod(layer.mask.grid) for layer in scores]
    kept = strongest(list(scores.values()), totals, density, scope)
    for layer, own in zip(scores, kept, strict=True):
        _change(layer, layer.mask._places()[own], optimizer, group)


@dataclasses.dataclass(eq=False, repr=False)
class _Schedule:
    """It has no state, so a resumed run needs only the number of its step."""

    model: nn.Module
    optimizer: Optimizers
    _: dataclasses.KW_ONLY
    end: int
    begin: int = 0
    every: int = 100
    group: Any = None

    def __post_init__(self) -> None:
        _changeable(self.model)
        self.optimizer = optimizer_list(self.optimizer)
        for each in self.optimizer:
            check(each)
        self.begin = _native.integer("begin", self.begin, 0, _LAST_STEP)
        self.end = _native.integer("end", self.end, self.begin, _LAST_STEP)
        self.every = _native.integer("every", self.every, 1, _LAST_STEP)

    def due(self, step: int) -> bool:
        """Whether masks change at the end of this step."""
        return self.begin < step <= self.end and (step - self.begin) % self.every == 0

    def _progress(self, step: int) -> float:
        return (step - self.begin) / max(self.end - self.begin, 1) if step < self.end else 1


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class GradualPruning(_Schedule):
    """Lowers the density along a cubic curve, fast at first (Zhu and Gupta, 2017).

        with pruning.step(number):
            loss.backward()
            optimizer.step()

    Args:
        optimizer, scope, group: As for `prune`.
        density: What is left from the step `end` on.
        begin, end, every: It prunes after every so many steps past `begin`, and after `end`.
        initial_density: Where the curve starts.
    """

    density: float
    initial_density: float = 1.0
    scope: Scope = "layer"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share("the density", self.density)
        check_share("the initial density", self.initial_density)
        check_scope(self.scope)

    def due(self, step: int) -> bool:
        return super().due(step) or step == self.end

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Goes around a training step, and prunes afterwards if that is due."""
        yield
        if self.due(number):
            left = max(self.initial_density - self.density, 0) * (1 - self._progress(number)) ** 3
            density = min(self.density + left, 1)
            prune(self.model, density, self.optimizer, scope=self.scope, group=self.group)


class _AbsentGradient:
    """Sums the gradient that a layer's absent blocks would get, with dW under their mask."""

    def __init__(self, layer: BlockSparseLinear) -> None:
        self.layer = layer
        self._kernels: dict[tuple[Any, ...], LivePass] = {}
        self.sums: Tensor | None = None

    def __enter__(self) -> None:
        self._mask = self.layer.mask._with_places(_absent_places(self.layer.mask))
        self._slots = Slots.bsr(self._mask)
        self._kernels = {
            key: kernel for key, kernel in self._kernels.items() if key[2] == self._mask.blocks
        }
        for kernel in self._kernels.values():
            kernel.follow(self._slots)
        self.layer._sparsity.observer = self._add

    def __exit__(self, *error: object) -> None:
        self.layer._sparsity.observer = self.sums = None

    def _zeros(self) -> Tensor:
        weight, mask = self.layer.weight, self._mask
        dtype = gradient_dtype(weight.dtype, torch.float32)
        return torch.zeros((mask.blocks, *mask.block), dtype=dtype, device=weight.device)

    def _add(self, x: Tensor, dy: Tensor, window: Window | None = None) -> None:
        if self.sums is None:
            self.sums = self._zeros()
        mask = self._mask
        if mask.blocks == 0:
            return
        key = (x.device, x.dtype, mask.blocks, window)
        if key not in self._kernels:
            batch = min(max(x.numel() // mask.shape[1], 1), 2**20)
            more: dict[str, Any] = {"batches": [batch], "f32_gradient": self.sums.dtype != x.dtype}
            if window is not None:
                more.update(window.form((x.shape[1], x.shape[2]), (max(len(x), 1),)))
            self._kernels[key] = LivePass(self._slots, "weight_gradient", x.device, x.dtype, **more)
        if window is None:
            run_weight_gradient(self._kernels[key], mask, x, dy, self.sums, accumulate=True)
        else:
            _products.run_weight_gradient(self._kernels[key], x, dy, self.sums, accumulate=True)

    def scores(self, group: Any) -> NDArray[np.float64]:
        """The norm of each block's gradient, summed over the group's ranks."""
        sums = self._zeros() if self.sums is None else self.sums
        self.sums = None
        if group is not None and sums.numel() > 0:
            dist.all_reduce(sums, group=group)
        return _blocks.on_host(_blocks.norms(sums))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Regrowth(_Schedule):
    """Drops each layer's weakest blocks, and grows as many elsewhere, starting from zero.

        with regrowth.step(number):
            loss.backward()
            optimizer.step()

    Args:
        optimizer, group: As for `prune`.
        begin, end, every: Masks change after every so many steps past `begin`, up to `end`.
        fraction: The share of the stored blocks that moves. It falls to 0 along a cosine.
        grow: "gradient" takes the absent blocks with the largest gradient in that step, as RigL
            does (Evci et al., 2020); "random" takes any, as SET does (Mocanu et al., 2018).
        seed: For "random".
    """

    fraction: float = 0.3
    grow: Literal["gradient", "random"] = "gradient"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share("the fraction", self.fraction)
        _native.number_of("way to grow", self.grow, ("gradient", "random"))
        self.seed = _native.integer("the seed", self.seed, 0, 2**64 - 1)
        self._gradients = [_AbsentGradient(layer) for layer in _changeable(self.model)]

    def due(self, step: int) -> bool:
        """Whether masks change at the end of this step. To grow by gradient, run it uncaptured."""
        return super().due(step) and step < self.end

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Goes around a training step with all its backward passes, and moves blocks if due."""
        if not self.due(number):
            yield
            return
        # A new block would stay zero in a layer that is not trained.
        gradients = [each for each in self._gradients if each.layer.weight.requires_grad]
        layers = [each.layer for each in gradients]
        if self.grow == "random":
            yield
            random = np.random.default_rng([self.seed, number])
            scores = [1 + random.random(len(_absent_places(layer.mask))) for layer in layers]
        else:
            with contextlib.ExitStack() as stack:
                for gradient in gradients:
                    stack.enter_context(gradient)
                yield
                if all(each.sums is None for each in gradients):
                    raise Error(
                        f"step {number} computed no gradient to grow by; call backward() inside "
                        "the `with`, and replay no graph when due() is true"
                    )
                scores = [each.scores(_group_of(each.layer, self.group)) for each in gradients]
        self._move(layers, scores, number)

    def _move(
        self, layers: Sequence[BlockSparseLinear], scores: Sequence[NDArray[np.float64]], step: int
    ) -> None:
        fraction = self.fraction * (1 + math.cos(math.pi * self._progress(step))) / 2
        for layer, own in zip(layers, scores, strict=True):
            mask = layer.mask
            # After an overflow, as under loss scaling, the scores say nothing.
            wanted = int(np.count_nonzero(own)) if np.isfinite(own).all() else 0
            count = min(round(fraction * mask.blocks), wanted)
            kept = mask._places()[largest(_magnitudes(layer), mask.blocks - count)]
            grown = _absent_places(mask)[largest(own, count)]
            _change(layer, np.concatenate([kept, grown]), self.optimizer, self.group)
