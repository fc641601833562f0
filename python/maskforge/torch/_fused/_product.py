"""One fused product: its kernels for each batch, and their launch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _settings
from ..._errors import MissError
from ..._layers import Layer, Request
from .._operands import VALUES_ALIGNMENT, _context, request_for
from .._tracking._writes import address
from ._packed import packed_if_sparser
from ._weights import join, weights_of

_OPERANDS = (
    "batch x weights bias residual y chained normed norm_weight norm_bias epsilon "
    "cos sin q_weight k_weight slots key_cache value_cache cache_slots "
    "x_statistics next_weight weighted y_statistics"
)
_NO_NORM = (0, 0, 0, 0.0)
_NO_ROPE = (0,) * 8
_NOT_DEFERRED = (0,) * 4
# Without a near tuning point, a batch takes the next of these. Few are quick to compile.
_POINTS = (1, 2, 4, 8, 16, 32, 128, 512, 4096)
_NEAR = 8  # times the batch, or that share of it
FEW_TOKENS = 8  # so many tokens have kernels of their own kind


class Rotation(NamedTuple):
    """RoPE's operands, contiguous, with a row for each token."""

    cos: Tensor
    sin: Tensor
    slots: Tensor | None = None
    cache: Tensor | None = None  # the keys and the values, each [slots, key heads x head size]


def epsilon_of(norm: Any) -> float:
    """Zero if it states none."""
    return float(getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else address(tensor)


def _point_for(batch: int, tuned: Sequence[int]) -> int:
    if tuned and _settings.current.on_miss == "fail":
        return next((point for point in tuned if point >= batch), tuned[-1])
    own = next((point for point in _POINTS if point >= batch), _POINTS[-1])
    if batch <= FEW_TOKENS:
        return own
    above = (point for point in tuned if point >= batch)
    below = (point for point in reversed(tuned) if point > FEW_TOKENS and point * _NEAR >= own)
    return next(above, 0) or next(below, own)


class Kernels:
    """A product's, under one set of settings, for each batch."""

    def __init__(self, weights: Any, settings: dict[str, Any], packed: list[Layer]) -> None:
        """`packed` has the first layer that any kernels of the product gave its weights."""
        self._weights, self._settings, self._packed = weights, settings, packed
        self._by_point: dict[int, Layer] = {}
        self._by_batch: dict[int, Layer] = {}

    def request(self, batches: Iterable[int]) -> Request:
        own = self._weights
        return request_for(own.masks, own.device, own.dtype, batches=[*batches], **self._settings)

    @functools.cached_property
    def _tuned(self) -> list[int]:
        return self.request([]).tuned_batches()

    @property
    def may_run(self) -> bool:
        return _settings.current.on_miss != "fail" or bool(self._tuned)

    def layer(self, batch: int) -> Layer:
        if found := self._by_batch.get(batch):
            return found
        point = _point_for(batch, self._tuned)
        if point not in self._by_point:
            try:
                layer = Layer(self.request([point]), _OPERANDS)
            except MissError as error:
                raise MissError(
                    f"{error}; for a fused model, only mft.tune finds winners"
                ) from None
            if self._packed and "quantization" in self._settings:
                layer.weights = self._packed[0].weights
            else:
                self._weights.give_to(layer)
                self._packed[:] = [layer]
            self._by_point[point] = layer
        if batch <= _POINTS[-1]:
            self._by_batch[batch] = self._by_point[point]
        return self._by_point[point]


class Product:
    """It holds no tensor of its modules, so that their memory goes when they move.

    Args:
        modules: Linear ones that take the same input: a gate's two, or any side by side.
        head_norms: Of Q and of K.
        settings: As a manifest has them.

    Attributes:
        deferring: Its kernels that end its own norm of X or, if it has none, begin the next one's.
    """

    def __init__(
        self,
        name: str,
        modules: Sequence[Any],
        norm: Any = None,
        head_norms: Sequence[Any] = (),
        **settings: Any,
    ) -> None:
        is_gated = settings.get("op") == "gated"
        self.weights = packed_if_sparser(weights_of(modules, is_gated), modules)
        self.outputs, self.inputs = self.weights.masks[0].shape
        self._modules, self.norm, self._head_norms = modules, norm, head_norms
        self.norms_x = norm is not None and not settings.get("norm_after")
        if norm is not None:
            settings["norm"] = "layer" if isinstance(norm, nn.LayerNorm) else "rms"
        self._settings = settings | self.weights.settings
        self._settings |= {"name": name, "bias": modules[0].bias is not None}
        self._settings |= {"qk_norm": bool(head_norms), "chained": True}
        self._packed: list[Layer] = []
        self.renew()

    def prepare(self) -> None:
        """Moves the modules' tensors to where the kernels need them."""
        self.weights.prepare()
        if self._settings["bias"]:
            join([module.bias for module in self._modules], VALUES_ALIGNMENT)

    def renew(self) -> None:
        """Has each kernel requested anew."""
        end = {"norm_deferred": True} if self.norms_x else {"next_norm": "rms"}
        self.plain = Kernels(self.weights, self._settings, self._packed)
        self.deferring = Kernels(self.weights, self._settings | end, self._packed)

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        rotation: Rotation | None = None,
        chained: bool = True,
        deferred: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The operands are contiguous matrices of its type, on its device."""
        batch, norm = x.shape[0], self.norm
        layer = (self.plain if deferred is None else self.deferring).layer(batch)
        y, size = x.new_empty((batch, self.outputs)), layer.workspace_bytes
        of_norm: tuple[float, ...] = _NO_NORM
        of_deferred: tuple[int, ...] = _NOT_DEFERRED
        if deferred is not None and self.norms_x:
            _, x, statistics = deferred
            of_norm, of_deferred = (0, 0, 0, epsilon_of(norm)), (address(statistics), 0, 0, 0)
            size = layer.workspace_for(batch)
        elif deferred is not None:
            of_deferred = 0, *map(address, deferred)
        elif norm is not None:
            normed = x.new_empty(x.shape) if self.norms_x else None
            bias = _address(norm._parameters.get("bias"))
            of_norm = _address(normed), address(norm.weight), bias, epsilon_of(norm)
        stream, workspace, _held = _context(x, size)
        layer.launch(
            stream, workspace, size, batch, address(x), layer.weights or 0,
            _address(self._modules[0].bias), _address(residual), y.data_ptr(), chained,
            *of_norm, *(_NO_ROPE if rotation is None else self._rope_operands(rotation)),
            *of_deferred,
        )  # fmt: skip
        return y

    def _rope_operands(self, rotation: Rotation) -> tuple[int, ...]:
        cos, sin, slots, cache = rotation
        weights = [address(norm.weight) for norm in self._head_norms] or [0, 0]
        places = [0, 0, 0]
        if cache is not None:
            places = [cache.data_ptr(), cache.data_ptr() + cache.nbytes // 2, cache.shape[1]]
        return address(cos), address(sin), *weights, _address(slots), *places
