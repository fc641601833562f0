"""What `tune` and `refresh` do for fused blocks."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from ..._layers import Request
from ._block import FusedBlock, fused_blocks
from ._cache import attention_request, capacity_for, has_kernel
from ._deferred import pays
from ._generate import FastGenerate
from ._parts import Parts
from ._product import Product

_MAX_BATCH = 2**20
_NEW_TOKENS = 2048  # after a prompt, for which attention is tuned


def _generates(model: nn.Module) -> list[FastGenerate]:
    found = (vars(module).get("generate") for module in model.modules())
    return [each for each in found if isinstance(each, FastGenerate)]


def renew(model: nn.Module) -> None:
    """Has their kernels requested anew."""
    for block in fused_blocks(model):
        if parts := block.parts():
            parts.renew()
    for generate in _generates(model):
        generate.renew()


@contextlib.contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for block in fused_blocks(model):
            stack.enter_context(patch.object(block.block, "forward", block.__wrapped__))
        yield


class FusedTuning:
    """
    Attributes:
        layers: The modules within fused blocks, which need no kernels of their own.
        batches: The sequences and tokens that each block has seen.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parts = {block: parts for block in fused_blocks(model) if (parts := block.parts())}
        decoders = [each.decoder() for each in _generates(model)]
        self._decoding = {parts for each in decoders for parts in each}
        self.layers = {module for block in self._parts for module in block.block.modules()}
        self.batches: dict[Parts, set[tuple[int, int]]] = collections.defaultdict(set)
        self._model = model
        pairs = [(parts.out, parts.up) for parts in self._parts.values()]
        pairs += [(a.down, b.qkv) for each in decoders for a, b in itertools.pairwise(each)]
        # For each product, the two between which a norm may be deferred.
        self._norms = {product: pair for pair in pairs for product in pair}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The blocks run their own code."""

        def record(block: FusedBlock, hidden_states: Tensor, *others: Any, **more: Any) -> Any:
            self.batches[self._parts[block]].add((hidden_states.shape[0], hidden_states.shape[1]))
            return block.__wrapped__(hidden_states, *others, **more)

        with unfused(self._model), contextlib.ExitStack() as stack:
            for block in self._parts:
                stack.enter_context(patch.object(block.block, "forward", partial(record, block)))
            yield

    def _requests_of(self, product: Product, points: set[int], parts: Parts) -> Iterator[Request]:
        pair = self._norms.get(product)
        deferred = {point for point in points if pair and pays(*pair, point)}
        # Between two blocks, only `generate` defers. The largest point also serves longer batches.
        is_between = product in (parts.qkv, parts.down)
        plain = points if is_between else points - deferred | {max(points)}
        for kernels, own in ((product.plain, plain), (product.deferring, deferred)):
            if own:
                yield kernels.request(own)

    def requests(self, more: Sequence[int]) -> Iterator[Request]:
        attention = []
        for parts, shapes in self.batches.items():
            steps = (
                {1, *(max(1, sequences) for sequences, _ in shapes)}
                if parts.architecture.decodes
                else set()
            )
            points = {*steps, *more, *(min(max(1, a * b), _MAX_BATCH) for a, b in shapes)}
            for product in parts.products:
                yield from self._requests_of(product, points, parts)
            for sequences, tokens in shapes if parts.architecture.decodes else ():
                if parts.causal.suits(tokens):
                    attention.append(parts.causal.request(tokens, [max(1, sequences)]))
            if parts in self._decoding and has_kernel(parts):
                most = max(tokens for _, tokens in shapes) + _NEW_TOKENS
                most = min(most, parts.attention.config.max_position_embeddings)
                for bit in range(most.bit_length()):
                    capacity = capacity_for(1 << bit, most)
                    attention.append(attention_request(parts, capacity, sorted(steps)))
        yield from {(each.masks[0], repr(each.settings)): each for each in attention}.values()
