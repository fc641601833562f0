"""Block-sparse attention for the Wan and HunyuanVideo transformers of Hugging Face's diffusers.

docs/model-attention.md is the manual.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from . import _native, patterns
from ._errors import InputError
from ._mask import Mask, Sides
from .torch import BlockSelector, attention
from .torch._models._swaps import shortfall
from .torch._selector._select import check_block

if _wanted := shortfall("diffusers"):
    raise ImportError(f"maskforge.diffusers needs {_wanted}")

from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

__all__ = ["Radial", "SlidingTile", "set_attention", "unset_attention"]

_SCHEDULE = "_maskforge_schedule"
_KEPT_SHAPES = 8


@dataclasses.dataclass(frozen=True)
class SlidingTile:
    """`patterns.sliding_tile`, for whatever video comes."""

    block: Sides
    window: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Radial:
    """`patterns.radial`, for whatever video comes."""

    block: Sides
    width: int = 0


Choice = BlockSelector | SlidingTile | Radial | None


class _Video:
    """The order of its tokens, and its masks."""

    def __init__(self, sides: tuple[int, ...], choice: Choice, tile: Sequence[int]) -> None:
        self.sides, self.choice, self.tile = sides, choice, tile
        self.tokens = sides[0] * sides[1] * sides[2]
        self.is_tiled = isinstance(choice, (BlockSelector, SlidingTile))
        self._orders: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._masks: dict[int, Mask] = {}

    def reordered(self, x: Tensor, dim: int, back: bool = False) -> Tensor:
        if x.shape[dim] != self.tokens:
            raise InputError(f"a layer has {x.shape[dim]} tokens, but the video is {self.sides}")
        if not self.is_tiled:
            return x
        if x.device not in self._orders:
            self._make_orders(x.device)
        return x.index_select(dim, self._orders[x.device][back])

    @torch.compiler.disable
    @torch.inference_mode(False)
    def _make_orders(self, device: torch.device) -> None:
        order = torch.from_numpy(patterns.tile_order(self.sides, self.tile)).to(device)
        self._orders[device] = order, order.argsort()

    @torch.compiler.disable
    def _make_mask(self, tokens: int, choice: SlidingTile | Radial) -> None:
        given = (tokens, tokens), choice.block, self.sides
        self._masks[tokens] = (
            patterns.radial(*given, choice.width)
            if isinstance(choice, Radial)
            else patterns.sliding_tile(*given, self.tile, choice.window)
        )

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **call: Any
    ) -> Any:
        tokens, lengths = key.shape[2], _text_ends(attn_mask, key)
        blocks: Any = None
        if isinstance(self.choice, BlockSelector):
            text = self.tokens if tokens > self.tokens else None
            blocks = self.choice(
                query, key, scale=call.get("scale"), key_lengths=lengths, text_start=text
            )
        elif self.choice is not None:
            if tokens not in self._masks:
                self._make_mask(tokens, self.choice)
            blocks = self._masks[tokens]
        return attention(query, key, value, blocks, key_lengths=lengths, **call)


def _text_ends(mask: Tensor | None, key: Tensor) -> Tensor | None:
    """HunyuanVideo hides the end of its text. Any other mask gives a length that is a fault."""
    if mask is None:
        return None
    if mask.dtype is not torch.bool or mask.shape != (len(key), 1, 1, key.shape[2]):
        raise InputError("maskforge's processors take no attention_mask but that of padded text")
    mask = mask[:, 0, 0]
    return mask.sum(1, dtype=torch.int32).masked_fill((mask[:, 1:] > mask[:, :-1]).any(1), -1)


class _Call(NamedTuple):
    video: _Video
    is_dense: bool


class _Schedule:
    """Follows the transformer's calls, since a processor sees neither the video nor the step."""

    def __init__(self, choice: Choice, tile: Sequence[int], dense_steps: int) -> None:
        self.choice, self.tile, self.dense_steps = choice, tile, dense_steps
        self.call: _Call | None = None
        self.hooks: list[Any] = []
        self._videos: dict[tuple[int, ...], _Video] = {}
        self._step, self._time = 0, -float("inf")

    @torch.compiler.disable
    def begin(self, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = dict(zip(("hidden_states", "timestep"), arguments, strict=False)) | options
        patch = model.config.patch_size
        patch = (model.config.patch_size_t, patch, patch) if isinstance(patch, int) else patch
        sides = tuple(a // b for a, b in zip(given["hidden_states"].shape[2:], patch, strict=True))
        video = self._videos.pop(sides, None) or _Video(sides, self.choice, self.tile)
        self._videos = dict([*self._videos.items(), (sides, video)][-_KEPT_SHAPES:])
        if self.dense_steps:  # guidance repeats a timestep, and a new video starts at a higher one
            time = float(given["timestep"].max())
            self._step = 0 if time > self._time else self._step + (time < self._time)
            self._time = time
        self.call = _Call(video, self._step < self.dense_steps)

    @torch.compiler.disable
    def end(self, *_: Any) -> None:
        """A direct call of `forward` then finds no stale video. Checkpointing still needs it."""
        if not torch.is_grad_enabled():
            self.call = None


class _Redirection(TorchFunctionMode):
    """Projections, norms and RoPE stay those of diffusers; only its one attention is replaced."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend, self.calls = attend, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            self.calls += 1
            func = self.attend
        return func(*args, **(kwargs or {}))


class _Processor:
    """Dense steps take the processor that the layer had, with its back end."""

    _parallel_config = None

    def __init__(self, dense: Any, schedule: _Schedule) -> None:
        self.dense, self.schedule, self._native = dense, schedule, type(dense)()
        self._native._attention_backend = AttentionBackendName.NATIVE

    @property
    def _attention_backend(self) -> Any:
        return self.dense._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.dense._attention_backend = backend

    def _run(self, layer: Any, x: Tensor, text: Any, mask: Any, angles: Any, dim: int) -> Any:
        """`dim` is that of the tokens in the angles."""
        if self._parallel_config is not None or self.dense._parallel_config is not None:
            raise InputError("maskforge's processors do not take context parallelism")
        if (call := self.schedule.call) is None:
            raise InputError(
                "maskforge's processors need `transformer(...)`, and not its `forward`"
            )
        if angles is not None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Gradient checkpointing runs the layer again, perhaps after the next call has begun.
            call = vars(angles[0]).setdefault("_maskforge_call", call)
        video, is_dense = call
        if is_dense:
            return self.dense(layer, x, text, mask, angles)
        angles = angles and tuple(video.reordered(each, dim) for each in angles)
        x, redirection = video.reordered(x, 1), _Redirection(video.attend)
        with redirection:
            y = self._native(layer, x, text, mask, angles)
        if redirection.calls != 1:
            raise InputError(
                f"maskforge cannot take the attention of diffusers {diffusers.__version__}"
            )
        if isinstance(y, tuple):
            return video.reordered(y[0], 1, back=True), y[1]
        return video.reordered(y, 1, back=True)


class WanProcessor(_Processor):
    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Any:
        return self._run(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb, 1)


class HunyuanVideoProcessor(_Processor):
    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        text = encoder_hidden_states
        return self._run(attn, hidden_states, text, attention_mask, image_rotary_emb, 0)


def _layers_of(model: Any) -> tuple[list[Any], type, type[_Processor]]:
    """Those that attend over the video, with their own processor and ours."""
    if isinstance(model, diffusers.WanTransformer3DModel):
        return [block.attn1 for block in model.blocks], WanAttnProcessor, WanProcessor
    if isinstance(model, diffusers.HunyuanVideoTransformer3DModel):
        blocks = *model.transformer_blocks, *model.single_transformer_blocks
        return [each.attn for each in blocks], HunyuanVideoAttnProcessor2_0, HunyuanVideoProcessor
    raise InputError(
        f"the model is a {type(model).__name__}, but must be a WanTransformer3DModel or a "
        "HunyuanVideoTransformer3DModel, such as a pipeline's `transformer`"
    )


def set_attention(
    transformer: nn.Module,
    choice: Choice,
    *,
    tile: Sequence[int] = (4, 4, 4),
    dense_steps: int = 0,
    dense_layers: int = 0,
) -> None:
    """Gives the layers that attend over the video maskforge's processors.

    Args:
        choice: How blocks are chosen, or None for all.
        tile: The frames, height and width of the tokens that a BlockSelector or a SlidingTile puts
            next to each other.
        dense_steps: So many of each video's first denoising steps stay as they were.
        dense_layers: So many of the first layers stay as they were.
    """
    transformer = getattr(transformer, "_orig_mod", transformer)  # within `torch.compile`
    layers, theirs, ours = _layers_of(transformer)
    if not isinstance(choice, Choice):
        raise InputError(f"{choice!r:.80} is no BlockSelector, SlidingTile, Radial or None")
    schedule = _Schedule(choice, tile, _native.integer("dense_steps", dense_steps))
    layers = layers[_native.integer("dense_layers", dense_layers) :]
    patterns.tile_order((1, 1, 1), tile)  # a bad one is refused now, and not steps later
    if isinstance(choice, (SlidingTile, Radial)):
        check_block(choice.block)
        _Video((1, 1, 1), choice, tile)._make_mask(1, choice)
    for layer in layers:
        if type(layer.processor) not in (theirs, ours):
            raise InputError(f"a layer has a {type(layer.processor).__name__}, which would be lost")
    unset_attention(transformer)
    for layer in layers:
        layer.set_processor(ours(layer.processor, schedule))
    schedule.hooks = [
        transformer.register_forward_pre_hook(schedule.begin, with_kwargs=True),
        transformer.register_forward_hook(schedule.end, always_call=True),
    ]
    vars(transformer)[_SCHEDULE] = schedule


def unset_attention(transformer: nn.Module) -> None:
    """Gives the layers their former processors back."""
    transformer = getattr(transformer, "_orig_mod", transformer)
    for layer in _layers_of(transformer)[0]:
        if isinstance(layer.processor, _Processor):
            layer.set_processor(layer.processor.dense)
    if schedule := vars(transformer).pop(_SCHEDULE, None):
        for hook in schedule.hooks:
            hook.remove()
