"""A layer's mask with its kernels, and the three products on tensors."""

import contextlib
import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._errors import InputError
from .._layers import KernelInfo, LivePass, PackedLayer, Request
from .._mask import Mask
from .._native import (
    ALIGNMENT,
    FORWARD_OPERANDS,
    INPUT_GRADIENT_OPERANDS,
    LINEAR_OPERANDS,
    WEIGHT_GRADIENT_OPERANDS,
    raise_status,
)
from ._operands import (
    DTYPES,
    _context,
    _describe,
    _readable,
    _rows,
    aligned_bytes,
    gradient_dtype,
    request_for,
)
from ._parts import Gate
from ._tokens import Tokened


def run_weight_gradient(
    kernel: LivePass, mask: Mask, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool
) -> None:
    """The operands must have been checked."""
    rows, cols = mask.shape
    x, x_address, x_stride = _rows(x, cols)
    dy, dy_address, dy_stride = _rows(dy, rows)
    stream, workspace, _held = _context(x, kernel.workspace_bytes)
    operands = WEIGHT_GRADIENT_OPERANDS.pack(
        WEIGHT_GRADIENT_OPERANDS.size, stream, workspace, kernel.workspace_bytes, x.numel() // cols,
        x_address, x_stride, dy_address, dy_stride, dw.data_ptr(), accumulate,
    )  # fmt: skip
    if status := kernel.launch(kernel.handle, operands):
        raise_status(status)


class _Frozen(PackedLayer):
    """A baked kernel, with the values that one tensor had when they were packed."""

    def __init__(self, request: Request, weight: Tensor, activation: str) -> None:
        super().__init__(request, activation)
        self._source = weight.detach()  # so that its address stays its own
        self._address = weight.data_ptr()
        self._version: int | None = None
        with contextlib.suppress(RuntimeError):  # a tensor from inference mode has none
            self._version = weight._version
        values = _readable(self._source, weight.dtype)
        # Plain BSR is what the tensor holds already, and then it needs no second copy.
        in_place = (
            all(kernel.layout == "bsr" for kernel in self.kernels)
            and DTYPES[weight.dtype] == request.dtype
            and values.data_ptr() % ALIGNMENT == 0
            and values.nbytes >= self.weights_bytes
        )
        self._memory = values if in_place else aligned_bytes(self.weights_bytes, weight.device)
        addresses = [values.data_ptr()]
        if request.masks:
            addresses.append(addresses[0] + values[: request.mask.blocks].nbytes)
        self.pack(addresses, DTYPES[weight.dtype], self._memory.data_ptr())

    def holds(self, weight: Tensor) -> bool:
        return weight.data_ptr() == self._address and (
            self._version is None or weight._version == self._version
        )


class Sparsity(Tokened):
    """What tied layers share beside their values. Kernels are requested when first needed."""

    def __init__(
        self,
        mask: Mask,
        capacity: int,
        frozen: bool = False,
        name: str = "",
        gate: Gate | None = None,
    ) -> None:
        super().__init__()
        self.gate = gate  # of a GatedLinear's G above U, whose packed kernel is then the fused one
        self.mask = mask
        self.rows, self.cols = mask.shape
        self.frozen = frozen
        self.name = name
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.group: Any = None  # of the DistributedDataParallel that holds the layers
        self.observer: Callable[[Tensor, Tensor], None] | None = None  # sees each x with its dy
        self.reset(mask, capacity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sparsity, (self.mask, self.capacity, self.frozen, self.name, self.gate)

    def reset(self, mask: Mask, capacity: int) -> None:
        """Takes a mask with another capacity, for which no kernel so far will do."""
        self.mask, self.capacity = mask, capacity
        self.values_shape = (capacity, *mask.block)
        self._live: dict[tuple[str, torch.device, torch.dtype, bool], LivePass] = {}
        self._replaced: list[LivePass] = []  # captured graphs may still use them
        self._packed: dict[tuple[torch.device, torch.dtype, bool], _Frozen] = {}
        self._indices: dict[torch.device, dict[str, Tensor]] = {}

    def set_mask(self, mask: Mask) -> None:
        if mask == self.mask:
            return
        kernels = [*self._live.values(), *self._replaced]
        try:
            # Planning takes milliseconds for each, and releases the GIL.
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda kernel: kernel.set_mask(mask), kernels))
        except BaseException:
            for kernel in kernels:
                kernel.set_mask(self.mask)
            raise
        self.mask = mask
        for tensors in self._indices.values():
            self._write_indices(tensors)

    def index_tensors(self, device: torch.device) -> dict[str, Tensor]:
        """The mask for a state dict. Like the values there, they follow the layer's changes.

        They lie on the values' device, so that whatever moves a state dict copies both or neither.
        """
        device = torch.device("cpu") if device.type == "meta" else device
        if device not in self._indices:
            with torch.inference_mode(False):
                self._indices[device] = {
                    "shape": torch.empty(2, dtype=torch.int64, device=device),
                    "row_start": torch.empty(
                        self.mask.grid[0] + 1, dtype=torch.int64, device=device
                    ),
                    "columns": torch.empty(self.capacity, dtype=torch.int32, device=device),
                }
        self._write_indices(self._indices[device])
        return {key: tensor.detach() for key, tensor in self._indices[device].items()}

    def _write_indices(self, tensors: dict[str, Tensor]) -> None:
        columns = np.pad(self.mask.columns, (0, self.capacity - self.mask.blocks))
        for key, values in zip(
            tensors, (self.mask.shape, self.mask.row_start, columns), strict=True
        ):
            tensors[key].copy_(torch.from_numpy(np.array(values)))

    def check_sole_owner(self) -> None:
        """A new mask moves the values, which would scramble a layer that keeps the old one."""

        def addresses(sparsity: Sparsity) -> set[int]:
            return {layer.weight.data_ptr() for layer in sparsity.layers} - {0}

        own = addresses(self)
        if any(other is not self and own & addresses(other) for other in Sparsity.all()):
            raise InputError(
                "another layer has these values but a mask of its own; use one layer in both "
                "places, tie the dense layers before sparsify, or copy the values"
            )

    def kernels(self) -> list[KernelInfo]:
        layers: list[PackedLayer | LivePass] = [*self._packed.values(), *self._live.values()]
        return [kernel for layer in layers for kernel in layer.kernels]

    def drop_packed(self) -> None:
        self._packed = {}

    def renew(self) -> None:
        """Has each kernel requested anew, so that it is the database's latest winner."""
        self._replaced += self._live.values()
        self._live = {}
        self.drop_packed()

    def live(self, product: str, device: torch.device, dtype: torch.dtype, extra: bool) -> LivePass:
        """`extra` is the bias of the forward product, or float32 for the weights' gradient."""
        key = (product, device, dtype, extra)
        if kernel := self._live.get(key):
            return kernel
        request = request_for(
            self.mask, device, dtype, extra and product == "forward", name=self.name
        )
        kernel = LivePass(request, product, self.capacity, extra and product == "weight_gradient")
        return self._live.setdefault(key, kernel)

    def packed(self, weight: Tensor, dtype: torch.dtype, bias: bool) -> _Frozen:
        key = (weight.device, dtype, bias)
        if kernel := self._packed.get(key):
            return kernel
        request = self.packed_request(weight.device, dtype, bias, name=self.name)
        activation = self.gate.activation if self.gate else "none"
        return self._packed.setdefault(key, _Frozen(request, weight, activation))

    def packed_request(
        self, device: torch.device, dtype: torch.dtype, bias: bool, **more: Any
    ) -> Request:
        if self.gate is None:
            return request_for(self.mask, device, dtype, bias, **more)
        masks = self.gate.split(self.mask)
        return request_for(masks[0], device, dtype, bias, masks=masks, **more)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Gate | None = None
    ) -> Tensor:
        """All three products are in the type of x or dy, to which the weights are rounded.

        Given its `gate`, it applies that too.
        """
        device, dtype = x.device, x.dtype
        *lead, cols = x.shape or (0,)
        if cols != self.cols or weight.shape != self.values_shape or weight.device != device:
            self._refuse("input", x, self.cols, weight)
        offset = 0
        if bias is not None:
            if bias.shape != (self.rows,) or bias.dtype is not dtype or bias.device != device:
                raise InputError(f"the bias is {_describe(bias)}, but the input {_describe(x)}")
            bias, offset, _ = _rows(bias, self.rows)
        x, address, stride = _rows(x, cols)
        batch = math.prod(lead)

        kernel: PackedLayer | LivePass
        if (
            self.frozen
            and gate is self.gate
            and (packed := self.packed(weight, dtype, bias is not None)).holds(weight)
        ):
            kernel = packed
            y = x.new_empty(*lead, gate.rows if gate else self.rows)
            stream, workspace, _held = _context(x, kernel.workspace_bytes)
            # No kernel writes packed weights, so the launch may be chained.
            operands = LINEAR_OPERANDS.pack(
                LINEAR_OPERANDS.size, stream, workspace, kernel.workspace_bytes, batch,
                address, stride, kernel.weights, offset, y.data_ptr(), 0, 0, 0, True,
            )  # fmt: skip
        elif gate is not None:
            return gate.apply(self.forward(x, weight, bias))
        else:
            kernel = self.live("forward", device, dtype, bias is not None)
            y = x.new_empty(*lead, self.rows)
            values = _readable(weight, dtype)
            stream, workspace, _held = _context(x, kernel.workspace_bytes)
            operands = FORWARD_OPERANDS.pack(
                FORWARD_OPERANDS.size, stream, workspace, kernel.workspace_bytes, batch,
                address, stride, values.data_ptr(), offset, y.data_ptr(), 0,
            )  # fmt: skip
        if status := kernel.launch(kernel.handle, operands):
            raise_status(status)
        return y

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        device, dtype = dy.device, dy.dtype
        *lead, rows = dy.shape or (0,)
        if rows != self.rows or weight.shape != self.values_shape or weight.device != device:
            self._refuse("gradient", dy, self.rows, weight)
        kernel = self.live("input_gradient", device, dtype, False)
        dy, address, stride = _rows(dy, rows)
        values = _readable(weight, dtype)
        dx = dy.new_empty(*lead, self.cols)
        stream, workspace, _held = _context(dy, kernel.workspace_bytes)
        operands = INPUT_GRADIENT_OPERANDS.pack(
            INPUT_GRADIENT_OPERANDS.size, stream, workspace, kernel.workspace_bytes,
            math.prod(lead), address, stride, values.data_ptr(), dx.data_ptr(), 0,
        )  # fmt: skip
        if status := kernel.launch(kernel.handle, operands):
            raise_status(status)
        return dx

    def weight_gradient(self, x: Tensor, dy: Tensor, wanted: torch.dtype) -> Tensor:
        device, dtype = x.device, x.dtype
        *lead, cols = x.shape or (0,)
        fits = cols == self.cols and dy.shape == (*lead, self.rows)
        if not fits or dy.dtype is not dtype or dy.device != device:
            raise InputError(f"the gradient is {_describe(dy)}, but the input {_describe(x)}")
        written = gradient_dtype(dtype, wanted)
        kernel = self.live("weight_gradient", device, dtype, written is not dtype)
        dw = x.new_empty(self.values_shape, dtype=written)
        run_weight_gradient(kernel, self.mask, x, dy, dw, accumulate=False)
        if self.observer is not None:
            self.observer(x, dy)
        return dw if written is wanted else dw.to(wanted)

    def _refuse(self, name: str, operand: Tensor, length: int, weight: Tensor) -> NoReturn:
        if weight.shape != self.values_shape:
            raise InputError(
                f"the weight has the shape {tuple(weight.shape)}, but the layer's blocks are "
                f"{self.values_shape}; see BlockSparseLinear.from_dense"
            )
        raise InputError(
            f"the {name} is {_describe(operand)}, but the layer takes (..., {length}) on "
            f"{weight.device}"
        )
