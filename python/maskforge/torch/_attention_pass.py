"""The runtime's attention layer, a pass at a time."""

from typing import Any, NamedTuple

from .. import _settings
from .._layers import Layer, Request


def _tensors(names: str) -> str:
    parts = ("", "_sequence_stride", "_head_stride", "_token_stride")
    return " ".join(name + part for name in names.split() for part in parts)


_SIZES = "sequences queries keys packed query_tokens key_tokens"
_OPERANDS = (
    f"{_SIZES} query_lengths key_lengths {_tensors('q k v o')} lse scale "
    "counts indices list_pitch lists_per_sequence page_table page_table_pitch pages"
)
_GRADIENTS = (
    f"{_tensors('d_o dq dk dv')} d_lse transposed_starts transposed_indices transposed_entries"
)


class Form(NamedTuple):
    """What decides a kernel, beside the masks, the device and the type."""

    heads: int
    key_heads: int
    head_size: int
    causal: bool
    window: int
    sinks: int
    align_last: bool
    queries: int
    page_size: int

    def settings(self, source: str) -> dict[str, Any]:
        """As a manifest has them."""
        own = {key: int(value) for key, value in self._asdict().items() if value}
        toggles = {key: True for key in ("causal", "align_last") if key in own}
        sources = {"live": source == "live", "device_masks": source == "device"}
        return {"op": "attention"} | own | toggles | sources


class AttentionPass(Layer):
    def __init__(self, request: Request, source: str, name: str, form: Form) -> None:
        self.settings = _settings.current
        operands = f"{_OPERANDS} {_GRADIENTS}" if name == "backward" else _OPERANDS
        # The settings' batches count tokens, and their tf32 is for linear layers.
        super().__init__(
            request, name, operands, _SIZES, batches=(), tf32=False, **form.settings(source)
        )
