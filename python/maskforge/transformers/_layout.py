"""The mask function. It describes a call by starts and lengths, and makes no mask of tokens."""

import inspect
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from .._errors import InputError

_PAIRS_AT_ONCE = 1 << 24


def refusal(what: str) -> InputError:
    return InputError(
        f'attn_implementation="maskforge" does not take {what}; use "sdpa" or "eager" for that'
    )


class Spans(NamedTuple):
    """For each sequence: its keys, and the queries that stand at the last of them."""

    query_starts: Tensor
    query_lengths: Tensor
    key_starts: Tensor
    key_lengths: Tensor
    dropped: Tensor  # its tokens before the first key, which a sliding cache no longer has


class Layout:
    """What the layers get in place of a mask. It is no tensor, so that no model can add it.

    Attributes:
        spans: None if there is neither padding nor a past.
        has_past: The last query stands at the last key. Otherwise the first stands at the first.
        orders: Of the queries and of the keys, which move holes in the padding to the front.
        end: The keys after it are the unused part of a static cache.
        longest: The most tokens that a sequence has had.
        is_step: There is a past, and no query is padding.
        tables: The page tables that the layers share, by the rows that a sequence has in all.
        refused: The error of any layer that gets it, if it is not empty.
    """

    ndim = 4

    def __init__(
        self, sequences: int, queries: int, keys: int, causal: bool, window: int | None
    ) -> None:
        self.shape, self.causal, self.window = (sequences, 1, queries, keys), causal, window
        self.spans: Spans | None = None
        self.orders: tuple[Tensor, Tensor] | None = None
        self.has_past = self.has_dropped = self.is_step = False
        self.end, self.longest = keys, queries if causal else keys
        self.tables: dict[tuple[int, torch.device], Tensor] = {}
        self.refused = ""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(*refusal(f"a model that reads `{name}` of its mask").args)


def make_layout(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> Layout:
    if isinstance(attention_mask, Layout):  # `generate` makes it ahead for a static cache
        return attention_mask
    sizes = batch_size, q_length, kv_length
    if attention_mask is None and isinstance(q_offset, int) and q_offset == kv_offset == 0:
        if mask_function is masking_utils.causal_mask_function:
            return Layout(*sizes, True, None)
        if mask_function is masking_utils.bidirectional_mask_function:
            return Layout(*sizes, False, None)
    layout: Layout = _try(sizes, q_offset, kv_offset, mask_function, attention_mask, options)
    return layout


@torch.compiler.disable
def _try(sizes: tuple[int, int, int], *arguments: Any) -> Layout:
    """Some models make masks that none of their layers use."""
    try:
        return _read(sizes, *arguments)
    except InputError as error:
        layout = Layout(*sizes, False, None)
        layout.refused = str(error)
        return layout


def _read(
    sizes: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    function: Any,
    padding: Tensor | None,
    options: dict[str, Any],
) -> Layout:
    """It waits for the device, once for all layers."""
    (sequences, queries, keys), q_offset = sizes, int(q_offset)
    layout = Layout(*sizes, *_masking(function, sizes, q_offset, kv_offset, options))
    past = q_offset - kv_offset
    if layout.causal:
        layout.end, layout.has_past = past + queries, q_offset > 0
        if past < 0 or layout.end > keys:
            raise refusal(f"{queries} queries from position {past} of a cache of {keys} keys")
    elif layout.window and (q_offset or queries != keys):
        raise refusal("a window on both sides together with a cache")
    if padding is not None and (padding.dim() != 2 or len(padding) != sequences):
        raise refusal(f"an attention_mask {tuple(padding.shape)} for {sequences} sequences")

    is_token = torch.ones((sequences, kv_offset + layout.end), dtype=torch.bool, device="cpu")
    if padding is not None:
        given = padding[:, : is_token.shape[1]].bool().cpu()
        is_token = torch.nn.functional.pad(given, (0, is_token.shape[1] - given.shape[1]))
    if layout.has_past or not is_token.all():
        _add_spans(layout, is_token[:, kv_offset:], is_token[:, :kv_offset].sum(1), options)
    return layout


def _add_spans(layout: Layout, is_key: Tensor, dropped: Tensor, options: dict[str, Any]) -> None:
    (_, _, queries, keys), end, device = layout.shape, layout.end, options.get("device", "cpu")
    lengths, places = is_key.sum(1), torch.arange(end, device="cpu")
    starts = (is_key.cumsum(1) == 0).sum(1)
    past = end - queries if layout.causal else 0
    query_starts = (starts - past).clamp(0, queries)
    if not torch.equal(
        is_key, (places >= starts[:, None]) & (places < (starts + lengths)[:, None])
    ):
        if layout.window and layout.window < end + int(dropped.max()):
            raise refusal("holes in the attention_mask together with a sliding window")
        is_query = is_key[:, past:] if end - past == queries else is_key.new_ones((1, queries))
        is_slot = torch.nn.functional.pad(is_key, (0, keys - end), value=True)
        orders = (each.byte().argsort(dim=1, stable=True) for each in (is_query, is_slot))
        layout.orders = next(orders).to(device), next(orders).to(device)
        starts, query_starts = end - lengths, (queries - is_query.sum(1)).expand_as(lengths)
    elif layout.has_past:  # only padding sees the padding on the right
        lengths = end - starts
    layout.longest, layout.has_dropped = int((dropped + lengths).max()), bool(dropped.any())
    layout.is_step = layout.has_past and not query_starts.any()
    spans = torch.stack([query_starts, queries - query_starts, starts, lengths, dropped])
    layout.spans = Spans(*spans.int().to(device))


def _are_same(a: Any, b: Any) -> bool:
    """Whether two functions have the same code, and close over the same things."""
    if inspect.isfunction(a) and inspect.isfunction(b):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _are_same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_are_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _masking(
    function: Any, sizes: tuple[int, ...], q_offset: int, kv_offset: int, options: dict[str, Any]
) -> tuple[bool, int | None]:
    """Whether the function is causal, and its window. An unknown one is tried on every pair."""
    known: dict[tuple[bool, int | None], Any] = {
        (True, None): masking_utils.causal_mask_function,
        (False, None): masking_utils.bidirectional_mask_function,
    }
    if size := options.get("local_size"):
        known = {
            (True, size): masking_utils.sliding_window_causal_mask_function(size),
            (False, size + 1): masking_utils.sliding_window_bidirectional_mask_function(size),
        } | known
    for masking, each in known.items():
        if _are_same(function, each):
            return masking

    sequences, queries, keys = sizes
    step = max(_PAIRS_AT_ONCE // (sequences * keys), 1)

    def shown(function: Any, top: int) -> Any:
        return masking_utils.sdpa_mask(
            sequences, min(step, queries - top), keys, q_offset + top, kv_offset, function,
            allow_is_causal_skip=False, use_vmap=options.get("use_vmap", False),
            device=options.get("device", "cpu"),
        )  # fmt: skip

    for masking, each in known.items():
        if all(shown(function, top).equal(shown(each, top)) for top in range(0, queries, step)):
            return masking
    raise refusal(
        "a mask other than causal or full attention in a window, such as that of packed "
        "position_ids, of chunks, or of image tokens"
    )
