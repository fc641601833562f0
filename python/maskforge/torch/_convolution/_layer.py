"""The block-sparse counterparts of `torch.nn.Conv1d` and `torch.nn.Conv2d`."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ... import _native
from ..._errors import InputError
from ..._layers import Request
from ..._mask import Mask, Sides, checked_mask
from .. import _blocks, _changes
from .._layer import BlockSparseLinear
from .._operands import gradient_dtype, refuse_tangents
from .._ops import in_product_type, needs_gradient, traced_operands
from .._tracking._graphs import exports_to_onnx, is_traced
from .._tracking._module import Record
from ._products import EagerConv, forward, live_kernel, packed_kernel
from ._window import Size, Window, as_matrix, filled_up

_Conv = TypeVar("_Conv", bound="BlockSparseConv")
Sizes = int | Sequence[int]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class BlockSparseConv(BlockSparseLinear):
    """Convolves with a weight that has values only in the blocks of a mask.

    It is the linear layer of the pixels under each window, and holds, saves, prunes and freezes its
    blocks as that does. Kernels read channels last. Other inputs are copied, and the output has the
    input's memory format.

    Args:
        mask: Of `as_matrix(weight, block)`: [out_channels, taps x in_channels].
        kernel_size, stride, padding, dilation, bias, padding_mode: As for `nn.Conv2d`.
        in_channels: Needed only if they do not fill whole blocks.
        capacity, device, dtype: As for `BlockSparseLinear`.
    """

    _dimensions: ClassVar[int]
    _keeps_format = True
    groups, transposed = 1, False

    def __init__(
        self,
        mask: Mask,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        *,
        in_channels: int | None = None,
        padding_mode: str = "zeros",
        capacity: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.kernel_size = self._sizes("kernel_size", kernel_size, 1)
        self.stride = self._sizes("stride", stride, 1)
        self.dilation = self._sizes("dilation", dilation, 1)
        self.padding = padding if isinstance(padding, str) else self._sizes("padding", padding, 0)
        _native.number_of("padding mode", padding_mode, _PADDING_MODES)
        self.padding_mode = padding_mode
        (self.out_channels, cols), taps = checked_mask(mask).shape, math.prod(self.kernel_size)
        given = cols // taps if in_channels is None else in_channels
        self.in_channels = _native.integer("in_channels", given, 0, 2**26)
        if cols != taps * filled_up(self.in_channels, mask.block[1]):
            channels = "" if in_channels is None else f" on {in_channels} channels"
            raise InputError(
                f"the mask is {mask.shape} in blocks of {mask.block}, which does not fit a kernel "
                f"of {self.kernel_size}{channels}; it needs the columns of {taps} taps, each with "
                "its channels filled up to whole blocks"
            )
        self._seen: dict[tuple[torch.dtype, Size], set[int]] = {}  # batches, while it is tuned
        self._set_window()
        super().__init__(mask, bias, capacity=capacity, device=device, dtype=dtype)
        self._dense_class = (nn.Conv1d, nn.Conv2d)[self._dimensions - 1]

    @staticmethod
    def as_matrix(weight: Tensor, block: Sides) -> Tensor:
        """A dense convolution's weight as the matrix that a mask in such blocks is of."""
        return as_matrix(weight, _native.pair("block", block)[1])

    @classmethod
    def from_dense(
        cls: type[_Conv], weight: Tensor, mask: Mask, bias: Tensor | None = None, **options: Any
    ) -> _Conv:
        """Copies the mask's blocks of a weight [out_channels, in_channels, *kernel], and the bias.

        The options are the constructor's, such as `stride` and `padding`.
        """
        if not isinstance(weight, Tensor) or weight.dim() != cls._dimensions + 2:
            found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
            raise InputError(f"the weight is {found}, but needs {cls._dimensions + 2} dimensions")
        matrix = as_matrix(weight.detach(), checked_mask(mask).block[1])
        if matrix.shape != mask.shape:
            raise InputError(
                f"the weight is {tuple(weight.shape)}, which in blocks of {mask.block} needs a "
                f"mask of {tuple(matrix.shape)}, but the mask is {mask.shape}"
            )
        options |= {"in_channels": weight.shape[1], "bias": bias is not None, "device": "meta"}
        layer = cls(mask, weight.shape[2:], **options)
        layer.weight = nn.Parameter(_blocks.gather(matrix, mask, layer.capacity))
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(layer.weight, copy=True))
        layer._moved()
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        width = self._sparsity.mask.block[1]
        if self.in_channels % width and not self._sparsity.is_sharded and not self.weight.is_meta:
            blocks = -(-self.in_channels // width)  # of a tap
            last = np.flatnonzero(self._current().slots.places % blocks == blocks - 1)
            self.weight[
                torch.from_numpy(last).to(self.weight.device), :, self.in_channels % width :
            ] = 0

    def forward(self, input: Tensor) -> Tensor:
        weight = self._gated()
        bias: Tensor | None = self.bias
        x = in_product_type(self._images(input), weight)
        if bias is not None:
            refuse_tangents(bias)
            if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
                bias = bias.to(x.dtype)
        y: Tensor
        if is_traced(x):
            if exports_to_onnx():
                slots = self._sparsity.slots
                matrix = _blocks.scatter(slots.in_bsr_order(weight), slots.mask)
                return self._convolve(self._as_weight(matrix), input)
            values, stored = traced_operands(self, x, weight)
            more = [*self._window], x.shape[1], x.shape[2], self.out_channels
            y = torch.ops.maskforge.conv(x, values, bias, stored, *more)
        elif needs_gradient(x, weight, bias):
            y = EagerConv.apply(x, weight, bias, self._current(), self._window)
        else:
            y = forward(self._current(), self._window, x, weight, bias)
        return self._in_format_of(input, y.permute(0, 3, 1, 2))

    def to_dense(self) -> Tensor:
        """[out_channels, in_channels, *kernel_size], with zeros outside the mask."""
        return self._as_weight(super().to_dense())

    def _trained_values(self) -> Tensor:
        """Its products keep no zeros."""
        return self._gated()

    def freeze(self: _Conv) -> _Conv:
        """As `BlockSparseLinear.freeze`. The kernel is requested at the first call."""
        _changes.freeze(self)
        return self

    def extra_repr(self) -> str:
        mask = self.mask
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"bias={self.bias is not None}, block={mask.block}, density={mask.density:.3g}"
        ) + (", frozen=True" if self.frozen else "")

    def _sizes(self, name: str, given: Sizes, least: int) -> tuple[int, ...]:
        sizes = [*given] if isinstance(given, Sequence) else [given]
        if len(sizes) not in (1, self._dimensions):
            raise InputError(f"{name} is {given}, but the layer has {self._dimensions} dimensions")
        sizes *= self._dimensions // len(sizes)
        return tuple(_native.integer(name, each, least, 2**26) for each in sizes)

    def _set_window(self) -> None:
        """Kernels add equally many zeros on both sides. `_margins` is any other padding."""
        if isinstance(self.padding, str):
            is_same = _native.number_of("padding", self.padding, ("valid", "same"))
            if is_same and set(self.stride) != {1}:
                raise InputError(f"padding='same' needs a stride of 1, and not {self.stride}")
            sizes = zip(self.kernel_size, self.dilation, strict=True)
            totals = [is_same * (taps - 1) * step for taps, step in sizes]
        else:
            totals = [2 * each for each in self.padding]
        zeros = [total // 2 if self.padding_mode == "zeros" else 0 for total in totals]
        pairs = [(t // 2 - z, t - t // 2 - z) for t, z in zip(totals, zeros, strict=True)]
        self._margins = [each for pair in reversed(pairs) for each in pair]
        parts = (self.kernel_size, 1), (self.stride, 1), (zeros, 0), (self.dilation, 1)
        numbers = [each for sizes, none in parts for each in (none, *sizes)[-2:]]
        self._window = Window._make([*numbers, self.in_channels])

    def _images(self, input: Tensor) -> Tensor:
        """As [images, height, width, channels]. It is a view, unless there are margins."""
        lead = input.dim() - self._dimensions - 1
        if lead not in (0, 1) or input.shape[lead] != self.in_channels:
            wanted = ", ".join(("height", "width") if self._dimensions == 2 else ("length",))
            raise InputError(
                f"the input is {tuple(input.shape)}, but the layer takes (batch, "
                f"{self.in_channels}, {wanted}): its mask is {self._sparsity.mask.shape} for a "
                f"kernel of {self.kernel_size}"
            )
        x = input if lead else input[None]
        if any(self._margins):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x = nn.functional.pad(x, self._margins, mode)
        return (x if self._dimensions == 2 else x[:, :, None]).permute(0, 2, 3, 1)

    def _in_format_of(self, input: Tensor, y: Tensor) -> Tensor:
        """`y` is [images, channels, height, width]."""
        y = y if self._dimensions == 2 else y[:, :, 0]
        y = y if input.dim() == y.dim() else y[0]
        is_channels_last = input.stride(-self._dimensions - 1) == 1 and not input.is_contiguous()
        return y if is_channels_last and self._keeps_format else y.contiguous()

    def _as_weight(self, matrix: Tensor) -> Tensor:
        taps = matrix.unflatten(1, (*self.kernel_size, -1))[..., : self.in_channels]
        # `contiguous` would leave a 1x1 kernel strides that make PyTorch's outputs channels last.
        weight: Tensor = taps.movedim(-1, 1).clone(memory_format=torch.contiguous_format)
        return weight

    def _convolve(self, weight: Tensor, input: Tensor) -> Tensor:
        """By PyTorch's dense kernels."""
        x, window = self._images(input).permute(0, 3, 1, 2), self._window
        weight = weight if self._dimensions == 2 else weight[:, :, None]
        y = nn.functional.conv2d(x, weight, self.bias, window[2:4], window[4:6], window[6:8])
        return self._in_format_of(input, y)

    def _empty_dense(self) -> nn.Module:
        sizes = self.kernel_size, self.stride, self.padding, self.dilation
        return self._dense_class(
            self.in_channels, self.out_channels, *sizes, padding_mode=self.padding_mode
        )

    def _fans(self) -> tuple[float, float]:
        taps = math.prod(self.kernel_size) * self._current().mask.density
        return max(self.in_channels * taps, 1), max(self.out_channels * taps, 1)

    def _stand_in(self, record: Record, input: Tensor) -> Tensor:
        output = self._convolve(self.to_dense(), input)
        images, height, width, _ = self._images(input).shape
        self._seen.setdefault((output.dtype, (height, width)), set()).add(max(images, 1))
        record(output.dtype, images)
        return output

    def _requests(self, dtype: torch.dtype, freeze: bool, **more: Any) -> list[Request]:
        requests = []
        for (own, size), batches in self._seen.items():
            if own is dtype:
                form = dict(self._window.form(size, tuple(batches)))
                requests += super()._requests(dtype, freeze, **more | form)
        return requests

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        sparsity, device, bias = self._reclaim(), self.weight.device, self.bias is not None
        if freeze:
            _changes.freeze(self)
        wider = gradient_dtype(dtype, self.weight.dtype) != dtype
        products = {"forward": bias, "input_gradient": False, "weight_gradient": wider}
        for own, size in [key for key in self._seen if key[0] is dtype]:
            del self._seen[own, size]
            if self.frozen:
                packed_kernel(sparsity, self._window, size, self.weight, dtype, bias)
                continue
            for product, extra in products.items():
                live_kernel(sparsity, self._window, size, product, device, dtype, extra)

    @torch.inference_mode(False)
    def _note_window(self) -> Tensor:
        """Tells other readers that this is a convolution. An average may have rounded it."""
        numbers = torch.tensor(self._window, device=self.weight_columns.device)
        self._buffers["weight_window"] = numbers
        return numbers

    def _attach(self) -> None:
        super()._attach()
        if "weight_window" not in self._buffers:
            self._note_window()

    def _moved(self) -> None:
        super()._moved()
        self._note_window()

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._note_window()
        super()._save_to_state_dict(*arguments, **options)

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        name = f"{prefix}weight"
        dense_shape = self.out_channels, self.in_channels, *self.kernel_size
        if name in state and f"{name}_row_start" not in state and state[name].shape == dense_shape:
            state = state | {name: as_matrix(state[name], self.mask.block[1])}
        fitted = super()._fitted(state, prefix)
        return fitted and fitted | {f"{name}_window": self._note_window()}


class BlockSparseConv1d(BlockSparseConv):
    __doc__ = BlockSparseConv.__doc__
    _dimensions = 1


class BlockSparseConv2d(BlockSparseConv):
    __doc__ = BlockSparseConv.__doc__
    _dimensions = 2


def sparse_like(dense: Any, mask: Mask) -> BlockSparseConv:
    """With the mask's blocks of a dense convolution's weight, and no bias."""
    kind = BlockSparseConv1d if isinstance(dense, nn.Conv1d) else BlockSparseConv2d
    names = "stride", "padding", "dilation", "padding_mode"
    layer = kind.from_dense(dense.weight, mask, **{name: getattr(dense, name) for name in names})
    layer._keeps_format = kind is BlockSparseConv2d  # a model may `view` what `nn.Conv1d` gave it
    return layer
