"""The runtime's attention layer, a pass at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._layers import Layer, Request
from .._mask import Mask
from ._mods import operand_names
from ._operands import request_for


def strided_operands(names: str) -> str:
    parts = ("", "_sequence_stride", "_head_stride", "_token_stride")
    return " ".join(name + part for name in names.split() for part in parts)


_SIZES = "sequences queries keys packed query_tokens key_tokens"
_OPERANDS = (
    f"{_SIZES} query_lengths key_lengths {strided_operands('q k v o')} lse scale "
    "counts indices list_pitch lists_per_sequence page_table page_table_pitch pages"
)
_GRADIENTS = (
    f"{strided_operands('d_o dq dk dv')} d_lse "
    "transposed_starts transposed_indices transposed_entries"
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
    starts: bool = False
    full_lists: bool = False
    mod: str = ""
    value_size: int = 0

    def request(
        self, masks: Sequence[Mask], source: str, like: Tensor, product: str, **more: Any
    ) -> Request:
        """The settings' batches count tokens, and their tf32 is for linear layers."""
        own: dict[str, Any] = {
            key: value if isinstance(value, (bool, str)) else int(value)
            for key, value in self._asdict().items()
        }
        own |= {"causal": bool(self.causal), "align_last": bool(self.align_last)}
        own |= {"op": "attention", "live": source == "live", "device_masks": source == "device"}
        own |= {"product": product, "batches": (), "tf32": False}
        return request_for(masks, like.device, like.dtype, **own | more)


def attention_pass(request: Request) -> Layer:
    operands = f"{_OPERANDS} {_GRADIENTS}" if request.product == "backward" else _OPERANDS
    if request.settings.get("starts"):
        operands += " query_starts key_starts"
    if request.settings.get("full_lists"):
        operands += " full_counts full_indices full_list_pitch"
        if request.product == "backward":
            operands += " transposed_full_starts transposed_full_indices transposed_full_entries"
    operands += f" {operand_names(str(request.settings.get('mod', '')))}"
    return Layer(request, operands, _SIZES)
