"""What takes the place of a fused block's `forward`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules

from ... import _progress
from ..._errors import Error, InputError
from .._tracking import _graphs
from .._tracking._module import HeldModule
from .._tracking._writes import Snapshot, address, stamp
from . import _probe
from ._architectures import Architecture, has_hooks
from ._parts import Parts
from ._weights import ObstacleError

CACHE_NAMES = ("cache", "past_key_values")
_CACHES = ("DynamicCache", "StaticCache")
_ENCODER_INPUTS = ("encoder_hidden_states", "encoder_attention_mask")


def is_watched() -> bool:
    """Whether something must see each module run."""
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def state_of(module: nn.Module) -> list[Any]:
    """It stays equal for as long as kernels that were made for the module stand for it."""
    state: list[Any] = [*module._modules.values(), type(module).forward]
    tensors = [*module._parameters.values()]
    if isinstance(module, HeldModule):
        holder = module._current()
        state += holder, getattr(holder, "frozen", True), *(each[-1] for each in holder.watched)
        tensors += module._home(), module._buffers.get("bias")  # type: ignore[arg-type]
    for each in tensors:
        is_plain = type(each) in (
            Tensor,
            nn.Parameter,
        ) and not torch._C._functorch.is_functorch_wrapped_tensor(each)  # type: ignore[arg-type]
        state.append(
            each is not None
            and is_plain
            and (address(each), each.dtype, each.shape, each.is_contiguous())
        )
    return state


class FusedBlock:
    """Runs a call on fused kernels, or if it needs more than they give, on the block's own code.

    The block keeps its modules. After any change to them it is checked and fused anew.

    Attributes:
        obstacle: Why it has no parts at present.
    """

    def __init__(self, name: str, block: nn.Module, architecture: Architecture) -> None:
        self.name, self.block, self.architecture = name, block, architecture
        self.obstacle = ""
        self._parts: Parts | None = None
        self._modules: list[nn.Module] = []
        self._state: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedBlock, (self.name, self.block, self.architecture)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`."""
        return type(self.block).forward.__get__(self.block)

    def parts(self) -> Parts | None:
        if self._state == self._present_state():
            return self._parts
        if _graphs.is_capturing():
            return None
        self._parts = self._state = None
        try:
            with _progress.step("fusing blocks"):
                parts = Parts(self.name, self.block, self.architecture)
                for product in parts.products:
                    product.prepare()
                _probe.check(self.block, parts)
            self._parts, self.obstacle = parts, ""
        except (ObstacleError, InputError) as error:
            self.obstacle = str(error)
        self._modules = [*self.block.modules()][1:]
        self._state = self._present_state()
        return self._parts

    def _present_state(self) -> list[Any]:
        state = state_of(self.block)
        for module in self._modules:
            state += has_hooks(module), "forward" in module.__dict__, *state_of(module)
        return state + [*map(stamp, self._copied())]

    def _copied(self) -> list[Tensor]:
        """The weights of which its kernels read a packed copy."""
        products = self._parts.products if self._parts else ()
        return [each for own in products for each in getattr(own.weights, "watched", ())]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (
            not torch.compiler.is_compiling()
            and (y := self._fused(*arguments, **options)) is not None
        ):
            return y
        return type(self.block).forward(self.block, *arguments, **options)

    def _fused(
        self, hidden_states: Tensor, attention_mask: Any = None, *others: Any, **more: Any
    ) -> Tensor | None:
        x = hidden_states
        if _graphs.is_traced(x) or is_watched() or self._has_derivatives(x):
            return None
        cache = next(
            (each for name in CACHE_NAMES if (each := more.pop(name, None)) is not None), None
        )
        angles = more.pop("position_embeddings", None)
        others += tuple(more.pop(name, None) for name in _ENCODER_INPUTS)
        if any(each is not None for each in others) or (parts := self.parts()) is None:
            return None
        if (
            (x.dim(), x.dtype, x.device) != (3, parts.dtype, parts.device)
            or x.shape[2] != parts.qkv.inputs
            or x.numel() == 0
            or torch.is_autocast_enabled(x.device.type)
            or parts.drops_out()
            or more.get("output_attentions", parts.attention.config.output_attentions)
            or not self._takes(x, angles, cache, more)
        ):
            return None
        if _graphs.captures:
            _graphs.before_replay(parts, lambda: self._check_graph(parts), self._witness)
        return parts.forward(x, attention_mask, angles, cache, more)

    def _has_derivatives(self, x: Tensor) -> bool:
        return (
            forward_ad._current_level >= 0
            or torch._C._are_functorch_transforms_active()
            or (
                torch.is_grad_enabled()
                and any(each.requires_grad for each in (x, *self.block.parameters()))
            )
        )

    def _takes(self, x: Tensor, angles: Any, cache: Any, more: dict[str, Any]) -> bool:
        if not self.architecture.decodes:
            return angles is None and cache is None
        assert self._parts is not None
        if cache is not None and (type(cache).__name__ not in _CACHES or "cache_position" in more):
            return False
        return angles is not None and all(
            (each.dtype, each.device, each.shape[-1]) == (x.dtype, x.device, self._parts.head_size)
            and not (each.requires_grad and torch.is_grad_enabled())
            for each in angles
        )

    def _witness(self, snapshot: Snapshot) -> bool:
        """The whole state would take longer to compare than a small model takes to run."""
        for module in (self.block, *self._modules):
            for name in module._modules:
                snapshot.add_entry(module._modules, name)
            for name, parameter in module._parameters.items():
                if parameter is None:
                    snapshot.add_entry(module._parameters, name)
                else:
                    snapshot.add_weight(module._parameters, name)
            if isinstance(module, HeldModule):
                if "weight" not in module._parameters:  # its codes are packed in a copy
                    return False
                for _, buffer, *_ in module._holder().watched:
                    snapshot.add_stamped(buffer)
        for weight in self._copied():
            snapshot.add_stamped(weight)
        return True

    def _check_graph(self, parts: Parts) -> None:
        if self._parts is not parts or self._state != self._present_state():
            raise Error(
                f"{self.name} has changed since this CUDA graph was captured; capture it again"
            )


def fused_blocks(model: nn.Module) -> list[FusedBlock]:
    forwards = (vars(module).get("forward") for module in model.modules())
    return [each for each in forwards if isinstance(each, FusedBlock)]
