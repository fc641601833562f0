"""A block's four products, and its forward pass through them."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._operands import DTYPES
from .._parts import ACTIVATIONS
from .._tracking._module import HeldModule
from ._architectures import Architecture, has_hooks, is_stock
from ._causal import CausalAttention
from ._deferred import DeferredNorm, deferred_norm
from ._product import Product, Rotation, epsilon_of
from ._weights import ObstacleError

# What a block passes on that cannot change its attention.
_HARMLESS = {"position_ids", "use_cache", "output_hidden_states", "return_dict"}


def _activation_of(function: Callable[[Tensor], Tensor]) -> str:
    z = torch.linspace(-50, 50, 1001, dtype=torch.float64, device="cpu")
    if not isinstance(function, nn.Module) or not function.state_dict():
        values = function(z.clone())
        for name, known in ACTIVATIONS.items():
            if torch.allclose(values, known(z), rtol=0, atol=1e-6):
                return name
    raise ObstacleError(f"no kernel has its activation, {function}")


def _check_modules(block: nn.Module) -> None:
    if not is_stock(type(block).forward):
        raise ObstacleError(f"it is a {type(block).__name__} with a forward of its own")
    if getattr(block, "is_decoder", False):
        raise ObstacleError("it is an encoder's block that is set to decode")
    for name, module in [*block.named_modules()][1:]:
        if not is_stock(type(module).forward) or "forward" in vars(module):
            raise ObstacleError(
                f"its {name} is a {type(module).__name__} with a forward of its own"
            )
        if has_hooks(module):
            raise ObstacleError(f"its {name} has hooks, which would not run")


class Parts:
    """Raises ObstacleError for a block that it cannot stand for, and changes nothing in it."""

    def __init__(self, name: str, block: nn.Module, architecture: Architecture) -> None:
        _check_modules(block)
        self.architecture = architecture
        try:
            self._find(name, block)
        except AttributeError as error:
            raise ObstacleError(str(error)) from None
        self.products = self.qkv, self.out, self.up, self.down
        self.device, self.dtype = self.qkv.weights.device, self.qkv.weights.dtype
        tensors: list[Any] = [*block.parameters()]
        for module in block.modules():
            if isinstance(module, HeldModule):
                tensors += [each for each in (module._home(), module.bias) if each is not None]
        if any((each.device, each.dtype) != (self.device, self.dtype) for each in tensors):
            raise ObstacleError("its tensors differ in their types or devices")
        if self.device.type not in ("cpu", "cuda") or self.dtype not in DTYPES:
            raise ObstacleError(f"no kernel runs {self.dtype} on {self.device}")
        self.dropouts = [each for each in block.modules() if isinstance(each, nn.Dropout)]
        like = torch.empty(0, device=self.device, dtype=self.dtype)
        self.causal = CausalAttention(self.heads, self.key_heads, self.head_size, like)

    def _find(self, name: str, block: nn.Module) -> None:
        def found(paths: str) -> list[Any]:
            return [operator.attrgetter(path)(block) for path in paths.split()]

        own = self.architecture
        (self.attention,) = found(own.attention)
        qkv, up, head_norms = found(own.qkv), found(own.up), found(own.head_norms)
        self.norms = first, second = found(own.norms)
        for norm in self.norms + head_norms:
            if not norm.weight.is_contiguous() or (
                isinstance(norm, nn.LayerNorm) and norm.bias is None
            ):
                raise ObstacleError("a norm lacks a plain weight or bias")
            if epsilon_of(norm) <= 0:
                raise ObstacleError("a norm has no positive epsilon")
        if any(epsilon_of(norm) != epsilon_of(first) for norm in head_norms):
            raise ObstacleError(
                "the norms of its heads have another epsilon than that of its input"
            )
        self.head_size: int = getattr(self.attention, own.head_size)
        self.heads, self.key_heads = (each.out_features // self.head_size for each in qkv[:2])
        rope: dict[str, Any] = (
            {"rope_heads": self.heads, "rope_key_heads": self.key_heads} if own.decodes else {}
        )
        gate: dict[str, Any] = {"op": "gated"} if len(up) == 2 else {}
        ends: dict[str, Any] = {"residual": True, "norm_after": own.norms_after}
        norms = (None, first, None, second) if own.norms_after else (first, None, second, None)
        activation = _activation_of(*found(own.activation))
        self.qkv = Product(f"{name}.qkv", qkv, norms[0], head_norms, **rope)
        self.out = Product(f"{name}.out", found(own.out), norms[1], **ends)
        self.up = Product(f"{name}.up", up, norms[2], activation=activation, **gate)
        self.down = Product(f"{name}.down", found(own.down), norms[3], **ends)

    @property
    def window(self) -> int | None:
        path = self.architecture.window
        return operator.attrgetter(path)(self.attention) if path else None

    def drops_out(self) -> bool:
        return any(each.training and each.p for each in self.dropouts) or bool(
            self.attention.training and getattr(self.attention, "attention_dropout", 0)
        )

    def attention_function(self) -> Any:
        source = sys.modules[type(self.attention).__module__]
        name = self.attention.config._attn_implementation
        return source.ALL_ATTENTION_FUNCTIONS.get_interface(name, source.eager_attention_forward)

    def renew(self) -> None:
        """Has each kernel requested anew."""
        for each in (*self.products, self.causal):
            each.renew()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, more: dict[str, Any]) -> Tensor:
        own, function = self.attention, self.attention_function()
        if (
            mask is None
            and self.architecture.decodes
            and q.shape[2] == k.shape[2]
            and q.dtype is k.dtype is v.dtype
            and more.keys() <= _HARMLESS
            and own.is_causal
            and getattr(function, "__name__", "") == "sdpa_attention_forward"
            and is_stock(function, ("transformers.",))
            and (attended := self.causal(q, k, v, own.scaling)) is not None
        ):
            return attended
        if self.architecture.window:
            more = more | {"sliding_window": self.window}
        theirs: Tensor = function(own, q, k, v, mask, dropout=0.0, scaling=own.scaling, **more)[0]
        return theirs

    def after_attention(
        self, x: Tensor, attended: Tensor, following: "Parts | None"
    ) -> tuple[Tensor, DeferredNorm | None]:
        """The block's output, and what it has begun of the following one's first norm."""
        inner = deferred_norm(self.out, self.up, x)
        x = self.out(attended, x, deferred=inner)
        outer = None if following is None else deferred_norm(self.down, following.qkv, x)
        return self.down(self.up(x, deferred=inner), x, deferred=outer), outer

    def _empty_layer(self, cache: Any) -> Any:
        """Its layer of a plain cache, if that is empty. The product can then write it."""
        layers, index = getattr(cache, "layers", ()), getattr(self.attention, "layer_idx", 0)
        if index >= len(layers) or cache.offloading:
            return None
        layer = layers[index]
        updates = (getattr(each.update, "__func__", None) for each in (cache, layer))
        is_plain = type(layer).__name__ == "DynamicLayer" and all(map(is_stock, updates))
        return layer if is_plain and not layer.is_initialized else None

    def forward(
        self,
        hidden: Tensor,
        mask: Any,
        angles: tuple[Tensor, Tensor] | None,
        cache: Any,
        more: dict[str, Any],
    ) -> Tensor:
        """The cache, and attention under any mask, are those of transformers."""
        sequences, tokens, _ = hidden.shape
        x, size = hidden.resolve_neg().contiguous().view(sequences * tokens, -1), self.head_size
        rotation, empty = None, self._empty_layer(cache)
        if angles is not None:
            cos, sin = (each.expand(sequences, tokens, size).contiguous() for each in angles)
            rotation = Rotation(cos, sin)
            if empty is not None:
                slots = torch.arange(len(x), dtype=torch.int32, device=x.device)
                rotation = Rotation(
                    cos, sin, slots, x.new_empty((2, len(x), self.key_heads * size))
                )
        # The kernel ahead of this one may be writing the weights.
        qkv = self.qkv(x, rotation=rotation, chained=False).view(sequences, tokens, -1, size)
        q, both = qkv.transpose(1, 2).split([self.heads, 2 * self.key_heads], 1)
        both = both.unflatten(1, (2, -1)).transpose(0, 1)
        if cache is None:
            k, v = both
        elif rotation is not None and rotation.cache is not None:
            k, v = rotation.cache.view(2, sequences, tokens, -1, size).transpose(2, 3)
            empty.lazy_initialization(k, v)
            empty.keys, empty.values = k, v
        else:  # whose `cat` is several times as slow on strided tensors
            k, v = cache.update(*both.contiguous(), self.attention.layer_idx)
        attended = self._attend(q, k, v, mask, more)
        # The caller may write the output, so the next block's norm must not begin.
        x, _ = self.after_attention(x, attended.reshape(len(x), -1).contiguous(), None)
        return x.view(hidden.shape)
